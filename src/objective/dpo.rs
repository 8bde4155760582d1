//! Direct preference optimisation (Rafailov et al., 2023), and the variants of its loss that TRL has.

use tch::Tensor;

use super::pairs::{self, logistic, over_tokens, sides};
use super::{LossInputs, Objective, sorted};
use crate::data::{Example, HeadOutput};
use crate::error::{Error, Result};
use crate::recipe::{DpoLoss, DpoSettings};

pub(super) struct Dpo(pub DpoSettings);

impl Objective for Dpo {
    fn metrics(&self) -> Vec<&'static str> {
        pairs::METRICS.into()
    }

    fn evaluate(&self, inputs: &LossInputs) -> Result<Vec<Tensor>> {
        let (policy, counts) = (inputs.policy, inputs.policy.counts());
        let weights =
            policy.for_each_token(|sequence, index| self.token_weight(index, counts[sequence ^ 1]))?;
        let logps = policy.sums_of(&(policy.tokens() * &weights))?;
        let ratios = &logps - policy.sums_of(&(inputs.reference()?.tokens() * &weights))?;
        let (mut loss, likeness) = (Tensor::from(0.0_f32), likeness(inputs)?);
        for (kind, weight) in self.0.weighted_losses() {
            let term = self.loss(kind, inputs, &logps, &ratios)? * weight;
            loss = match &likeness {
                Some(_) if kind == DpoLoss::Sft => term * mean_likeness(inputs),
                Some(likeness) => term * likeness,
                None => term,
            } + loss;
        }
        let metrics = pairs::metrics(sides(inputs, &(ratios * self.0.beta)), sides(inputs, &logps));
        Ok([loss].into_iter().chain(metrics).collect())
    }

    fn couples_examples(&self) -> bool {
        self.0.has(&[DpoLoss::Aot, DpoLoss::AotUnpaired, DpoLoss::Sft])
    }

    fn to_preview(&self, step: &[Example]) -> Option<Vec<Example>> {
        let weighs_step = self.0.use_weighting && self.0.has(&[DpoLoss::Sft]);
        (weighs_step || self.0.has(&[DpoLoss::Aot, DpoLoss::AotUnpaired])).then(|| step.into())
    }

    fn head_output(&self) -> HeadOutput {
        if self.0.use_weighting { HeadOutput::WithSquaredProbs } else { HeadOutput::LogProbs }
    }
}

impl Dpo {
    /// LD-DPO (Liu et al., 2024) discounts the tokens beyond the other answer's length.
    fn token_weight(&self, index: usize, other_length: usize) -> f32 {
        self.0.ld_alpha.filter(|_| index >= other_length).unwrap_or(1.0) as f32
    }

    /// `logps` and `ratios` have each answer's log-prob, and that less the reference's.
    fn loss(&self, kind: DpoLoss, inputs: &LossInputs, logps: &Tensor, ratios: &Tensor) -> Result<Tensor> {
        let DpoSettings { beta, label_smoothing: flipped, discopop_tau, .. } = self.0;
        let [chosen, rejected] = sides(inputs, &(ratios * beta));
        let margin = &chosen - &rejected;
        let gap_by_token = || {
            let [chosen, rejected] = sides(inputs, &(ratios / inputs.policy.lengths()?));
            Ok::<_, Error>(chosen - rejected)
        };
        Ok(match kind {
            DpoLoss::Sigmoid => -margin.log_sigmoid(),
            DpoLoss::SigmoidNorm => -(gap_by_token()? * beta).log_sigmoid(),
            DpoLoss::Hinge => (-margin + 1.0).relu(),
            DpoLoss::Ipo => (gap_by_token()? - 0.5 / beta).square(),
            DpoLoss::Robust => logistic(&margin, -flipped / (1.0 - 2.0 * flipped)),
            DpoLoss::ExoPair => {
                let part =
                    |margin: &Tensor, label: f64| margin.sigmoid() * (margin.log_sigmoid() - label.ln());
                part(&margin, 1.0 - flipped) + part(&-&margin, flipped)
            }
            DpoLoss::NcaPair => {
                -chosen.log_sigmoid() - ((-chosen).log_sigmoid() + (-rejected).log_sigmoid()) * 0.5
            }
            DpoLoss::BcoPair => -chosen.log_sigmoid() - (-rejected).log_sigmoid(),
            DpoLoss::SppoHard => ((chosen - 0.5) / beta).square() + ((rejected + 0.5) / beta).square(),
            DpoLoss::ApoZero => (-chosen).sigmoid() + rejected.sigmoid(),
            DpoLoss::ApoDown => chosen.sigmoid() + (-margin).sigmoid(),
            DpoLoss::Discopop => {
                (-margin.log_sigmoid()).lerp_tensor(&(-&margin).exp(), &(&margin / discopop_tau).sigmoid())
            }
            DpoLoss::Udpo => {
                let odds = flipped / (1.0 - flipped);
                let either = margin.log_sigmoid().logaddexp(&((-margin).log_sigmoid() + odds.ln()));
                -either * ((1.0 + odds.sqrt()) / (1.0 - odds.sqrt()))
            }
            DpoLoss::Sft => -over_tokens(inputs, &sides(inputs, &inputs.policy.sums()?)[0], false),
            DpoLoss::Aot => sorted::paired(inputs, &sides(inputs, logps), &self.previewed(inputs), &self.0)?,
            DpoLoss::AotUnpaired => {
                sorted::unpaired(inputs, &sides(inputs, ratios), &self.previewed(inputs), &self.0)?
            }
            DpoLoss::Simpo | DpoLoss::Orpo => {
                return Err(Error::Failure("this loss has no reference".into()));
            }
        })
    }

    fn previewed(&self, inputs: &LossInputs) -> Vec<sorted::Sums> {
        let sums = |pair: &Example, tokens: &[f32]| {
            let (chosen, rejected) = tokens.split_at(pair.completions[0].len());
            [(chosen, rejected), (rejected, chosen)].map(|(own, other)| {
                own.iter().enumerate().map(|(index, logp)| logp * self.token_weight(index, other.len())).sum()
            })
        };
        let pairs = inputs.step.iter().zip(inputs.previews);
        pairs
            .map(|(pair, preview)| sorted::Sums {
                policy: sums(pair, &preview.policy),
                reference: sums(pair, &preview.reference),
            })
            .collect()
    }
}

/// WPO's weight (Zhou et al., 2024): how much each pair is like what the policy would write.
fn likeness(inputs: &LossInputs) -> Result<Option<Tensor>> {
    let (policy, Some(log_sum_squared_probs)) = (inputs.policy, &inputs.policy.log_sum_squared_probs) else {
        return Ok(None);
    };
    let aligned = policy.sums_of(&(policy.tokens().detach() - log_sum_squared_probs))? / policy.lengths()?;
    Ok(Some(inputs.by_example(&aligned)?.exp()))
}

/// Its mean over the step, for a loss that the step has only one of.
fn mean_likeness(inputs: &LossInputs) -> f64 {
    let mean = |tokens: &[f32]| f64::from(tokens.iter().sum::<f32>()) / tokens.len() as f64;
    let sides = inputs
        .step
        .iter()
        .zip(inputs.previews)
        .map(|(pair, preview)| preview.policy.split_at(pair.completions[0].len()));
    sides.map(|(chosen, rejected)| (mean(chosen) + mean(rejected)).exp()).sum::<f64>()
        / inputs.step.len() as f64
}

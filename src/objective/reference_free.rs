//! SimPO (Meng et al., 2024) and ORPO (Hong et al., 2024), which judge a pair by its mean log-probs alone.

use std::f64::consts::LN_2;

use tch::Tensor;

use super::pairs::{self, logistic, over_tokens, sides};
use super::{LossInputs, Objective};
use crate::data::Example;
use crate::error::Result;
use crate::recipe::{DpoLoss, DpoSettings};

pub(super) struct ReferenceFree {
    settings: DpoSettings,
    /// As in TRL, ORPO's term of likelihood takes in a decoder's prompt.
    scores_prompt: bool,
}

impl ReferenceFree {
    pub fn new(settings: &DpoSettings, has_encoder: bool) -> Self {
        Self { settings: settings.clone(), scores_prompt: settings.has(&[DpoLoss::Orpo]) && !has_encoder }
    }
}

impl Objective for ReferenceFree {
    fn metrics(&self) -> Vec<&'static str> {
        pairs::METRICS.into()
    }

    fn evaluate(&self, inputs: &LossInputs) -> Result<Vec<Tensor>> {
        let DpoSettings { beta, label_smoothing, simpo_gamma, .. } = self.settings;
        let sums = inputs.policy.sums()?;
        let means = &sums / inputs.policy.lengths()?;
        let ([chosen, rejected], [sum_of_chosen, sum_of_rejected]) =
            (sides(inputs, &means), sides(inputs, &sums));
        let mut loss = Tensor::from(0.0_f32);
        for (kind, weight) in self.settings.weighted_losses() {
            let term = match kind {
                DpoLoss::Simpo => logistic(&((&chosen - &rejected) * beta - simpo_gamma), label_smoothing),
                DpoLoss::Orpo => {
                    let with_prompt = inputs.by_example(&sums)? - &sum_of_rejected;
                    let log_odds_ratio = log_odds(&chosen) - log_odds(&rejected);
                    -over_tokens(inputs, &with_prompt, self.scores_prompt)
                        - log_odds_ratio.log_sigmoid() * beta
                }
                _ => -over_tokens(inputs, &sum_of_chosen, false),
            };
            loss = term * weight + loss;
        }
        let metrics = pairs::metrics(sides(inputs, &(means * beta)), [chosen, rejected]);
        Ok([loss].into_iter().chain(metrics).collect())
    }

    fn couples_examples(&self) -> bool {
        self.settings.has(&[DpoLoss::Orpo, DpoLoss::Sft])
    }

    fn select(&self, step: &[Example]) -> Vec<Example> {
        step.iter().map(|pair| Example { scores_prompt: self.scores_prompt, ..pair.clone() }).collect()
    }
}

fn log_odds(logp: &Tensor) -> Tensor {
    // An answer that is certain to fp32's precision would have infinite odds.
    let logp = logp.clamp_max(-f64::from(f32::EPSILON));
    // Each form of log(1 - p) keeps its digits on its own side of one half.
    &logp - (-logp.expm1()).log().where_self(&logp.gt(-LN_2), &(-logp.clamp_max(-LN_2).exp()).log1p())
}

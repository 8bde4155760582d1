//! Kahneman-Tversky optimisation (Ethayarajh et al., 2024), on answers that are each good or bad.

use tch::Tensor;

use super::{LossInputs, Objective};
use crate::data::Example;
use crate::error::Result;
use crate::recipe::{KtoLoss, KtoSettings};

pub(super) struct Kto {
    pub settings: KtoSettings,
    pub max_length: usize,
    pub has_encoder: bool,
}

impl Objective for Kto {
    fn metrics(&self) -> Vec<&'static str> {
        vec!["kl", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"]
    }

    fn evaluate(&self, inputs: &LossInputs) -> Result<Vec<Tensor>> {
        let KtoSettings { beta, desirable_weight, undesirable_weight, .. } = self.settings;
        let (logps, labels) =
            (inputs.policy.sums()?, inputs.policy.constants(inputs.advantages_or_labels())?);
        let (is_good, is_bad) = (labels.relu(), (-&labels).relu());
        let rewards = (&logps - inputs.reference()?.sums()?) * beta;
        let divergence = divergence(inputs);
        let gain = (&rewards - beta * divergence) * &labels;
        let loss = (-gain).sigmoid() * (&is_good * desirable_weight + &is_bad * undesirable_weight);
        let margins = labels.zeros_like();
        let kl = labels.full_like(divergence);
        let columns =
            [loss, kl, &rewards * &is_good, &rewards * &is_bad, margins, &logps * &is_good, &logps * &is_bad];
        columns.iter().map(|column| inputs.by_example(column)).collect()
    }

    fn divisors(&self, step: &[Example]) -> Vec<f64> {
        let [good, bad] = count(step);
        vec![good + bad, good + bad, good, bad, 0.0, good, bad]
    }

    fn complete(&self, means: &mut [Option<f64>]) {
        if let [_, _, chosen, rejected, margin, ..] = means {
            *margin = chosen.zip(*rejected).map(|(chosen, rejected)| chosen - rejected);
        }
    }

    /// Its margin is one between means, and no row has one.
    fn margin(&self) -> Option<usize> {
        None
    }

    fn couples_examples(&self) -> bool {
        true
    }

    /// Each prompt with the answers of the row before it.
    fn to_preview(&self, step: &[Example]) -> Option<Vec<Example>> {
        let mismatched = |(example, other): (&Example, &Example)| {
            example.with_completions_of(
                other,
                self.max_length - if self.has_encoder { 0 } else { example.prompt.len() },
            )
        };
        let before = step.last().into_iter().chain(step);
        (self.settings.loss == KtoLoss::Kto).then(|| step.iter().zip(before).map(mismatched).collect())
    }
}

/// The good and the bad answers.
fn count(step: &[Example]) -> [f64; 2] {
    [1.0, -1.0].map(|label| {
        step.iter().flat_map(|example| &example.advantages_or_labels).filter(|&&own| own == label).count()
            as f64
    })
}

/// An estimate of the policy's KL divergence from the reference, which gains and losses are measured from.
fn divergence(inputs: &LossInputs) -> f64 {
    let tokens = inputs.previews.iter().flat_map(|preview| preview.policy.iter().zip(&preview.reference));
    let sum: f64 = tokens.map(|(policy, reference)| f64::from(policy - reference)).sum();
    (sum / count(inputs.step).iter().sum::<f64>()).clamp(0.0, f64::INFINITY)
}

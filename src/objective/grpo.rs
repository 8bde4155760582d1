//! Group relative policy optimisation (Shao et al., 2024), normalised as there, as in Dr. GRPO (Liu et al., 2025)
//! or as in DAPO (Yu et al., 2025).

use tch::{Kind, Tensor};

use super::{LossInputs, Objective};
use crate::data::{Example, HeadOutput};
use crate::error::Result;
use crate::recipe::{Advantage, GenerationSettings, GrpoLoss, GrpoSettings, Recipe, RewardScale};

/// TRL adds it to a standard deviation before dividing by that.
const LEAST_DEVIATION: f64 = 1e-4;

pub(super) struct Grpo {
    settings: GrpoSettings,
    generation: GenerationSettings,
    /// Whether samples have a loss beside that of their advantage.
    needs_every_sample: bool,
}

impl Grpo {
    pub fn new(recipe: &Recipe) -> Self {
        let needs_every_sample = recipe.grpo.beta > 0.0 || recipe.train.router_aux_loss > 0.0;
        Self { settings: recipe.grpo.clone(), generation: recipe.generation.clone(), needs_every_sample }
    }
}

impl Objective for Grpo {
    fn metrics(&self) -> Vec<&'static str> {
        ["clip_ratio/region_mean"].into_iter().chain((self.settings.beta > 0.0).then_some("kl")).collect()
    }

    fn evaluate(&self, inputs: &LossInputs) -> Result<Vec<Tensor>> {
        let GrpoSettings { beta, epsilon, epsilon_high, .. } = self.settings;
        let (policy, logps, advantages_or_labels) =
            (inputs.policy, inputs.policy.tokens(), inputs.advantages_or_labels());
        let advantages = policy.for_each_token(|sequence, _| advantages_or_labels[sequence])?;
        let ratios = (logps - inputs.old_logprobs.unwrap_or(policy).tokens().detach()).exp();
        let free = &ratios * &advantages;
        let clipped = ratios.clamp(1.0 - epsilon, 1.0 + epsilon_high.unwrap_or(epsilon)) * &advantages;
        let mut columns = vec![-free.minimum(&clipped), clipped.lt_tensor(&free).to_kind(Kind::Float)];
        if beta > 0.0 {
            let gap = inputs.reference()?.tokens() - logps;
            // The ratio makes its gradient that of the true divergence.
            let divergence = (gap.expm1() - gap) * ratios;
            columns[0] = &columns[0] + &divergence * beta;
            columns.push(divergence);
        }
        if self.settings.loss == GrpoLoss::Grpo {
            columns[0] =
                &columns[0] / policy.for_each_token(|sequence, _| policy.counts()[sequence] as f32)?;
        }
        columns.iter().map(|column| inputs.by_example(&policy.sums_of(column)?)).collect()
    }

    fn divisors(&self, step: &[Example]) -> Vec<f64> {
        let lengths = || step.iter().flat_map(Example::scored_counts);
        let (samples, tokens) = (lengths().count() as f64, lengths().sum::<usize>() as f64);
        let of_loss = match self.settings.loss {
            GrpoLoss::Grpo => samples,
            GrpoLoss::DrGrpo => samples * self.generation.max_tokens as f64,
            GrpoLoss::Dapo => tokens,
        };
        [of_loss].into_iter().chain(self.metrics().iter().map(|_| tokens)).collect()
    }

    /// A group whose rewards are all equal adds nothing to the loss or its gradient.
    fn select(&self, step: &[Example]) -> Vec<Example> {
        let teaches = |group: &&Example| {
            self.needs_every_sample || group.advantages_or_labels.iter().any(|&merit| merit != 0.0)
        };
        step.iter().filter(teaches).cloned().collect()
    }

    fn head_output(&self) -> HeadOutput {
        match self.generation.temperature {
            1.0 => HeadOutput::LogProbs,
            other => HeadOutput::AtTemperature(other),
        }
    }
}

/// For a step's rewards, which come group after group.
pub(crate) fn advantages(rewards: &[f64], settings: &GrpoSettings) -> Vec<f32> {
    let size = settings.samples as f64;
    let (factor, usual_scale) = match settings.advantage {
        Advantage::Group => (1.0, RewardScale::Group),
        // A reward less the mean of the others is this multiple of it less the mean of all.
        Advantage::LeaveOneOut => (size / (size - 1.0), RewardScale::None),
    };
    let of_step = deviation(rewards);
    let of_group = |group: &[f64]| {
        let scale = match settings.scale_rewards.unwrap_or(usual_scale) {
            RewardScale::Group => deviation(group) + LEAST_DEVIATION,
            RewardScale::Batch => of_step + LEAST_DEVIATION,
            RewardScale::None => 1.0,
        };
        let middle = mean(group);
        group.iter().map(|reward| (factor * (reward - middle) / scale) as f32).collect::<Vec<_>>()
    };
    rewards.chunks(settings.samples).flat_map(of_group).collect()
}

/// Of equal values it is exactly that value.
pub(crate) fn mean(values: &[f64]) -> f64 {
    let first = values.first().copied().unwrap_or_default();
    first + values.iter().map(|value| value - first).sum::<f64>() / values.len() as f64
}

/// The sample standard deviation, and 0 for a single value.
pub(crate) fn deviation(values: &[f64]) -> f64 {
    let middle = mean(values);
    (values.iter().map(|value| (value - middle).powi(2)).sum::<f64>() / (values.len().max(2) - 1) as f64)
        .sqrt()
}

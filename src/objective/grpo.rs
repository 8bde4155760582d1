//! Group relative policy optimisation (Shao et al., 2024), normalised as there, as in Dr. GRPO (Liu et al., 2025)
//! or as in DAPO (Yu et al., 2025).

use tch::{Kind, Tensor};

use super::statistics::{mean, std_dev};
use super::{BatchSource, FrozenRole, LossInputs, Objective, Requirements, RolloutSettings};
use crate::data::{DataKind, Example, HeadOutput};
use crate::error::{Result, bad_input};
use crate::model::ModelSpec;
use crate::recipe::{
    Advantage, GenerationSettings, GrpoLoss, GrpoSettings, ModelRole, Recipe, RewardKind, RewardScale,
};

/// TRL adds this to a standard deviation before it divides by that.
const STD_DEV_EPSILON: f64 = 1e-4;

pub(super) struct Grpo {
    settings: GrpoSettings,
    generation: GenerationSettings,
    /// Whether a completion has a loss even if its advantage is 0.
    needs_every_completion: bool,
}

impl Grpo {
    pub fn new(recipe: &Recipe) -> Self {
        let needs_every_completion = recipe.grpo.beta > 0.0 || recipe.train.router_aux_loss > 0.0;
        Self { settings: recipe.grpo.clone(), generation: recipe.generation.clone(), needs_every_completion }
    }

    fn has_kl_term(&self) -> bool {
        self.settings.beta > 0.0
    }
}

impl Objective for Grpo {
    fn name(&self) -> &'static str {
        "grpo"
    }

    fn description(&self) -> String {
        "group relative policy optimisation".into()
    }

    fn requirements(&self, recipe: &Recipe) -> Requirements {
        let settings = &self.settings;
        let mut frozen_models = Vec::new();
        if self.has_kl_term() {
            frozen_models.push(FrozenRole::reference(recipe));
        }
        if !recipe.reward_model.path.is_empty() {
            frozen_models.push(FrozenRole::reward_model());
        }
        Requirements {
            batches: BatchSource::Rollouts(RolloutSettings {
                completions_per_prompt: settings.samples,
                completions_per_held_out_prompt: settings.eval_samples.unwrap_or(settings.samples),
                updates_per_batch: settings.iterations,
                rewards: settings.rewards.clone(),
                reward_timeout: settings.timeout.0,
            }),
            frozen_models,
            head_output: match self.generation.temperature {
                1.0 => HeadOutput::LogProbs,
                other => HeadOutput::AtTemperature(other),
            },
            repeats_examples: false,
            ..Requirements::new(DataKind::Prompts, &["grpo", "generation"])
        }
    }

    fn check(&self, recipe: &Recipe) -> Result<()> {
        let rewards = &self.settings.rewards;
        if rewards.is_empty() {
            bad_input!("grpo.rewards must name a reward, as in rewards = [{{ kind = \"number\" }}]");
        }
        if rewards.iter().any(|rule| rule.kind == RewardKind::Model) == recipe.reward_model.path.is_empty() {
            bad_input!("reward_model.path and a reward of the kind \"model\" in grpo.rewards go together");
        }
        if self.generation.temperature == 0.0 {
            bad_input!("GRPO needs samples that differ, so generation.temperature must be above 0");
        }
        if self.generation.max_tokens >= recipe.data.max_length {
            bad_input!(
                "data.max_length holds a prompt and a completion, so it must be more than generation.max_tokens"
            );
        }
        Ok(())
    }

    fn metric_names(&self) -> Vec<&'static str> {
        let mut names = vec!["clip_ratio/region_mean"];
        if self.has_kl_term() {
            names.push("kl");
        }
        names
    }

    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<Vec<Tensor>> {
        let GrpoSettings { beta, epsilon, epsilon_high, .. } = self.settings;
        let policy = inputs.policy;
        let logps = policy.tokens();
        let advantages = inputs.advantages_or_labels();
        let advantages = policy.per_token(|sequence, _| advantages[sequence])?;

        let ratios = (logps - inputs.old_logprobs.unwrap_or(policy).tokens().detach()).exp();
        let unclipped = &ratios * &advantages;
        let clipped = ratios.clamp(1.0 - epsilon, 1.0 + epsilon_high.unwrap_or(epsilon)) * &advantages;
        let mut loss = -unclipped.minimum(&clipped);
        let mut metrics = vec![clipped.lt_tensor(&unclipped).to_kind(Kind::Float)];

        if self.has_kl_term() {
            let log_ratio = inputs.logprobs_of(ModelRole::REFERENCE)?.tokens() - logps;
            // The importance ratio makes the estimate's gradient that of the true divergence.
            let kl = (log_ratio.expm1() - log_ratio) * ratios;
            loss = loss.f_add(&(&kl * beta))?;
            metrics.push(kl);
        }
        if self.settings.loss == GrpoLoss::Grpo {
            loss = loss.f_div(&policy.per_token(|sequence, _| policy.counts()[sequence] as f32)?)?;
        }
        let columns = [loss].into_iter().chain(metrics);
        columns.map(|column| inputs.sum_by_example(&policy.sum_by_sequence(&column)?)).collect()
    }

    fn divisors(&self, batch: &[Example]) -> Vec<f64> {
        let lengths = || batch.iter().flat_map(Example::scored_counts);
        let completions = lengths().count() as f64;
        let tokens = lengths().sum::<usize>() as f64;
        let loss_divisor = match self.settings.loss {
            GrpoLoss::Grpo => completions,
            GrpoLoss::DrGrpo => completions * self.generation.max_tokens as f64,
            GrpoLoss::Dapo => tokens,
        };
        [loss_divisor].into_iter().chain(self.metric_names().iter().map(|_| tokens)).collect()
    }

    /// A group whose rewards are all equal adds nothing to the loss or its gradient, so it is left out.
    fn select(&self, batch: &[Example], _: &ModelSpec) -> Vec<Example> {
        let has_loss = |group: &&Example| {
            self.needs_every_completion
                || group.advantages_or_labels.iter().any(|&advantage| advantage != 0.0)
        };
        batch.iter().filter(has_loss).cloned().collect()
    }

    fn advantages(&self, rewards: &[f64]) -> Vec<f32> {
        let size = self.settings.samples as f64;
        let (factor, default_scale) = match self.settings.advantage {
            Advantage::Group => (1.0, RewardScale::Group),
            // A reward minus the mean of the others is this multiple of the reward minus the mean of all.
            Advantage::LeaveOneOut => (size / (size - 1.0), RewardScale::None),
        };
        let batch_std_dev = std_dev(rewards);
        let mut advantages = Vec::new();
        for group in rewards.chunks(self.settings.samples) {
            let scale = match self.settings.scale_rewards.unwrap_or(default_scale) {
                RewardScale::Group => std_dev(group) + STD_DEV_EPSILON,
                RewardScale::Batch => batch_std_dev + STD_DEV_EPSILON,
                RewardScale::None => 1.0,
            };
            let group_mean = mean(group);
            advantages.extend(group.iter().map(|reward| (factor * (reward - group_mean) / scale) as f32));
        }
        advantages
    }
}

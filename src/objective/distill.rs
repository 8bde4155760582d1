//! On-policy distillation (Agarwal et al., 2023): the student samples, and moves towards a teacher at the tokens that it wrote.

use super::{
    BatchSource, FrozenRole, FrozenUse, LossInputs, LossTerms, Metric, Objective, Requirements,
    RolloutSettings,
};
use crate::data::{DataKind, Example};
use crate::error::{Error, Result, bad_input};
use crate::pack::{Divergence, HeadOutput};
use crate::recipe::{DistillLoss, DistillSettings, ModelRole, Recipe};

pub(super) struct Distill {
    settings: DistillSettings,
}

impl Distill {
    pub fn new(recipe: &Recipe) -> Self {
        Self { settings: recipe.distill.clone() }
    }
}

impl Objective for Distill {
    fn name(&self) -> &'static str {
        "distill"
    }

    fn description(&self) -> String {
        "on-policy distillation".into()
    }

    fn requirements(&self, recipe: &Recipe) -> Requirements {
        let DistillSettings { loss, beta, samples } = self.settings;
        let temperature = recipe.generation.temperature;
        let teacher = FrozenRole {
            role: ModelRole::TEACHER,
            settings: |recipe| recipe.teacher.clone(),
            usage: FrozenUse::Teacher { keeps_head: loss == DistillLoss::Jsd },
        };
        Requirements {
            batches: BatchSource::Rollouts(RolloutSettings {
                completions_per_prompt: samples,
                completions_per_held_out_prompt: samples,
                updates_per_batch: 1,
                max_staleness: 0,
                masks_truncated: false,
                corrects_for_sampler: false,
                dynamic_sampling_rounds: None,
                episodes: None,
                rewards: Vec::new(),
            }),
            frozen_models: vec![teacher],
            head_output: match loss {
                DistillLoss::Jsd => HeadOutput::Divergence(Divergence { beta, temperature }),
                DistillLoss::ReverseKl => HeadOutput::AtTemperature(temperature),
            },
            repeats_examples: false,
            ..Requirements::new(DataKind::Prompts, &["distill", "generation"])
        }
    }

    fn check(&self, recipe: &Recipe) -> Result<()> {
        if recipe.teacher.path.is_empty() {
            bad_input!("teacher.path is required: the model to learn from, as a Hub id or a folder");
        }
        if self.settings.loss == DistillLoss::ReverseKl && self.settings.beta != 1.0 {
            bad_input!("distill.beta is for the loss \"jsd\". Remove it, or set distill.loss = \"jsd\"");
        }
        if recipe.generation.temperature == 0.0 {
            bad_input!(
                "distillation divides both models' logits by generation.temperature, so that must be above 0"
            );
        }
        recipe.require_room_for_prompts()
    }

    fn metrics(&self, batch: &[Example]) -> Vec<Metric> {
        vec![Metric::mean("reverse_kl", batch.iter().flat_map(Example::scored_counts).sum())]
    }

    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<LossTerms> {
        let student = inputs.policy;
        let (loss, reverse_kl) = match self.settings.loss {
            DistillLoss::Jsd => {
                let reverse_kl = student
                    .reverse_kl
                    .as_ref()
                    .ok_or_else(|| Error::Failure("the head gave no KL".into()))?;
                (student.tokens().shallow_clone(), reverse_kl.shallow_clone())
            }
            DistillLoss::ReverseKl => {
                let logps = student.tokens();
                let log_ratios = (logps - inputs.logprobs_of(ModelRole::TEACHER)?.tokens()).detach();
                // The log-ratio estimates the KL. Its product with the log-prob's gradient estimates the KL's gradient.
                (&log_ratios * (logps - logps.detach()).exp(), log_ratios)
            }
        };
        let metrics = vec![("reverse_kl", inputs.sum_tokens_by_example(&reverse_kl)?)];
        Ok(LossTerms { loss: inputs.sum_tokens_by_example(&loss)?, metrics })
    }

    fn loss_divisor(&self, batch: &[Example]) -> f64 {
        batch.iter().flat_map(Example::scored_counts).sum::<usize>() as f64
    }
}

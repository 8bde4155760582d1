//! Group relative policy optimisation (Shao et al., 2024), normalised as there, as in Dr. GRPO (Liu et al., 2025)
//! or as in DAPO (Yu et al., 2025). It also has the sequence-level ratios of GSPO (Zheng et al., 2025) and the loss of
//! CISPO (MiniMax, 2025).

use tch::{Kind, Tensor};

use super::statistics::{mean, std_dev};
use super::{
    BatchSource, EpisodeSettings, FrozenRole, LossInputs, LossTerms, Metric, Objective, Reduction,
    Requirements, RolloutSettings,
};
use crate::data::{DataKind, Example};
use crate::error::{Result, bad_input};
use crate::model::ModelSpec;
use crate::old_runs::OldRule;
use crate::pack::HeadOutput;
use crate::recipe::{
    Advantage, GenerationSettings, GrpoLoss, GrpoSettings, ImportanceSamplingLevel, ModelRole, Recipe,
    RewardKind, RewardRule, RewardScale, SamplerCorrection,
};

/// TRL adds this to a standard deviation before it divides by that.
const STD_DEV_EPSILON: f64 = 1e-4;

/// CISPO's cap is on the ratio itself, so `grpo.epsilon` would cap every token. This is TRL's default.
const CISPO_CAP: f64 = 5.0;

/// The largest weight that corrects a token for the sampler. This is TRL's default.
const LARGEST_SAMPLER_WEIGHT: f64 = 3.0;

const LOW_CLIP_MIN: &str = "clip_ratio/low_min";
const HIGH_CLIP_MAX: &str = "clip_ratio/high_max";
const CLIP_MEAN: &str = "clip_ratio/region_mean";
const LOW_CLIP_MEAN: &str = "clip_ratio/low_mean";
const HIGH_CLIP_MEAN: &str = "clip_ratio/high_mean";
const CISPO_CLIP: &str = "cispo_clip_ratio";
const KL: &str = "kl";
/// These two are the gap between the sampler's and the trainer's log-probs of one policy.
const GAP_MEAN: &str = "sampling/sampling_logp_difference/mean";
const GAP_MAX: &str = "sampling/sampling_logp_difference/max";
const SAMPLER_WEIGHT_MEAN: &str = "sampling/importance_sampling_ratio/mean";
const SAMPLER_WEIGHTS_LIMITED: &str = "sampling/frac_modified_importance_sampling_ratio";

pub(super) struct Grpo {
    settings: GrpoSettings,
    generation: GenerationSettings,
    /// Whether a completion has a loss even if its advantage is 0.
    needs_every_completion: bool,
}

impl Grpo {
    pub fn new(recipe: &Recipe) -> Self {
        let needs_every_completion =
            recipe.grpo.beta > 0.0 || recipe.train.router_aux_loss > 0.0 || recipe.train.loss.is_some();
        let mut settings = recipe.grpo.clone();
        if settings.loss == GrpoLoss::Cispo && !recipe.release.keeps(OldRule::CispoCap) {
            settings.epsilon_high.get_or_insert(CISPO_CAP);
        }
        if recipe.release.keeps(OldRule::NoSamplerCorrection) {
            settings.sampler_correction = SamplerCorrection::None;
        }
        Self { settings, generation: recipe.generation.clone(), needs_every_completion }
    }

    fn has_kl_term(&self) -> bool {
        self.settings.beta > 0.0
    }

    fn corrects_for_sampler(&self) -> bool {
        self.settings.sampler_correction != SamplerCorrection::None
    }

    fn has_sequence_ratios(&self) -> bool {
        self.settings.importance_sampling_level == ImportanceSamplingLevel::Sequence
    }

    fn epsilon_high(&self) -> f64 {
        self.settings.epsilon_high.unwrap_or(self.settings.epsilon)
    }

    /// A group whose rewards are all equal adds nothing to the loss or its gradient.
    fn has_loss(&self, group: &Example) -> bool {
        let mut completions = group.completions.iter().zip(group.sampled());
        completions.any(|(tokens, sampled)| {
            !tokens.is_empty() && (self.needs_every_completion || sampled.advantage != 0.0)
        })
    }

    /// Returns each token's loss without the KL term, and the metrics of clipping for each example.
    fn policy_loss(
        &self,
        inputs: &LossInputs,
        log_ratios: &Tensor,
    ) -> Result<(Tensor, Vec<(&'static str, Tensor)>)> {
        let policy = inputs.policy;
        let advantages = inputs.advantages();
        let advantages = policy.per_token(|sequence, _| advantages[sequence])?;
        let lengths = policy.lengths()?;
        let ratios = if self.has_sequence_ratios() {
            // A completion's tokens have one advantage, so each can carry its own part of the shared ratio's gradient.
            let means = policy.sum_by_sequence(log_ratios)? / &lengths;
            (policy.spread_over_tokens(&means)? + (log_ratios - log_ratios.detach())).exp()
        } else {
            log_ratios.exp()
        };
        // With ratios of sequences, the metrics count sequences too.
        let counted = |tokens: &Tensor| {
            inputs.sum_by_example(&if self.has_sequence_ratios() {
                tokens / &lengths
            } else {
                tokens.shallow_clone()
            })
        };
        let clipped_tokens = |is_beyond: Tensor, has_sign: Tensor| {
            policy.sum_by_sequence(&is_beyond.logical_and(&has_sign).to_kind(Kind::Float))
        };

        if self.settings.loss == GrpoLoss::Cispo {
            let capped = clipped_tokens(ratios.gt(self.epsilon_high()), advantages.gt(0.0))?;
            let weights = ratios.clamp_max(self.epsilon_high()).detach();
            return Ok((-weights * advantages * policy.tokens(), vec![(CISPO_CLIP, counted(&capped)?)]));
        }
        let least = 1.0 - self.settings.epsilon;
        let most = 1.0 + self.epsilon_high();
        let low = clipped_tokens(ratios.lt(least), advantages.lt(0.0))?;
        let high = clipped_tokens(ratios.gt(most), advantages.gt(0.0))?;
        let metrics = vec![
            (CLIP_MEAN, counted(&(&low + &high))?),
            (LOW_CLIP_MEAN, counted(&low)?),
            (HIGH_CLIP_MEAN, counted(&high)?),
            (LOW_CLIP_MIN, inputs.reduce_by_example(&(low / &lengths), Tensor::min)?),
            (HIGH_CLIP_MAX, inputs.reduce_by_example(&(high / &lengths), Tensor::max)?),
        ];
        Ok((-(&ratios * &advantages).minimum(&(ratios.clamp(least, most) * &advantages)), metrics))
    }
}

fn scored_tokens<'batch>(groups: impl Iterator<Item = &'batch Example>) -> usize {
    groups.flat_map(Example::scored_counts).sum()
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
                max_staleness: settings.max_staleness,
                masks_truncated: settings.mask_truncated_completions,
                corrects_for_sampler: self.corrects_for_sampler(),
                dynamic_sampling_rounds: settings.dynamic_sampling.then_some(settings.max_sampling_rounds),
                episodes: settings.has_episodes().then(|| EpisodeSettings {
                    tools: settings.tools.clone(),
                    environment: settings.environment.clone(),
                    parallel_tools: settings.parallel_tools,
                    max_turns: settings.max_turns,
                    has_other_rewards: !settings.rewards.is_empty(),
                    timeout: settings.timeout.0,
                }),
                rewards: settings.all_rewards(),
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
        if rewards.is_empty() && self.settings.environment.is_none() {
            bad_input!("grpo.rewards must name a reward, as in rewards = [{{ kind = \"number\" }}]");
        }
        if rewards.iter().any(|rule| rule.kind == RewardKind::Model) == recipe.reward_model.path.is_empty() {
            bad_input!("reward_model.path and a reward of the kind \"model\" in grpo.rewards go together");
        }
        if self.settings.eval_samples == Some(1) && rewards.iter().any(RewardRule::is_pairwise) {
            bad_input!("a judge compares the samples of a prompt, so grpo.eval_samples must be 2 or more");
        }
        if self.generation.temperature == 0.0 {
            bad_input!("GRPO needs samples that differ, so generation.temperature must be above 0");
        }
        recipe.require_room_for_prompts()
    }

    fn metrics(&self, batch: &[Example]) -> Vec<Metric> {
        let tokens = scored_tokens(batch.iter()).max(1);
        let trained_tokens = scored_tokens(batch.iter().filter(|group| self.has_loss(group)));
        let ratios =
            if self.has_sequence_ratios() { batch.iter().map(Example::sequences).sum() } else { tokens };
        let mut metrics = Vec::new();
        if self.settings.loss == GrpoLoss::Cispo {
            metrics.push(Metric::mean(CISPO_CLIP, ratios));
        } else {
            metrics.extend([CLIP_MEAN, LOW_CLIP_MEAN, HIGH_CLIP_MEAN].map(|name| Metric::mean(name, ratios)));
            metrics.push(Metric { name: LOW_CLIP_MIN, reduction: Reduction::Min, divisor: 1.0 });
            metrics.push(Metric { name: HIGH_CLIP_MAX, reduction: Reduction::Max, divisor: 1.0 });
        }
        if self.has_kl_term() {
            metrics.push(Metric::mean(KL, tokens));
        }
        if self.corrects_for_sampler() {
            metrics.extend(
                [SAMPLER_WEIGHT_MEAN, SAMPLER_WEIGHTS_LIMITED].map(|name| Metric::mean(name, trained_tokens)),
            );
        }
        metrics.push(Metric::mean(GAP_MEAN, trained_tokens));
        metrics.push(Metric {
            name: GAP_MAX,
            reduction: Reduction::Max,
            divisor: trained_tokens.min(1) as f64,
        });
        metrics
    }

    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<LossTerms> {
        let policy = inputs.policy;
        let logps = policy.tokens();
        let old_logps = inputs.old_logprobs.unwrap_or(policy).tokens().detach();
        let log_ratios = logps - &old_logps;
        let (mut loss, mut metrics) = self.policy_loss(inputs, &log_ratios)?;

        let gaps = old_logps - inputs.sampled_logprobs()?;
        if self.corrects_for_sampler() {
            // The importance weight turns an expectation under the sampler into one under the trainer (Yao et al., 2025).
            let ratios = gaps.exp();
            let is_limited = ratios.gt(LARGEST_SAMPLER_WEIGHT);
            let weights = match self.settings.sampler_correction {
                SamplerCorrection::Mask => ratios.masked_fill(&is_limited, 0.0),
                _ => ratios.clamp_max(LARGEST_SAMPLER_WEIGHT),
            };
            loss = loss.f_mul(&weights)?;
            metrics.push((SAMPLER_WEIGHT_MEAN, inputs.sum_tokens_by_example(&weights)?));
            metrics.push((
                SAMPLER_WEIGHTS_LIMITED,
                inputs.sum_tokens_by_example(&is_limited.to_kind(Kind::Float))?,
            ));
        }
        if self.has_kl_term() {
            let to_reference = inputs.logprobs_of(ModelRole::REFERENCE)?.tokens() - logps;
            // The importance ratio makes the estimate's gradient that of the true divergence.
            let kl = (to_reference.expm1() - to_reference) * log_ratios.exp();
            loss = loss.f_add(&(&kl * self.settings.beta))?;
            metrics.push((KL, inputs.sum_tokens_by_example(&kl)?));
        }
        if self.settings.loss == GrpoLoss::Grpo {
            loss = loss.f_div(&policy.per_token(|sequence, _| policy.counts()[sequence] as f32)?)?;
        }

        let gaps = policy.by_sequence(&gaps.abs())?;
        metrics.push((GAP_MEAN, inputs.sum_by_example(&gaps.sum_dim_intlist(1, false, None))?));
        metrics.push((GAP_MAX, inputs.reduce_by_example(&gaps.amax(1, false), Tensor::max)?));
        Ok(LossTerms { loss: inputs.sum_tokens_by_example(&loss)?, metrics })
    }

    fn loss_divisor(&self, batch: &[Example]) -> f64 {
        let completions = batch.iter().map(Example::sequences).sum::<usize>() as f64;
        match self.settings.loss {
            GrpoLoss::Grpo => completions,
            GrpoLoss::DrGrpo => completions * self.generation.max_tokens as f64,
            GrpoLoss::Dapo | GrpoLoss::Cispo => scored_tokens(batch.iter()).max(1) as f64,
        }
    }

    /// Leaves out the groups that have no loss, and the completions that are masked.
    fn select(&self, batch: &[Example], _: &ModelSpec) -> Vec<Example> {
        let mut selected: Vec<_> = batch.iter().filter(|group| self.has_loss(group)).cloned().collect();
        for group in &mut selected {
            group.retain_sampled(|_, tokens| !tokens.is_empty());
        }
        selected
    }

    fn warning(&self) -> Option<String> {
        (self.settings.loss == GrpoLoss::Cispo && self.epsilon_high() < 1.0).then(|| {
            format!(
                "with cispo, grpo.epsilon_high is the cap on the importance ratio itself, as in TRL. At {} it scales every \
                 token down; a usual value is 5",
                self.epsilon_high()
            )
        })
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
            // A sample to which no reward applies is neither better nor worse than the others.
            let advantage =
                |reward: &f64| if reward.is_nan() { 0.0 } else { factor * (reward - group_mean) / scale };
            advantages.extend(group.iter().map(|reward| advantage(reward) as f32));
        }
        advantages
    }
}

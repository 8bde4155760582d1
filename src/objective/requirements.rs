//! What an objective needs of the training loop. The loop, the checkpoint and the planner know nothing else of it.

use std::time::Duration;

use crate::data::DataKind;
use crate::engine::Placement;
use crate::model::ModelSpec;
use crate::pack::HeadOutput;
use crate::recipe::{
    GenerationSettings, ModelRole, ModelSettings, ParamGroup, PythonName, Recipe, RewardRule,
};

#[derive(Clone)]
pub(crate) struct Requirements {
    /// The kind of rows that the data files must hold.
    pub data: DataKind,
    pub batches: BatchSource,
    /// The models beside the policy. None of them gets a gradient.
    pub frozen_models: Vec<FrozenRole>,
    /// Whether the policy's head gives one score for each sequence, in place of log-probs.
    pub policy_is_classifier: bool,
    pub head_output: HeadOutput,
    /// Whether dropout applies. It would add noise to a difference between two models' log-probs.
    pub uses_dropout: bool,
    /// Whether frozen models score the same tokens in every epoch, so that their log-probs are worth caching.
    pub repeats_examples: bool,
    pub default_lr: DefaultLr,
    /// Optimizer groups that take precedence over the recipe's.
    pub param_groups: Vec<ParamGroup>,
    /// The objective's own sections of the recipe, whose keys join the run's fingerprint.
    pub sections: &'static [&'static str],
}

/// The learning rate for a recipe that sets none.
#[derive(Clone, Copy)]
pub(crate) struct DefaultLr {
    pub full: f64,
    pub adapter: f64,
}

/// Where the examples of a training step come from.
#[derive(Clone)]
pub(crate) enum BatchSource {
    /// The rows of the data set are the examples.
    Dataset,
    /// The rows are prompts, and the policy samples the completions that it learns from.
    Rollouts(RolloutSettings),
}

#[derive(Clone)]
pub(crate) struct RolloutSettings {
    pub completions_per_prompt: usize,
    pub completions_per_held_out_prompt: usize,
    /// The number of optimizer updates that one batch of rollouts is used for.
    pub updates_per_batch: usize,
    /// The number of steps by which sampling runs ahead of training.
    pub max_staleness: u64,
    /// Whether a completion that was truncated at the limit of tokens reaches the objective without its tokens.
    pub masks_truncated: bool,
    /// Whether the loss corrects for the distribution that was sampled from, and so needs its log-probs and masks.
    pub corrects_for_sampler: bool,
    /// With dynamic sampling, the most rounds in which a step looks for groups whose rewards differ.
    pub dynamic_sampling_rounds: Option<usize>,
    /// The tools and the environment, if a rollout is an episode of several turns.
    pub episodes: Option<EpisodeSettings>,
    /// Without any rewards, an evaluation computes the loss of its samples instead.
    pub rewards: Vec<RewardRule>,
}

impl RolloutSettings {
    /// Returns whether sampling goes on during a step's passes. That gains time only where it waits for a server or for tools.
    /// Ranks that divide the policy's experts cannot do it, since each would start its sampling's collectives at another time.
    pub fn overlaps_training(&self, generation: &GenerationSettings, divides_experts: bool) -> bool {
        self.max_staleness > 0
            && (generation.server.is_some() || (self.episodes.is_some() && !divides_experts))
    }
}

#[derive(Clone)]
pub(crate) struct EpisodeSettings {
    pub tools: Vec<PythonName>,
    /// A class whose `reset` begins each episode, and may supply its prompt.
    pub environment: Option<PythonName>,
    /// Whether each episode runs its tools on a thread of its own.
    pub parallel_tools: bool,
    pub max_turns: Option<usize>,
    /// Whether there is any reward beside the environment's own.
    pub has_other_rewards: bool,
    /// How long the tools may take for one turn.
    pub timeout: Duration,
}

/// A frozen model that an objective needs.
#[derive(Clone, Copy)]
pub(crate) struct FrozenRole {
    pub role: ModelRole,
    /// Finds the model's settings in a recipe. It is a function because the planner tries changed recipes.
    pub settings: fn(&Recipe) -> ModelSettings,
    pub usage: FrozenUse,
}

#[derive(Clone, Copy)]
pub(crate) enum FrozenUse {
    /// The model scores the policy's own tokens, and the loss receives its log-probs.
    LogProbs { cache: bool, sync: Option<PolicySync> },
    /// The model is a teacher, with the policy's vocabulary. The loss receives its log-probs of the policy's tokens, unless it
    /// `keeps_head` gathered, so that the policy's head can compare both over the whole vocabulary.
    Teacher { keeps_head: bool },
    /// The model is a classifier that scores the text of each rollout, through its own tokenizer.
    Rewards,
}

/// Moves a frozen model's weights towards the policy's at intervals, as TR-DPO does.
#[derive(Clone, Copy)]
pub(crate) struct PolicySync {
    pub every_steps: u64,
    /// The policy's share in the mix.
    pub alpha: f64,
}

impl Requirements {
    /// Returns the needs of an objective that trains a language model on a data set, with no other model.
    pub fn new(data: DataKind, sections: &'static [&'static str]) -> Self {
        Self {
            data,
            batches: BatchSource::Dataset,
            frozen_models: Vec::new(),
            policy_is_classifier: false,
            head_output: HeadOutput::LogProbs,
            uses_dropout: false,
            repeats_examples: true,
            default_lr: DefaultLr { full: 1e-6, adapter: 1e-5 },
            param_groups: Vec::new(),
            sections,
        }
    }

    pub fn rollouts(&self) -> Option<&RolloutSettings> {
        match &self.batches {
            BatchSource::Dataset => None,
            BatchSource::Rollouts(settings) => Some(settings),
        }
    }

    pub fn episodes(&self) -> Option<&EpisodeSettings> {
        self.rollouts()?.episodes.as_ref()
    }

    pub fn has(&self, role: ModelRole) -> bool {
        self.frozen_models.iter().any(|model| model.role == role)
    }
}

impl FrozenRole {
    /// Declares the model of the recipe's `[reference]`.
    pub fn reference(recipe: &Recipe) -> Self {
        let reference = &recipe.reference;
        let sync =
            reference.sync_every.map(|every_steps| PolicySync { every_steps, alpha: reference.sync_alpha });
        Self {
            role: ModelRole::REFERENCE,
            settings: Recipe::reference_model,
            usage: FrozenUse::LogProbs { cache: reference.cache, sync },
        }
    }

    /// Declares the model of the recipe's `[reward_model]`.
    pub fn reward_model() -> Self {
        Self {
            role: ModelRole::REWARD_MODEL,
            settings: |recipe| recipe.reward_model.clone(),
            usage: FrozenUse::Rewards,
        }
    }

    pub fn reads_policy_tokens(&self) -> bool {
        matches!(self.usage, FrozenUse::LogProbs { .. } | FrozenUse::Teacher { .. })
    }

    pub fn keeps_head(&self) -> bool {
        matches!(self.usage, FrozenUse::Teacher { keeps_head: true })
    }

    pub fn sync(&self) -> Option<PolicySync> {
        match self.usage {
            FrozenUse::LogProbs { sync, .. } => sync,
            FrozenUse::Teacher { .. } | FrozenUse::Rewards => None,
        }
    }

    pub fn placement(&self, recipe: &Recipe) -> Placement {
        Placement::with_optimizer(&(self.settings)(recipe), recipe)
    }

    /// Returns whether this model and the policy can hold one copy of a frozen base, with different adapters or none.
    pub fn can_share_base(&self, policy: &ModelSpec, has_same_base: bool, recipe: &Recipe) -> bool {
        self.reads_policy_tokens()
            && policy.has_adapter()
            && has_same_base
            && self.placement(recipe) == Placement::with_optimizer(&recipe.model, recipe)
    }
}

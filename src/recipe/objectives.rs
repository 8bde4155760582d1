//! The sections of the objectives, and of the sampling that some of them do.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::section::{Effect, Section, section};
use super::values::flexible::{OneOrMore, Span};
use super::values::python_name::PythonName;
use super::values::words::{word_for, words};

/// A loss over a pair of completions, by TRL's name.
// The names are registered in objective/preference/losses, which also checks them and adds them to the schema.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub(crate) struct DpoLoss(String);

words!(pub(crate) KtoLoss { Kto, ApoZeroUnpaired });
words!(pub(crate) GrpoLoss { Grpo, DrGrpo, Dapo, Cispo });
words!(pub(crate) ImportanceSamplingLevel { Token, Sequence });
words!(pub(crate) DistillLoss { Jsd, ReverseKl });
words!(pub(crate) Advantage { Group, LeaveOneOut });
words!(pub(crate) RewardScale { Group, Batch, None });
words!(pub(crate) RewardKind { Exact, Number, Regex, Length, Overlong, Model, Program, Python });

section!(DpoSettings {
    /// How strongly the policy is held to the reference.
    beta: f64 = 0.1 => Result,
    /// The loss, or a list of losses to add up.
    loss: OneOrMore<DpoLoss> = OneOrMore(vec![DpoLoss("sigmoid".into())]) => Result,
    /// The weight of each of dpo.loss. Each is 1 by default.
    loss_weights: Option<Vec<f64>> = None => Result,
    /// The share of pairs that are taken to be labelled the wrong way round.
    label_smoothing: f64 = 0.0 => Result,
    /// The weight of the tokens by which one completion is longer than the other (LD-DPO).
    ld_alpha: Option<f64> = None => Result,
    /// Whether to weigh each pair by how likely the policy is to write it (WPO).
    use_weighting: bool = false => Result,
    /// The temperature of the discopop loss.
    discopop_tau: f64 = 0.05 => Result,
    /// The margin that the simpo loss asks for.
    simpo_gamma: f64 = 0.5 => Result,
});

impl DpoSettings {
    /// Yields the name and the weight of each loss.
    pub fn weighted_losses(&self) -> impl Iterator<Item = (&str, f64)> {
        let weights = self.loss_weights.iter().flatten().copied().chain(std::iter::repeat(1.0));
        self.loss.0.iter().map(|loss| loss.0.as_str()).zip(weights)
    }
}

/// This section has no keys, and says that the recipe is for `zrl sft`.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SftSettings {}

impl Section for SftSettings {
    const EFFECTS: &[(&str, Effect)] = &[];
}

section!(KtoSettings {
    /// How strongly the policy is held to the reference.
    beta: f64 = 0.1 => Result,
    /// The loss. apo_zero_unpaired does without the estimate of the KL divergence.
    loss: KtoLoss = KtoLoss::Kto => Result,
    /// The weight of the rows that are labelled good.
    desirable_weight: f64 = 1.0 => Result,
    /// The weight of the rows that are labelled bad.
    undesirable_weight: f64 = 1.0 => Result,
});

section!(RewardSettings {
    /// The head's learning rate, if it is not optimizer.lr.
    head_lr: Option<f64> = None => Result,
    /// The weight of a term that keeps scores around 0.
    center: f64 = 0.0 => Result,
});

section!(GrpoSettings {
    /// The number of completions that are sampled for each prompt.
    samples: usize = 8 => Result,
    /// The number of completions for each held-out prompt. The default is grpo.samples.
    eval_samples: Option<usize> = None => Result,
    /// The loss. grpo divides the sum over tokens by each completion's length, dr_grpo by generation.max_tokens, and dapo by
    /// the mean length. cispo divides as dapo does, and caps a token's importance ratio where the others clip its loss.
    loss: GrpoLoss = GrpoLoss::Dapo => Result,
    /// Whether each token has its own importance ratio, or all of a completion's have their geometric mean (GSPO).
    importance_sampling_level: ImportanceSamplingLevel = ImportanceSamplingLevel::Token => Result,
    /// Whether completions that reach generation.max_tokens are left out of the loss. Their rewards still count.
    mask_truncated_completions: bool = false => Result,
    /// Whether a prompt whose samples all get one reward is replaced by another, as in DAPO.
    dynamic_sampling: bool = false => Result,
    /// The most rounds of sampling in a step, with grpo.dynamic_sampling.
    max_sampling_rounds: usize = 4 => Result,
    /// A sample is compared with the mean of its group, or with that of the others in it.
    advantage: Advantage = Advantage::Group => Result,
    /// Whose standard deviation advantages are divided by. If unset: group, or none for leave_one_out.
    scale_rewards: Option<RewardScale> = None => Result,
    /// The weight of the KL term. With 0, no reference is loaded.
    beta: f64 = 0.0 => Result,
    /// The number of optimizer updates that are made from each step's samples.
    iterations: usize = 1 => Result,
    /// How far a token's probability may move within a step before it is clipped.
    epsilon: f64 = 0.2 => Result,
    /// The clipping range for a probability that rises, which is grpo.epsilon by default. For cispo it is the cap on the
    /// ratio, which is 5 by default.
    epsilon_high: Option<f64> = None => Result,
    /// The reward functions. A sample's reward is their weighted sum.
    rewards: Vec<RewardRule> = Vec::new() => Result,
    /// Python functions that the model may call, as "tools.py:search".
    tools: Vec<PythonName> = Vec::new() => Result,
    /// A Python class with `reset`, as "env.py:Calculator". Each episode has an instance, whose public methods are tools.
    environment: Option<PythonName> = None => Result,
    /// Whether each episode runs its tools on a thread of its own. If not, they take turns on Python's main thread.
    parallel_tools: bool = true => Execution,
    /// The most turns that the model has in an episode. generation.max_tokens limits the episode as a whole.
    max_turns: Option<usize> = None => Result,
    /// How long the rewards may take for one batch, and the tools for one turn.
    timeout: Span = Span(Duration::from_secs(60)) => Execution,
});

impl GrpoSettings {
    pub fn has_episodes(&self) -> bool {
        !self.tools.is_empty() || self.environment.is_some()
    }

    /// Returns `rewards`, and then the environment's own reward, which is of the kind python and has no function.
    pub fn all_rewards(&self) -> Vec<RewardRule> {
        let own = |class: &PythonName| RewardRule {
            name: Some(class.name().into()),
            ..RewardRule::of_kind(RewardKind::Python)
        };
        self.rewards.iter().cloned().chain(self.environment.as_ref().map(own)).collect()
    }
}

section!(DistillSettings {
    /// The loss: the generalised JSD over the whole vocabulary, or the reverse KL as the sampled tokens estimate it.
    loss: DistillLoss = DistillLoss::Jsd => Result,
    /// The teacher's share in the JSD's mixture. 0 gives the forward KL, and 1 the reverse KL.
    beta: f64 = 1.0 => Result,
    /// The number of completions that the student samples for each prompt.
    samples: usize = 1 => Result,
});

/// One part of a sample's reward.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RewardRule {
    pub kind: RewardKind,
    /// The weight of this reward in the sum. The default is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// The reward's name in the logs. The default is its function's name, or else its kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The column with the reference answer, for exact and number. The default is "answer".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// The regular expression that regex must find, or that picks out the final answer for exact and number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// The largest difference that number accepts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tolerance: Option<f64>,
    /// The number of tokens that length rewards most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<usize>,
    /// For overlong, the number of tokens before generation.max_tokens over which the reward falls from 0 to -1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub soft_punish_cache: Option<usize>,
    /// The program to run and its arguments, for the kind program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// The function, for the kind python, as "rewards.py:accuracy" or "package.module:accuracy".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<PythonName>,
}

impl RewardRule {
    /// Returns a rule with no settings of its own.
    pub fn of_kind(kind: RewardKind) -> Self {
        Self {
            kind,
            weight: None,
            name: None,
            column: None,
            pattern: None,
            tolerance: None,
            target: None,
            soft_punish_cache: None,
            command: None,
            function: None,
        }
    }

    pub fn name(&self) -> String {
        let of_function = self.function.as_ref().map(|function| function.name().into());
        self.name.clone().or(of_function).unwrap_or_else(|| word_for(self.kind))
    }
}

section!(GenerationSettings {
    /// The most tokens in a completion.
    max_tokens: usize = 512 => Result,
    /// The sampling temperature. 0 always takes the likeliest token.
    temperature: f64 = 1.0 => Result,
    /// Only the likeliest tokens that make up this much probability are sampled.
    top_p: f64 = 1.0 => Result,
    /// Only this many of the likeliest tokens are sampled. 0 sets no limit.
    top_k: usize = 0 => Result,
    /// Only tokens with at least this share of the likeliest token's probability are sampled.
    min_p: f64 = 0.0 => Result,
    /// Above 1, this makes the tokens of the prompt and of the completion so far less likely.
    repetition_penalty: f64 = 1.0 => Result,
    /// Tokens that end a completion, beside the model's own. An entry that is not one token is a stop string.
    stop: Vec<String> = Vec::new() => Result,
    /// Texts that end a completion, however they are split into tokens.
    stop_strings: Vec<String> = Vec::new() => Result,
    /// The number of completions that a rank generates at once.
    batch_size: usize = 64 => Execution,
});

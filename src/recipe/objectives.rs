//! The sections of the objectives, and of the sampling that some of them do.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::section::{Effect, Section, section};
use super::values::{OneOrMore, Span};
use super::words::words;

words!(
    /// A loss over a pair of answers, by TRL's name.
    pub(crate) DpoLoss {
        Sigmoid, Hinge, Ipo, ExoPair, NcaPair, Robust, BcoPair, SppoHard, Aot, AotUnpaired, ApoZero, ApoDown,
        Discopop, Sft, SigmoidNorm, Udpo, Simpo, Orpo,
    }
);
words!(pub(crate) KtoLoss { Kto, ApoZeroUnpaired });
words!(pub(crate) GrpoLoss { Grpo, DrGrpo, Dapo });
words!(pub(crate) Advantage { Group, LeaveOneOut });
words!(pub(crate) RewardScale { Group, Batch, None });
words!(pub(crate) RewardKind { Exact, Number, Regex, Length, Model, Program });

section!(DpoSettings {
    /// How strongly the policy is held to the reference.
    beta: f64 = 0.1 => Result,
    /// A loss, or a list of them to add up.
    loss: OneOrMore<DpoLoss> = OneOrMore(vec![DpoLoss::Sigmoid]) => Result,
    /// One for each loss. Each is 1 if unset.
    loss_weights: Option<Vec<f64>> = None => Result,
    /// The share of pairs that are taken to be labelled the wrong way round.
    label_smoothing: f64 = 0.0 => Result,
    /// The weight of the tokens by which one answer is longer than the other.
    ld_alpha: Option<f64> = None => Result,
    /// Weigh each pair by how likely the policy is to write it (WPO).
    use_weighting: bool = false => Result,
    /// The temperature of the discopop loss.
    discopop_tau: f64 = 0.05 => Result,
    /// The margin that the simpo loss asks for.
    simpo_gamma: f64 = 0.5 => Result,
});

impl DpoSettings {
    pub fn has(&self, losses: &[DpoLoss]) -> bool {
        self.loss.0.iter().any(|loss| losses.contains(loss))
    }

    pub fn needs_reference(&self) -> bool {
        !self.has(&[DpoLoss::Simpo, DpoLoss::Orpo])
    }

    pub fn weighted_losses(&self) -> impl Iterator<Item = (DpoLoss, f64)> {
        let weights = self.loss_weights.iter().flatten().copied().chain(std::iter::repeat(1.0));
        self.loss.0.iter().copied().zip(weights)
    }
}

/// It has no keys, and says that the recipe is for `zrl sft`.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SftSettings {}

impl Section for SftSettings {
    const EFFECTS: &[(&str, Effect)] = &[];
}

section!(KtoSettings {
    /// How strongly the policy is held to the reference.
    beta: f64 = 0.1 => Result,
    /// apo_zero_unpaired does without the estimate of the KL divergence.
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
    /// Answers that are sampled for each prompt.
    samples: usize = 8 => Result,
    /// The same for a held-out prompt, if it differs.
    eval_samples: Option<usize> = None => Result,
    /// What the sum over tokens is divided by: each answer's length, generation.max_tokens, or the mean length.
    loss: GrpoLoss = GrpoLoss::Dapo => Result,
    /// A sample is compared with the mean of its group, or with that of the others in it.
    advantage: Advantage = Advantage::Group => Result,
    /// Whose standard deviation advantages are divided by. If unset: group, or none for leave_one_out.
    scale_rewards: Option<RewardScale> = None => Result,
    /// The weight of the KL term. With 0, no reference is loaded.
    beta: f64 = 0.0 => Result,
    /// Updates from each step's samples.
    iterations: usize = 1 => Result,
    /// How far a token's probability may move within a step before it is clipped.
    epsilon: f64 = 0.2 => Result,
    /// The same upwards, if it differs.
    epsilon_high: Option<f64> = None => Result,
    /// They are summed by weight.
    rewards: Vec<RewardRule> = Vec::new() => Result,
    /// How long a reward program may take for one batch.
    timeout: Span = Span(Duration::from_secs(60)) => Execution,
});

/// One part of a sample's reward.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RewardRule {
    pub kind: RewardKind,
    /// 1 if unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// For the logs. Its kind if unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// For exact and number: the column with the right answer. "answer" if unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// For regex: what must be found. For exact and number: where in a sample its answer stands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// For number: how far off it may be.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tolerance: Option<f64>,
    /// For length: the best number of tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<usize>,
    /// For program: the program and its arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
}

impl RewardRule {
    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| super::word_for(self.kind))
    }
}

section!(GenerationSettings {
    /// The most tokens in an answer.
    max_tokens: usize = 512 => Result,
    /// 0 always takes the likeliest token.
    temperature: f64 = 1.0 => Result,
    /// Only the likeliest tokens that make up this much probability are sampled.
    top_p: f64 = 1.0 => Result,
    /// Tokens that end an answer, beside the model's own.
    stop: Vec<String> = Vec::new() => Result,
    /// Answers that a rank writes at once.
    batch_size: usize = 64 => Execution,
});

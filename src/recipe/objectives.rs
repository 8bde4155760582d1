//! The sections of the objectives, and of the sampling that some of them do.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::section::{Effect, Section, section};
use super::values::flexible::Auto;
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
words!(pub(crate) SamplerCorrection { Truncate, Mask, None });
words!(pub(crate) DistillLoss { Jsd, ReverseKl });
words!(pub(crate) Advantage { Group, LeaveOneOut });
words!(pub(crate) RewardScale { Group, Batch, None });
words!(pub(crate) RewardKind { Exact, Number, Regex, Length, Overlong, Model, Program, Python, Judge });

section!(DpoSettings {
    /// How strongly the policy is held to the reference, as in DPO (Rafailov et al., 2023). Usual values are 0.01 to
    /// 0.5. SimPO needs a larger one, such as 2.
    beta: f64 = 0.1 => Result,
    /// The loss, under its name in TRL's `loss_type`, or a list of losses to add up. `simpo` and `orpo` load no
    /// reference.
    loss: OneOrMore<DpoLoss> = OneOrMore(vec![DpoLoss("sigmoid".into())]) => Result,
    /// The weight of each of `dpo.loss`, in the same order. Each is 1 by default.
    loss_weights: Option<Vec<f64>> = None => Result,
    /// The share of pairs that are taken to be labelled the wrong way round, below 0.5. As in TRL, only some losses
    /// read it, such as `robust`, and `sigmoid` does not.
    label_smoothing: f64 = 0.0 => Result,
    /// The weight, from 0 to 1, of the tokens by which one completion is longer than the other, as in LD-DPO (Liu et
    /// al., 2024). A lower value counters a taste for long answers.
    ld_alpha: Option<f64> = None => Result,
    /// Whether each pair is weighted by how likely the policy is to write it, as in WPO (Zhou et al., 2024).
    use_weighting: bool = false => Result,
    /// The temperature at which the `discopop` loss blends its logistic and its exponential term. No other loss reads
    /// it.
    discopop_tau: f64 = 0.05 => Result,
    /// The margin that the `simpo` loss asks for between the two completions' rewards. No other loss reads it.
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
    /// How strongly the policy is held to the reference, as in KTO (Ethayarajh et al., 2024).
    beta: f64 = 0.1 => Result,
    /// The loss. `kto` estimates the KL divergence from the step's other rows, and so needs a `train.batch_size` of 2
    /// or more. `apo_zero_unpaired` does without.
    loss: KtoLoss = KtoLoss::Kto => Result,
    /// The weight of the rows that are labelled good. Raise it if they are much rarer than the bad ones.
    desirable_weight: f64 = 1.0 => Result,
    /// The weight of the rows that are labelled bad. Raise it if they are much rarer than the good ones.
    undesirable_weight: f64 = 1.0 => Result,
});

section!(RewardSettings {
    /// The learning rate of the score head, which starts untrained and may need a higher one. The default is
    /// `optimizer.lr`.
    head_lr: Option<f64> = None => Result,
    /// The weight of a term that keeps scores around 0 (Eisenstein et al., 2023). It is TRL's
    /// `center_rewards_coefficient`, and a usual value is 0.01.
    center: f64 = 0.0 => Result,
});

section!(GrpoSettings {
    /// The number of completions that are sampled for each prompt, and compared with each other (Shao et al., 2024). It
    /// is TRL's `num_generations`.
    samples: usize = 8 => Result,
    /// The number of completions for each held-out prompt. The default is `grpo.samples`, and fewer make an evaluation
    /// quicker.
    eval_samples: Option<usize> = None => Result,
    /// How the sum of the tokens' losses is normalised, as by TRL's `loss_type`. `grpo` divides by each completion's
    /// length, `dr_grpo` by `generation.max_tokens`, and `dapo` by the mean length. `cispo` divides as `dapo` does, and
    /// caps a token's importance ratio where the others clip its loss.
    loss: GrpoLoss = GrpoLoss::Dapo => Result,
    /// Whether each token has its own importance ratio, or all of a completion's tokens have their geometric mean, as
    /// in GSPO (Zheng et al., 2025).
    importance_sampling_level: ImportanceSamplingLevel = ImportanceSamplingLevel::Token => Result,
    /// How the loss corrects for a sampler whose probabilities differ from the trainer's. Each token is weighted by the
    /// trainer's probability over the sampler's. A weight above 3 becomes 3 with `truncate`, and 0 with `mask`, as in TRL's
    /// `token_truncate` and `token_mask`. Under top-k, top-p or min-p, both also normalise the trainer's log-probs over the
    /// tokens that could be sampled. `none` is TRL's loss without vLLM.
    sampler_correction: SamplerCorrection = SamplerCorrection::Truncate => Result,
    /// The number of steps by which sampling runs ahead of training. With 1, a step trains on completions from the weights before
    /// the last update, while a server or the tools work on the next step's. `grpo.sampler_correction` corrects for the lag.
    max_staleness: u64 = 0 => Result,
    /// Whether completions that reach `generation.max_tokens` are left out of the loss, as in DAPO (Yu et al., 2025).
    /// Their rewards still count in their group.
    mask_truncated_completions: bool = false => Result,
    /// Whether a prompt whose samples all get the same reward is replaced by another, as in DAPO. Such a group has no
    /// gradient, and replacing it costs more sampling.
    dynamic_sampling: bool = false => Result,
    /// The most rounds of sampling in a step, with `grpo.dynamic_sampling`. After those, the step trains on the groups
    /// that it has found.
    max_sampling_rounds: usize = 4 => Result,
    /// What a sample's reward is compared with: the mean of its `group`, or with `leave_one_out` that of the others in
    /// it, as in RLOO (Ahmadian et al., 2024).
    advantage: Advantage = Advantage::Group => Result,
    /// Whose standard deviation advantages are divided by: the `group`'s, the `batch`'s, or `none`. The default is
    /// `group`, and `none` with `leave_one_out`.
    scale_rewards: Option<RewardScale> = None => Result,
    /// The weight of the KL term, which holds the policy to the reference. With 0, no reference is loaded.
    beta: f64 = 0.0 => Result,
    /// The number of optimizer updates that are made from each step's samples, which is TRL's `num_iterations`.
    /// Clipping matters only from the second one on.
    iterations: usize = 1 => Result,
    /// How far a token's importance ratio may move from 1 before its loss is clipped, as in PPO.
    epsilon: f64 = 0.2 => Result,
    /// The same limit for a ratio that rises, which is `grpo.epsilon` by default. DAPO uses 0.28. For `cispo` it is the
    /// cap on the ratio itself, which is 5 by default.
    epsilon_high: Option<f64> = None => Result,
    /// The rewards, as in `[{ kind = "number" }, { kind = "python", function = "rewards.py:style", weight = 0.5 }]`. A
    /// sample's reward is their weighted sum.
    rewards: Vec<RewardRule> = Vec::new() => Result,
    /// Python functions that the model may call, as `"tools.py:search"`. Their type hints and docstrings become the
    /// schemas that the chat template prints. The tools' output is not trained on.
    tools: Vec<PythonName> = Vec::new() => Result,
    /// A Python class with a `reset` method, as `"env.py:Calculator"`. Each episode has an instance, whose public
    /// methods are tools. It may supply the prompt and a reward.
    environment: Option<PythonName> = None => Result,
    /// Whether each episode runs its tools on a thread of its own. Set it to false for tools that are not thread-safe,
    /// which then take turns on Python's main thread.
    parallel_tools: bool = true => Execution,
    /// The most turns that the model has in an episode. `generation.max_tokens` limits the episode as a whole, with the
    /// tools' output.
    max_turns: Option<usize> = None => Result,
    /// How long the rewards may take for one batch, a judge for one request, and the tools for one turn. A reward that is late saves and stops
    /// the run, and a late tool call counts as failed.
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
    /// The loss on the student's own samples (Agarwal et al., 2023). `jsd` is the generalised Jensen-Shannon divergence
    /// over the whole vocabulary. `reverse_kl` estimates that divergence from the sampled tokens alone, and needs less
    /// memory.
    loss: DistillLoss = DistillLoss::Jsd => Result,
    /// The teacher's share in the mixture of `jsd`. 0 gives the forward KL, and 1 the reverse KL.
    beta: f64 = 1.0 => Result,
    /// The number of completions that the student samples for each prompt.
    samples: usize = 1 => Result,
});

/// One part of a sample's reward.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RewardRule {
    /// The kind of grader: a built-in rule, the reward model, a program, a Python function, or a judge, which is a language
    /// model behind an OpenAI-style endpoint.
    pub kind: RewardKind,
    /// The weight of this reward in the sum. The default is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// The reward's name in the logs. The default is its function's name, or else its kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The column with the reference answer, for `exact` and `number`. The default is `"answer"`. A judge with a column
    /// compares each completion with that answer, and not with other completions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// The regular expression that `regex` must find, or that picks out the final answer for `exact` and `number`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// The largest difference from the reference answer that `number` accepts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tolerance: Option<f64>,
    /// The number of tokens that `length` rewards most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<usize>,
    /// For `overlong`, the number of tokens before `generation.max_tokens` over which the reward falls from 0 to -1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub soft_punish_cache: Option<usize>,
    /// The program to run and its arguments, for the kind `program`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// The function, for the kind `python`, as `"rewards.py:accuracy"` or `"package.module:accuracy"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<PythonName>,
    /// The judge's endpoint, such as `"http://localhost:8000/v1"`. The variable `ZRL_JUDGE_API_KEY` holds its key, if it has one. A
    /// stopped run may resume with another URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The name of the judge's model at that endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The text that tells the judge what makes one answer better than another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rubric: Option<String>,
    /// The number of other completions of its prompt that the judge compares each completion with. It must be even. The default is
    /// 4, and each opponent costs one request for each completion.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opponents: Option<usize>,
    /// The most requests to the judge that are open at once. The default is 16.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<usize>,
    /// Further fields of each request to the judge, as in `{ temperature = 1, max_tokens = 2048 }`. The temperature is otherwise 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub options: Option<serde_json::Map<String, serde_json::Value>>,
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
            url: None,
            model: None,
            rubric: None,
            opponents: None,
            concurrency: None,
            options: None,
        }
    }

    /// Returns whether this is a judge that compares completions with each other, and so cannot grade one alone.
    pub fn is_pairwise(&self) -> bool {
        self.kind == RewardKind::Judge && self.column.is_none()
    }

    pub fn name(&self) -> String {
        let of_function = self.function.as_ref().map(|function| function.name().into());
        self.name.clone().or(of_function).unwrap_or_else(|| word_for(self.kind))
    }
}

section!(GenerationSettings {
    /// The most tokens in a sampled completion, which is TRL's `max_completion_length`.
    max_tokens: usize = 512 => Result,
    /// The number that logits are divided by before sampling. 0 always takes the likeliest token, which GRPO and
    /// distillation refuse.
    temperature: f64 = 1.0 => Result,
    /// Only the likeliest tokens that make up this much probability are sampled. 1 sets no limit.
    top_p: f64 = 1.0 => Result,
    /// Only this many of the likeliest tokens are sampled. 0 sets no limit, except that GRPO takes 512 if `top_p` or `min_p`
    /// is set, since `grpo.sampler_correction` stores the tokens that could be sampled.
    top_k: usize = 0 => Result,
    /// Only tokens with at least this share of the likeliest token's probability are sampled.
    min_p: f64 = 0.0 => Result,
    /// Above 1, this makes the tokens of the prompt and of the completion so far less likely.
    repetition_penalty: f64 = 1.0 => Result,
    /// Tokens that end a completion, beside the model's own and the chat template's. An entry that is not one token is
    /// a stop string.
    stop: Vec<String> = Vec::new() => Result,
    /// Texts that end a completion, however they are split into tokens.
    stop_strings: Vec<String> = Vec::new() => Result,
    /// The most completions that a rank generates at once. `"auto"` is 256 on a GPU and 64 on a CPU. Fewer run while the KV
    /// cache, which takes the memory that is free, has no room for them.
    batch_size: Auto<usize> = Auto(None) => Execution,
    /// The URL of a vLLM server or of `zrl serve`, such as `"http://localhost:8000"`, that samples for GRPO or distillation in place of the ranks.
    /// It gets the new weights through `output.dir` after each update, and each rank keeps `generation.batch_size` requests
    /// open. The variable `VLLM_API_KEY` holds its key, if it has one.
    server: Option<String> = None => Execution,
});

impl GenerationSettings {
    pub fn batch_size_on(&self, is_gpu: bool) -> usize {
        // A GPU decodes many sequences in little more time than a few.
        self.batch_size.0.unwrap_or(if is_gpu { 256 } else { 64 })
    }
}

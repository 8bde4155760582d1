//! The sections that every objective shares, with each key's default.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::section::{Effect, Section, section};
use super::values::*;
use super::words::*;
use super::{Keys, Patterns, dotted};

pub(crate) const PERSIST_BELOW: usize = 100_000;

section!(ModelSettings {
    /// A Hub id or a folder.
    path: String = String::new() => Path,
    /// A branch, tag or commit on the Hub.
    revision: Option<String> = None => Model,
    /// Where the tokenizer is, if not at path.
    tokenizer: Option<String> = None => Path,
    /// A PEFT adapter to start from.
    adapter: Option<String> = None => Path,
    /// Random weights need only config.json.
    init: Init = Init::Pretrained => Result,
    /// nf4 stores the frozen linear layers in four bits.
    quantize: Quantize = Quantize::None => Result,
    /// How it is spread over the ranks.
    sharding: Sharding = Sharding::Full => Execution,
    /// Where its shards are kept.
    offload: Offload = Offload::None => Execution,
    /// Parameters of at most this many elements stay gathered.
    persist_below: usize = PERSIST_BELOW => Execution,
    /// So do whole units, up to this size.
    persist_budget: Bytes = Bytes(0) => Execution,
});

section!(ReferenceSettings {
    path: Option<String> = None => Path,
    revision: Option<String> = None => Model,
    tokenizer: Option<String> = None => Path,
    /// Empty for none, where the policy has one.
    adapter: Option<String> = None => Path,
    init: Option<Init> = None => Model,
    quantize: Option<Quantize> = None => Model,
    sharding: Option<Sharding> = None => Execution,
    offload: Option<Offload> = None => Execution,
    persist_below: Option<usize> = None => Execution,
    persist_budget: Option<Bytes> = None => Execution,
    /// Keep its log-probs for later epochs and runs.
    cache: bool = true => Execution,
    /// After each so many steps, it moves towards the policy (TR-DPO).
    sync_every: Option<u64> = None => Result,
    /// The policy's share in that mix.
    sync_alpha: f64 = 0.6 => Result,
});

// What is unset comes from `model.adapter`, or else has its usual value.
section!(LoraSettings {
    /// 16 if unset.
    rank: Option<usize> = None => Model,
    /// 32 if unset.
    alpha: Option<f64> = None => Model,
    /// Only `zrl sft` applies it.
    dropout: Option<f64> = None => Model,
    /// Patterns of linear layers, or "all-linear".
    targets: Option<Patterns> = None => Model,
    /// Scale by alpha / sqrt(rank), and not by alpha / rank.
    rslora: Option<bool> = None => Model,
});

impl LoraSettings {
    pub const RANK: usize = 16;
    pub const ALPHA: f64 = 32.0;
    pub const ALL_LINEAR: &str = "all-linear";

    /// With the usual value for each that is unset.
    pub fn resolved(&self) -> Keys {
        dotted(json!({ "lora": {
            "rank": self.rank.unwrap_or(Self::RANK),
            "alpha": self.alpha.unwrap_or(Self::ALPHA),
            "dropout": self.dropout.unwrap_or_default(),
            "targets": self.targets.as_ref().map_or(json!(Self::ALL_LINEAR), |targets| json!(targets)),
            "rslora": self.rslora.unwrap_or_default(),
        }}))
    }
}

section!(DataSettings {
    /// Files, globs or Hub addresses.
    train: Files = Files::default() => Path,
    /// The same, or a fraction of train to hold out.
    eval: Option<HeldOut> = None => Result,
    /// "auto", "chat", "none" or a .jinja file.
    template: String = "auto".into() => Path,
    /// The source's and the target's keys in a `translation` column.
    languages: Option<[String; 2]> = None => Result,
    /// Put before every prompt that is plain text.
    source_prefix: String = String::new() => Result,
    /// Tokens in the prompt and one answer.
    max_length: usize = 1024 => Result,
    /// What becomes of a longer row.
    overlong: Overlong = Overlong::Cut => Result,
    /// Tokens of a prompt that cutting leaves. The default is a quarter of `max_length`.
    min_prompt_length: Option<usize> = None => Result,
    /// Leave out malformed rows, which are otherwise an error.
    skip_bad_rows: bool = false => Result,
    /// Take the rows in a new order in each epoch.
    shuffle: bool = true => Result,
    /// Which column plays which part, where its name does not say.
    columns: Columns = Columns::default() => Result,
});

section!(Columns {
    prompt: Option<String> = None => Result,
    chosen: Option<String> = None => Result,
    rejected: Option<String> = None => Result,
    completion: Option<String> = None => Result,
    messages: Option<String> = None => Result,
    text: Option<String> = None => Result,
    system: Option<String> = None => Result,
    input: Option<String> = None => Result,
    tools: Option<String> = None => Result,
    label: Option<String> = None => Result,
});

section!(TrainSettings {
    /// Rows in a step, over all ranks.
    batch_size: usize = 8 => Result,
    /// Tokens in a pack. A larger row gets its own.
    micro_tokens: Auto<usize> = Auto(None) => Execution,
    /// It may be a fraction.
    epochs: f64 = 1.0 => Result,
    /// It replaces epochs.
    max_steps: Option<u64> = None => Result,
    /// What to compute on.
    device: DeviceChoice = DeviceChoice::Auto => Execution,
    /// What to compute in.
    precision: Precision = Precision::Auto => Result,
    /// Compute activations again for the backward pass, in place of keeping them.
    recompute: Auto<bool> = Auto(None) => Execution,
    /// What a rank may use of its device, if that is not all that it has.
    memory: Option<Bytes> = None => Execution,
    /// Where a recomputed stage's inputs wait.
    offload_activations: Offload = Offload::None => Execution,
    /// Patterns of parameters that are not trained.
    freeze: Patterns = Patterns::default() => Result,
    /// Everything before this many last layers is frozen.
    last_layers: Option<usize> = None => Result,
    /// false turns off the model's and the adapter's. Only `zrl sft` has any.
    dropout: bool = true => Result,
    /// The weight of the balancing loss of a mixture of experts.
    router_aux_loss: f64 = 0.0 => Result,
    /// Say at the end where the steps' time went.
    profile: bool = false => Execution,
    /// A file for a Chrome trace of rank 0's operators and GPU kernels in the last step.
    trace: Option<PathBuf> = None => Path,
    /// Of the order, the held-out rows, new weights, dropout and samples.
    seed: u64 = 42 => Result,
    /// In steps. With data.eval, a run always ends with an evaluation.
    eval_every: Option<u64> = None => Execution,
    /// How often a checkpoint is saved.
    save_every: SaveEvery = SaveEvery::Time(Span(Duration::from_secs(30 * 60))) => Execution,
    /// The checkpoints that are kept.
    keep_last: usize = 2 => Execution,
    /// The held-out metric by which one more checkpoint is kept.
    keep_best: Option<String> = None => Execution,
    /// Save and stop before this much time has passed.
    max_time: Option<Span> = None => Execution,
    /// How long a rank waits for a silent one.
    timeout: Span = Span(Duration::from_secs(5 * 60)) => Execution,
});

section!(OptimizerSettings {
    /// The learning rate. If unset, TRL's for the command, and more for an adapter.
    lr: Option<f64> = None => Result,
    /// How the rate falls after the warm-up.
    schedule: Schedule = Schedule::Linear => Result,
    /// Steps, or a fraction of them.
    warmup: Warmup = Warmup::Steps(0) => Result,
    /// Never on norms or biases.
    weight_decay: f64 = 0.0 => Result,
    /// The largest gradient norm, or 0 for no clipping.
    clip: f64 = 1.0 => Result,
    /// The decay rates of AdamW's moments.
    betas: [f64; 2] = [0.9, 0.999] => Result,
    /// Added to AdamW's denominator.
    epsilon: f64 = 1e-8 => Result,
    /// Where master weights and moments are kept.
    offload: Offload = Offload::None => Execution,
    /// Parameters with rates of their own. The first that matches counts.
    groups: Vec<ParamGroup> = Vec::new() => Result,
});

/// Parameters with a learning rate or a decay of their own.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ParamGroup {
    pub params: Patterns,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lr: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight_decay: Option<f64>,
}

section!(OutputSettings {
    /// runs/RECIPE-COMMAND if unset. Every rank must see it.
    dir: Option<PathBuf> = None => Path,
    /// Of the export.
    dtype: Dtype = Dtype::Auto => Execution,
    /// For tokens and reference log-probs. In the user's cache folder if unset.
    cache_dir: Option<PathBuf> = None => Path,
    /// For what is offloaded to disk. cache_dir if unset.
    offload_dir: Option<PathBuf> = None => Path,
});

section!(ServeSettings {
    /// Of one file.
    max_upload: Bytes = Bytes(512 << 20) => Execution,
    /// Of all uploads together.
    max_stored: Bytes = Bytes(20 << 30) => Execution,
    /// Jobs that may wait.
    max_queue: usize = 64 => Execution,
    /// Of a job's adapter.
    max_rank: usize = 256 => Execution,
    /// Of a job.
    max_batch_size: usize = 256 => Execution,
    /// Of a job.
    max_epochs: f64 = 50.0 => Execution,
    /// Of a job.
    max_steps: u64 = 100_000 => Execution,
});

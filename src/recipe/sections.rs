//! The sections that every objective shares, with each key's default.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::section::{Effect, Section, section};
use super::values::flexible::*;
use super::values::python_name::PythonName;
use super::values::sources::{Files, HeldOut};
use super::values::words::*;
use super::{Keys, Patterns, dotted};

pub(crate) const PERSIST_BELOW: usize = 100_000;

section!(ModelSettings {
    /// The model's Hub id or folder.
    path: String = String::new() => Path,
    /// The model's branch, tag or commit on the Hub.
    revision: Option<String> = None => Model,
    /// The tokenizer's Hub id or folder, if it is not the model's.
    tokenizer: Option<String> = None => Path,
    /// A PEFT adapter to start from.
    adapter: Option<String> = None => Path,
    /// Tokens to add to the tokenizer. The embedding and the head get a row for each, which starts as the mean row.
    add_tokens: Vec<String> = Vec::new() => Result,
    /// Whether the weights are pretrained or random. Random weights need only config.json.
    init: Init = Init::Pretrained => Result,
    /// The quantisation of the frozen linear layers. nf4 stores them in four bits, as QLoRA does.
    quantize: Quantize = Quantize::None => Result,
    /// How the model is spread over the ranks. full is ZeRO-3, and replicated is DDP.
    sharding: Sharding = Sharding::Full => Execution,
    /// The number of ranks that share one copy of the model, or "node". The copies are replicas, as in FSDP's hybrid
    /// sharding. The default is all ranks.
    shard_ranks: Option<ShardRanks> = None => Execution,
    /// Where the model's shards are kept between uses.
    offload: Offload = Offload::None => Execution,
    /// Parameters of at most this many elements stay gathered.
    persist_below: usize = PERSIST_BELOW => Execution,
    /// Whole units stay gathered too, up to this total size. "auto" is as much as fits, and also keeps gradients unreduced
    /// until a step's last pass if there is room.
    persist_budget: Auto<Bytes> = Auto(None) => Execution,
});

section!(ReferenceSettings {
    path: Option<String> = None => Path,
    revision: Option<String> = None => Model,
    tokenizer: Option<String> = None => Path,
    /// The reference's adapter. An empty name means none, even if the policy starts from one.
    adapter: Option<String> = None => Path,
    init: Option<Init> = None => Model,
    quantize: Option<Quantize> = None => Model,
    sharding: Option<Sharding> = None => Execution,
    shard_ranks: Option<ShardRanks> = None => Execution,
    offload: Option<Offload> = None => Execution,
    persist_below: Option<usize> = None => Execution,
    persist_budget: Option<Auto<Bytes>> = None => Execution,
    /// Whether the reference's log-probs are cached for later epochs and runs.
    cache: bool = true => Execution,
    /// The number of steps after which the reference's weights move towards the policy's (TR-DPO).
    sync_every: Option<u64> = None => Result,
    /// The policy's share in the reference's new weights at each sync.
    sync_alpha: f64 = 0.6 => Result,
});

// A key that is unset takes its value from `model.adapter`, or else has its default.
section!(LoraSettings {
    /// The rank of the LoRA matrices. The default is 16.
    rank: Option<usize> = None => Model,
    /// LoRA's update is scaled by alpha / rank. The default is 32.
    alpha: Option<f64> = None => Model,
    /// The dropout on the adapter's input. Only `zrl sft` applies it.
    dropout: Option<f64> = None => Model,
    /// Patterns of the linear layers that get an adapter, or "all-linear". As in PEFT, they also choose experts and routers that
    /// used to be linear layers, unless lora.target_parameters is set. The default is every linear layer, and no expert.
    targets: Option<Patterns> = None => Model,
    /// Patterns of the experts' tensors and the routers that get an adapter, such as "experts.down_proj" or "gate.weight".
    target_parameters: Option<Patterns> = None => Model,
    /// Whether to scale by alpha / sqrt(rank), and not by alpha / rank.
    rslora: Option<bool> = None => Model,
    /// The tokens whose rows of the embedding and the head are trained too. The default, "auto", takes the new tokens
    /// and the untrained ones in the data.
    train_tokens: Option<Auto<Vec<TokenName>>> = None => Model,
    /// Modules that are trained in full and saved with the adapter, as in PEFT.
    modules_to_save: Option<Vec<String>> = None => Model,
});

impl LoraSettings {
    pub const RANK: usize = 16;
    pub const ALPHA: f64 = 32.0;
    pub const ALL_LINEAR: &str = "all-linear";

    /// Returns the section's keys, with the default for each that is unset.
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
    /// The training data: files, globs or Hub data sets. A table such as { path, weight, limit } gives one options.
    train: Files = Files::default() => Path,
    /// The held-out data, written as data.train is. It may also be a table of named sets, or a fraction of data.train.
    eval: Option<HeldOut> = None => Result,
    /// Whether held-out rows stay although their prompt is also trained on.
    keep_eval_overlap: bool = false => Result,
    /// The subset of a Hub data set, which `datasets` calls its configuration.
    subset: Option<String> = None => Model,
    /// The split of a data set to train on. The default is "train".
    split: Option<String> = None => Model,
    /// The split of a data set to hold out. Without data.eval, it is a split of data.train.
    eval_split: Option<String> = None => Model,
    /// The encoding of text files, such as "windows-1250" or "shift_jis". A byte order mark overrides it.
    encoding: String = "utf-8".into() => Model,
    /// The chat template: "auto", "chat", "none", a bundled one such as "chatml", a model that has one, a .jinja file, or
    /// Jinja source.
    template: String = "auto".into() => Path,
    /// Whether a prompt of plain text goes through the chat template, as a user's message. In TRL it does not.
    wrap_plain_prompts: bool = true => Result,
    /// Whether SFT trains only on a conversation's assistant turns. By default TRL trains on all of its tokens.
    assistant_only_loss: bool = true => Result,
    /// Variables for the chat template, such as enable_thinking. A row's own chat_template_kwargs win.
    chat_template_kwargs: Option<serde_json::Map<String, serde_json::Value>> = None => Result,
    /// The source's and the target's keys in a `translation` column.
    languages: Option<[String; 2]> = None => Result,
    /// The system prompt of every row that has none.
    system_prompt: String = String::new() => Result,
    /// Text that is put before every plain-text prompt.
    source_prefix: String = String::new() => Result,
    /// The most tokens in a prompt and one completion together. With "auto" no row is cut, and one beyond the model's context
    /// is dropped.
    max_length: Auto<usize> = Auto(None) => Result,
    /// Whether a row that is longer than max_length is cut or dropped. split keeps all of a plain text, in windows.
    overlong: Overlong = Overlong::Cut => Result,
    /// The fewest tokens of a prompt that cutting leaves. Setting it lets a conversation's completions lose their ends. The
    /// default is a quarter of `max_length`.
    min_prompt_length: Option<usize> = None => Result,
    /// Whether to leave out malformed rows, which are otherwise an error.
    skip_bad_rows: bool = false => Result,
    /// Whether to take the rows in a new order in each epoch.
    shuffle: bool = true => Result,
    /// Which column plays which part, where its name does not say.
    columns: Columns = Columns::default() => Result,
});

impl DataSettings {
    /// Returns whether `data.template` is Jinja source, and not the name of a template.
    pub fn has_inline_template(&self) -> bool {
        self.template.contains("{{")
    }
}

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
    margin: Option<String> = None => Result,
    response_a: Option<String> = None => Result,
    response_b: Option<String> = None => Result,
    winner: Option<String> = None => Result,
});

section!(TrainSettings {
    /// The number of rows in a step, over all ranks.
    batch_size: usize = 8 => Result,
    /// The most tokens in one micro-batch's pack. A larger row gets a pack of its own.
    micro_tokens: Auto<usize> = Auto(None) => Execution,
    /// The number of passes over the data, which may be a fraction.
    epochs: f64 = 1.0 => Result,
    /// The number of steps to train for. If it is set, train.epochs is ignored.
    max_steps: Option<u64> = None => Result,
    /// The kind of device to compute on.
    device: DeviceChoice = DeviceChoice::Auto => Execution,
    /// The precision of weights and activations in a pass. Master weights are always fp32.
    precision: Precision = Precision::Auto => Result,
    /// The kernels that a GPU computes with. With "libtorch", none of zrl's own is compiled or run.
    kernels: KernelChoice = KernelChoice::Auto => Execution,
    /// The type in which gradients are summed over ranks. Their sum over a step's passes is always in fp32.
    reduce_dtype: ReduceDtype = ReduceDtype::Fp32 => Result,
    /// Whether to use gradient checkpointing, which recomputes activations in the backward pass. "auto" takes only as many
    /// layers as pays.
    recompute: Auto<bool> = Auto(None) => Execution,
    /// The memory that a rank may use on its device. The default is all that is free.
    memory: Option<Bytes> = None => Execution,
    /// A file with the output of `zrl doctor --json`. The plan then uses its measured rates.
    rates: Option<PathBuf> = None => Path,
    /// Where a checkpointed stage's inputs wait for the backward pass.
    offload_activations: Offload = Offload::None => Execution,
    /// Patterns of parameters that are not trained.
    freeze: Patterns = Patterns::default() => Result,
    /// The number of last layers that are trained. Everything before them is frozen.
    last_layers: Option<usize> = None => Result,
    /// Whether the model's and the adapter's dropout apply. Only `zrl sft` uses dropout.
    dropout: bool = true => Result,
    /// The weight of the balancing loss of a mixture of experts.
    router_aux_loss: f64 = 0.0 => Result,
    /// A Python function that replaces the objective's loss, as "losses.py:mine".
    loss: Option<PythonName> = None => Result,
    /// Whether to say at the end where the steps' time went.
    profile: bool = false => Execution,
    /// A file for a Chrome trace of rank 0's operators and GPU kernels in the last step.
    trace: Option<PathBuf> = None => Path,
    /// The seed of the rows' order, the held-out rows, new weights, dropout and samples.
    seed: u64 = 42 => Result,
    /// The number of steps between evaluations. With data.eval, a run always ends with an evaluation.
    eval_every: Option<u64> = None => Execution,
    /// Whether to evaluate before the first step too.
    eval_on_start: bool = false => Execution,
    /// A checkpoint, or a run's folder, whose weights and optimizer state this new run starts with.
    init_from: Option<PathBuf> = None => Path,
    /// How often a checkpoint is saved.
    save_every: SaveEvery = SaveEvery::Time(Span(Duration::from_secs(30 * 60))) => Execution,
    /// The number of latest checkpoints that are kept.
    keep_last: usize = 2 => Execution,
    /// The held-out metric by which one more checkpoint is kept.
    keep_best: Option<String> = None => Execution,
    /// Whether a run that cannot learn is stopped, and data that has lost most of its rows is refused.
    health_check: bool = true => Execution,
    /// The run saves and stops before this much time has passed.
    max_time: Option<Span> = None => Execution,
    /// How long a rank may be silent or make no progress before the job is ended.
    timeout: Span = Span(Duration::from_secs(5 * 60)) => Execution,
});

section!(OptimizerSettings {
    /// The learning rate. If unset, TRL's for the command, and more for an adapter.
    lr: Option<f64> = None => Result,
    /// How the learning rate falls after the warm-up.
    schedule: Schedule = Schedule::Linear => Result,
    /// The share of the learning rate at which the schedule ends.
    min_lr_rate: f64 = 0.0 => Result,
    /// The length of the warm-up, as a number of steps or as a fraction of all steps.
    warmup: Warmup = Warmup::Steps(0) => Result,
    /// AdamW's weight decay. It never applies to norms or biases.
    weight_decay: f64 = 0.0 => Result,
    /// The largest gradient norm, or 0 for no clipping.
    clip: f64 = 1.0 => Result,
    /// The decay rates of AdamW's moments.
    betas: [f64; 2] = [0.9, 0.999] => Result,
    /// The term that is added to AdamW's denominator.
    epsilon: f64 = 1e-8 => Result,
    /// Where master weights and moments are kept. "auto" offloads only the part that does not fit.
    offload: Auto<Offload> = Auto(None) => Execution,
    /// Groups of parameters with a learning rate or decay of their own. The first group that matches counts.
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
    /// The output folder, which every rank must see. The default is runs/RECIPE-COMMAND.
    dir: Option<PathBuf> = None => Path,
    /// The dtype of the exported weights.
    dtype: Dtype = Dtype::Auto => Execution,
    /// The folder that caches tokens and reference log-probs. The default is in the user's cache folder.
    cache_dir: Option<PathBuf> = None => Path,
    /// The size beyond which the least recently used entries of the cache are removed, when a run starts.
    cache_limit: Bytes = Bytes(100 << 30) => Execution,
    /// The folder for all that is offloaded to disk. The default is output.cache_dir.
    offload_dir: Option<PathBuf> = None => Path,
    /// The trackers that get the metrics too. A resumed run continues its run there.
    /// TRL's "tensorboard" and "none" change nothing, since events are always written.
    report_to: OneOrMore<Tracker> = OneOrMore(Vec::new()) => Execution,
    /// The repository on the Hub, as "owner/name", to which the finished model is uploaded.
    push_to_hub: Option<String> = None => Execution,
    /// Whether that repository must be private. One that is public already is then refused.
    hub_private: bool = true => Execution,
});

impl OutputSettings {
    /// Returns the trackers that Python reports to.
    pub fn trackers(&self) -> Vec<Tracker> {
        self.report_to
            .0
            .iter()
            .copied()
            .filter(|name| matches!(name, Tracker::Wandb | Tracker::Mlflow))
            .collect()
    }
}

section!(ServeSettings {
    /// The largest size of one uploaded file.
    max_upload: Bytes = Bytes(512 << 20) => Execution,
    /// The largest size of all uploads together.
    max_stored: Bytes = Bytes(20 << 30) => Execution,
    /// The most jobs that may wait in the queue.
    max_queue: usize = 64 => Execution,
    /// The largest LoRA rank that a job may ask for.
    max_rank: usize = 256 => Execution,
    /// The largest batch size that a job may ask for.
    max_batch_size: usize = 256 => Execution,
    /// The most epochs that a job may ask for.
    max_epochs: f64 = 50.0 => Execution,
    /// The most steps that a job may have.
    max_steps: u64 = 100_000 => Execution,
});

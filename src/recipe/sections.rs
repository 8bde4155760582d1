//! The sections that every objective shares, with each key's default.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::values::*;
use super::words::*;
use super::{Keys, Patterns, dotted};

/// Declares a section, with each key's default beside it.
macro_rules! section {
    ($name:ident { $($(#[$doc:meta])* $key:ident: $kind:ty = $default:expr),* $(,)? }) => {
        #[derive(Clone, Debug, Deserialize, Serialize)]
        #[serde(default)]
        pub(crate) struct $name { $($(#[$doc])* pub $key: $kind,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    };
}

pub(super) use section;

pub(crate) const PERSIST_BELOW: usize = 100_000;

section!(ModelSettings {
    path: String = String::new(),
    revision: Option<String> = None,
    tokenizer: Option<String> = None,
    /// A PEFT adapter to start from.
    adapter: Option<String> = None,
    init: Init = Init::Pretrained,
    quantize: Quantize = Quantize::None,
    sharding: Sharding = Sharding::Full,
    offload: Offload = Offload::None,
    persist_below: usize = PERSIST_BELOW,
    persist_budget: Bytes = Bytes(0),
});

section!(ReferenceSettings {
    path: Option<String> = None,
    revision: Option<String> = None,
    tokenizer: Option<String> = None,
    /// Empty for none, where the policy has one.
    adapter: Option<String> = None,
    init: Option<Init> = None,
    quantize: Option<Quantize> = None,
    sharding: Option<Sharding> = None,
    offload: Option<Offload> = None,
    persist_below: Option<usize> = None,
    persist_budget: Option<Bytes> = None,
    cache: bool = true,
    /// After each so many steps, it moves towards the policy (TR-DPO).
    sync_every: Option<u64> = None,
    /// The policy's share in that mix.
    sync_alpha: f64 = 0.6,
});

// What is unset comes from `model.adapter`, or else has its usual value.
section!(LoraSettings {
    rank: Option<usize> = None,
    alpha: Option<f64> = None,
    dropout: Option<f64> = None,
    targets: Option<Patterns> = None,
    rslora: Option<bool> = None,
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
    train: Files = Files::default(),
    eval: Option<HeldOut> = None,
    template: String = "auto".into(),
    /// The source's and the target's keys in a `translation` column.
    languages: Option<[String; 2]> = None,
    /// Put before every prompt that is plain text.
    source_prefix: String = String::new(),
    max_length: usize = 1024,
    overlong: Overlong = Overlong::Cut,
    /// Tokens of a prompt that cutting leaves. The default is a quarter of `max_length`.
    min_prompt_length: Option<usize> = None,
    skip_bad_rows: bool = false,
    shuffle: bool = true,
    columns: Columns = Columns::default(),
});

section!(Columns {
    prompt: Option<String> = None,
    chosen: Option<String> = None,
    rejected: Option<String> = None,
    completion: Option<String> = None,
    messages: Option<String> = None,
    text: Option<String> = None,
    system: Option<String> = None,
    input: Option<String> = None,
    tools: Option<String> = None,
    label: Option<String> = None,
});

section!(TrainSettings {
    batch_size: usize = 8,
    micro_tokens: Auto<usize> = Auto(None),
    epochs: f64 = 1.0,
    max_steps: Option<u64> = None,
    device: DeviceChoice = DeviceChoice::Auto,
    precision: Precision = Precision::Auto,
    recompute: Auto<bool> = Auto(None),
    /// What a rank may use of its device, if that is not all that it has.
    memory: Option<Bytes> = None,
    offload_activations: Offload = Offload::None,
    freeze: Patterns = Patterns::default(),
    /// Everything before this many last layers is frozen.
    last_layers: Option<usize> = None,
    dropout: bool = true,
    /// The weight of the balancing loss of a mixture of experts.
    router_aux_loss: f64 = 0.0,
    profile: bool = false,
    seed: u64 = 42,
    eval_every: Option<u64> = None,
    save_every: SaveEvery = SaveEvery::Time(Span(Duration::from_secs(30 * 60))),
    keep_last: usize = 2,
    /// The held-out metric by which one more checkpoint is kept.
    keep_best: Option<String> = None,
    max_time: Option<Span> = None,
    /// How long a rank waits for a silent one.
    timeout: Span = Span(Duration::from_secs(5 * 60)),
});

section!(OptimizerSettings {
    lr: Option<f64> = None,
    schedule: Schedule = Schedule::Linear,
    warmup: Warmup = Warmup::Steps(0),
    weight_decay: f64 = 0.0,
    clip: f64 = 1.0,
    betas: [f64; 2] = [0.9, 0.999],
    epsilon: f64 = 1e-8,
    offload: Offload = Offload::None,
    groups: Vec<ParamGroup> = Vec::new(),
});

/// Parameters with a learning rate or a decay of their own.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ParamGroup {
    pub params: Patterns,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lr: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight_decay: Option<f64>,
}

section!(OutputSettings {
    dir: Option<PathBuf> = None,
    dtype: Dtype = Dtype::Auto,
    cache_dir: Option<PathBuf> = None,
    offload_dir: Option<PathBuf> = None,
});

section!(ServeSettings {
    max_upload: Bytes = Bytes(512 << 20),
    /// Of all uploads together.
    max_stored: Bytes = Bytes(20 << 30),
    max_queue: usize = 64,
    max_rank: usize = 256,
    max_batch_size: usize = 256,
    max_epochs: f64 = 50.0,
    max_steps: u64 = 100_000,
});

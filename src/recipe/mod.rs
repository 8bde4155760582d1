//! A recipe: TOML and overrides in, checked settings out.

mod check;
mod parse;
mod paths;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use values::{Auto, Bytes, Files, HeldOut, SaveEvery, Span, Warmup};

use crate::error::Result;
use crate::storage::user_cache_dir;

/// The settings of a run.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Recipe {
    /// The file's name without its extension.
    #[serde(skip)]
    name: String,
    pub model: ModelSettings,
    pub reference: ReferenceSettings,
    pub data: DataSettings,
    pub train: TrainSettings,
    pub optimizer: OptimizerSettings,
    pub dpo: DpoSettings,
    pub output: OutputSettings,
}

impl Recipe {
    /// Each override is `section.key=value`.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        let mut recipe = parse::read(path, overrides)?;
        paths::adapt_paths(&mut recipe)?;
        check::check(&recipe)?;
        recipe.name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(recipe)
    }

    /// Fills in the defaults that depend on the command or on other keys.
    pub fn resolved_for(mut self, method: Method) -> Self {
        self.optimizer.lr.get_or_insert(method.default_lr());
        self.output
            .dir
            .get_or_insert_with(|| Path::new("runs").join(format!("{}-{}", self.name, method.name())));
        self.output.cache_dir = Some(self.cache_dir());
        self
    }

    /// The reference's settings, with the policy's wherever it has none.
    pub fn reference_model(&self) -> ModelSettings {
        let (own, policy) = (self.reference.clone(), self.model.clone());
        let same_source = own.path.as_ref().is_none_or(|path| *path == policy.path);
        ModelSettings {
            revision: own.revision.or(policy.revision.filter(|_| same_source)),
            tokenizer: own.tokenizer.or(policy.tokenizer.filter(|_| same_source)),
            path: own.path.unwrap_or(policy.path),
            init: own.init.unwrap_or(policy.init),
            sharding: own.sharding.unwrap_or(policy.sharding),
            offload: own.offload.unwrap_or(policy.offload),
            persist_below: own.persist_below.unwrap_or(policy.persist_below),
            persist_budget: own.persist_budget.unwrap_or(policy.persist_budget),
        }
    }

    /// Every key by its dotted name, with its value.
    pub fn keys(&self) -> BTreeMap<String, serde_json::Value> {
        fn list(name: String, value: serde_json::Value, keys: &mut BTreeMap<String, serde_json::Value>) {
            match value {
                serde_json::Value::Object(section) => {
                    let prefix = if name.is_empty() { name } else { name + "." };
                    section.into_iter().for_each(|(key, value)| list(format!("{prefix}{key}"), value, keys));
                }
                value => drop(keys.insert(name, value)),
            }
        }
        let mut keys = BTreeMap::new();
        list(String::new(), serde_json::to_value(self).unwrap_or_default(), &mut keys);
        keys
    }

    pub fn cache_dir(&self) -> PathBuf {
        self.output.cache_dir.clone().unwrap_or_else(|| user_cache_dir().join("zrl"))
    }
}

/// A way to train.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// Direct preference optimisation.
    Dpo,
    /// Supervised fine-tuning.
    Sft,
}

impl Method {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Dpo => "dpo",
            Self::Sft => "sft",
        }
    }

    fn default_lr(self) -> f64 {
        match self {
            Self::Dpo => 1e-6,
            Self::Sft => 2e-5,
        }
    }
}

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

pub(crate) const PERSIST_BELOW: usize = 100_000;

section!(ModelSettings {
    path: String = String::new(),
    revision: Option<String> = None,
    tokenizer: Option<String> = None,
    init: Init = Init::Pretrained,
    sharding: Sharding = Sharding::Full,
    offload: Offload = Offload::None,
    persist_below: usize = PERSIST_BELOW,
    persist_budget: Bytes = Bytes(0),
});

section!(ReferenceSettings {
    path: Option<String> = None,
    revision: Option<String> = None,
    tokenizer: Option<String> = None,
    init: Option<Init> = None,
    sharding: Option<Sharding> = None,
    offload: Option<Offload> = None,
    persist_below: Option<usize> = None,
    persist_budget: Option<Bytes> = None,
    cache: bool = true,
});

section!(DataSettings {
    train: Files = Files::default(),
    eval: Option<HeldOut> = None,
    template: String = "auto".into(),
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
});

section!(TrainSettings {
    batch_size: usize = 8,
    micro_tokens: Auto<usize> = Auto(None),
    epochs: f64 = 1.0,
    max_steps: Option<u64> = None,
    device: DeviceChoice = DeviceChoice::Auto,
    precision: Precision = Precision::Auto,
    recompute: Auto<bool> = Auto(None),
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
});

section!(DpoSettings { beta: f64 = 0.1, loss: DpoLoss = DpoLoss::Sigmoid });

section!(OutputSettings {
    dir: Option<PathBuf> = None,
    dtype: Dtype = Dtype::Auto,
    cache_dir: Option<PathBuf> = None,
});

/// Declares a key whose value is one of a few lower-case words.
macro_rules! words {
    ($(#[$doc:meta])* $visibility:vis $name:ident { $($(#[$word_doc:meta])* $word:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        $visibility enum $name { $($(#[$word_doc])* $word,)* }
    };
}

words!(
    /// How a model is spread over the ranks.
    pub Sharding {
        /// Each rank holds an equal shard.
        Full,
        /// Each rank holds all of it.
        Replicated,
    }
);
words!(
    /// The kind of device to compute on.
    pub DeviceChoice {
        /// A GPU if there is one.
        Auto,
        /// The CPU.
        Cpu,
        /// An NVIDIA GPU.
        Cuda,
    }
);
words!(
    /// The precision of weights and activations in a pass.
    pub Precision {
        /// bf16 where the device is fast at it.
        Auto,
        /// bfloat16.
        Bf16,
        /// float32.
        Fp32,
    }
);
words!(
    /// The type of exported weights.
    pub Dtype {
        /// The compute precision.
        Auto,
        /// bfloat16.
        Bf16,
        /// float16.
        Fp16,
        /// float32.
        Fp32,
    }
);
words!(pub(crate) Init { Pretrained, });
words!(pub(crate) Offload { None, });
words!(pub(crate) Overlong { Cut, Drop, });
words!(pub(crate) Schedule { Linear, Cosine, Constant, });
words!(pub(crate) DpoLoss { Sigmoid, });

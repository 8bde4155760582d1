//! A recipe: TOML and overrides in, checked settings out.

mod check;
mod parse;
mod paths;
mod patterns;
mod sections;
mod values;
mod words;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use patterns::Patterns;
pub(crate) use sections::*;
pub(crate) use values::{Files, HeldOut, SaveEvery, Warmup};
pub use words::{DeviceChoice, Dtype, Offload, Precision, Sharding};
pub(crate) use words::{Init, Overlong, Quantize, Schedule, word_for};

use crate::error::{Result, bad_input};
use crate::storage::user_cache_dir;

/// The settings of a run.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Recipe {
    /// The file's name without its extension.
    #[serde(skip)]
    name: String,
    /// The keys that were set.
    #[serde(skip)]
    written: toml::Table,
    pub model: ModelSettings,
    pub reference: ReferenceSettings,
    pub lora: Option<LoraSettings>,
    pub data: DataSettings,
    pub train: TrainSettings,
    pub optimizer: OptimizerSettings,
    pub dpo: DpoSettings,
    pub output: OutputSettings,
    pub serve: ServeSettings,
}

impl Recipe {
    /// Each override is `section.key=value`.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        let recipe = Self::load_without_data(path, overrides)?;
        if recipe.data.train.0.is_empty() {
            bad_input!("data.train is required: the file to train on");
        }
        Ok(recipe)
    }

    /// For commands that get their data elsewhere, or need none.
    pub fn load_without_data(path: &Path, overrides: &[String]) -> Result<Self> {
        parse::read(path, overrides)?.checked(&path.file_stem().unwrap_or_default().to_string_lossy())
    }

    /// The recipe as it was written, with these keys set. A null unsets one.
    pub fn with(&self, changes: &Keys) -> Result<Self> {
        parse::change(self.written.clone(), changes)?.checked(&self.name)
    }

    fn checked(mut self, name: &str) -> Result<Self> {
        paths::adapt_paths(&mut self)?;
        check::check(&self)?;
        self.name = name.into();
        Ok(self)
    }

    /// Fills in the defaults that depend on the command or on other keys.
    pub fn resolved_for(mut self, method: Method) -> Self {
        self.optimizer.lr = self.optimizer.lr.or(Some(method.default_lr(self.trains_adapter())));
        self.output.dir = Some(self.output_dir(method.name()));
        self.output.cache_dir = Some(self.cache_dir());
        self
    }

    /// Whether the key was written, and does not just have its default.
    pub fn sets(&self, section: &str, key: &str) -> bool {
        self.written.get(section).is_some_and(|section| section.get(key).is_some())
    }

    pub fn trains_adapter(&self) -> bool {
        self.lora.is_some() || self.model.adapter.is_some()
    }

    pub fn output_dir(&self, command: &str) -> PathBuf {
        self.output.dir.clone().unwrap_or_else(|| Path::new("runs").join(format!("{}-{command}", self.name)))
    }

    pub fn offload_dir(&self) -> PathBuf {
        self.output.offload_dir.clone().unwrap_or_else(|| self.cache_dir())
    }

    /// The reference's settings, with the policy's wherever it has none.
    pub fn reference_model(&self) -> ModelSettings {
        let (own, policy) = (self.reference.clone(), self.model.clone());
        let same_source = own.path.as_ref().is_none_or(|path| *path == policy.path);
        ModelSettings {
            revision: own.revision.or(policy.revision.filter(|_| same_source)),
            tokenizer: own.tokenizer.or(policy.tokenizer.filter(|_| same_source)),
            path: own.path.unwrap_or(policy.path),
            adapter: own.adapter.or(policy.adapter.filter(|_| same_source)).filter(|name| !name.is_empty()),
            quantize: own.quantize.unwrap_or(policy.quantize),
            init: own.init.unwrap_or(policy.init),
            sharding: own.sharding.unwrap_or(policy.sharding),
            offload: own.offload.unwrap_or(policy.offload),
            persist_below: own.persist_below.unwrap_or(policy.persist_below),
            persist_budget: own.persist_budget.unwrap_or(policy.persist_budget),
        }
    }

    pub fn keys(&self) -> Keys {
        dotted(serde_json::to_value(self).unwrap_or_default())
    }

    pub fn cache_dir(&self) -> PathBuf {
        self.output.cache_dir.clone().unwrap_or_else(|| user_cache_dir().join("zrl"))
    }
}

/// Values by their dotted names.
pub(crate) type Keys = BTreeMap<String, serde_json::Value>;

/// The leaves of nested objects.
pub(crate) fn dotted(sections: serde_json::Value) -> Keys {
    fn list(name: String, value: serde_json::Value, keys: &mut Keys) {
        match value {
            serde_json::Value::Object(section) => {
                let prefix = if name.is_empty() { name } else { name + "." };
                section.into_iter().for_each(|(key, value)| list(format!("{prefix}{key}"), value, keys));
            }
            value => drop(keys.insert(name, value)),
        }
    }
    let mut keys = Keys::new();
    list(String::new(), sections, &mut keys);
    keys
}

/// A way to train.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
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

    fn default_lr(self, trains_adapter: bool) -> f64 {
        match (self, trains_adapter) {
            (Self::Dpo, false) => 1e-6,
            (Self::Dpo, true) => 1e-5,
            (Self::Sft, false) => 2e-5,
            (Self::Sft, true) => 1e-4,
        }
    }
}

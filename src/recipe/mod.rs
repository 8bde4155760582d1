//! A recipe: TOML and overrides in, checked settings out.

mod check;
mod check_objectives;
mod method;
mod objectives;
mod parse;
mod paths;
mod patterns;
mod section;
mod sections;
mod values;
mod words;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use method::Method;
pub(crate) use objectives::*;
pub(crate) use patterns::Patterns;
pub(crate) use section::Effect;
use section::Section;
pub(crate) use sections::*;
pub(crate) use values::{Files, HeldOut, SaveEvery, Warmup};
pub use words::{DeviceChoice, Dtype, Offload, Precision, Sharding};
pub(crate) use words::{Init, Overlong, Quantize, Schedule, word_for};

use crate::error::{Result, bad_input};
use crate::storage::default_cache_dir;

/// The name of a reward model's head, as transformers has it.
pub(crate) const SCORE_HEAD: &str = "score.weight";

/// The sections that count towards a run's fingerprint only if its objective reads them. Any other always counts.
const OPTIONAL_SECTIONS: [&str; 7] = ["dpo", "sft", "kto", "reward", "grpo", "generation", "reward_model"];

/// The settings of a run. Only model.path and data.train are required.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields, title = "zrl recipe")]
pub(crate) struct Recipe {
    /// The file's name without its extension.
    #[serde(skip)]
    name: String,
    /// The keys that were set.
    #[serde(skip)]
    written: toml::Table,
    /// The model that is trained.
    pub model: ModelSettings,
    /// The frozen model that it is compared with. What is unset is as in `model`.
    pub reference: ReferenceSettings,
    /// The model that grades GRPO's samples.
    pub reward_model: ModelSettings,
    /// Train an adapter, and not every weight.
    pub lora: Option<LoraSettings>,
    pub data: DataSettings,
    pub train: TrainSettings,
    pub optimizer: OptimizerSettings,
    pub dpo: DpoSettings,
    pub sft: SftSettings,
    pub kto: KtoSettings,
    pub reward: RewardSettings,
    pub grpo: GrpoSettings,
    pub generation: GenerationSettings,
    pub output: OutputSettings,
    /// The limits of `zrl serve`.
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
        check_objectives::check(&self)?;
        self.name = name.into();
        Ok(self)
    }

    /// Checks it for this command, and fills in the defaults that depend on that or on other keys.
    pub fn resolved_for(mut self, method: Method) -> Result<Self> {
        self.check_for(method)?;
        self.optimizer.lr = self.optimizer.lr.or(Some(method.default_lr(self.trains_adapter())));
        self.reference.cache &= self.can_cache_reference(method);
        if let Some(lr) = self.reward.head_lr.filter(|_| method == Method::Reward) {
            let params = Patterns::just(SCORE_HEAD);
            self.optimizer.groups.insert(0, ParamGroup { params, lr: Some(lr), weight_decay: None });
        }
        self.output.dir = Some(self.output_dir(method.name()));
        self.output.cache_dir = Some(self.cache_dir());
        Ok(self)
    }

    /// For editors. Draft 7 is the one that those for TOML read.
    pub fn schema() -> serde_json::Value {
        schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<Self>().into()
    }

    pub fn written(&self) -> &toml::Table {
        &self.written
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

    /// Returns the effect of a key, given by its dotted name.
    pub fn effect_of(&self, key: &str) -> Option<Effect> {
        // The pattern lists every field, so that a new section cannot be forgotten here.
        let Self {
            name: _,
            written: _,
            model,
            reference,
            reward_model,
            lora: _,
            data,
            train,
            optimizer,
            dpo,
            sft,
            kto,
            reward,
            grpo,
            generation,
            output,
            serve,
        } = self;
        let mut names = key.split('.');
        let effects = match names.next()? {
            "model" => model.effects(),
            "reference" => reference.effects(),
            "reward_model" => reward_model.effects(),
            "lora" => LoraSettings::EFFECTS,
            "data" => data.effects(),
            "train" => train.effects(),
            "optimizer" => optimizer.effects(),
            "dpo" => dpo.effects(),
            "sft" => sft.effects(),
            "kto" => kto.effects(),
            "reward" => reward.effects(),
            "grpo" => grpo.effects(),
            "generation" => generation.effects(),
            "output" => output.effects(),
            "serve" => serve.effects(),
            _ => return None,
        };
        let name = names.next()?;
        effects.iter().find(|(known, _)| *known == name).map(|(_, effect)| *effect)
    }

    /// Returns the keys that change the result of a run whose objective reads `objective_sections`.
    pub fn keys_of_result(&self, objective_sections: &[&str]) -> Keys {
        let mut keys = self.keys();
        keys.retain(|key, _| {
            let section = key.split('.').next().unwrap_or_default();
            let is_read = objective_sections.contains(&section) || !OPTIONAL_SECTIONS.contains(&section);
            is_read && self.effect_of(key) == Some(Effect::Result)
        });
        keys
    }

    pub fn cache_dir(&self) -> PathBuf {
        self.output.cache_dir.clone().unwrap_or_else(default_cache_dir)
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

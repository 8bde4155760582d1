//! The recipe as a whole: its sections, and the settings that follow from several of them.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::keys::{Keys, dotted};
use super::method::Method;
use super::objectives::*;
use super::section::{Effect, Section};
use super::sections::*;
use super::values::flexible::Auto;
use crate::error::{Result, bad_input};
use crate::old_runs::{OLD_MAX_LENGTH, Release};
use crate::storage::default_cache_dir;

/// The name of a reward model's head, as transformers has it.
pub(crate) const SCORE_HEAD: &str = "score.weight";

/// The sections that count towards a run's fingerprint only if its objective reads them. Any other always counts.
const OPTIONAL_SECTIONS: [&str; 9] =
    ["dpo", "sft", "kto", "reward", "grpo", "distill", "generation", "reward_model", "teacher"];

/// The settings of a run. Only model.path and data.train are required.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields, title = "zrl recipe")]
pub(crate) struct Recipe {
    /// The file's name without its extension.
    #[serde(skip)]
    pub(super) name: String,
    /// The keys that were set.
    #[serde(skip)]
    pub(super) written: toml::Table,
    /// The release whose defaults apply, which is an earlier one for a run that it began.
    #[serde(skip)]
    pub release: Release,
    /// The adapters whose base the user has not named, and which was taken from their own files.
    #[serde(skip)]
    pub adapters_on_unnamed_bases: Vec<String>,
    /// The model that is trained.
    pub model: ModelSettings,
    /// The frozen model that the policy is compared with. An unset key has its value from `model`.
    pub reference: ReferenceSettings,
    /// The model that grades GRPO's samples.
    pub reward_model: ModelSettings,
    /// The frozen model that `zrl distill` learns from.
    pub teacher: ModelSettings,
    /// With this section, a LoRA adapter is trained in place of every weight.
    pub lora: Option<LoraSettings>,
    pub data: DataSettings,
    pub train: TrainSettings,
    pub optimizer: OptimizerSettings,
    pub dpo: DpoSettings,
    pub sft: SftSettings,
    pub kto: KtoSettings,
    pub reward: RewardSettings,
    pub grpo: GrpoSettings,
    pub distill: DistillSettings,
    pub generation: GenerationSettings,
    pub output: OutputSettings,
    /// The limits of `zrl serve`.
    pub serve: ServeSettings,
}

impl Recipe {
    /// Returns the method whose section the recipe has, if it has just one.
    pub fn implied_method(&self) -> Option<Method> {
        let has_section = |method: &Method| {
            self.written.contains_key(method.name())
                || (*method == Method::Distill && self.written.contains_key("teacher"))
        };
        let mut written = Method::ALL.into_iter().filter(has_section);
        written.next().filter(|_| written.next().is_none())
    }

    /// Returns the JSON Schema of recipes, in draft 7, which is the one that TOML editors read.
    pub fn schema() -> serde_json::Value {
        schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<Self>().into()
    }

    /// Returns the data settings for prompts, which must leave room for the longest completion.
    pub fn prompt_limits(&self) -> DataSettings {
        let max_length =
            Auto(self.data.max_length.0.map(|most| most.saturating_sub(self.generation.max_tokens).max(1)));
        DataSettings { max_length, min_prompt_length: None, ..self.data.clone() }
    }

    pub fn written(&self) -> &toml::Table {
        &self.written
    }

    /// Returns whether the key was written, and does not just have its default.
    pub fn sets(&self, section: &str, key: &str) -> bool {
        self.written.get(section).is_some_and(|section| section.get(key).is_some())
    }

    pub fn trains_adapter(&self) -> bool {
        self.lora.is_some() || self.model.adapter.is_some()
    }

    /// Returns the recipe with the defaults of version 0.1, for a stored run that began with those.
    pub fn with_defaults_of_0_1(mut self) -> Self {
        self.data.max_length.0.get_or_insert(OLD_MAX_LENGTH);
        Self { release: Release::LastOf0_1, ..self }
    }

    /// Refuses lengths that leave no token for a prompt beside the longest completion.
    pub fn require_room_for_prompts(&self) -> Result<()> {
        if self.data.max_length.0.is_some_and(|most| self.generation.max_tokens >= most) {
            bad_input!(
                "data.max_length holds a prompt and a completion, so it must be more than generation.max_tokens"
            );
        }
        Ok(())
    }

    pub fn output_dir(&self, command: &str) -> PathBuf {
        self.output.dir.clone().unwrap_or_else(|| Path::new("runs").join(format!("{}-{command}", self.name)))
    }

    pub fn offload_dir(&self) -> PathBuf {
        self.output.offload_dir.clone().unwrap_or_else(|| self.cache_dir())
    }

    /// Returns the reference's settings, with the policy's wherever it has none.
    pub fn reference_model(&self) -> ModelSettings {
        let own = self.reference.clone();
        let policy = self.model.clone();
        let same_source = own.path.as_ref().is_none_or(|path| *path == policy.path);
        ModelSettings {
            revision: own.revision.or(policy.revision.filter(|_| same_source)),
            tokenizer: own.tokenizer.or(policy.tokenizer.filter(|_| same_source)),
            path: own.path.unwrap_or(policy.path),
            adapter: own.adapter.or(policy.adapter.filter(|_| same_source)).filter(|name| !name.is_empty()),
            add_tokens: policy.add_tokens,
            quantize: own.quantize.unwrap_or(policy.quantize),
            init: own.init.unwrap_or(policy.init),
            sharding: own.sharding.unwrap_or(policy.sharding),
            shard_ranks: own.shard_ranks.unwrap_or(policy.shard_ranks),
            expert_ranks: own.expert_ranks.unwrap_or(policy.expert_ranks),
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
            release: _,
            adapters_on_unnamed_bases: _,
            model,
            reference,
            reward_model,
            teacher,
            lora: _,
            data,
            train,
            optimizer,
            dpo,
            sft,
            kto,
            reward,
            grpo,
            distill,
            generation,
            output,
            serve,
        } = self;
        let mut names = key.split('.');
        let effects = match names.next()? {
            "model" => model.effects(),
            "reference" => reference.effects(),
            "reward_model" => reward_model.effects(),
            "teacher" => teacher.effects(),
            "lora" => LoraSettings::EFFECTS,
            "data" => data.effects(),
            "train" => train.effects(),
            "optimizer" => optimizer.effects(),
            "dpo" => dpo.effects(),
            "sft" => sft.effects(),
            "kto" => kto.effects(),
            "reward" => reward.effects(),
            "grpo" => grpo.effects(),
            "distill" => distill.effects(),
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
        let mut recipe = self.clone();
        // A judge's server may move between two starts of a run.
        for rule in &mut recipe.grpo.rewards {
            (rule.url, rule.concurrency) = (None, None);
        }
        let mut keys = recipe.keys();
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

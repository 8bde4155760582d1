//! A run's settings and the hashes of its inputs, which are compared on resuming and across ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::distributed::World;
use crate::error::{Result, bad_input};
use crate::model::{Adapter, HfAssets, ModelSource};
use crate::recipe::{Effect, HeldOut, Keys, Recipe};
use crate::reporter::Reporter;

/// The keys that say how long a run is. A finished run is extended by raising them.
const LENGTH_KEYS: [&str; 2] = ["train.max_steps", "train.epochs"];

/// A model whose files have been downloaded, checked and hashed.
pub(crate) struct FingerprintedModel {
    pub source: ModelSource,
    /// The hash of the config and the weights, without any adapter.
    pub base_fingerprint: String,
    /// The hash of the base together with its adapter.
    pub fingerprint: String,
}

impl FingerprintedModel {
    pub fn new(source: ModelSource, cache_dir: &Path, report: &dyn Reporter) -> Result<Self> {
        // Reading the assets now downloads them, so that a missing one is found before training.
        HfAssets::read(&source, report)?;
        let base_fingerprint = source.base_fingerprint(cache_dir, report)?;
        Self::on_base(source, base_fingerprint, cache_dir)
    }

    /// Hashes only the adapter, for a model whose base has been hashed already.
    pub fn on_base(source: ModelSource, base_fingerprint: String, cache_dir: &Path) -> Result<Self> {
        let fingerprint = source.fingerprint(&base_fingerprint, cache_dir)?;
        Ok(Self { source, base_fingerprint, fingerprint })
    }

    /// Returns whether both models have the same base, and hold it in memory in the same format.
    pub fn has_base_of(&self, other: &Self) -> bool {
        let mut params = self.source.spec.params.iter().zip(&other.source.spec.params);
        self.base_fingerprint == other.base_fingerprint
            && params.all(|(ours, theirs)| ours.quantized == theirs.quantized)
    }
}

/// The settings and the inputs that define a run, each under the name of its recipe key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunFingerprint {
    settings: Keys,
    /// Hashes of the inputs' content. They mean nothing to a reader, so messages show only their names.
    #[serde(rename = "fingerprints")]
    contents: BTreeMap<String, String>,
}

impl RunFingerprint {
    /// Takes the keys that change the result of `command`, whose objective reads `objective_sections`.
    pub fn of_result(command: &str, objective_sections: &[&str], recipe: &Recipe) -> Self {
        Self::from_keys(command, recipe, recipe.keys_of_result(objective_sections))
    }

    /// Takes all that ranks must agree on before they read anything. Only paths may differ between machines.
    pub fn of_job(command: &str, recipe: &Recipe) -> Self {
        let mut settings = recipe.keys();
        settings.retain(|key, _| recipe.effect_of(key) != Some(Effect::Path));
        settings.insert("the version of zrl".into(), env!("CARGO_PKG_VERSION").into());
        Self::from_keys(command, recipe, settings)
    }

    fn from_keys(command: &str, recipe: &Recipe, mut settings: Keys) -> Self {
        // Held-out files count by their content, so only their presence is a setting.
        if let Some(HeldOut::Files(_) | HeldOut::Named(_)) = recipe.data.eval {
            settings.retain(|key, _| !key.starts_with("data.eval."));
            settings.insert("data.eval".into(), "files".into());
        }
        settings.insert("command".into(), command.into());
        Self { settings, ..Self::default() }
    }

    /// Adds a setting that is no key of a recipe.
    pub fn with_setting(mut self, name: &str, value: Value) -> Self {
        self.settings.insert(name.into(), value);
        self
    }

    /// Adds the hashes of the inputs, by recipe key.
    pub fn with_contents(self, contents: BTreeMap<String, String>) -> Self {
        Self { contents, ..self }
    }

    /// Adds an adapter's settings as they are resolved, since a recipe may write out a default or leave it.
    pub fn with_adapter(mut self, adapter: Option<&Adapter>) -> Self {
        if let Some(adapter) = adapter {
            self.settings.insert("lora".into(), "on".into());
            self.settings
                .extend(adapter.describe().into_iter().map(|(key, value)| (format!("lora.{key}"), value)));
        }
        self
    }

    /// Takes the hash of one input from `stored`.
    pub fn keep_content_of(&mut self, stored: &Self, key: &str) {
        self.contents.extend(stored.contents.get(key).map(|hash| (key.into(), hash.clone())));
    }

    /// Describes how the two runs' adapters differ in what their weights mean, or returns `None`.
    pub(super) fn adapter_differences(&self, other: &Self, places: [&str; 2]) -> Option<String> {
        let [ours, theirs] = [self, other].map(|side| {
            let mut settings = side.settings.clone();
            settings.retain(|key, _| key.starts_with("lora") && key != "lora.dropout");
            Self { settings, ..Self::default() }
        });
        ours.differences(&theirs, places)
    }

    /// Returns the hash of the input that the recipe key `key` names.
    pub fn content_of(&self, key: &str) -> Option<&String> {
        self.contents.get(key)
    }

    pub fn setting(&self, key: &str) -> &Value {
        self.settings.get(key).unwrap_or_default()
    }

    /// Returns this fingerprint with the number of steps or epochs that `other` has.
    pub(super) fn with_length_of(mut self, other: &Self) -> Self {
        self.settings.retain(|key, _| !LENGTH_KEYS.contains(&key.as_str()));
        self.settings.extend(
            LENGTH_KEYS.iter().filter_map(|&key| Some((key.into(), other.settings.get(key)?.clone()))),
        );
        self
    }

    pub fn has_length_of(&self, other: &Self) -> bool {
        LENGTH_KEYS.iter().all(|key| self.setting(key) == other.setting(key))
    }

    /// Returns whether the two agree on every setting that both have.
    pub fn has_settings_of(&self, other: &Self) -> bool {
        self.settings.iter().all(|(key, ours)| other.settings.get(key).is_none_or(|theirs| theirs == ours))
    }

    /// Describes each difference, or returns `None`. `places` say where `self` and `other` come from.
    ///
    /// A setting that one side lacks has its default there, so a key that a later zrl adds does not keep an older
    /// run from resuming.
    pub(super) fn differences(&self, other: &Self, places: [&str; 2]) -> Option<String> {
        let [our_place, their_place] = places;
        let defaults = Recipe::default().keys();
        let show = |value: &Value| if value.is_null() { "unset".into() } else { value.to_string() };
        let mut differences = Vec::new();
        for key in self.settings.keys().chain(other.settings.keys()).collect::<BTreeSet<_>>() {
            let [ours, theirs] =
                [self, other].map(|side| side.settings.get(key).or(defaults.get(key)).unwrap_or_default());
            if ours != theirs {
                differences.push(format!(
                    "{key} is {} {our_place} and {} {their_place}",
                    show(ours),
                    show(theirs)
                ));
            }
        }
        for name in self.contents.keys().chain(other.contents.keys()).collect::<BTreeSet<_>>() {
            if self.contents.get(name) != other.contents.get(name) {
                differences.push(format!("the content of {name} differs"));
            }
        }
        (!differences.is_empty()).then(|| differences.join("; "))
    }

    /// Collective. Refuses a job whose ranks have different fingerprints.
    pub fn require_same_on_all_ranks(&self, world: &World) -> Result<()> {
        let all = world.all_gather_object(Ok(self.clone()))?;
        for (rank, other) in all.iter().enumerate() {
            if let Some(differences) = all[0].differences(other, ["on rank 0", &format!("on rank {rank}")]) {
                bad_input!("rank {rank} is not running the same job as rank 0: {differences}");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_has_an_effect() {
        let recipe = Recipe::default()
            .with(&[("model.path".into(), "m".into()), ("lora.rank".into(), 1.into())].into());
        let recipe = recipe.unwrap();
        let lacking: Vec<_> =
            recipe.keys().into_keys().filter(|key| recipe.effect_of(key).is_none()).collect();
        assert_eq!(lacking, [""; 0]);
    }

    #[test]
    fn a_key_that_an_older_run_lacks_counts_only_away_from_its_default() {
        let mut recipe = Recipe::default();
        let mut older = RunFingerprint::of_result("test", &[], &recipe);
        older.settings.remove("optimizer.clip").unwrap();
        let differences = |recipe: &Recipe| {
            older.differences(&RunFingerprint::of_result("test", &[], recipe), ["there", "here"])
        };

        recipe.train.keep_last = 7;
        recipe.generation.top_p = 0.5;
        assert_eq!(differences(&recipe), None);
        recipe.optimizer.clip = 2.0;
        assert_eq!(differences(&recipe).unwrap(), "optimizer.clip is 1.0 there and 2.0 here");
    }
}

//! What makes a run the same run, and ranks the same job.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::distributed::World;
use crate::error::{Result, bad_input};
use crate::model::Adapter;
use crate::recipe::{Effect, HeldOut, Keys, Method, Recipe};
use crate::storage::fingerprint;
use crate::train::inputs::Inputs;

/// Facts by name. Those in `fingerprints` mean nothing to a reader, so only their names are shown.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunFingerprint {
    settings: BTreeMap<String, Value>,
    fingerprints: BTreeMap<String, String>,
}

impl RunFingerprint {
    /// The settings that change a run's result.
    pub fn of_result(method: Method, recipe: &Recipe) -> Self {
        let sections = [method.name(), if method == Method::Grpo { "generation" } else { "" }];
        Self::from_keys(method.name(), recipe, recipe.keys_of_result(&sections))
    }

    /// An adapter's settings count as they are resolved, since a default may be written out or not.
    pub fn with_inputs(mut self, inputs: &Inputs) -> Self {
        let adapter = inputs.policy.as_ref().and_then(|policy| policy.source.adapter.as_ref());
        self.settings.extend(adapter.map(|_| ("lora".into(), "on".into())));
        let described = adapter.into_iter().flat_map(Adapter::describe);
        self.settings.extend(described.map(|(key, value)| (format!("lora.{key}"), value)));
        Self { settings: self.settings, ..Self::of_inputs(inputs) }
    }

    pub fn has_settings_of(&self, other: &Self) -> bool {
        self.settings.iter().all(|(key, ours)| other.settings.get(key).is_none_or(|theirs| theirs == ours))
    }

    /// All that ranks must agree on before they read anything.
    pub fn of_settings(command: &str, recipe: &Recipe) -> Self {
        let mut settings = recipe.keys();
        settings.retain(|key, _| recipe.effect_of(key) != Some(Effect::Path));
        settings.insert("the version of zrl".into(), env!("CARGO_PKG_VERSION").into());
        Self::from_keys(command, recipe, settings)
    }

    fn from_keys(command: &str, recipe: &Recipe, mut settings: Keys) -> Self {
        if let Some(HeldOut::Files(_)) = recipe.data.eval {
            settings.insert("data.eval".into(), "files".into());
        }
        settings.insert("command".into(), command.into());
        Self { settings, ..Self::default() }
    }

    pub fn of_inputs(Inputs { datasets, policy, reference, reward_model, .. }: &Inputs) -> Self {
        let mut data = datasets.sources().map(|split| &split.dataset.source_fingerprint);
        let of_reward_text = reward_model
            .as_ref()
            .map(|(_, tokenizer)| fingerprint(&(&tokenizer.fingerprint, tokenizer.default_template())));
        let named = [
            ("data.train", data.next()),
            ("data.eval", data.next()),
            ("data.template", Some(&datasets.template_fingerprint)),
            ("model.tokenizer", Some(&datasets.tokenizer.fingerprint)),
            ("model.path", policy.as_ref().map(|model| &model.fingerprint)),
            ("reward_model.path", reward_model.as_ref().map(|(model, _)| &model.fingerprint)),
            ("reward_model.tokenizer", of_reward_text.as_ref()),
            ("reference.path", reference.as_ref().map(|model| &model.fingerprint)),
        ];
        let fingerprints = named.into_iter().filter_map(|(name, value)| Some((name.into(), value?.clone())));
        Self { fingerprints: fingerprints.collect(), ..Self::default() }
    }

    /// Each difference in words, or `None`. A setting that one side lacks has its default there.
    pub fn differences(&self, other: &Self, [there, here]: [&str; 2]) -> Option<String> {
        let defaults = Recipe::default().keys();
        let keys: BTreeSet<_> = self.settings.keys().chain(other.settings.keys()).collect();
        let changed = keys.into_iter().filter_map(|key| {
            let [ours, theirs] = [self, other].map(|side| side.settings.get(key).or(defaults.get(key)));
            let (ours, theirs) = ours.zip(theirs).filter(|(ours, theirs)| ours != theirs)?;
            let show = |value: &Value| if value.is_null() { "unset".into() } else { value.to_string() };
            Some(format!("{key} is {} {there} and {} {here}", show(ours), show(theirs)))
        });
        let names: BTreeSet<_> = self.fingerprints.keys().chain(other.fingerprints.keys()).collect();
        let altered =
            names.into_iter().filter(|name| self.fingerprints.get(*name) != other.fingerprints.get(*name));
        let all: Vec<_> =
            changed.chain(altered.map(|name| format!("the content of {name} differs"))).collect();
        (!all.is_empty()).then(|| all.join("; "))
    }
}

pub(crate) fn require_same_on_all_ranks(world: &World, own: &RunFingerprint) -> Result<()> {
    let all = world.all_gather_object(Ok(own.clone()))?;
    for (rank, other) in all.iter().enumerate() {
        if let Some(differences) = all[0].differences(other, ["on rank 0", &format!("on rank {rank}")]) {
            bad_input!("rank {rank} is not running the same job as rank 0: {differences}");
        }
    }
    Ok(())
}

//! A run as its folder describes it: the model that it began from, the one that it has trained, and how it samples and grades.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::checkpoint::RunState;
use crate::checkpoint::names::{CHECKPOINTS, MANIFEST, MODEL, RUN_JSON};
use crate::error::{AtPath, Result, bad_input};
use crate::hub::Pins;
use crate::recipe::{Effect, Keys, Method, Recipe};
use crate::storage::read_json;
use crate::train::NamedCode;

/// The sections of a run's recipe that say what its models are, and how they are sampled and graded.
const SECTIONS: [&str; 6] = ["model", "reward_model", "teacher", "data", "generation", "grpo"];
/// The keys that name functions, which a caller in Python may have passed as objects.
const FUNCTION_KEYS: [&str; 3] = ["grpo.rewards", "grpo.tools", "grpo.environment"];

pub(crate) struct StoredRun {
    pub(super) folder: PathBuf,
    /// The run's folder, or the checkpoint in it that was named.
    pub(super) trained: PathBuf,
    pub(super) method: Method,
    pub(super) state: RunState,
    /// The recipe's keys, with the model that the run began from as `model`.
    keys: Keys,
    /// The keys that are left out, since only the Python program that ran the training had their functions.
    pub(super) lost_keys: Vec<&'static str>,
}

impl StoredRun {
    /// `path` is a run's folder, its model or one of its checkpoints.
    pub fn open(path: &Path) -> Result<Self> {
        let Some(folder) = Self::folder_of(path) else {
            bad_input!(
                "{} is no run's folder: it has no {RUN_JSON}. To set any two models side by side, use `zrl compare`",
                path.display()
            );
        };
        let file = folder.join(RUN_JSON);
        let json: Value = read_json(&file)?;
        let state: RunState = serde_json::from_value(json.clone()).reading(&file)?;
        if state.is_of_newer_zrl() {
            bad_input!("{} holds a run of a newer zrl", folder.display());
        }
        let method = serde_json::from_value(state.fingerprint.setting("command").clone()).reading(&file)?;

        let mut keys = keys_of(&json, &state);
        let is_given =
            |key: &&str| keys.get(*key).is_some_and(|value| value.to_string().contains("\"<python>:"));
        let lost_keys: Vec<_> = FUNCTION_KEYS.into_iter().filter(is_given).collect();
        keys.retain(|key, _| !lost_keys.contains(&key.as_str()));
        let trained = if path.join(MANIFEST).exists() { path.into() } else { folder.clone() };
        Ok(Self { folder, trained, method, state, keys, lost_keys })
    }

    pub(super) fn folder_of(path: &Path) -> Option<PathBuf> {
        let parent = path.parent().unwrap_or(path);
        let folder = match path {
            _ if path.join(RUN_JSON).exists() => path,
            _ if path.ends_with(MODEL) => parent,
            _ if parent.ends_with(CHECKPOINTS) && path.join(MANIFEST).exists() => parent.parent()?,
            _ => return None,
        };
        let folder = if folder == Path::new("") { Path::new(".") } else { folder };
        Some(folder.to_owned()).filter(|folder| folder.join(RUN_JSON).exists())
    }

    /// Returns the recipe with the model that the run began from, and with these `overrides`.
    pub fn recipe(&self, overrides: &[String]) -> Result<Recipe> {
        let mut recipe = Recipe::of_keys("eval", &self.keys, overrides)?;
        if !self.is_as_stored(&recipe, "model.path") && self.is_as_stored(&recipe, "model.revision") {
            recipe.model.revision = None;
        }
        Ok(recipe)
    }

    /// Returns the recipe with only the keys that say how any model is prompted, sampled and graded.
    pub(super) fn recipe_for_grading(&self, overrides: &[String]) -> Result<Recipe> {
        let applies = |key: &str| {
            ["generation.", "grpo.", "reward_model."].iter().any(|section| key.starts_with(section))
                || [
                    "data.system_prompt",
                    "data.source_prefix",
                    "data.chat_template_kwargs",
                    "data.processor_kwargs",
                ]
                .contains(&key)
        };
        let mut keys = self.keys.clone();
        keys.retain(|key, _| applies(key));
        Recipe::of_keys("compare", &keys, overrides)
    }

    /// Refuses code that `recipe` has from run.json, unless the user has trained with it or `trusts_code`.
    pub fn require_trusted(&self, recipe: &Recipe, trusts_code: bool) -> Result<()> {
        let is_foreign = |code: &NamedCode| self.is_as_stored(recipe, code.key) && !code.is_trusted();
        let foreign = NamedCode::all_in(&recipe.grpo).into_iter().filter(is_foreign);
        let lines: String = foreign.map(|NamedCode { key, text }| format!("\n  {key}: {text}")).collect();
        if !lines.is_empty() && !trusts_code {
            bad_input!(
                "{} names code or a judge that you have not trained with. If you trust these, add --trust-code:{lines}",
                self.folder.join(RUN_JSON).display()
            );
        }
        Ok(())
    }

    /// Returns whether `recipe` has the run's own value for a key, and not one from the command line.
    pub(super) fn is_as_stored(&self, recipe: &Recipe, key: &str) -> bool {
        let (section, name) = key.split_once('.').unwrap_or_default();
        let written = recipe.written().get(section).and_then(|keys| keys.get(name));
        json!(written) == json!(self.keys.get(key))
    }

    pub(super) fn pins(&self) -> Pins {
        self.state.pins.clone().resumed()
    }
}

/// Returns the keys of the recipe in run.json that still apply, perhaps on another machine and from another folder.
fn keys_of(run: &Value, state: &RunState) -> Keys {
    let (stored, defaults) = (&run["recipe"], Recipe::default());
    let mut keys = Keys::new();
    for section in SECTIONS {
        for (name, value) in stored[section].as_object().into_iter().flatten() {
            let key = format!("{section}.{name}");
            if defaults.effect_of(&key) != Some(Effect::Execution) || section == "grpo" {
                keys.insert(key, without_nulls(value));
            }
        }
    }
    keys.extend(
        ["seed", "precision", "init_from"]
            .map(|name| (format!("train.{name}"), stored["train"][name].clone())),
    );
    // run.json's recipe has the number that "auto" came to.
    keys.insert("data.max_length".into(), state.fingerprint.setting("data.max_length").clone());
    // The trained model carries its chat template, whose file may be gone.
    keys.retain(|key, value| key != "data.template" || ["none", "chat"].iter().any(|word| value == word));

    let exists = |path: &Value| path.as_str().is_some_and(|path| Path::new(path).exists());
    let start = &run["models"]["policy"]["began_from"];
    for name in ["path", "adapter"].into_iter().filter(|name| exists(&start[name])) {
        keys.insert(format!("model.{name}"), start[name].clone());
    }
    if exists(&stored["output"]["cache_dir"]) {
        keys.insert("output.cache_dir".into(), stored["output"]["cache_dir"].clone());
    }
    keys.retain(|_, value| ![Value::Null, json!([]), json!({}), json!("")].contains(value));
    keys
}

/// TOML has no null, and a key that is left out means the same.
fn without_nulls(value: &Value) -> Value {
    let Value::Object(fields) = value else { return value.clone() };
    let set = fields.iter().filter(|(_, value)| !value.is_null());
    set.map(|(name, value)| (name.clone(), without_nulls(value))).collect()
}

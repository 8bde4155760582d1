//! The recipe that an import builds up, and its list of what was not carried over.

use std::fmt::Write as _;

use serde_json::{Value, json};

use super::files::Settings;
use crate::error::Result;
use crate::objective::check_recipe;
use crate::recipe::{Keys, Method, Recipe};

const SECTIONS: [&str; 16] = [
    "model",
    "reference",
    "teacher",
    "reward_model",
    "lora",
    "data",
    "train",
    "optimizer",
    "sft",
    "dpo",
    "kto",
    "reward",
    "grpo",
    "distill",
    "generation",
    "output",
];
/// A recipe must name a model, and this stands in until the import finds one.
const NO_MODEL: &str = "MODEL";

/// Keys that tune speed, memory or logging, for which zrl has no need. A trailing `*` matches any ending.
const UNNEEDED: &[&str] = &[
    "attn_implementation",
    "dataloader_num_workers",
    "dataloader_pin_memory",
    "dataloader_persistent_workers",
    "dataloader_prefetch_factor",
    "dataset_num_proc",
    "ddp_*",
    "disable_tqdm",
    "do_eval",
    "do_train",
    "ds3_gather_for_generation",
    "eval_accumulation_steps",
    "gradient_checkpointing_kwargs.*",
    "activation_checkpointing_kwargs.*",
    "log_*",
    "logging_*",
    "lora_task_type",
    "num_completions_to_print",
    "overwrite_output_dir",
    "pad_to_multiple_of",
    "pad_token",
    "padding_free",
    "per_device_eval_batch_size",
    "precompute_ref_*",
    "remove_unused_columns",
    "resume_from_checkpoint",
    "tf32",
    "torch_compile*",
    "trust_remote_code",
    "use_liger*",
    "use_vllm",
    "vllm_*",
    "zero_optimization.*",
    "run_name",
    "hub_strategy",
    "steps_per_print",
    "wall_clock_breakdown",
    "fp16.*",
    "compute_environment",
    "debug",
    "deepspeed_config.*",
    "downcast_bf16",
    "enable_cpu_affinity",
    "fsdp_config.*",
    "gpu_ids",
    "machine_rank",
    "main_*",
    "num_machines",
    "rdzv_backend",
    "same_network",
    "tpu_*",
];

pub(crate) struct ImportedRecipe {
    /// The recipe as TOML. Its comments list each key that was not carried over.
    pub text: String,
    /// The keys that were not carried over, and whose absence may change the result.
    pub lost_keys: Vec<String>,
    /// A sentence for each guess that the import has made, such as the trainer, for standard error.
    pub guesses: Vec<String>,
}

pub(super) struct Draft {
    recipe: Recipe,
    /// Each key whose absence may change the result, with the reason.
    lost: Vec<(String, String)>,
    unneeded: Vec<String>,
    notes: Vec<String>,
    guesses: Vec<String>,
}

impl Draft {
    pub fn new() -> Result<Self> {
        let recipe = Recipe::default().with(&[("model.path".into(), json!(NO_MODEL))].into())?;
        Ok(Self { recipe, lost: Vec::new(), unneeded: Vec::new(), notes: Vec::new(), guesses: Vec::new() })
    }

    /// Sets a key of the recipe. If zrl refuses the value, `source` is listed as not carried over instead.
    pub fn set(&mut self, source: &str, key: &str, value: impl Into<Value>) {
        let with = |value| {
            self.recipe
                .with(&Keys::from([(key.into(), value)]))
                .and_then(|recipe| check_recipe(&recipe).map(|()| recipe))
        };
        let value = value.into();
        // TRL's parser also takes a number in quotes.
        let unquoted =
            value.as_str().and_then(|text| serde_json::from_str(text).ok()).filter(Value::is_number);
        match with(value).or_else(|error| unquoted.map_or(Err(error), with)) {
            Ok(recipe) => self.recipe = recipe,
            Err(error) => self.lose(source, &error.to_string()),
        }
    }

    /// Carries over each of these keys that `settings` has. A pair is a key there, and the recipe's key for it.
    pub fn carry(&mut self, settings: &mut Settings, pairs: &[(&str, &str)]) {
        for (source, key) in pairs {
            if let Some(value) = settings.take(source) {
                self.set(source, key, value);
            }
        }
    }

    /// Carries over a key, or else writes TRL's default.
    pub fn carry_or(&mut self, settings: &mut Settings, source: &str, key: &str, default: impl Into<Value>) {
        self.set(source, key, settings.take(source).unwrap_or(default.into()));
    }

    pub fn sets(&self, section: &str, key: &str) -> bool {
        self.recipe.sets(section, key)
    }

    pub fn lose(&mut self, source: &str, reason: &str) {
        self.lost.push((source.into(), reason.into()));
    }

    pub fn note(&mut self, text: &str) {
        self.notes.push(text.into());
    }

    /// Adds a note that standard error shows too.
    pub fn announce(&mut self, text: &str) {
        self.note(text);
        self.guesses.push(text.into());
    }

    /// Lists the keys that no translation has read. Their values are never shown, since one may be a token.
    pub fn list_unread(&mut self, settings: Settings) {
        for (key, value) in settings.keys {
            let matches = |pattern: &&str| {
                pattern.strip_suffix('*').map_or(key == *pattern, |start| key.starts_with(start))
            };
            if UNNEEDED.iter().any(matches) || value == "auto" {
                self.unneeded.push(key);
            } else {
                self.lose(
                    &key,
                    "zrl has no such setting, or none that goes with this value and the other keys",
                );
            }
        }
    }

    pub fn finish(mut self, method: Option<Method>, ranks: u64) -> ImportedRecipe {
        let mut written = self.recipe.written().clone();
        if let Some(method) = method {
            written.entry(method.name()).or_insert(toml::Table::new().into());
        }
        if self.recipe.model.path == NO_MODEL {
            self.note("The file names no model, so set model.path.");
        }
        if self.recipe.data.train.0.is_empty() {
            self.note("The file names no data, so set data.train, or pass `data` to zrl.train.");
        }

        let command = method.map_or("COMMAND", Method::name);
        let mut text = format!(
            "# This recipe is imported from TRL. Run it with: zrl {command} RECIPE --ranks {ranks}\n"
        );
        for note in &self.notes {
            add_comment(&mut text, note);
        }
        for (name, section) in
            SECTIONS.iter().filter_map(|name| Some((name, written.get(*name)?.as_table()?)))
        {
            let section = toml::Table::from_iter([(name.to_string(), section.clone().into())]);
            let _ = write!(text, "\n{section}");
        }

        if !self.lost.is_empty() {
            text += "\n# These keys are not carried over, which may change the result:\n";
        }
        for (key, reason) in &self.lost {
            add_comment(&mut text, &format!("  {key}: {reason}"));
        }
        if !self.unneeded.is_empty() {
            text += "\n# These keys are not carried over, since zrl does not need them:\n";
        }
        for key in &self.unneeded {
            add_comment(&mut text, &format!("  {key}"));
        }
        ImportedRecipe {
            text,
            lost_keys: self.lost.into_iter().map(|(key, _)| key).collect(),
            guesses: self.guesses,
        }
    }
}

/// A key is the user's text, and a line break in it must not end the comment.
fn add_comment(text: &mut String, comment: &str) {
    let _ = writeln!(text, "# {}", comment.replace(char::is_control, " "));
}

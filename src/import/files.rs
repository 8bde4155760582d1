//! Reads the files to import, and tells by its keys which tool each is for.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::{AtPath, Result, bad_input};
use crate::recipe::{Keys, dotted};
use crate::storage::read_text_or_pipe;

const DEEPSPEED_KEYS: [&str; 3] = ["zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size"];
const ACCELERATE_KEYS: [&str; 4] =
    ["distributed_type", "compute_environment", "deepspeed_config", "num_machines"];

/// An alias can repeat at most the whole file, so their number times the file's size bounds what it expands to.
const MOST_BYTES_WITH_ALIASES: usize = 4 << 20;

/// The keys of one file, by their dotted names. A key is removed once it is read, so those that remain were not understood.
#[derive(Default)]
pub(super) struct Settings {
    /// The file's name, which is empty if there is no such file.
    pub file: String,
    pub keys: Keys,
}

#[derive(Default)]
pub(super) struct ConfigFiles {
    pub trl: Settings,
    pub deepspeed: Settings,
    pub accelerate: Settings,
}

impl ConfigFiles {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut files = Self::default();
        for path in paths {
            files.add(path)?;
        }
        if files.trl.file.is_empty() {
            bad_input!("none of these files is TRL's. Add the YAML file that `trl dpo --config` takes");
        }

        // A file that another one names is read too, if it is there and none of its kind was given.
        for key in ["accelerate_config", "deepspeed", "deepspeed_config.deepspeed_config_file"] {
            let of_its_kind = if key == "accelerate_config" { &files.accelerate } else { &files.deepspeed };
            let is_given = !of_its_kind.file.is_empty();
            let naming = if key.contains('.') { &mut files.accelerate } else { &mut files.trl };
            let named = naming.keys.get(key).and_then(Value::as_str).map(PathBuf::from);
            if let Some(path) = named.filter(|path| is_given || path.is_file()) {
                naming.take(key);
                if !is_given {
                    files.add(&path)?;
                }
            }
        }
        Ok(files)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        // JSON is YAML too.
        let text = read_text_or_pipe(path)?;
        if text.matches('*').count().saturating_mul(text.len()) > MOST_BYTES_WITH_ALIASES {
            bad_input!("{} has too many aliases for its size. Write their values out", path.display());
        }
        let mut yaml: serde_norway::Value = serde_norway::from_str(&text).reading(path)?;
        yaml.apply_merge().reading(path)?;
        if let Some(key) = key_that_is_not_finite(&yaml) {
            bad_input!("{}: {key} is not a finite number", path.display());
        }
        let Value::Object(table) = serde_json::to_value(yaml).reading(path)? else {
            bad_input!(
                "{} holds no settings. It must be YAML or JSON, with lines such as `learning_rate: 1e-6`",
                path.display()
            );
        };
        let has_any = |keys: &[&str]| keys.iter().any(|key| table.contains_key(*key));
        let is_trls = has_any(&["model_name_or_path", "output_dir", "learning_rate"]);
        let (tool, slot) = if has_any(&ACCELERATE_KEYS) && !is_trls {
            ("accelerate", &mut self.accelerate)
        } else if has_any(&DEEPSPEED_KEYS) && !is_trls {
            ("DeepSpeed", &mut self.deepspeed)
        } else {
            ("TRL", &mut self.trl)
        };
        if !slot.file.is_empty() {
            bad_input!(
                "{} and {} both look like {tool}'s file. Pass only one of them",
                slot.file,
                path.display()
            );
        }
        let file = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into();
        let mut keys = dotted(table.into());
        // A null leaves TRL's default, except that it lifts the limit on length.
        keys.retain(|key, value| !value.is_null() || key == "max_length");
        // TRL reads YAML 1.1, in which these words are booleans too.
        for value in keys.values_mut().filter(|_| tool == "TRL") {
            match value.as_str().map(str::to_lowercase).as_deref() {
                Some("yes" | "on") => *value = true.into(),
                Some("no" | "off") => *value = false.into(),
                _ => {}
            }
        }
        *slot = Settings { file, keys };
        Ok(())
    }
}

impl Settings {
    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    /// Removes a key, and returns its value. DeepSpeed's "auto" means TRL's value, and so counts as none.
    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.keys.remove(key).filter(|value| value != "auto")
    }

    /// Does what `take` does, but leaves a value that `read` does not accept, so that it is listed as not carried over.
    pub fn take_as<T>(&mut self, key: &str, read: impl Fn(&Value) -> Option<T>) -> Option<T> {
        let value = read(self.keys.get(key)?)?;
        self.keys.remove(key);
        Some(value)
    }

    pub fn take_flag(&mut self, key: &str) -> Option<bool> {
        self.take_as(key, Value::as_bool)
    }

    pub fn take_text(&mut self, key: &str) -> Option<String> {
        self.take_as(key, |value| value.as_str().map(Into::into))
    }

    pub fn take_number(&mut self, key: &str) -> Option<f64> {
        self.take_as(key, as_number)
    }

    /// Takes a whole number above 0.
    pub fn take_count(&mut self, key: &str) -> Option<u64> {
        self.take_as(key, |value| {
            let number = as_number(value)?;
            (number >= 1.0 && number.fract() == 0.0).then_some(number as u64)
        })
    }

    /// Takes a list, or one value that stands for a list of one.
    pub fn take_list(&mut self, key: &str) -> Vec<Value> {
        self.take(key).map_or(Vec::new(), |value| value.as_array().cloned().unwrap_or(vec![value]))
    }

    /// Removes the keys below `table`, and returns them by their names within it.
    pub fn take_table(&mut self, table: &str) -> serde_json::Map<String, Value> {
        let prefix = format!("{table}.");
        let below = self.keys.extract_if(.., |key, _| key.starts_with(&prefix));
        below.map(|(key, value)| (key[prefix.len()..].into(), value)).collect()
    }
}

/// JSON has no NaN or infinity, so such a value would become null, which stands for the default.
fn key_that_is_not_finite(yaml: &serde_norway::Value) -> Option<&str> {
    yaml.as_mapping()?.iter().find_map(|(key, value)| match value.as_f64() {
        Some(number) if !number.is_finite() => key.as_str(),
        _ => key_that_is_not_finite(value),
    })
}

/// TRL's parser also takes a number in quotes.
pub(super) fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

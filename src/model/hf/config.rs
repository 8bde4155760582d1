//! Validated access to the keys of a config.json.

use std::path::Path;

use regex::{Captures, Regex};
use serde_json::{Map, Value};

use crate::error::{AtPath, Result};
use crate::ops::Activation;
use crate::storage::read_text;

/// These limits on sizes and counts are far beyond any real model. They keep a damaged file from overflowing a
/// multiplication or exhausting memory.
pub(in crate::model) const MAX_SIZE: i64 = 1 << 22;
pub(in crate::model) const MAX_COUNT: i64 = 1 << 10;
pub(in crate::model) const MAX_HEAD_WIDTH: i64 = 1 << 12;

pub(in crate::model) const TEXT_CONFIG: &str = "text_config";

/// A result whose error says why a config cannot be used.
pub(in crate::model) type ConfigResult<T> = Result<T, String>;

/// The keys of a config.json, with its family's defaults filled in.
pub(in crate::model) struct HfConfig {
    keys: Map<String, Value>,
    defaults: Vec<Value>,
}

/// Reads a config.json. Before version 5, transformers wrote a bare `Infinity`, which is no JSON. That gets its later spelling.
pub(in crate::model) fn read_config(path: &Path) -> Result<Value> {
    let string_or_infinity = Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity)"#).reading(path)?;
    let respell = |found: &Captures| {
        found.get(1).map_or(found[0].into(), |bare| format!(r#"{{"__float__": "{}"}}"#, bare.as_str()))
    };
    serde_json::from_str(&string_or_infinity.replace_all(&read_text(path)?, respell)).reading(path)
}

/// Returns whether a config.json's `architectures` names the `classifier`. Rejects any other class than that and `class`.
pub(in crate::model) fn read_class(
    json: &Value,
    class: &str,
    classifier: Option<&str>,
) -> ConfigResult<bool> {
    let classes = json["architectures"].as_array().map(Vec::as_slice).unwrap_or_default();
    let classifier = classifier.filter(|classifier| json["architectures"][0] == *classifier);
    // T5's first checkpoints have an older name for the same class.
    let is_known =
        |name: &str| name == "T5WithLMHeadModel" || name.eq_ignore_ascii_case(classifier.unwrap_or(class));
    if !classes.iter().all(|name| name.as_str().is_some_and(is_known)) {
        return Err(format!("architectures = {} is not implemented", json["architectures"]));
    }

    let labels = json["id2label"].as_object().map(|labels| labels.len() as u64);
    if classifier.is_some() && labels.or(json["num_labels"].as_u64()) != Some(1) {
        return Err("a reward model has one label, and this classifier has more".into());
    }
    Ok(classifier.is_some())
}

/// Returns the part of a config.json that describes the language model, which is all of it unless the model is multimodal.
pub(in crate::model) fn text_config(json: &Value) -> &Value {
    if json[TEXT_CONFIG].is_object() { &json[TEXT_CONFIG] } else { json }
}

pub(in crate::model) fn text_config_mut(json: &mut Value) -> &mut Value {
    if json[TEXT_CONFIG].is_object() { &mut json[TEXT_CONFIG] } else { json }
}

impl HfConfig {
    /// Fills in absent keys from each of `defaults` in turn, keeping explicit nulls.
    pub fn new(json: &Value, defaults: &[Value]) -> Self {
        let mut keys = Map::new();
        for (key, value) in [json].into_iter().chain(defaults).filter_map(Value::as_object).flatten() {
            keys.entry(key).or_insert(value.clone());
        }
        Self { keys, defaults: defaults.into() }
    }

    /// Returns this config with the values that one layer has of its own.
    pub fn overridden_by(&self, own: &Value) -> Self {
        let mut keys = self.keys.clone();
        keys.extend(own.as_object().cloned().unwrap_or_default());
        Self { keys, defaults: self.defaults.clone() }
    }

    /// Returns whether the family has a default for `key`. That marks a feature as one that the family has.
    pub fn has_default(&self, key: &str) -> bool {
        self.defaults.iter().any(|defaults| defaults.get(key).is_some())
    }

    /// Returns a key's value, which is null if the key is absent.
    pub fn get(&self, key: &str) -> &Value {
        self.keys.get(key).unwrap_or(&Value::Null)
    }

    /// Rejects the config unless `key` is absent, null or equal to `only`.
    pub fn require(&self, key: &str, only: Value) -> ConfigResult<()> {
        let value = self.get(key);
        let is_same_number = value.as_f64().is_some_and(|number| Some(number) == only.as_f64());
        if value.is_null() || *value == only || is_same_number {
            Ok(())
        } else {
            Err(format!("{key} = {value} is not implemented"))
        }
    }

    /// Reads a required integer between 1 and `max`.
    pub fn size(&self, key: &str, max: i64) -> ConfigResult<i64> {
        let size = self.get(key).as_i64().filter(|size| (1..=max).contains(size));
        size.ok_or_else(|| format!("{key} must be between 1 and {max}, and is {}", self.get(key)))
    }

    pub fn optional_size(&self, key: &str, max: i64) -> ConfigResult<Option<i64>> {
        (!self.get(key).is_null()).then(|| self.size(key, max)).transpose()
    }

    /// Reads a number that is not negative. An absent or null key gives 0.
    pub fn number(&self, key: &str) -> ConfigResult<f64> {
        let number = if self.get(key).is_null() { Some(0.0) } else { self.get(key).as_f64() };
        number.filter(|number| *number >= 0.0).ok_or_else(|| format!("{key} must be a number, 0 or more"))
    }

    pub fn positive(&self, key: &str) -> ConfigResult<f64> {
        self.get(key)
            .as_f64()
            .filter(|number| *number > 0.0)
            .ok_or_else(|| format!("{key} must be a positive number"))
    }

    pub fn optional_positive(&self, key: &str) -> ConfigResult<Option<f64>> {
        (!self.get(key).is_null()).then(|| self.positive(key)).transpose()
    }

    /// Reads a boolean. An absent or null key gives false.
    pub fn flag(&self, key: &str) -> ConfigResult<bool> {
        match self.get(key) {
            Value::Null => Ok(false),
            value => value.as_bool().ok_or_else(|| format!("{key} must be true or false")),
        }
    }

    pub fn activation(&self, key: &str) -> ConfigResult<Activation> {
        self.get(key)
            .as_str()
            .and_then(Activation::named)
            .ok_or_else(|| format!("{key} = {} is not implemented", self.get(key)))
    }
}

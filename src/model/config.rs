//! Validated access to the keys of a config.json.

use serde_json::{Map, Value, json};

use crate::ops::Activation;

/// These limits on sizes and counts are far beyond any real model. They keep a damaged file from overflowing a
/// multiplication or exhausting memory.
pub(super) const MAX_SIZE: i64 = 1 << 22;
pub(super) const MAX_COUNT: i64 = 1 << 10;

/// A result whose error says why a config cannot be used.
pub(super) type ConfigResult<T> = Result<T, String>;

/// The keys of a config.json, with its family's defaults filled in.
pub(super) struct HfConfig(Map<String, Value>);

impl HfConfig {
    /// Fills in absent keys from each of `defaults` in turn, keeping explicit nulls. Rejects a config whose
    /// `architectures` is not `class`, or that is quantised.
    pub fn new(json: &Value, defaults: &[Value], class: &str) -> ConfigResult<Self> {
        let mut keys = Map::new();
        for (key, value) in [json].into_iter().chain(defaults).filter_map(Value::as_object).flatten() {
            keys.entry(key).or_insert(value.clone());
        }

        let config = Self(keys);
        let classes = config.get("architectures").as_array().map(Vec::as_slice).unwrap_or_default();
        // T5's first checkpoints have an older name for the same class.
        let is_known = |name: &Value| {
            name == "T5WithLMHeadModel" || name.as_str().is_some_and(|name| name.eq_ignore_ascii_case(class))
        };
        if !classes.iter().all(is_known) {
            return Err(format!("architectures = {} is not implemented", config.get("architectures")));
        }
        config.require("quantization_config", json!(null))?;
        Ok(config)
    }

    /// Returns a key's value, which is null if the key is absent.
    pub fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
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

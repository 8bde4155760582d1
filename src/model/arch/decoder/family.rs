//! One `model_type` of decoder, and the way from its config.json to a model.

use serde_json::{Value, json};

use super::config::DecoderConfig;
use super::stages;
use crate::model::ModelSpec;
use crate::model::hf::config::{ConfigResult, HfConfig, read_class};
use crate::model::spec::TEXT_PREFIX;

pub(in crate::model) struct Family {
    pub model_type: &'static str,
    /// The name of the family's causal LM class in transformers.
    pub class: &'static str,
    /// The name of its sequence classification class, if transformers has one.
    pub classifier: Option<&'static str>,
    /// Returns the defaults of the family's config class in transformers, where they differ from Llama's.
    pub(super) defaults: fn() -> Value,
    /// Chooses the parts of each layer, and rejects what zrl does not implement.
    pub(super) configure: fn(&HfConfig) -> ConfigResult<DecoderConfig>,
}

impl Family {
    /// Builds the model that a config.json of this family describes.
    pub fn spec(&self, json: &Value) -> ConfigResult<ModelSpec> {
        let classifies = read_class(json, self.class, self.classifier)?;
        Ok(stages::spec(&self.decoder(json)?, TEXT_PREFIX, classifies, None))
    }

    pub(super) fn decoder(&self, json: &Value) -> ConfigResult<DecoderConfig> {
        let llama_defaults = json!({ "rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu" });
        (self.configure)(&HfConfig::new(json, &[(self.defaults)(), llama_defaults]))
    }
}

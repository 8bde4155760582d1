//! Picks the architecture that a config.json names by its `model_type`.

use serde_json::{Value, json};

use super::config::ConfigResult;
use super::{ModelSpec, decoder, t5};

/// Builds the model that a config.json describes. A feature that zrl does not implement is rejected by name.
pub(super) fn spec(json: &Value) -> ConfigResult<ModelSpec> {
    let model_type = json["model_type"].as_str().unwrap_or_default();
    match decoder::FAMILIES.iter().find(|family| family.model_type == model_type) {
        Some(family) => family.spec(json),
        None if model_type == t5::MODEL_TYPE => t5::spec(json),
        None => {
            let known: Vec<_> =
                decoder::FAMILIES.iter().map(|family| family.model_type).chain([t5::MODEL_TYPE]).collect();
            Err(format!(
                "model_type is {}, and those that zrl knows are {}",
                json["model_type"],
                known.join(", ")
            ))
        }
    }
}

/// Returns the config.json of the same decoder as a reward model, whose head gives one score.
pub(super) fn classifier_config(json: &Value) -> ConfigResult<Value> {
    let family = decoder::FAMILIES.iter().find(|family| json["model_type"] == family.model_type);
    let mut json = json.clone();
    json["architectures"] = json!([family.ok_or("only a decoder can be a reward model")?.classifier()]);
    json["id2label"] = json!({ "0": "LABEL_0" });
    json["label2id"] = json!({ "LABEL_0": 0 });
    Ok(json)
}

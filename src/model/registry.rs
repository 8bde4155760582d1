//! Picks the architecture that a config.json names by its `model_type`.

use serde_json::{Value, json};

use super::config::ConfigResult;
use super::{ModelSpec, decoder, t5};

/// The model that the config describes. What is not implemented is refused by name.
pub(super) fn spec(json: &Value) -> ConfigResult<ModelSpec> {
    let kind = json["model_type"].as_str().unwrap_or_default();
    match decoder::FAMILIES.iter().find(|family| family.model_type == kind) {
        Some(family) => family.spec(json),
        None if kind == t5::MODEL_TYPE => t5::spec(json),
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

/// The config of the same decoder with a head of one score.
pub(super) fn of_classifier(json: &Value) -> ConfigResult<Value> {
    let family = decoder::FAMILIES.iter().find(|family| json["model_type"] == family.model_type);
    let mut json = json.clone();
    json["architectures"] = json!([family.ok_or("only a decoder can be a reward model")?.classifier()]);
    (json["id2label"], json["label2id"]) = (json!({ "0": "LABEL_0" }), json!({ "LABEL_0": 0 }));
    Ok(json)
}

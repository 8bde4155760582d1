//! Picks the architecture that a config.json names by its `model_type`.

use serde_json::{Value, json};

use super::decoder::{MULTIMODAL, families};
use super::t5;
use crate::model::ModelSpec;
use crate::model::hf::config::ConfigResult;
use crate::model::spec::Quantization;

/// The names by which transformers knows one architecture.
struct Names {
    model_type: &'static str,
    class: &'static str,
    classifier: Option<&'static str>,
}

fn all_names() -> impl Iterator<Item = Names> {
    let decoders = families().map(|own| Names {
        model_type: own.model_type,
        class: own.class,
        classifier: own.classifier,
    });
    let multimodal = MULTIMODAL.iter().map(|own| Names {
        model_type: own.model_type,
        class: own.class,
        classifier: own.classifier,
    });
    decoders.chain(multimodal).chain([Names {
        model_type: t5::MODEL_TYPE,
        class: t5::CLASS,
        classifier: None,
    }])
}

/// Builds the model that a config.json describes. A feature that zrl does not implement is rejected by name.
pub(in crate::model) fn spec(json: &Value) -> ConfigResult<ModelSpec> {
    let model_type = json["model_type"].as_str().unwrap_or_default();
    let mut spec = if let Some(family) = families().find(|family| family.model_type == model_type) {
        family.spec(json)?
    } else if let Some(multimodal) = MULTIMODAL.iter().find(|multimodal| multimodal.model_type == model_type)
    {
        multimodal.spec(json)?
    } else if model_type == t5::MODEL_TYPE {
        t5::spec(json)?
    } else {
        return Err(unknown_family(json));
    };
    spec.stored_as = Quantization::of(json)?;
    Ok(spec)
}

/// Says which family is nearest to the one that a config.json names: that of the same class, or else of the most similar name.
fn unknown_family(json: &Value) -> String {
    let model_type = json["model_type"].as_str().unwrap_or_default();
    let similarity = |names: &Names| {
        f64::from(json["architectures"][0] == names.class)
            + strsim::jaro_winkler(model_type, names.model_type)
    };
    let nearest = all_names().max_by(|one, other| similarity(one).total_cmp(&similarity(other)));
    let mut known: Vec<_> = all_names().map(|names| names.model_type).collect();
    known.sort_unstable();
    format!(
        "model_type is {}, which zrl does not read. The nearest that it reads is {}. It reads {}",
        json["model_type"],
        nearest.map_or("", |names| names.model_type),
        known.join(", ")
    )
}

/// Returns the config.json of the same decoder as a reward model, whose head gives one score.
pub(in crate::model) fn classifier_config(json: &Value) -> ConfigResult<Value> {
    let model_type = &json["model_type"];
    if model_type == t5::MODEL_TYPE {
        return Err("only a decoder can be a reward model".into());
    }
    let Some(classifier) =
        all_names().find(|names| model_type == names.model_type).and_then(|names| names.classifier)
    else {
        return Err(format!(
            "{model_type} cannot be a reward model, since transformers has no class that would load one"
        ));
    };
    let mut json = json.clone();
    json["architectures"] = json!([classifier]);
    json["id2label"] = json!({ "0": "LABEL_0" });
    json["label2id"] = json!({ "LABEL_0": 0 });
    Ok(json)
}

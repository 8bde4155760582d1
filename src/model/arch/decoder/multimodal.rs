//! Checkpoints that hold a decoder beside vision and audio towers. zrl trains the decoder, and carries the rest.

use serde_json::{Value, json};

use super::config::DecoderConfig;
use super::families::{QWEN3_VL_TEXT, families};
use super::stages;
use crate::model::ModelSpec;
use crate::model::hf::config::{ConfigResult, TEXT_CONFIG, read_class};
use crate::model::images::input::ImageInput;
use crate::model::images::tower_size::TowerSize;
use crate::model::spec::{IDEFICS_PREFIX, MULTIMODAL_PREFIX};

const TIED: &str = "tie_word_embeddings";

/// One `model_type` whose config.json has a decoder's config as its `text_config`.
pub(in crate::model) struct Multimodal {
    pub model_type: &'static str,
    /// The name of the generating class in transformers.
    pub class: &'static str,
    /// The name of its sequence classification class, if transformers has one.
    pub classifier: Option<&'static str>,
    /// The decoder's `model_type`, unless `text_config` names another.
    text_model_type: &'static str,
    /// The modules beside the decoder.
    towers: &'static [&'static str],
    /// The start of the names of the decoder's modules.
    prefix: &'static str,
    /// transformers' default for the id of an image's placeholder. A family whose images zrl does not read has none.
    placeholder: Option<u32>,
}

pub(in crate::model) const MULTIMODAL: &[Multimodal] = &[
    Multimodal {
        model_type: "gemma3",
        class: "Gemma3ForConditionalGeneration",
        classifier: Some("Gemma3ForSequenceClassification"),
        text_model_type: "gemma3_text",
        towers: &["vision_tower", "multi_modal_projector"],
        prefix: MULTIMODAL_PREFIX,
        placeholder: Some(262_144),
    },
    Multimodal {
        model_type: "gemma4",
        class: "Gemma4ForConditionalGeneration",
        classifier: None,
        text_model_type: "gemma4_text",
        towers: &["vision_tower", "embed_vision", "audio_tower", "embed_audio"],
        prefix: MULTIMODAL_PREFIX,
        placeholder: Some(258_880),
    },
    Multimodal {
        model_type: "gemma4_unified",
        class: "Gemma4UnifiedForConditionalGeneration",
        classifier: None,
        text_model_type: "gemma4_unified_text",
        towers: &["vision_embedder", "embed_vision", "embed_audio"],
        prefix: MULTIMODAL_PREFIX,
        placeholder: Some(258_880),
    },
    Multimodal {
        model_type: "idefics3",
        class: "Idefics3ForConditionalGeneration",
        classifier: None,
        text_model_type: "llama",
        towers: &["vision_model", "connector"],
        prefix: IDEFICS_PREFIX,
        placeholder: Some(128_257),
    },
    Multimodal {
        model_type: "mistral3",
        class: "Mistral3ForConditionalGeneration",
        classifier: None,
        text_model_type: "mistral",
        towers: &["vision_tower", "multi_modal_projector"],
        prefix: MULTIMODAL_PREFIX,
        placeholder: Some(10),
    },
    Multimodal {
        model_type: "muse_glimmer",
        class: "MuseGlimmerForConditionalGeneration",
        classifier: None,
        text_model_type: "muse_glimmer_text",
        towers: &["vision_tower", "vision_adapter", "vision_projection"],
        prefix: MULTIMODAL_PREFIX,
        placeholder: None,
    },
    Multimodal {
        model_type: "qwen3_5",
        class: "Qwen3_5ForConditionalGeneration",
        classifier: Some("Qwen3_5ForSequenceClassification"),
        text_model_type: "qwen3_5_text",
        towers: &["visual"],
        prefix: MULTIMODAL_PREFIX,
        placeholder: Some(248_056),
    },
    Multimodal {
        model_type: "qwen3_5_moe",
        class: "Qwen3_5MoeForConditionalGeneration",
        classifier: None,
        text_model_type: "qwen3_5_moe_text",
        towers: &["visual"],
        prefix: MULTIMODAL_PREFIX,
        placeholder: Some(248_056),
    },
    Multimodal {
        model_type: "qwen3_vl",
        class: "Qwen3VLForConditionalGeneration",
        classifier: None,
        text_model_type: "qwen3_vl_text",
        towers: &["visual"],
        prefix: MULTIMODAL_PREFIX,
        placeholder: Some(151_655),
    },
    Multimodal {
        model_type: "qwen4",
        class: "Qwen4ForConditionalGeneration",
        classifier: Some("Qwen4ForSequenceClassification"),
        text_model_type: "qwen4_text",
        towers: &["visual"],
        prefix: MULTIMODAL_PREFIX,
        placeholder: Some(248_056),
    },
    Multimodal {
        model_type: "qwen4_moe",
        class: "Qwen4MoeForConditionalGeneration",
        classifier: None,
        text_model_type: "qwen4_moe_text",
        towers: &["visual"],
        prefix: MULTIMODAL_PREFIX,
        placeholder: Some(248_056),
    },
    Multimodal {
        model_type: "smolvlm",
        class: "SmolVLMForConditionalGeneration",
        classifier: None,
        text_model_type: "llama",
        towers: &["vision_model", "connector"],
        prefix: IDEFICS_PREFIX,
        placeholder: Some(128_257),
    },
];

/// Mistral 3's outer config ties the head by default, even if its decoder's does not. transformers then goes by whether the
/// files have a head. This writes that decision into the config, so that checkpoints and exports state it.
pub(in crate::model) fn resolve_tying(json: &mut Value, has_own_head: impl FnOnce() -> Option<bool>) {
    if json["model_type"] == "mistral3"
        && json[TIED] != false
        && json[TEXT_CONFIG].is_object()
        && json[TEXT_CONFIG][TIED] != true
        && let Some(has_own_head) = has_own_head()
    {
        json[TIED] = json!(!has_own_head);
        json[TEXT_CONFIG][TIED] = json!(!has_own_head);
    }
}

impl Multimodal {
    /// Builds the language model of the checkpoint that a config.json describes.
    pub fn spec(&self, json: &Value) -> ConfigResult<ModelSpec> {
        let classifies = read_class(json, self.class, self.classifier)?;
        let mut text = json[TEXT_CONFIG].clone();
        if !text.is_object() {
            return Err(format!("{TEXT_CONFIG} must describe the language model, and is {text}"));
        }
        if !json[TIED].is_null() {
            text[TIED] = json[TIED].clone();
        }

        let model_type = text.get("model_type").cloned().unwrap_or(json!(self.text_model_type));
        let Some(family) = families().chain([&QWEN3_VL_TEXT]).find(|family| model_type == family.model_type)
        else {
            return Err(format!("{TEXT_CONFIG} has the model_type {model_type}, which is not implemented"));
        };
        let mut decoder = family.decoder(&text).map_err(|reason| format!("in {TEXT_CONFIG}, {reason}"))?;
        decoder.carried_modules.extend(self.towers.iter().map(|&tower| tower.into()));
        Ok(stages::spec(&decoder, self.prefix, classifies, self.image_input(json, &decoder)?))
    }

    fn image_input(&self, json: &Value, decoder: &DecoderConfig) -> ConfigResult<Option<ImageInput>> {
        let Some(usual) = self.placeholder.filter(|_| json["vision_config"].is_object()) else {
            return Ok(None);
        };
        let given = json["image_token_id"].as_u64().or(json["image_token_index"].as_u64());
        let feature_layers = match &json["vision_config"]["deepstack_visual_indexes"] {
            _ if self.model_type != "qwen3_vl" => 0,
            indices => indices.as_array().map_or(3, Vec::len),
        };
        if feature_layers >= decoder.layers.len() {
            return Err("deepstack_visual_indexes must be fewer than the language model's layers".into());
        }
        let placeholder = given.map_or(usual, |id| id as u32);
        Ok(Some(ImageInput::new(
            placeholder,
            feature_layers,
            decoder.hidden_size,
            self.towers,
            TowerSize::of(json),
        )))
    }
}

//! Mistral, Ministral and Mixtral.

use serde_json::json;

use crate::model::arch::decoder::config::DecoderConfig;
use crate::model::arch::decoder::family::Family;
use crate::model::arch::decoder::layer_types::{Windows, windows, windows_by_type};
use crate::model::arch::decoder::parts::{
    AttentionConfig, AttentionVariant, ExpertFiles, ExpertsConfig, MlpConfig, MoeConfig, RouterKind,
};
use crate::model::arch::rope;
use crate::model::hf::config::{ConfigResult, HfConfig};

pub(super) const FAMILIES: &[Family] = &[
    Family {
        model_type: "mistral",
        class: "MistralForCausalLM",
        classifier: Some("MistralForSequenceClassification"),
        defaults: || {
            json!({
                "sliding_window": 4096, "num_key_value_heads": 8,
            })
        },
        configure: mistral,
    },
    Family {
        model_type: "ministral",
        class: "MinistralForCausalLM",
        classifier: Some("MinistralForSequenceClassification"),
        defaults: || {
            json!({
                "sliding_window": 4096, "num_key_value_heads": 8,
            })
        },
        configure: mistral,
    },
    Family {
        model_type: "ministral3",
        class: "Ministral3ForCausalLM",
        classifier: Some("Ministral3ForSequenceClassification"),
        defaults: || {
            json!({
                "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "head_dim": 128, "pad_token_id": 11,
                "rope_parameters": { "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0,
                "original_max_position_embeddings": 16_384, "mscale": 1.0, "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1 },
            })
        },
        configure: ministral3,
    },
    Family {
        model_type: "mixtral",
        class: "MixtralForCausalLM",
        classifier: Some("MixtralForSequenceClassification"),
        defaults: || {
            json!({
                "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8, "num_local_experts": 8,
                "num_experts_per_tok": 2,
            })
        },
        configure: mixtral,
    },
];

fn mistral(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    dense(config, AttentionVariant::Plain, windows_by_type(config, |_| true)?)
}

fn ministral3(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let (beta, period) = rope::query_scaling(config)?;
    dense(config, AttentionVariant::ScaledQueries { beta, period }, windows(config, |_| true)?)
}

fn dense(config: &HfConfig, variant: AttentionVariant, windows: Windows) -> ConfigResult<DecoderConfig> {
    let attention = AttentionConfig::read(config, variant)?;
    let mlp = MlpConfig::read(config)?;
    DecoderConfig::new(config, |layer| attention.with_window(windows[layer]), |_| Box::new(mlp))
}

fn mixtral(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let attention = AttentionConfig::read(config, AttentionVariant::Plain)?;
    let windows = windows(config, |_| true)?;
    let keys = ["num_experts", "num_experts_per_tok", "intermediate_size"];
    let experts = ExpertsConfig::read(config, keys, config.activation("hidden_act")?, ExpertFiles::Mixtral)?;
    let moe = MoeConfig { router: RouterKind::Softmax { normalizes: true }, experts, shared: None };
    let mut decoder =
        DecoderConfig::new(config, |layer| attention.with_window(windows[layer]), |_| Box::new(moe))?;
    decoder.note_dropout(config, "router_jitter_noise")?;
    Ok(decoder)
}

//! gpt-oss.

use serde_json::json;

use crate::model::arch::decoder::config::DecoderConfig;
use crate::model::arch::decoder::family::Family;
use crate::model::arch::decoder::layer_types::windows_by_type;
use crate::model::arch::decoder::parts::{
    AttentionConfig, AttentionVariant, BiasedMoeConfig, ExpertFiles, ExpertsConfig,
};
use crate::model::hf::config::{ConfigResult, HfConfig};
use crate::ops::{Activation, ClampedGate};

pub(super) const FAMILIES: &[Family] = &[Family {
    model_type: "gpt_oss",
    class: "GptOssForCausalLM",
    classifier: Some("GptOssForSequenceClassification"),
    defaults: || {
        json!({
            "rms_norm_eps": 1e-5, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128,
            "attention_bias": true, "num_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0, "rope_theta": 15e4, "rope_parameters": { "rope_type": "yarn", "factor": 32.0,
            "truncate": false, "original_max_position_embeddings": 4096 },
        })
    },
    configure: gpt_oss,
}];

fn gpt_oss(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let attention = AttentionConfig::read_with_bias(config, AttentionVariant::Sinks)?;
    let windows = windows_by_type(config, |layer| layer % 2 == 0)?;
    let keys = ["num_experts", "num_experts_per_tok", "intermediate_size"];
    let moe = BiasedMoeConfig {
        experts: ExpertsConfig::read(config, keys, Activation::Silu, ExpertFiles::Interleaved)?,
        gate: ClampedGate {
            alpha: config.positive("swiglu_alpha")?,
            limit: config.positive("swiglu_limit")?,
        },
    };
    DecoderConfig::new(config, |layer| attention.with_window(windows[layer]), |_| Box::new(moe))
}

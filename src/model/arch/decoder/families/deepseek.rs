//! DeepSeek-V3, and GLM-4's mixtures of experts, which have the same router.

use serde_json::json;

use crate::model::arch::decoder::config::DecoderConfig;
use crate::model::arch::decoder::family::Family;
use crate::model::arch::decoder::layer_types::kind_of_each_layer;
use crate::model::arch::decoder::parts::{
    AttentionConfig, AttentionVariant, ExpertFiles, ExpertsConfig, LatentConfig, MixerConfig, MlpConfig,
    MoeConfig, RouterKind, SharedExpert,
};
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT};
use crate::ops::GroupedChoice;

pub(super) const FAMILIES: &[Family] = &[
    Family {
        model_type: "deepseek_v3",
        class: "DeepseekV3ForCausalLM",
        classifier: Some("DeepseekV3ForSequenceClassification"),
        defaults: || {
            json!({
                "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128,
                "v_head_dim": 128, "rope_interleave": true, "first_k_dense_replace": 3,
                "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1,
                "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
                "routed_scaling_factor": 2.5, "num_mtp_layers": 1,
            })
        },
        configure: deepseek_v3,
    },
    Family {
        model_type: "glm4_moe",
        class: "Glm4MoeForCausalLM",
        classifier: None,
        defaults: || {
            json!({
                "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "partial_rotary_factor": 0.5,
                "first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 128,
                "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1,
                "norm_topk_prob": true, "routed_scaling_factor": 1.0, "num_mtp_layers": 1,
            })
        },
        configure: glm4_moe,
    },
    Family {
        model_type: "glm4_moe_lite",
        class: "Glm4MoeLiteForCausalLM",
        classifier: None,
        defaults: || {
            json!({
                "rms_norm_eps": 1e-5, "q_lora_rank": 768, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
                "qk_nope_head_dim": 192, "v_head_dim": 256, "rope_interleave": true,
                "moe_intermediate_size": 1536, "n_routed_experts": 64, "n_shared_experts": 1,
                "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
                "routed_scaling_factor": 1.8, "num_mtp_layers": 1,
            })
        },
        configure: glm4_moe_lite,
    },
];

fn deepseek_v3(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    with_grouped_experts(config, LatentConfig::read(config)?, dense_at_first(config)?)
}

fn glm4_moe_lite(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let kinds = kind_of_each_layer(config, "mlp_layer_types", &["dense", "sparse"], |layer| {
        if layer == 0 { "dense" } else { "sparse" }
    })?;
    with_grouped_experts(config, LatentConfig::read(config)?, |layer| kinds[layer] == "dense")
}

fn glm4_moe(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let variant =
        if config.flag("use_qk_norm")? { AttentionVariant::NormedHeads } else { AttentionVariant::Plain };
    let attention =
        AttentionConfig { output_bias: false, ..AttentionConfig::read_with_bias(config, variant)? };
    with_grouped_experts(config, attention, dense_at_first(config)?)
}

fn dense_at_first(config: &HfConfig) -> ConfigResult<impl Fn(usize) -> bool> {
    let dense_layers = config.number("first_k_dense_replace")? as usize;
    Ok(move |layer| layer < dense_layers)
}

/// Builds a decoder in which a layer has an MLP if it `is_dense`, and otherwise experts.
fn with_grouped_experts(
    config: &HfConfig,
    mixer: impl MixerConfig + Clone + 'static,
    is_dense: impl Fn(usize) -> bool,
) -> ConfigResult<DecoderConfig> {
    // DeepSeek's own code reads these keys, where transformers assumes their published values.
    config.require("scoring_func", json!("sigmoid"))?;
    config.require("topk_method", json!("noaux_tc"))?;
    config.require("moe_layer_freq", json!(1))?;

    let mlp = MlpConfig::read(config)?;
    let keys = ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"];
    let experts = ExpertsConfig::read(config, keys, mlp.activation, ExpertFiles::PerExpert)?;
    let shared_width = experts.mlp.intermediate_size * config.size("n_shared_experts", MAX_COUNT)?;
    let moe = MoeConfig {
        router: RouterKind::GroupedSigmoid(grouped_choice(config, experts)?),
        experts,
        shared: Some(SharedExpert::Plain(MlpConfig::new(shared_width, mlp.activation))),
    };
    let mut decoder = DecoderConfig::new(
        config,
        |_| Box::new(mixer.clone()),
        |layer| if is_dense(layer) { Box::new(mlp) } else { Box::new(moe) },
    )?;

    // The layers for multi-token prediction are numbered after the model's own.
    let further = config.number("num_nextn_predict_layers")?.max(config.number("num_mtp_layers")?);
    let numbers = (decoder.layers.len()..).take(further.min(MAX_COUNT as f64) as usize);
    decoder.carried_modules.extend(numbers.map(|number| format!("layers.{number}")));
    Ok(decoder)
}

pub(super) fn grouped_choice(
    config: &HfConfig,
    ExpertsConfig { count, top_k, .. }: ExpertsConfig,
) -> ConfigResult<GroupedChoice> {
    let groups = config.size("n_group", count)?;
    let chosen_groups = config.size("topk_group", groups)?;
    if count % groups != 0 || count / groups < 2 {
        return Err("n_group must divide n_routed_experts into groups of at least two".into());
    }
    if chosen_groups * (count / groups) < top_k {
        return Err("topk_group groups have fewer experts than num_experts_per_tok".into());
    }
    let scale = config.positive("routed_scaling_factor")?;
    Ok(GroupedChoice {
        groups,
        chosen_groups,
        top_k,
        normalizes: config.flag("norm_topk_prob")?,
        epsilon: 1e-20,
        scale,
    })
}

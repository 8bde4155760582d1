//! Qwen2, Qwen3, and the hybrids Qwen3-Next, Qwen3.5 and Qwen4, each dense or with experts.

use serde_json::{Value, json};

use crate::model::arch::decoder::config::{DecoderConfig, HyperConnections, NormPlacement};
use crate::model::arch::decoder::family::Family;
use crate::model::arch::decoder::layer_types::{FULL, Windows, kind_of_each_layer, windows, windows_by_type};
use crate::model::arch::decoder::ngrams::NgramConfig;
use crate::model::arch::decoder::parts::{
    AttentionConfig, AttentionVariant, DeltaNetConfig, ExpertFiles, ExpertsConfig, FeedForwardConfig,
    MlpConfig, MoeConfig, RouterKind, SharedExpert,
};
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_HEAD_WIDTH, MAX_SIZE};
use crate::ops::{Activation, IndexerShape};

const LINEAR: &str = "linear_attention";

pub(super) const FAMILIES: &[Family] = &[
    Family {
        model_type: "qwen2",
        class: "Qwen2ForCausalLM",
        classifier: Some("Qwen2ForSequenceClassification"),
        defaults: || {
            json!({
                "sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32,
            })
        },
        configure: qwen2,
    },
    Family {
        model_type: "qwen2_moe",
        class: "Qwen2MoeForCausalLM",
        classifier: Some("Qwen2MoeForSequenceClassification"),
        defaults: || {
            json!({
                "sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 16, "qkv_bias": true,
                "decoder_sparse_step": 1, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
                "num_experts": 60, "num_experts_per_tok": 4,
            })
        },
        configure: qwen2_moe,
    },
    Family {
        model_type: "qwen3",
        class: "Qwen3ForCausalLM",
        classifier: Some("Qwen3ForSequenceClassification"),
        defaults: || {
            json!({
                "sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32, "head_dim": 128,
            })
        },
        configure: qwen3,
    },
    Family {
        model_type: "qwen3_moe",
        class: "Qwen3MoeForCausalLM",
        classifier: Some("Qwen3MoeForSequenceClassification"),
        defaults: || {
            json!({
                "sliding_window": 4096, "num_key_value_heads": 4, "decoder_sparse_step": 1,
                "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
            })
        },
        configure: qwen3_moe,
    },
    Family {
        model_type: "qwen3_next",
        class: "Qwen3NextForCausalLM",
        classifier: Some("Qwen3NextForSequenceClassification"),
        defaults: || {
            hybrid_defaults(json!({
                "num_key_value_heads": 2, "decoder_sparse_step": 1, "moe_intermediate_size": 512,
                "shared_expert_intermediate_size": 512, "num_experts": 512, "num_experts_per_tok": 10,
                "norm_topk_prob": true,
            }))
        },
        configure: qwen3_next,
    },
    Family {
        model_type: "qwen3_5_text",
        class: "Qwen3_5ForCausalLM",
        classifier: Some("Qwen3_5TextForSequenceClassification"),
        defaults: || {
            hybrid_defaults(json!({
                "num_key_value_heads": 4,
            }))
        },
        configure: qwen3_5,
    },
    Family {
        model_type: "qwen3_5_moe_text",
        class: "Qwen3_5MoeForCausalLM",
        classifier: None,
        defaults: || {
            hybrid_defaults(json!({
                "num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                "num_experts": 256, "num_experts_per_tok": 8,
            }))
        },
        configure: qwen3_5_moe,
    },
    Family {
        model_type: "qwen4_text",
        class: "Qwen4ForCausalLM",
        classifier: Some("Qwen4TextForSequenceClassification"),
        defaults: || qwen4_defaults(json!({ "indexer_n_heads": 16 })),
        configure: |config| {
            let mlp = MlpConfig::read(config)?;
            qwen4(config, |_| Box::new(mlp))
        },
    },
    Family {
        model_type: "qwen4_moe_text",
        class: "Qwen4MoeForCausalLM",
        classifier: None,
        defaults: || {
            qwen4_defaults(json!({
                "indexer_n_heads": 4, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true, "ngram_size": 3,
                "heads_per_ngram": 8, "ple_conv_kernel_size": 4,
            }))
        },
        configure: |config| {
            let moe = moe(config, config.flag("norm_topk_prob")?, ExpertFiles::Fused)?;
            let mut decoder = qwen4(config, |_| Box::new(moe))?;
            decoder.ngram_embeddings = NgramConfig::read(config, decoder.layers.len())?;
            Ok(decoder)
        },
    },
];

/// transformers has no class for this decoder alone, so it is only ever a `text_config`.
pub(in crate::model::arch::decoder) const QWEN3_VL_TEXT: Family = Family {
    model_type: "qwen3_vl_text",
    class: "Qwen3VLTextModel",
    classifier: None,
    defaults: || json!({ "num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5, "mrope_section": [24, 20, 20] }),
    configure: qwen3,
};

fn qwen2(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    dense(
        config,
        AttentionConfig { qkv_bias: true, ..AttentionConfig::read(config, AttentionVariant::Plain)? },
    )
}

fn qwen3(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    dense(config, AttentionConfig::read_with_bias(config, AttentionVariant::NormedHeads)?)
}

fn dense(config: &HfConfig, attention: AttentionConfig) -> ConfigResult<DecoderConfig> {
    let first = config.number("max_window_layers")? as usize;
    let windows = optional_windows(config, |layer| layer >= first)?;
    let mlp = MlpConfig::read(config)?;
    DecoderConfig::new(config, |layer| attention.with_window(windows[layer]), |_| Box::new(mlp))
}

/// Qwen has sliding windows only if `use_sliding_window` is set.
fn optional_windows(config: &HfConfig, otherwise: impl Fn(usize) -> bool) -> ConfigResult<Windows> {
    if config.flag("use_sliding_window")? {
        windows_by_type(config, otherwise)
    } else {
        windows(config, |_| false)
    }
}

fn qwen2_moe(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let plain = AttentionConfig::read(config, AttentionVariant::Plain)?;
    let attention = AttentionConfig { qkv_bias: config.flag("qkv_bias")?, ..plain };
    let end = config.number("max_window_layers")? as usize;
    let windows = optional_windows(config, |layer| layer % 2 == 0 && layer < end)?;
    let moe = moe(config, config.flag("norm_topk_prob")?, ExpertFiles::PerExpert)?;
    DecoderConfig::new(config, |layer| attention.with_window(windows[layer]), in_sparse_layers(config, moe)?)
}

fn qwen3_moe(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let attention = AttentionConfig::read_with_bias(config, AttentionVariant::NormedHeads)?;
    let slides = config.flag("use_sliding_window")?;
    let windows = windows(config, |_| slides)?;
    let moe = moe(config, config.flag("norm_topk_prob")?, ExpertFiles::PerExpert)?;
    DecoderConfig::new(config, |layer| attention.with_window(windows[layer]), in_sparse_layers(config, moe)?)
}

/// Reads a mixture of experts, which has a shared expert if the family has one.
fn moe(config: &HfConfig, normalizes: bool, files: ExpertFiles) -> ConfigResult<MoeConfig> {
    const SHARED_WIDTH: &str = "shared_expert_intermediate_size";
    let activation = config.activation("hidden_act")?;
    let keys = ["num_experts", "num_experts_per_tok", "moe_intermediate_size"];
    let shared_width =
        config.has_default(SHARED_WIDTH).then(|| config.size(SHARED_WIDTH, MAX_SIZE)).transpose()?;
    Ok(MoeConfig {
        router: RouterKind::Softmax { normalizes },
        experts: ExpertsConfig::read(config, keys, activation, files)?,
        shared: shared_width.map(|width| SharedExpert::Gated(MlpConfig::new(width, activation))),
    })
}

/// Gives `moe` to every `decoder_sparse_step`th layer that is not among `mlp_only_layers`, and an MLP to the others.
fn in_sparse_layers(
    config: &HfConfig,
    moe: MoeConfig,
) -> ConfigResult<impl Fn(usize) -> Box<dyn FeedForwardConfig>> {
    let step = config.size("decoder_sparse_step", MAX_COUNT)? as usize;
    let dense = config.get("mlp_only_layers").as_array().cloned().unwrap_or_default();
    let mlp = MlpConfig::read(config)?;
    Ok(move |layer: usize| -> Box<dyn FeedForwardConfig> {
        if (layer + 1).is_multiple_of(step) && !dense.contains(&json!(layer)) {
            Box::new(moe)
        } else {
            Box::new(mlp)
        }
    })
}

fn qwen3_next(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let moe = moe(config, config.flag("norm_topk_prob")?, ExpertFiles::PerExpert)?;
    hybrid(config, DeltaNetConfig::read(config, true)?, in_sparse_layers(config, moe)?)
}

fn qwen3_5(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let mlp = MlpConfig::read(config)?;
    hybrid(config, DeltaNetConfig::read(config, false)?, |_| Box::new(mlp))
}

fn qwen3_5_moe(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let moe = moe(config, true, ExpertFiles::Fused)?;
    hybrid(config, DeltaNetConfig::read(config, false)?, |_| Box::new(moe))
}

/// Builds a decoder in which Gated DeltaNet takes turns with gated attention.
fn hybrid(
    config: &HfConfig,
    delta_net: DeltaNetConfig,
    feed_forward: impl Fn(usize) -> Box<dyn FeedForwardConfig>,
) -> ConfigResult<DecoderConfig> {
    let indexer = config.has_default("indexer_budget").then(|| indexer(config)).transpose()?;
    let attention =
        AttentionConfig { indexer, ..AttentionConfig::read_with_bias(config, AttentionVariant::Gated)? };
    if indexer.is_some_and(|shape| {
        attention.rope.long.is_some() || 2 * attention.rope.frequencies.len() as i64 > shape.head_dim
    }) {
        return Err(
            "the indexer needs a RoPE that is no LongRoPE, and that fits into indexer_head_dim".into()
        );
    }
    let interval = config.size("full_attention_interval", MAX_COUNT)? as usize;
    let known: &[_] = if indexer.is_some() { &[LINEAR, FULL, "indexed_attention"] } else { &[LINEAR, FULL] };
    let kinds = kind_of_each_layer(config, "layer_types", known, |layer| {
        if (layer + 1) % interval != 0 { LINEAR } else { FULL }
    })?;
    let mut decoder = DecoderConfig::new(
        config,
        |layer| if kinds[layer] == LINEAR { Box::new(delta_net) } else { attention.with_window(None) },
        feed_forward,
    )?;
    decoder.norm.offset = 1.0;
    // This module is for multi-token prediction.
    decoder.carried_modules.push("mtp".into());
    Ok(decoder)
}

/// Builds a hybrid with hyper-connections, whose attention is sparse.
fn qwen4(
    config: &HfConfig,
    feed_forward: impl Fn(usize) -> Box<dyn FeedForwardConfig>,
) -> ConfigResult<DecoderConfig> {
    let mut delta_net = DeltaNetConfig::read(config, false)?;
    if config.get("output_gate_type") == "sigmoid" {
        delta_net.gate = Activation::Sigmoid;
    } else {
        config.require("output_gate_type", json!("silu"))?;
    }
    let mut decoder = hybrid(config, delta_net, feed_forward)?;
    let shape = HyperConnections {
        streams: config.size("hc_count", MAX_COUNT)?,
        rank: config.size("hc_lowrank", MAX_SIZE)?,
    };
    decoder.norm_placement = NormPlacement::Hyper(shape);
    Ok(decoder)
}

fn indexer(config: &HfConfig) -> ConfigResult<IndexerShape> {
    config.require("indexer_kv_heads", json!(1))?;
    let shape = IndexerShape {
        heads: config.size("indexer_n_heads", MAX_COUNT)?,
        head_dim: config.size("indexer_head_dim", MAX_HEAD_WIDTH)?,
        group: config.size("indexer_compress_ratio", MAX_COUNT)?,
        budget: config.size("indexer_budget", MAX_SIZE)?,
    };
    if shape.budget % shape.group != 0 || shape.head_dim % 2 != 0 {
        return Err(
            "indexer_budget must be a multiple of indexer_compress_ratio, and indexer_head_dim even".into()
        );
    }
    Ok(shape)
}

fn qwen4_defaults(mut own: Value) -> Value {
    for (key, value) in [
        ("num_key_value_heads", 2),
        ("hc_count", 4),
        ("hc_lowrank", 320),
        ("indexer_head_dim", 256),
        ("indexer_budget", 2048),
        ("indexer_compress_ratio", 4),
    ] {
        own[key] = json!(value);
    }
    let mut defaults = hybrid_defaults(own);
    defaults["partial_rotary_factor"] = json!(1.0);
    defaults
}

fn hybrid_defaults(mut own: Value) -> Value {
    for (key, value) in [
        ("head_dim", 256),
        ("full_attention_interval", 4),
        ("linear_conv_kernel_dim", 4),
        ("linear_key_head_dim", 128),
        ("linear_value_head_dim", 128),
        ("linear_num_key_heads", 16),
        ("linear_num_value_heads", 32),
    ] {
        own[key] = json!(value);
    }
    own["partial_rotary_factor"] = json!(0.25);
    own["mrope_section"] = json!([11, 11, 10]);
    own
}

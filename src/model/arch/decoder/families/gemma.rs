//! Gemma 2, 3 and 4.

use serde_json::{Value, json};

use crate::model::arch::decoder::config::{DecoderConfig, NormPlacement};
use crate::model::arch::decoder::family::Family;
use crate::model::arch::decoder::layer_types::{FULL, SLIDING, windows_by_type};
use crate::model::arch::decoder::parts::{
    AttentionConfig, AttentionVariant, ExpertFiles, ExpertsConfig, KeySharingConfig, KeySource, MlpConfig,
    ParallelMoeConfig, read_heads,
};
use crate::model::arch::decoder::per_layer::PerLayerConfig;
use crate::model::arch::rope;
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_SIZE};
use crate::ops::Heads;

pub(super) const FAMILIES: &[Family] = &[
    Family {
        model_type: "gemma2",
        class: "Gemma2ForCausalLM",
        classifier: Some("Gemma2ForSequenceClassification"),
        defaults: || {
            json!({
                "head_dim": 256, "num_key_value_heads": 4, "hidden_activation": "gelu_pytorch_tanh",
                "pad_token_id": 0, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
                "sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
            })
        },
        configure: gemma2,
    },
    // The published multimodal configs leave out each size that equals its default.
    Family {
        model_type: "gemma3_text",
        class: "Gemma3ForCausalLM",
        classifier: Some("Gemma3TextForSequenceClassification"),
        defaults: || {
            json!({
                "head_dim": 256, "num_key_value_heads": 4, "hidden_activation": "gelu_pytorch_tanh",
                "pad_token_id": 0, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
                "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
                "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                "num_attention_heads": 8,
            })
        },
        configure: gemma3,
    },
    Family {
        model_type: "gemma4_text",
        class: "Gemma4ForCausalLM",
        classifier: None,
        defaults: || gemma4_defaults(512, 256),
        configure: |config| gemma4(config, false),
    },
    Family {
        model_type: "gemma4_unified_text",
        class: "Gemma4UnifiedForCausalLM",
        classifier: None,
        defaults: || {
            let mut defaults = gemma4_defaults(1024, 0);
            defaults["use_bidirectional_attention"] = json!("vision");
            defaults
        },
        configure: |config| gemma4(config, true),
    },
];

fn gemma4_defaults(sliding_window: u32, per_layer_width: u32) -> Value {
    json!({
        "head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 4, "sliding_window": sliding_window,
        "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0, "tie_word_embeddings": true,
        "final_logit_softcapping": null, "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": per_layer_width,
        "rope_parameters": {
            SLIDING: { "rope_theta": 1e4 },
            FULL: { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
        },
    })
}

fn gemma2(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let attention = attention(config, AttentionVariant::Plain)?;
    let windows = windows_by_type(config, |layer| layer % 2 == 0)?;
    let mlp = mlp(config)?;
    let decoder =
        DecoderConfig::new(config, |layer| attention.with_window(windows[layer]), |_| Box::new(mlp))?;
    Ok(as_gemma(decoder, 1.0))
}

fn gemma3(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let global =
        AttentionConfig { sees_whole_images: true, ..attention(config, AttentionVariant::NormedHeads)? };
    let local = global.with_rope(rope::for_layer_type(
        config,
        SLIDING,
        "rope_local_base_freq",
        global.heads.head_dim,
    )?);
    let period = config.size("sliding_window_pattern", MAX_COUNT)? as usize;
    let windows = windows_by_type(config, |layer| (layer + 1) % period != 0)?;
    let mlp = mlp(config)?;
    let mixer =
        |layer: usize| if windows[layer].is_some() { &local } else { &global }.with_window(windows[layer]);
    Ok(as_gemma(DecoderConfig::new(config, mixer, |_| Box::new(mlp))?, 1.0))
}

fn attention(config: &HfConfig, variant: AttentionVariant) -> ConfigResult<AttentionConfig> {
    config.require("use_bidirectional_attention", json!(false))?;
    let mut attention = AttentionConfig::read_with_bias(config, variant)?;
    attention.heads.scale = config.positive("query_pre_attn_scalar")?.sqrt().recip();
    Ok(attention)
}

fn mlp(config: &HfConfig) -> ConfigResult<MlpConfig> {
    Ok(MlpConfig::new(config.size("intermediate_size", MAX_SIZE)?, config.activation("hidden_activation")?))
}

/// Adds what all Gemmas have: scaled embeddings, and norms on both sides of each part.
fn as_gemma(mut decoder: DecoderConfig, norm_offset: f64) -> DecoderConfig {
    decoder.norm.offset = norm_offset;
    decoder.norm_placement = NormPlacement::InputAndOutput;
    decoder.embedding_scale = (decoder.hidden_size as f64).sqrt();
    decoder
}

fn gemma4(config: &HfConfig, is_unified: bool) -> ConfigResult<DecoderConfig> {
    config.require("use_bidirectional_attention", json!("vision"))?;
    let attention = key_sharing_layers(config, is_unified)?;
    let mlp = mlp(config)?;
    let widens = config.flag("use_double_wide_mlp")?;
    let keys = ["num_experts", "top_k_experts", "moe_intermediate_size"];
    let read_experts = || ExpertsConfig::read(config, keys, mlp.activation, ExpertFiles::Fused);
    let experts = config.flag("enable_moe_block")?.then(read_experts).transpose()?;

    let mut decoder = DecoderConfig::new(
        config,
        |layer| Box::new(attention[layer].clone()),
        |layer| {
            let is_wide = widens && matches!(attention[layer].keys, KeySource::Shared(_));
            let mlp = MlpConfig {
                intermediate_size: if is_wide { 2 * mlp.intermediate_size } else { mlp.intermediate_size },
                ..mlp
            };
            match experts {
                Some(experts) => Box::new(ParallelMoeConfig { mlp, experts }),
                None => Box::new(mlp),
            }
        },
    )?;
    decoder.has_layer_scalars = true;
    if config.number("hidden_size_per_layer_input")? > 0.0 {
        let vocabulary = config.size("vocab_size_per_layer_input", MAX_SIZE)?;
        if vocabulary < decoder.vocabulary {
            return Err(format!(
                "the per-layer embeddings have rows for {vocabulary} tokens, and cannot grow to a vocabulary of {}",
                decoder.vocabulary
            ));
        }
        let width = config.size("hidden_size_per_layer_input", MAX_SIZE)?;
        decoder.per_layer_embeddings = Some(PerLayerConfig { vocabulary, width, activation: mlp.activation });
    }
    Ok(as_gemma(decoder, 0.0))
}

/// Reads each layer's attention. The last `num_kv_shared_layers` attend to the keys of the latest earlier layer of their type.
fn key_sharing_layers(config: &HfConfig, is_unified: bool) -> ConfigResult<Vec<KeySharingConfig>> {
    let mut windows = windows_by_type(config, |layer| (layer + 1) % 6 != 0)?;
    // transformers makes the last layer global, whatever the config says.
    windows.pop();
    windows.push(None);
    let first_shared = windows.len().saturating_sub(config.number("num_kv_shared_layers")? as usize);
    let source_of =
        |layer: usize| windows[..first_shared].iter().rposition(|window| *window == windows[layer]);
    let is_shared = |layer: usize| (first_shared..windows.len()).any(|later| source_of(later) == Some(layer));

    let mut layers: Vec<KeySharingConfig> = Vec::new();
    for (layer, &window) in windows.iter().enumerate() {
        let heads = Heads { window, scale: 1.0, ..layer_heads(config, layer, window.is_none())? };
        let keys = if layer < first_shared {
            let values_are_keys = window.is_none() && config.flag("attention_k_eq_v")?;
            KeySource::Own { values_are_keys, is_shared: is_shared(layer) }
        } else {
            let source = source_of(layer).filter(|&source| layers[source].heads == heads);
            let source =
                source.ok_or("num_kv_shared_layers leaves a layer without an earlier one of its type")?;
            KeySource::Shared((0..source).filter(|&earlier| is_shared(earlier)).count())
        };
        let rope = rope::for_layer_type(
            config,
            if window.is_some() { SLIDING } else { FULL },
            "rope_theta",
            heads.head_dim,
        )?;
        // Gemma 4's global layers stay causal. transformers' forward pass for the unified model lets every layer see all of an image.
        let sees_whole_images =
            (is_unified || window.is_some()) && config.get("use_bidirectional_attention") == "vision";
        layers.push(KeySharingConfig {
            heads: Heads { window_spares_image: is_unified, ..heads },
            rope,
            has_bias: config.flag("attention_bias")?,
            keys,
            sees_whole_images,
        });
    }
    Ok(layers)
}

/// Reads one layer's heads, which `per_layer_config` may set. Configs without it have keys for all global layers.
fn layer_heads(config: &HfConfig, layer: usize, is_global: bool) -> ConfigResult<Heads> {
    let own = match config.get("per_layer_config").as_object() {
        Some(all) => all
            .iter()
            .find(|(index, _)| index.parse() == Ok(layer))
            .map_or(Value::Null, |(_, own)| own.clone()),
        None if is_global => {
            let mut own = json!({ "head_dim": config.get("global_head_dim") });
            let key_heads = config.get("num_global_key_value_heads");
            if config.flag("attention_k_eq_v")? && !key_heads.is_null() {
                own["num_key_value_heads"] = key_heads.clone();
            }
            own
        }
        None => Value::Null,
    };
    let mut keys = own.as_object().into_iter().flatten();
    if let Some((key, _)) = keys.find(|(key, _)| *key != "head_dim" && *key != "num_key_value_heads") {
        return Err(format!("per_layer_config has {key}, which is not implemented"));
    }
    read_heads(&config.overridden_by(&own))
}

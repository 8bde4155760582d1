//! config.json, resolved into the decoder's sizes and switches. What is not implemented is refused by name.

use serde::Deserialize;
use serde_json::{Value, json};

use super::rope;
use crate::ops::Heads;

pub(super) struct Config {
    pub vocabulary: i64,
    pub width: i64,
    pub mlp_width: i64,
    pub layers: usize,
    pub heads: Heads,
    pub norm_epsilon: f64,
    pub rope_frequencies: Vec<f32>,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub tied: bool,
    pub padding_token: Option<i64>,
    pub attention_dropout: f64,
}

/// The keys of transformers' `LlamaConfig` that shape the model.
#[derive(Deserialize)]
struct Written {
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    rms_norm_eps: Option<f64>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    pad_token_id: Option<i32>,
    attention_dropout: Option<f64>,
}

/// Far beyond any real model. They keep a damaged file from overflowing a product or filling the memory.
const WIDEST: u32 = 1 << 22;
const DEEPEST: u32 = 1 << 10;

impl Config {
    pub fn resolve(json: &Value) -> Result<Self, String> {
        refuse_unimplemented(json)?;
        let written: Written = serde_path_to_error::deserialize(json).map_err(|error| error.to_string())?;
        let size = |key: &str, size: u32, most: u32| match (1..=most).contains(&size) {
            true => Ok(i64::from(size)),
            false => Err(format!("{key} must be between 1 and {most}, and is {size}")),
        };
        let query_heads = written.num_attention_heads;
        let heads = Heads {
            query: size("num_attention_heads", query_heads, DEEPEST)?,
            key_value: size(
                "num_key_value_heads",
                written.num_key_value_heads.unwrap_or(query_heads),
                DEEPEST,
            )?,
            width: size("head_dim", written.head_dim.unwrap_or(written.hidden_size / query_heads), 1 << 12)?,
        };
        if heads.query % heads.key_value != 0 {
            return Err("num_attention_heads is not a multiple of num_key_value_heads".into());
        }
        if heads.width % 2 != 0 {
            return Err("head_dim is odd, so its elements cannot be rotated in pairs".into());
        }
        Ok(Self {
            vocabulary: size("vocab_size", written.vocab_size, WIDEST)?,
            width: size("hidden_size", written.hidden_size, WIDEST)?,
            mlp_width: size("intermediate_size", written.intermediate_size, WIDEST)?,
            layers: size("num_hidden_layers", written.num_hidden_layers, DEEPEST)? as usize,
            heads,
            norm_epsilon: written.rms_norm_eps.unwrap_or(1e-6),
            rope_frequencies: rope::frequencies(json, heads.width as usize)?,
            attention_bias: written.attention_bias.unwrap_or(false),
            mlp_bias: written.mlp_bias.unwrap_or(false),
            tied: written.tie_word_embeddings.unwrap_or(false),
            // A negative id counts from the end.
            padding_token: written
                .pad_token_id
                .map(|id| i64::from(id) + if id < 0 { written.vocab_size.into() } else { 0 }),
            attention_dropout: written.attention_dropout.unwrap_or(0.0),
        })
    }
}

fn refuse_unimplemented(json: &Value) -> Result<(), String> {
    if json["model_type"] != "llama" {
        return Err(format!("model_type is {}, and only \"llama\" is implemented", json["model_type"]));
    }
    // Each key may be absent or null, or have one of these values.
    let implemented = [
        ("architectures", json!([["LlamaForCausalLM"], ["LLaMAForCausalLM"]])),
        ("hidden_act", json!(["silu", "swish"])),
        ("partial_rotary_factor", json!([1, 1.0])),
        ("rope_interleaved", json!([false])),
        ("is_causal", json!([true])),
        ("is_encoder_decoder", json!([false])),
        ("add_cross_attention", json!([false])),
        ("sliding_window", json!([])),
        ("attention_chunk_size", json!([])),
        ("attn_logit_softcapping", json!([])),
        ("final_logit_softcapping", json!([])),
        ("quantization_config", json!([])),
        ("auto_map", json!([{}])),
    ];
    for (key, values) in implemented {
        let value = &json[key];
        if !value.is_null() && !values.as_array().is_some_and(|values| values.contains(value)) {
            return Err(format!("{key} = {value} is not implemented"));
        }
    }
    match json["layer_types"].as_array().into_iter().flatten().find(|kind| *kind != "full_attention") {
        Some(kind) => Err(format!("layer_types has {kind}, which is not implemented")),
        None => Ok(()),
    }
}

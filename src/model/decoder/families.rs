//! The families of decoders, each described by how it differs from Llama.

use serde_json::{Value, json};

use super::config::{DecoderConfig, ExpertNames, MoeConfig};
use crate::model::ModelSpec;
use crate::model::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_SIZE};

/// One `model_type` of decoder.
pub(in crate::model) struct Family {
    pub model_type: &'static str,
    /// The name of the family's causal LM class in transformers.
    class: &'static str,
    /// Returns the defaults of the family's config class in transformers, where they differ from Llama's.
    defaults: fn() -> Value,
    /// Sets the switches in which the family differs from Llama, and rejects what zrl does not implement.
    configure: fn(&mut DecoderConfig, &HfConfig) -> ConfigResult<()>,
}

pub(in crate::model) const FAMILIES: &[Family] = &[
    Family { model_type: "llama", class: "LlamaForCausalLM", defaults: || json!({}), configure: llama },
    Family {
        model_type: "mistral",
        class: "MistralForCausalLM",
        defaults: || json!({ "sliding_window": 4096, "num_key_value_heads": 8 }),
        configure: |decoder, config| decoder.set_window_by_layer_types(config, |_| true),
    },
    Family {
        model_type: "mixtral",
        class: "MixtralForCausalLM",
        defaults: || json!({ "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2 }),
        configure: mixtral,
    },
    Family {
        model_type: "qwen2",
        class: "Qwen2ForCausalLM",
        defaults: || json!({ "sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32 }),
        configure: qwen2,
    },
    Family {
        model_type: "qwen3",
        class: "Qwen3ForCausalLM",
        defaults: || json!({ "sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32, "head_dim": 128 }),
        configure: qwen3,
    },
    Family {
        model_type: "qwen3_moe",
        class: "Qwen3MoeForCausalLM",
        defaults: || {
            json!({
                "sliding_window": 4096, "num_key_value_heads": 4, "decoder_sparse_step": 1, "moe_intermediate_size": 768,
                "num_experts": 128, "num_experts_per_tok": 8,
            })
        },
        configure: qwen3_moe,
    },
    Family {
        model_type: "gemma3_text",
        class: "Gemma3ForCausalLM",
        defaults: || {
            json!({
                "head_dim": 256, "num_key_value_heads": 4, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0,
                "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
            })
        },
        configure: gemma3,
    },
    Family {
        model_type: "phi3",
        class: "Phi3ForCausalLM",
        defaults: || json!({ "rms_norm_eps": 1e-5, "pad_token_id": 32_000, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096 }),
        configure: phi3,
    },
];

impl Family {
    /// Builds the model that a config.json of this family describes.
    pub fn spec(&self, json: &Value) -> ConfigResult<ModelSpec> {
        let llama_defaults = json!({ "rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu" });
        let classifies = json["architectures"][0] == self.classifier();
        let class = if classifies { self.classifier() } else { self.class.into() };
        let config = HfConfig::new(json, &[(self.defaults)(), llama_defaults], &class)?;

        let labels = config.get("id2label").as_object().map(|labels| labels.len() as u64);
        if classifies && labels.or(config.get("num_labels").as_u64()) != Some(1) {
            return Err("a reward model has one label, and this classifier has more".into());
        }

        let mut decoder = DecoderConfig::from_llama_keys(&config)?;
        (self.configure)(&mut decoder, &config)?;
        Ok(super::spec(&decoder, classifies))
    }

    /// Returns the name of the family's sequence classification class in transformers.
    pub fn classifier(&self) -> String {
        self.class.replace("Gemma3", "Gemma3Text").replace("CausalLM", "SequenceClassification")
    }
}

fn llama(decoder: &mut DecoderConfig, config: &HfConfig) -> ConfigResult<()> {
    // Other architectures have used these keys while calling themselves Llama.
    config.require("auto_map", json!({}))?;
    config.require("sliding_window", json!(null))?;
    decoder.mlp_bias = config.flag("mlp_bias")?;
    read_attention_bias(decoder, config)?;
    decoder.set_window_by_layer_types(config, |_| false)
}

fn read_attention_bias(decoder: &mut DecoderConfig, config: &HfConfig) -> ConfigResult<()> {
    let has_bias = config.flag("attention_bias")?;
    decoder.qkv_bias = has_bias;
    decoder.output_bias = has_bias;
    Ok(())
}

fn qwen2(decoder: &mut DecoderConfig, config: &HfConfig) -> ConfigResult<()> {
    decoder.qkv_bias = true;
    set_window_in_later_layers(decoder, config)
}

fn qwen3(decoder: &mut DecoderConfig, config: &HfConfig) -> ConfigResult<()> {
    decoder.has_qk_norm = true;
    read_attention_bias(decoder, config)?;
    set_window_in_later_layers(decoder, config)
}

/// Applies Qwen's rule: if `use_sliding_window` is set, the layers from `max_window_layers` on have a window.
fn set_window_in_later_layers(decoder: &mut DecoderConfig, config: &HfConfig) -> ConfigResult<()> {
    let first = config.number("max_window_layers")? as usize;
    if config.flag("use_sliding_window")? {
        decoder.set_window_by_layer_types(config, |layer| layer >= first)
    } else {
        Ok(())
    }
}

fn mixtral(decoder: &mut DecoderConfig, config: &HfConfig) -> ConfigResult<()> {
    if config.number("router_jitter_noise")? > 0.0 {
        decoder.unimplemented_dropout.push("router_jitter_noise");
    }
    let names = ExpertNames { module: "block_sparse_moe", gate: "w1", up: "w3", down: "w2" };
    decoder.experts = Some(MoeConfig::new(config, names, decoder.mlp_width, true)?);
    for layer in &mut decoder.layers {
        layer.has_experts = true;
    }
    decoder.set_sliding_window(config, |_| true)
}

fn qwen3_moe(decoder: &mut DecoderConfig, config: &HfConfig) -> ConfigResult<()> {
    let names = ExpertNames { module: "mlp", gate: "gate_proj", up: "up_proj", down: "down_proj" };
    decoder.experts = Some(MoeConfig::new(
        config,
        names,
        config.size("moe_intermediate_size", MAX_SIZE)?,
        config.flag("norm_topk_prob")?,
    )?);

    let step = config.size("decoder_sparse_step", MAX_COUNT)? as usize;
    let dense = config.get("mlp_only_layers").as_array();
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        layer.has_experts =
            (index + 1) % step == 0 && !dense.is_some_and(|dense| dense.contains(&json!(index)));
    }

    decoder.has_qk_norm = true;
    read_attention_bias(decoder, config)?;
    let slides = config.flag("use_sliding_window")?;
    decoder.set_sliding_window(config, |_| slides)
}

fn gemma3(decoder: &mut DecoderConfig, config: &HfConfig) -> ConfigResult<()> {
    config.require("use_bidirectional_attention", json!(false))?;
    decoder.activation = config.activation("hidden_activation")?;
    decoder.heads.scale = config.number("query_pre_attn_scalar")?.sqrt().recip();
    decoder.has_qk_norm = true;
    decoder.has_output_norms = true;
    decoder.gain_offset = 1.0;
    decoder.scales_embedding = true;
    read_attention_bias(decoder, config)?;
    decoder.add_sliding_rope(config, "rope_local_base_freq")?;
    let period = config.size("sliding_window_pattern", MAX_COUNT)? as usize;
    decoder.set_window_by_layer_types(config, |layer| (layer + 1) % period != 0)
}

fn phi3(decoder: &mut DecoderConfig, config: &HfConfig) -> ConfigResult<()> {
    decoder.is_fused = true;
    for key in ["resid_pdrop", "embd_pdrop"] {
        if config.number(key)? > 0.0 {
            decoder.unimplemented_dropout.push(key);
        }
    }
    decoder.set_sliding_window(config, |_| true)
}

//! The sizes and switches by which the families of decoders differ.

use serde_json::{Value, json};

use crate::model::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_SIZE};
use crate::model::{ModelSpec, ParamRole, rope};
use crate::ops::{Activation, Heads, RmsNorm, Rope};

/// A decoder's config.json, in the same form for every family.
pub(super) struct DecoderConfig {
    pub vocabulary: i64,
    pub width: i64,
    pub mlp_width: i64,
    pub layers: Vec<LayerConfig>,
    pub heads: Heads,
    /// The model's RoPEs. The second, if there is one, is for the layers with a sliding window.
    pub ropes: Vec<Rope>,
    pub activation: Activation,
    pub norm_epsilon: f64,
    /// A constant that is added to every norm's weight.
    pub gain_offset: f64,
    /// Whether queries and keys are normalised over each head.
    pub has_qk_norm: bool,
    /// Whether the outputs of attention and of the MLP are normalised too.
    pub has_output_norms: bool,
    /// Whether embeddings are multiplied by the square root of the width.
    pub scales_embedding: bool,
    /// Whether the query, key and value projections are one matrix, and the gate and up projections another.
    pub is_fused: bool,
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    /// Whether attention's output projection has a bias.
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub experts: Option<MoeConfig>,
    /// Whether the LM head shares the embedding's weight.
    pub tied: bool,
    pub padding_token: Option<i64>,
    /// Keys that ask for a kind of dropout that the decoder lacks.
    pub unimplemented_dropout: Vec<&'static str>,
}

/// The settings that vary from layer to layer.
#[derive(Clone, Copy, Default)]
pub(super) struct LayerConfig {
    /// The sliding window: the most tokens that a query attends to, itself included.
    pub window: Option<usize>,
    pub has_experts: bool,
}

/// The settings of a mixture of experts.
#[derive(Clone, Copy)]
pub(super) struct MoeConfig {
    pub count: i64,
    /// The number of experts that each token is routed to.
    pub top_k: i64,
    /// The intermediate size of one expert.
    pub width: i64,
    /// Whether the weights of a token's chosen experts add up to one.
    pub normalizes: bool,
    pub names: ExpertNames,
}

/// A family's names for its mixture-of-experts module and for each expert's projections.
#[derive(Clone, Copy)]
pub(super) struct ExpertNames {
    pub module: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
}

impl DecoderConfig {
    /// Reads the keys that all families share, and sets every switch as Llama has it.
    pub fn from_llama_keys(config: &HfConfig) -> ConfigResult<Self> {
        for (key, only) in [
            ("rope_interleaved", false),
            ("is_causal", true),
            ("is_encoder_decoder", false),
            ("add_cross_attention", false),
        ] {
            config.require(key, json!(only))?;
        }
        for key in ["attention_chunk_size", "attn_logit_softcapping", "final_logit_softcapping"] {
            config.require(key, json!(null))?;
        }

        let vocabulary = config.size("vocab_size", MAX_SIZE)?;
        let width = config.size("hidden_size", MAX_SIZE)?;
        let query = config.size("num_attention_heads", MAX_COUNT)?;
        let key_value = config.optional_size("num_key_value_heads", MAX_COUNT)?.unwrap_or(query);
        let heads =
            Heads::new(query, key_value, config.optional_size("head_dim", 1 << 12)?.unwrap_or(width / query));
        if query % key_value != 0 {
            return Err("num_attention_heads is not a multiple of num_key_value_heads".into());
        }
        Ok(Self {
            vocabulary,
            width,
            mlp_width: config.size("intermediate_size", MAX_SIZE)?,
            layers: vec![LayerConfig::default(); config.size("num_hidden_layers", MAX_COUNT)? as usize],
            heads,
            ropes: vec![rope::for_layer_type(config, "full_attention", "rope_theta", heads.width)?],
            activation: config.activation("hidden_act")?,
            norm_epsilon: config.number("rms_norm_eps")?,
            gain_offset: 0.0,
            has_qk_norm: false,
            has_output_norms: false,
            scales_embedding: false,
            is_fused: false,
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
            experts: None,
            tied: config.flag("tie_word_embeddings")?,
            // A negative id counts from the end.
            padding_token: config
                .get("pad_token_id")
                .as_i64()
                .map(|id| if id < 0 { id + vocabulary } else { id }),
            unimplemented_dropout: Vec::from_iter(
                (config.number("attention_dropout")? > 0.0).then_some("attention_dropout"),
            ),
        })
    }

    /// Declares the weight of the norm `name` in `model`.
    pub fn norm(&self, model: &mut ModelSpec, name: &str, width: i64) -> RmsNorm {
        // A weight that is added to one starts at zero, as a bias does.
        let role = if self.gain_offset == 0.0 { ParamRole::Gain } else { ParamRole::Bias };
        RmsNorm {
            weight: model.param(&format!("{name}.weight"), &[width], role),
            epsilon: self.norm_epsilon,
            offset: self.gain_offset,
        }
    }

    /// Gives the config's `sliding_window`, if it has one, to the layers for which `slides` is true.
    pub fn set_sliding_window(
        &mut self,
        config: &HfConfig,
        slides: impl Fn(usize) -> bool,
    ) -> ConfigResult<()> {
        let window =
            config.optional_size("sliding_window", i64::from(i32::MAX))?.map(|window| window as usize);
        for (index, layer) in self.layers.iter_mut().enumerate() {
            layer.window = window.filter(|_| slides(index));
        }
        Ok(())
    }

    /// Gives the sliding window to the layers that `layer_types` names. An older config without that key
    /// follows the family's rule, `otherwise`.
    pub fn set_window_by_layer_types(
        &mut self,
        config: &HfConfig,
        otherwise: impl Fn(usize) -> bool,
    ) -> ConfigResult<()> {
        let Some(kinds) = config.get("layer_types").as_array() else {
            return self.set_sliding_window(config, otherwise);
        };
        let slides = |kind: &Value| kind == "sliding_attention" && !config.get("sliding_window").is_null();
        if let Some(kind) = kinds.iter().find(|kind| *kind != "full_attention" && !slides(kind)) {
            return Err(format!("layer_types has {kind}, which is not implemented"));
        }
        if kinds.len() != self.layers.len() {
            return Err("layer_types does not have one entry for each of num_hidden_layers".into());
        }
        self.set_sliding_window(config, |layer| slides(&kinds[layer]))
    }

    /// Gives the sliding-window layers a RoPE of their own, whose base frequency older files hold in
    /// `older_theta`.
    pub fn add_sliding_rope(&mut self, config: &HfConfig, older_theta: &str) -> ConfigResult<()> {
        self.ropes.push(rope::for_layer_type(config, "sliding_attention", older_theta, self.heads.width)?);
        Ok(())
    }
}

impl MoeConfig {
    pub fn new(config: &HfConfig, names: ExpertNames, width: i64, normalizes: bool) -> ConfigResult<Self> {
        let count = config
            .optional_size("num_local_experts", MAX_COUNT)?
            .map_or_else(|| config.size("num_experts", MAX_COUNT), Ok)?;
        Ok(Self { count, top_k: config.size("num_experts_per_tok", count)?, width, normalizes, names })
    }
}

//! The sizes and switches of the one decoder.

use serde_json::{Value, json};

use crate::model::config::{Config, ConfigResult, DEEPEST, WIDEST};
use crate::model::{ModelSpec, ParamRole, rope};
use crate::ops::{Activation, Heads, RmsNorm, Rope};

pub(super) struct DecoderConfig {
    pub vocabulary: i64,
    pub width: i64,
    pub mlp_width: i64,
    pub layers: Vec<Layer>,
    pub heads: Heads,
    /// The second, if there is one, is for the layers that have a window.
    pub ropes: Vec<Rope>,
    pub activation: Activation,
    pub norm_epsilon: f64,
    /// Added to every norm's weight.
    pub gain_offset: f64,
    /// Queries and keys have a norm over each head.
    pub norms_heads: bool,
    /// Attention and the MLP have a norm after them too.
    pub norms_updates: bool,
    /// By the root of the width.
    pub scales_embedding: bool,
    /// Query, key and value are one matrix, and so are gate and up.
    pub is_fused: bool,
    /// Of query, key and value, of attention's output, and of the MLP.
    pub input_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub experts: Option<Experts>,
    pub tied: bool,
    pub padding_token: Option<i64>,
    /// Keys that ask for a kind of dropout that the decoder lacks.
    pub unimplemented_dropout: Vec<&'static str>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Layer {
    /// The tokens that a query sees, itself included.
    pub window: Option<usize>,
    pub has_experts: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Experts {
    pub count: i64,
    /// For each token.
    pub chosen: i64,
    pub width: i64,
    pub normalizes: bool,
    pub names: ExpertNames,
}

#[derive(Clone, Copy)]
pub(super) struct ExpertNames {
    pub module: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
}

impl DecoderConfig {
    pub fn of_llama(config: &Config) -> ConfigResult<Self> {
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
        let (vocabulary, width) = (config.size("vocab_size", WIDEST)?, config.size("hidden_size", WIDEST)?);
        let query = config.size("num_attention_heads", DEEPEST)?;
        let key_value = config.optional_size("num_key_value_heads", DEEPEST)?.unwrap_or(query);
        let heads =
            Heads::new(query, key_value, config.optional_size("head_dim", 1 << 12)?.unwrap_or(width / query));
        if query % key_value != 0 {
            return Err("num_attention_heads is not a multiple of num_key_value_heads".into());
        }
        Ok(Self {
            vocabulary,
            width,
            mlp_width: config.size("intermediate_size", WIDEST)?,
            layers: vec![Layer::default(); config.size("num_hidden_layers", DEEPEST)? as usize],
            heads,
            ropes: vec![rope::of_layers(config, "full_attention", "rope_theta", heads.width)?],
            activation: config.activation("hidden_act")?,
            norm_epsilon: config.number("rms_norm_eps")?,
            gain_offset: 0.0,
            norms_heads: false,
            norms_updates: false,
            scales_embedding: false,
            is_fused: false,
            input_bias: false,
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

    pub fn norm(&self, model: &mut ModelSpec, name: &str, width: i64) -> RmsNorm {
        // A weight that is added to one starts at zero, as a bias does.
        let role = if self.gain_offset == 0.0 { ParamRole::Gain } else { ParamRole::Bias };
        RmsNorm {
            weight: model.param(&format!("{name}.weight"), &[width], role),
            epsilon: self.norm_epsilon,
            offset: self.gain_offset,
        }
    }

    /// Gives these layers the config's window, if it has one.
    pub fn slide_in(&mut self, config: &Config, slides: impl Fn(usize) -> bool) -> ConfigResult<()> {
        let window =
            config.optional_size("sliding_window", i64::from(i32::MAX))?.map(|window| window as usize);
        self.layers
            .iter_mut()
            .enumerate()
            .for_each(|(index, layer)| layer.window = window.filter(|_| slides(index)));
        Ok(())
    }

    /// The same for those that `layer_types` names, or else for those of the family's older rule.
    pub fn slide_as_listed(
        &mut self,
        config: &Config,
        otherwise: impl Fn(usize) -> bool,
    ) -> ConfigResult<()> {
        let Some(kinds) = config.get("layer_types").as_array() else {
            return self.slide_in(config, otherwise);
        };
        let slides = |kind: &Value| kind == "sliding_attention" && !config.get("sliding_window").is_null();
        if let Some(kind) = kinds.iter().find(|kind| *kind != "full_attention" && !slides(kind)) {
            return Err(format!("layer_types has {kind}, which is not implemented"));
        }
        if kinds.len() != self.layers.len() {
            return Err("layer_types does not have one entry for each of num_hidden_layers".into());
        }
        self.slide_in(config, |layer| slides(&kinds[layer]))
    }

    pub fn rotate_sliding_layers_apart(&mut self, config: &Config, older_theta: &str) -> ConfigResult<()> {
        self.ropes.push(rope::of_layers(config, "sliding_attention", older_theta, self.heads.width)?);
        Ok(())
    }
}

impl Experts {
    pub fn new(config: &Config, names: ExpertNames, width: i64, normalizes: bool) -> ConfigResult<Self> {
        let count = config
            .optional_size("num_local_experts", DEEPEST)?
            .map_or_else(|| config.size("num_experts", DEEPEST), Ok)?;
        Ok(Self { count, chosen: config.size("num_experts_per_tok", count)?, width, normalizes, names })
    }
}

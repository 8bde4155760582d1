//! A decoder's config.json, in the same form for every family.

use serde_json::json;

use super::layer_types::layer_count;
use super::ngrams::NgramConfig;
use super::parts::{FeedForwardConfig, MixerConfig};
use super::per_layer::PerLayerConfig;
use super::scope::{NormConfig, Renaming};
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_SIZE};

/// The parts of each layer, and the settings of all that lies around them.
pub(super) struct DecoderConfig {
    pub vocabulary: i64,
    pub hidden_size: i64,
    pub layers: Vec<LayerConfig>,
    pub norm: NormConfig,
    pub norm_placement: NormPlacement,
    /// The settings of the norms on the parts' outputs, if they are not `norm`.
    pub output_norm: Option<NormConfig>,
    /// The settings of the norm before the head, if they are not `norm`.
    pub final_norm: Option<NormConfig>,
    /// Whether embeddings pass through an RMSNorm without a weight.
    pub normalizes_embeddings: bool,
    /// The factor by which embeddings are multiplied.
    pub embedding_scale: f64,
    /// The factor by which a part's output is multiplied before it is added to the residual stream.
    pub residual_scale: f64,
    /// The factor by which logits are multiplied.
    pub logit_scale: f64,
    pub logit_soft_cap: Option<f64>,
    /// Whether each block multiplies its output by a stored `layer_scalar`.
    pub has_layer_scalars: bool,
    pub per_layer_embeddings: Option<PerLayerConfig>,
    pub ngram_embeddings: Option<NgramConfig>,
    /// The name of the linear layers that PEFT refuses to adapt.
    pub layer_without_lora: Option<&'static str>,
    /// Whether the LM head shares the embedding's weight.
    pub tied: bool,
    pub padding_token: Option<i64>,
    /// Keys that ask for a kind of dropout that the decoder lacks.
    pub unimplemented_dropout: Vec<&'static str>,
    /// Modules that a checkpoint may hold although the language model does not use them.
    pub carried_modules: Vec<String>,
    pub renamed: Vec<Renaming>,
    /// A part of some modules' names, and the way in which files may spell it.
    pub respelled_module: Option<Renaming>,
}

/// The parts of one block, which has at least one of them.
#[derive(Default)]
pub(super) struct LayerConfig {
    pub mixer: Option<Box<dyn MixerConfig>>,
    pub feed_forward: Option<Box<dyn FeedForwardConfig>>,
}

/// Where a block normalises each of its parts.
#[derive(Clone, Copy)]
pub(super) enum NormPlacement {
    Input,
    InputAndOutput,
    Output,
    /// A block has one part, and normalises its input.
    OnlyPart,
    /// A hyper-connection leads to each part and to the head, and has the norm.
    Hyper(HyperConnections),
}

/// The shape of Qwen4's hyper-connections, which make the residual stream several streams side by side.
#[derive(Clone, Copy)]
pub(super) struct HyperConnections {
    pub streams: i64,
    /// The inner size of the two projections that gate the streams.
    pub rank: i64,
}

impl DecoderConfig {
    /// Reads the keys that all families share, and takes the rest as Llama has it. `mixer` and `feed_forward` give the parts
    /// of the layer with an index.
    pub fn new(
        config: &HfConfig,
        mixer: impl Fn(usize) -> Box<dyn MixerConfig>,
        feed_forward: impl Fn(usize) -> Box<dyn FeedForwardConfig>,
    ) -> ConfigResult<Self> {
        let layer =
            |index| LayerConfig { mixer: Some(mixer(index)), feed_forward: Some(feed_forward(index)) };
        Self::of_layers(config, (0..layer_count(config)?).map(layer).collect())
    }

    /// Does what `new` does, with these `layers`.
    pub fn of_layers(config: &HfConfig, layers: Vec<LayerConfig>) -> ConfigResult<Self> {
        for (key, only) in [
            ("rope_interleaved", false),
            ("is_causal", true),
            ("is_encoder_decoder", false),
            ("add_cross_attention", false),
        ] {
            config.require(key, json!(only))?;
        }
        for key in ["attention_chunk_size", "attn_logit_softcapping", "final_logit_softcapping"] {
            if !config.has_default(key) {
                config.require(key, json!(null))?;
            }
        }

        let vocabulary = config.size("vocab_size", MAX_SIZE)?;
        let mut decoder = Self {
            vocabulary,
            hidden_size: config.size("hidden_size", MAX_SIZE)?,
            layers,
            norm: NormConfig { epsilon: config.number("rms_norm_eps")?, offset: 0.0 },
            norm_placement: NormPlacement::Input,
            output_norm: None,
            final_norm: None,
            normalizes_embeddings: false,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            logit_soft_cap: config.optional_positive("final_logit_softcapping")?,
            has_layer_scalars: false,
            per_layer_embeddings: None,
            ngram_embeddings: None,
            layer_without_lora: None,
            tied: config.flag("tie_word_embeddings")?,
            // A negative id counts from the end.
            padding_token: config
                .get("pad_token_id")
                .as_i64()
                .map(|id| if id < 0 { id + vocabulary } else { id }),
            unimplemented_dropout: Vec::new(),
            carried_modules: Vec::new(),
            renamed: Vec::new(),
            respelled_module: None,
        };
        decoder.note_dropout(config, "attention_dropout")?;
        Ok(decoder)
    }

    /// Returns the number of residual streams.
    pub fn streams(&self) -> i64 {
        if let NormPlacement::Hyper(shape) = self.norm_placement { shape.streams } else { 1 }
    }

    /// Remembers `key` if it asks for dropout, which no decoder implements.
    pub fn note_dropout(&mut self, config: &HfConfig, key: &'static str) -> ConfigResult<()> {
        if config.number(key)? > 0.0 {
            self.unimplemented_dropout.push(key);
        }
        Ok(())
    }
}

//! Builds a decoder's stages from its config.

use std::rc::Rc;

use super::block::DecoderBlock;
use super::config::DecoderConfig;
use super::embedding::Embedding;
use super::head::DecoderHead;
use super::scope::Builder;
use super::state::StateShape;
use crate::model::ModelSpec;
use crate::model::images::input::ImageInput;
use crate::ops::check::ModelSizes;
use crate::ops::{Heads, Rope};
use crate::pack::PackLayout;

/// Builds a decoder whose modules' names begin with `prefix`. If `classifies` is set, its head is a reward model's.
pub(super) fn spec(
    decoder: &DecoderConfig,
    prefix: &'static str,
    classifies: bool,
    images: Option<ImageInput>,
) -> ModelSpec {
    let mut ropes: Vec<Rope> = Vec::new();
    for rope in decoder.layers.iter().filter_map(|layer| layer.mixer.as_ref()?.rope()) {
        if !ropes.contains(rope) {
            ropes.push(rope.clone());
        }
    }
    let balanced: Vec<_> =
        decoder.layers.iter().filter_map(|layer| layer.feed_forward.as_ref()?.balanced_experts()).collect();

    let mut model = ModelSpec::default();
    model.prefix = prefix;
    model.images = images.map(Rc::new);
    model.carried_modules = decoder.carried_modules.clone();
    model.respelled_module = decoder.respelled_module;
    model.layer_without_lora = decoder.layer_without_lora;
    model.has_balancing_loss = !balanced.is_empty();
    model.unimplemented_dropout = decoder.unimplemented_dropout.first().copied();
    let long_rope = ropes.iter().find_map(|rope| rope.long.as_ref());
    model.arrangement =
        long_rope.map_or(PackLayout::Causal, |(threshold, _)| PackLayout::SplitAt(*threshold));
    let mut builder = Builder {
        model,
        hidden_size: decoder.hidden_size,
        norm: decoder.norm,
        renamed: decoder.renamed.clone(),
        state: StateShape { ropes: ropes.len(), ..StateShape::default() },
        ropes,
        checked_heads: Vec::new(),
        checked_experts: None,
        checked_convolution: None,
        checked_recurrence: None,
        selects_keys: false,
        checked_intermediate_size: decoder.hidden_size,
    };

    Embedding::add_to(&mut builder, decoder, balanced.first().copied());
    if let Some(per_layer) = decoder.per_layer_embeddings {
        per_layer.add_stages(&mut builder, decoder.layers.len(), decoder.padding_token);
    }
    for index in 0..decoder.layers.len() {
        if let Some(ngrams) =
            decoder.ngram_embeddings.as_ref().filter(|ngrams| ngrams.layers.contains(&index))
        {
            ngrams.add_stage(&mut builder, index, decoder.streams());
        }
        DecoderBlock::add_to(&mut builder, decoder, index);
    }
    DecoderHead::add_to(&mut builder, decoder, classifies, balanced.len());

    let Builder {
        mut model,
        mut checked_heads,
        checked_intermediate_size: mlp,
        checked_experts: experts,
        checked_convolution: convolution,
        checked_recurrence: recurrence,
        selects_keys,
        ..
    } = builder;
    if checked_heads.is_empty() {
        // A model without attention has other kernels to check.
        checked_heads.push(Heads::new(1, 1, 8));
    }
    let widths = |heads| ModelSizes {
        hidden: decoder.hidden_size,
        mlp,
        vocabulary: decoder.vocabulary,
        heads,
        experts,
        convolution,
        recurrence,
        streams: decoder.streams(),
        selects_keys,
    };
    model.widths = checked_heads.into_iter().map(widths).collect();
    model
}

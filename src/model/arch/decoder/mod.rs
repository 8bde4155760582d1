//! The decoder-only architecture that all families share: an embedding, blocks and a head.
//!
//! A block is composed of the `parts` that a family chooses for each layer.

mod block;
mod config;
mod embedding;
mod families;
mod family;
mod head;
mod layer_types;
mod multimodal;
mod ngrams;
mod parts;
mod per_layer;
mod residual;
mod scope;
mod stages;
mod state;

pub(in crate::model) use families::families;
pub(in crate::model) use multimodal::{MULTIMODAL, resolve_tying};

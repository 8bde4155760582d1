//! The architectures, each of which turns a config.json into a `ModelSpec`: parameters and a list of stages.
//!
//! registry.rs picks the architecture by `model_type`. decoder/ builds every decoder-only family from shared parts, and t5.rs is the
//! encoder-decoder. rope.rs computes the RoPE frequencies that a config asks for.

pub(super) mod decoder;
pub(super) mod registry;
mod rope;
pub(super) mod t5;

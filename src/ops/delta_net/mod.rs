//! Gated DeltaNet, the linear attention of Qwen3.5.
//!
//! short_conv.rs is the causal convolution before the recurrence. delta_rule.rs is the recurrence itself, which runs on the chunks
//! into which trie_chunks.rs splits a pack. `DeltaHeads` (heads.rs) is a layer's shape.

pub(super) mod delta_rule;
pub(super) mod heads;
pub(super) mod short_conv;
mod trie_chunks;

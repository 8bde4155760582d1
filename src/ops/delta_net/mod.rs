//! The recurrent token mixers: Gated DeltaNet, which is the linear attention of Qwen3.5, and Mamba-2, which is a simpler case of it.
//!
//! short_conv.rs is the causal convolution before the recurrence, and gates.rs has the decays before it and the gated norm after it.
//! delta_rule.rs is the recurrence itself. It runs on the chunks into which trie_chunks.rs splits a pack, with a GPU's kernels (runs.rs)
//! or with plain libtorch calls (portable.rs).

pub(super) mod delta_rule;
pub(super) mod gates;
pub(super) mod portable;
mod runs;
pub(super) mod short_conv;
mod trie_chunks;

//! Attention over a pack, in which each segment of the trie attends to its ancestors and to itself.
//!
//! A decoder's layer calls self_attention.rs, which applies the norms of queries and keys, and RoPE (rope.rs). dispatch.rs then picks
//! a GPU's kernels (flash.rs, spans.rs), the CPU's kernel, or the definition in plain libtorch calls (portable.rs). For a GPU, key_layout.rs turns
//! the trie into calls of FlashAttention or cuDNN (kernel_call.rs). prefill.rs and decoding.rs use the KV cache, and relative.rs is T5's
//! attention. sparse.rs is Qwen4's, whose keys indexer.rs picks.

pub(super) mod decoding;
pub(super) mod dispatch;
pub(super) mod flash;
pub(super) mod indexer;
pub(super) mod kernel_call;
mod key_layout;
pub(super) mod portable;
mod prefill;
pub(super) mod relative;
pub(super) mod rope;
pub(super) mod self_attention;
mod sinks;
pub(super) mod spans;
mod sparse;

//! The LM head, which works on a chunk of the vocabulary at a time, so that the full logits never exist.
//!
//! logprobs.rs computes the targets' log-probs, and fused.rs does the same with a GPU's fused kernels. Both multiply by a range of the
//! head's matrix (matrix.rs), and merge the chunks' softmaxes (chunks.rs).
//! limits.rs sizes the chunks, and targets.rs lists what is uploaded. divergence.rs compares a student's softmax with a teacher's,
//! and sampling_masks.rs narrows a softmax to the tokens that a sampler could choose.

mod chunks;
mod divergence;
mod fused;
pub(super) mod limits;
mod logprobs;
mod matrix;
pub(super) mod sampling_masks;
pub(super) mod targets;

//! Context parallelism as in DeepSpeed-Ulysses (Jacobs et al., 2023): ranks that share a pack exchange tokens for heads around a token mixer.
//!
//! Everywhere else a rank has all columns of its own tokens. Inside attention, a recurrence or a convolution, it has its own heads of all
//! tokens, so the kernels see the whole trie and need no change. ../head_share.rs says which heads those are, and exchange.rs has the
//! differentiable all-to-all between the two layouts.

pub(super) mod exchange;

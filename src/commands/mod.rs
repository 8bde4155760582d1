//! The commands, a file each.

pub(crate) mod eval;
pub(crate) mod export;
pub(crate) mod logprobs;

//! Sampling completions, and their rewards.

pub(crate) mod generator;
pub(crate) mod rewards;
pub(crate) mod sampler;

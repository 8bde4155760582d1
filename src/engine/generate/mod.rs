//! Generates completions a token at a time, with continuous batching.
//!
//! `model` gathers the weights and runs prefills and decoding steps on a KV cache. `batch` decides which sequence has which
//! slot of that cache, and `sequence` holds what goes in and comes out.

mod batch;
mod model;
mod queue;
mod sequence;

pub(crate) use batch::{ContinuousBatch, Occupancy};
pub(crate) use queue::CompletionQueue;
pub(crate) use sequence::{Generated, Prompt, Sampling};

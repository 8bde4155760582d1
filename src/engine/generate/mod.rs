//! Generates completions a token at a time, with continuous batching.
//!
//! `ContinuousBatch` (batch.rs) decides which sequences run and which wait for memory, and `KeptCaches` (kept.rs) has what
//! later prompts may continue from. `GatheredModel` (model.rs) holds the weights and the KV cache of one generation, and runs its
//! prefills and decoding steps. On a GPU those steps are replayed as CUDA graphs, which a model's `Decoder` (../decoder.rs) keeps for
//! the whole run. sequence.rs holds what goes in and comes out, and streams.rs samples for sequences that each have their own settings.

mod batch;
mod kept;
mod model;
mod queue;
mod sequence;
mod streams;

pub(crate) use batch::{ContinuousBatch, Occupancy};
pub(crate) use queue::CompletionQueue;
pub(crate) use sequence::{Generated, Prompt, Sampling, StopCheck, Stream, StreamSettings, StreamedToken};

//! The settings of a generation, its prompts, and its results.

use serde::{Deserialize, Serialize};

use crate::engine::GenerationSize;
use crate::ops::TokenSampler;
use crate::pack::SamplingMasks;

#[derive(Clone)]
pub(crate) struct Sampling {
    pub max_tokens: usize,
    pub sampler: TokenSampler,
    /// The number of sequences that are decoded at once.
    pub batch_size: usize,
    /// The number of prompt tokens in one pass of a prefill.
    pub micro_tokens: usize,
}

impl Sampling {
    /// Returns the size of a generation of so many `sequences`.
    pub fn size(&self, sequences: usize, longest_prompt: usize) -> GenerationSize {
        GenerationSize {
            sequences: self.batch_size.min(sequences),
            longest: longest_prompt + self.max_tokens,
        }
    }
}

/// A prompt and the seed of its sample. The completion depends on nothing else in its batch.
pub(crate) struct Prompt<'tokens> {
    pub tokens: &'tokens [u32],
    pub seed: u64,
}

/// The tokens of one completion.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Generated {
    /// The sampled tokens, with the one that stopped the completion.
    pub tokens: Vec<u32>,
    /// The log-prob of each token, as `TokenSampler::reports` says.
    pub logprobs: Vec<f32>,
    pub masks: SamplingMasks,
    /// The sum of the entropies at all tokens.
    pub entropy: f64,
    /// Whether the completion stopped by itself, and not at the limit of tokens.
    pub has_stopped: bool,
}

//! What a policy has written for one prompt. Nothing here says who has sampled it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::episode::Episode;
use crate::engine::Generated;
use crate::pack::SamplingMasks;

/// A sampled completion.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completion {
    /// The decoded text, without special tokens.
    #[serde(rename = "completion")]
    pub text: String,
    /// The reasoning, if the chat template sets it apart with special tokens. It is then no part of `text`.
    #[serde(rename = "reasoning_content", default, skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    /// The token ids, with the token that stopped the completion.
    #[serde(rename = "completion_ids")]
    pub tokens: Vec<u32>,
    /// Whether the completion ended with a stop token or a stop string, and not at the limit of tokens.
    pub finished: bool,
}

/// A completion, with all that a loss needs to know of how it was sampled.
#[derive(Serialize, Deserialize)]
pub(crate) struct Trajectory {
    pub completion: Completion,
    /// The loss mask, as the ranges of the completion's tokens that came from tools and not from the policy.
    pub tool_ranges: Vec<Range<usize>>,
    /// The sampler's log-prob of each token outside `tool_ranges`.
    pub logprobs: Vec<f32>,
    /// The tokens that the filters had left at each of those, if the loss needs them.
    pub masks: SamplingMasks,
    /// The sum of the entropies at those tokens.
    pub entropy: f64,
    /// The number of optimizer updates that the sampling weights had had.
    pub weights_version: u64,
    pub episode: Option<Episode>,
}

impl Trajectory {
    /// Returns TRL's mask of the completion's tokens, which is 1 where the model wrote the token and 0 where a tool did.
    pub fn tool_mask(&self) -> Vec<u8> {
        let is_own = |index| u8::from(!self.tool_ranges.iter().any(|range| range.contains(&index)));
        (0..self.completion.tokens.len()).map(is_own).collect()
    }

    /// Returns the trajectory of a single turn, whose tokens decode to `text` and `reasoning`.
    pub(super) fn new(generated: Generated, text: String, reasoning: String, weights_version: u64) -> Self {
        let Generated { tokens, logprobs, masks, entropy, has_stopped } = generated;
        Self {
            completion: Completion { text, reasoning, tokens, finished: has_stopped },
            tool_ranges: Vec::new(),
            logprobs,
            masks,
            entropy,
            weights_version,
            episode: None,
        }
    }
}

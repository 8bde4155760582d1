//! The tokens that top-k, top-p and min-p have left to choose from at each sampled position.

use serde::{Deserialize, Serialize};

/// One set of token ids for each sampled token, which is itself in its set. TRL and vLLM call such a set a sampling mask.
/// There are none at all if sampling had no filter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SamplingMasks {
    /// The tokens of all masks, end to end.
    tokens: Vec<u32>,
    lengths: Vec<u32>,
}

impl SamplingMasks {
    pub fn push(&mut self, mask: &[u32]) {
        self.tokens.extend(mask);
        self.lengths.push(mask.len() as u32);
    }

    pub fn extend(&mut self, other: &Self) {
        self.tokens.extend(&other.tokens);
        self.lengths.extend(&other.lengths);
    }

    pub fn is_empty(&self) -> bool {
        self.lengths.is_empty()
    }

    pub fn lengths(&self) -> &[u32] {
        &self.lengths
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &[u32]> {
        let mut rest = &self.tokens[..];
        self.lengths.iter().map_while(move |&length| rest.split_off(..length as usize))
    }

    /// Yields each token of each mask, after the index of that mask.
    pub fn tokens(&self) -> impl Iterator<Item = (u32, u32)> {
        let masks =
            (0..).zip(&self.lengths).flat_map(|(mask, &length)| std::iter::repeat_n(mask, length as usize));
        masks.zip(self.tokens.iter().copied())
    }
}

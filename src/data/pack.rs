//! Sequences laid end to end, with every common start stored once.

use std::collections::HashMap;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::{Result, bad_input};

/// What one rank computes on in one pass. It has no padding, and may be empty.
///
/// Sequences that begin alike share those tokens, so a pair's prompt is computed once, as is a system prompt
/// that many rows have in common.
#[derive(Debug, Default)]
pub struct Pack {
    pub(crate) tokens: Vec<u32>,
    /// Each token's position in its own sequence.
    pub(crate) positions: Vec<u32>,
    pub(crate) segments: Vec<Segment>,
    /// For each segment in turn, the tokens that it attends to: its ancestors', then its own.
    pub(crate) keys: Vec<u32>,
    /// Every scored token, sequence by sequence.
    pub(crate) targets: Vec<Target>,
    /// The number of targets of each sequence.
    pub(crate) target_counts: Vec<usize>,
    /// Where each token is, by the place of the token before it.
    places: HashMap<(Option<u32>, u32), u32>,
}

/// The end of a sequence, from where it parts from all earlier ones.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub tokens: Range<usize>,
    pub keys: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// The place in the pack whose output predicts `token`.
    pub after: u32,
    pub token: u32,
}

impl Pack {
    /// An empty pack.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a sequence whose `answer` is scored. The prompt needs at least one token.
    pub fn push(&mut self, prompt: &[u32], answer: &[u32]) -> Result<()> {
        self.push_scoring(prompt, answer, |_| true)
    }

    /// As `push`, but scores only some of the answer's tokens, chosen by index.
    pub(crate) fn push_scoring(
        &mut self,
        prompt: &[u32],
        answer: &[u32],
        scored: impl Fn(usize) -> bool,
    ) -> Result<()> {
        if prompt.is_empty() {
            bad_input!("a prompt needs at least one token, from which the answer's first is predicted");
        }
        let first_new = self.tokens.len();
        let mut path: Vec<u32> = Vec::new();
        // The last token is a target and never an input.
        for &token in prompt.iter().chain(answer).take(prompt.len() + answer.len() - 1) {
            let place = *self.places.entry((path.last().copied(), token)).or_insert(self.tokens.len() as u32);
            if place as usize == self.tokens.len() {
                self.tokens.push(token);
                self.positions.push(path.len() as u32);
            }
            path.push(place);
        }
        let earlier_targets = self.targets.len();
        let targets =
            path[prompt.len() - 1..].iter().zip(answer).map(|(&after, &token)| Target { after, token });
        self.targets
            .extend(targets.enumerate().filter(|(index, _)| scored(*index)).map(|(_, target)| target));
        self.target_counts.push(self.targets.len() - earlier_targets);
        if first_new < self.tokens.len() {
            let keys = self.keys.len()..self.keys.len() + path.len();
            self.segments.push(Segment { tokens: first_new..self.tokens.len(), keys });
            self.keys.extend(path);
        }
        Ok(())
    }

    /// A hash of each token with all that comes before it, which is the same in any pack.
    pub(crate) fn token_hashes(&self, seed: u64) -> Vec<u64> {
        let mut hashes: Vec<u64> = Vec::with_capacity(self.tokens.len());
        for Segment { tokens, keys } in &self.segments {
            let ancestors = &self.keys[keys.start..keys.end - tokens.len()];
            let mut hash = ancestors.last().map_or(seed, |&parent| hashes[parent as usize]);
            for token in &self.tokens[tokens.clone()] {
                hash = xxh3_64_with_seed(&token.to_le_bytes(), hash);
                hashes.push(hash);
            }
        }
        hashes
    }

    pub(crate) fn largest_token(&self) -> Option<u32> {
        self.tokens.iter().copied().chain(self.targets.iter().map(|target| target.token)).max()
    }
}

//! The amounts that decide how much work an example or a pack is.

use std::collections::BTreeSet;
use std::iter::Sum;
use std::ops::{Add, Mul, Range};

use super::Pack;

/// The fields are fractions, since a plan works with means.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct PackSize {
    pub tokens: f64,
    /// The number of tokens that the head runs on.
    pub scored: f64,
    /// The number of pairs of a query and a key that it attends to.
    pub attended: f64,
    /// The number of runs of consecutive tokens, each of which ends in a partial block or chunk.
    pub segments: f64,
    /// The length of the longest sequence, which neither a sum nor a multiple of sizes increases.
    pub longest: f64,
}

/// The most that a pack holds, which decides its memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct PackBound {
    /// The tokens that one rank computes on.
    pub tokens: usize,
    /// The number of tokens in the longest sequence.
    pub longest: usize,
    /// The number of runs of consecutive tokens. Kernels pad each, so many short ones need more memory than a few long ones.
    pub segments: usize,
    pub has_images: bool,
    /// The number of ranks that share the pack.
    pub context_ranks: usize,
    /// The number of ranks among whose experts the tokens travel.
    pub expert_ranks: usize,
}

impl PackBound {
    pub fn of(pack: &Pack) -> Self {
        Self {
            longest: pack.paths().map(<[u32]>::len).max().unwrap_or(0),
            segments: pack.segments.len(),
            has_images: pack.has_images(),
            ..Self::of_one_sequence(pack.all_tokens())
        }
    }

    pub fn of_one_sequence(tokens: usize) -> Self {
        Self { tokens, longest: tokens, segments: 1, has_images: false, context_ranks: 1, expert_ranks: 1 }
    }

    /// Returns the bound of one rank's part, if so many share the pack.
    pub fn shared_by(self, context_ranks: usize) -> Self {
        Self { tokens: self.tokens.div_ceil(context_ranks), context_ranks, ..self }
    }

    /// Undoes `shared_by`. A token mixer sees all of a pack's tokens.
    pub fn whole(self) -> Self {
        Self { tokens: self.tokens * self.context_ranks, context_ranks: 1, ..self }
    }
}

impl PackSize {
    /// Returns the size of consecutive tokens of one sequence, none of which is scored.
    pub fn of_positions(positions: Range<usize>) -> Self {
        let tokens = positions.len() as f64;
        let attended = tokens * (positions.start as f64 + (tokens + 1.0) / 2.0);
        Self { tokens, scored: 0.0, attended, segments: tokens.min(1.0), longest: positions.end as f64 }
    }

    /// Returns the mean of each amount, that of the longest sequence included.
    pub fn mean(sizes: &[Self]) -> Self {
        let share = 1.0 / sizes.len().max(1) as f64;
        let longest = share * sizes.iter().map(|size| size.longest).sum::<f64>();
        Self { longest, ..sizes.iter().copied().sum::<Self>() * share }
    }

    /// Returns the part of the slowest of so many ranks that share the pack. A long row's scored tokens may all be its own.
    pub fn shared_by(self, context_ranks: usize) -> Self {
        let part = self * (context_ranks as f64).recip();
        Self { scored: self.scored.min(part.tokens), segments: self.segments, ..part }
    }

    pub fn all_scored(self) -> Self {
        Self { scored: self.tokens, ..self }
    }
}

impl Pack {
    /// Returns the size for a layer whose queries attend to at most `window` keys.
    pub(crate) fn size(&self, window: Option<usize>) -> PackSize {
        let keys_seen = |&position: &u32| window.unwrap_or(usize::MAX).min(position as usize + 1);
        PackSize {
            tokens: self.tokens.len() as f64,
            scored: self.targets.iter().map(|target| target.after).collect::<BTreeSet<_>>().len() as f64,
            attended: self.positions.iter().map(keys_seen).sum::<usize>() as f64,
            segments: self.segments.len() as f64,
            longest: self.positions.iter().max().map_or(0.0, |&last| f64::from(last + 1)),
        }
    }
}

impl Add for PackSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            tokens: self.tokens + other.tokens,
            scored: self.scored + other.scored,
            attended: self.attended + other.attended,
            segments: self.segments + other.segments,
            longest: self.longest.max(other.longest),
        }
    }
}

impl Mul<f64> for PackSize {
    type Output = Self;

    fn mul(self, times: f64) -> Self {
        Self {
            tokens: self.tokens * times,
            scored: self.scored * times,
            attended: self.attended * times,
            segments: self.segments * times,
            ..self
        }
    }
}

impl Sum for PackSize {
    fn sum<Sizes: Iterator<Item = Self>>(sizes: Sizes) -> Self {
        sizes.fold(Self::default(), Self::add)
    }
}

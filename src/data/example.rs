//! A row of data, as tokens.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::Pack;
use crate::error::Result;

/// What the rows are read for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Training on chosen and rejected answers.
    Pairs,
    /// Training on one answer, which is `chosen` in a file of pairs.
    Answers,
    /// Pairs if the file has them, and otherwise single answers.
    Either,
    /// Scoring whatever answers the file has, even two that are equal.
    Scoring,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Example {
    /// The data record, from 0.
    pub row: u64,
    /// Equal for rows with the same prompt, however they were cut.
    pub prompt_key: u64,
    pub prompt: Vec<u32>,
    /// Chosen and rejected, or a single answer.
    pub answers: Vec<Vec<u32>>,
    /// Parts of a single answer that are context only: the other turns of a conversation.
    pub unscored: Vec<Range<usize>>,
}

impl Example {
    pub fn is_scored(&self, index_in_answer: usize) -> bool {
        !self.unscored.iter().any(|range| range.contains(&index_in_answer))
    }

    /// The number of scored tokens in each answer.
    pub fn scored_counts(&self) -> impl Iterator<Item = usize> {
        let unscored: usize = self.unscored.iter().map(Range::len).sum();
        self.answers.iter().map(move |answer| answer.len() - unscored)
    }

    /// The text of one of its answers, with the scored parts in ⟦ ⟧.
    pub fn marked(&self, answer: &[u32], text: impl Fn(&[u32]) -> String) -> String {
        let (mut marked, mut start) = (String::new(), 0);
        for context in &self.unscored {
            marked += &format!("⟦{}⟧{}", text(&answer[start..context.start]), text(&answer[context.clone()]));
            start = context.end;
        }
        format!("{marked}⟦{}⟧", text(&answer[start..]))
    }

    /// At most this many tokens of a pack go to it.
    pub fn cost(&self) -> usize {
        self.prompt.len() + self.answers.iter().map(|answer| answer.len().saturating_sub(1)).sum::<usize>()
    }

    pub fn add_to(&self, pack: &mut Pack) -> Result<()> {
        self.answers
            .iter()
            .try_for_each(|answer| pack.push_scoring(&self.prompt, answer, |index| self.is_scored(index)))
    }

    /// The start and end of each unscored part, one after the other.
    pub(super) fn unscored_bounds(&self) -> Vec<u32> {
        self.unscored.iter().flat_map(|range| [range.start as u32, range.end as u32]).collect()
    }

    /// Equal for examples that a model scores alike.
    pub fn key(&self) -> u128 {
        let mut hasher = Xxh3::new();
        for list in [&self.unscored_bounds(), &self.prompt].into_iter().chain(&self.answers) {
            let numbers = [list.len() as u32].into_iter().chain(list.iter().copied());
            hasher.update(&numbers.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        }
        hasher.digest128()
    }
}

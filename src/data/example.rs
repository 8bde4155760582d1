//! A row of data, as tokens.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::Pack;
use crate::error::Result;
use crate::recipe::Method;

/// What the rows are read for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum DataKind {
    /// Training on chosen and rejected answers.
    Pairs,
    /// Training on one answer, which is `chosen` in a file of pairs.
    #[serde(rename = "Answers")]
    Completions,
    /// Pairs if the file has them, and otherwise single answers.
    Either,
    /// Scoring whatever answers the file has, even two that are equal.
    Scoring,
    /// Training on answers that are good or bad. A pair is one of each.
    Labelled,
    /// Sampling answers to prompts.
    Prompts,
}

impl DataKind {
    pub fn of(method: Method) -> Self {
        match method {
            Method::Dpo | Method::Reward => Self::Pairs,
            Method::Sft => Self::Completions,
            Method::Kto => Self::Labelled,
            Method::Grpo => Self::Prompts,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Example {
    /// The data record, from 0.
    pub row: u64,
    /// Equal for rows with the same prompt, however they were cut.
    pub prompt_key: u64,
    pub prompt: Vec<u32>,
    /// Chosen and rejected, a single answer, or samples.
    pub completions: Vec<Vec<u32>>,
    /// Parts of a single answer that are context only: the other turns of a conversation.
    pub unscored: Vec<Range<usize>>,
    /// How good each answer is, where an objective is told so: a label of 1 or -1, or a sample's advantage.
    pub advantages_or_labels: Vec<f32>,
    /// The prompt is scored too, as one more sequence after the answers.
    pub scores_prompt: bool,
    /// Beside a prompt that is to be answered: its row as a JSON object, for the rewards.
    pub fields: String,
}

impl Example {
    pub fn is_scored(&self, index_in_completion: usize) -> bool {
        !self.unscored.iter().any(|range| range.contains(&index_in_completion))
    }

    /// The number of scored tokens in each answer.
    pub fn scored_counts(&self) -> impl Iterator<Item = usize> {
        let unscored: usize = self.unscored.iter().map(Range::len).sum();
        self.completions.iter().map(move |completion| completion.len() - unscored)
    }

    /// The text of one of its answers, with the scored parts in ⟦ ⟧.
    pub fn marked(&self, completion: &[u32], text: impl Fn(&[u32]) -> String) -> String {
        let (mut marked, mut start) = (String::new(), 0);
        for context in &self.unscored {
            marked += &format!(
                "⟦{}⟧{}",
                text(&completion[start..context.start]),
                text(&completion[context.clone()])
            );
            start = context.end;
        }
        format!("{marked}⟦{}⟧", text(&completion[start..]))
    }

    /// At most this many tokens of a pack go to it, and twice as many keys: each answer gathers the prompt's anew.
    pub fn cost(&self) -> usize {
        let completion_tokens: usize =
            self.completions.iter().map(|completion| completion.len().saturating_sub(1)).sum();
        (self.prompt.len() + completion_tokens)
            .max((self.completions.len() * self.prompt.len() + completion_tokens) / 2)
    }

    pub fn add_to(&self, pack: &mut Pack) -> Result<()> {
        for completion in &self.completions {
            pack.push_scoring(&self.prompt, completion, |index| self.is_scored(index))?;
        }
        if self.scores_prompt { pack.push(&self.prompt[..1], &self.prompt[1..]) } else { Ok(()) }
    }

    /// The number that it adds to a pack.
    pub fn sequences(&self) -> usize {
        self.completions.len() + usize::from(self.scores_prompt)
    }

    /// This prompt with the answers of `other`, each cut to `room` tokens.
    pub fn with_completions_of(&self, other: &Self, room: usize) -> Self {
        let unscored = other.unscored.iter().map(|range| range.start.min(room)..range.end.min(room));
        Self {
            completions: other
                .completions
                .iter()
                .map(|completion| completion[..room.min(completion.len())].into())
                .collect(),
            unscored: unscored.collect(),
            ..self.clone()
        }
    }

    /// The start and end of each unscored part, one after the other.
    pub(super) fn unscored_bounds(&self) -> Vec<u32> {
        self.unscored.iter().flat_map(|range| [range.start as u32, range.end as u32]).collect()
    }

    /// Equal for examples that a model scores alike.
    pub fn key(&self) -> u128 {
        let mut hasher = Xxh3::new();
        for list in [&self.unscored_bounds(), &self.prompt].into_iter().chain(&self.completions) {
            let numbers = [list.len() as u32].into_iter().chain(list.iter().copied());
            hasher.update(&numbers.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        }
        hasher.digest128()
    }
}

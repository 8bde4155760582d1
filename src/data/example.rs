//! One row of data as tokens, and the purposes for which rows are read.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::Xxh3;

use super::common_prefix_len;
use crate::error::Result;
use crate::pack::{Pack, PackSize};

/// The purpose for which rows are read, which decides the columns that they need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum DataKind {
    /// The rows are for training on chosen and rejected completions.
    Pairs,
    /// The rows are pairs for a reward model, and may say by how much the chosen completion should be ahead.
    PairsWithMargins,
    /// The rows are for training on one completion, which is `chosen` in a file of pairs.
    #[serde(rename = "Answers")]
    Completions,
    /// The rows are read as pairs if the file has them, and otherwise as single completions.
    Either,
    /// The rows are for scoring whatever completions the file has, even two that are equal.
    Scoring,
    /// The rows are for training on completions that are labelled good or bad. A pair counts as one of each.
    Labelled,
    /// The rows are prompts to sample completions for.
    Prompts,
}

impl DataKind {
    pub fn needs_pairs(self) -> bool {
        matches!(self, Self::Pairs | Self::PairsWithMargins)
    }
}

/// One tokenised row: a prompt, and the completions that share it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Example {
    /// The row's number across all data files, from 0.
    pub row: u64,
    /// A hash that is equal for rows with the same prompt, however they were truncated.
    pub prompt_key: u64,
    pub prompt: Vec<u32>,
    /// The chosen and the rejected completion, a single completion, or a group of samples.
    pub completions: Vec<Vec<u32>>,
    /// The ranges of a single completion that are context only, which are the other turns of a conversation.
    pub unscored: Vec<Range<usize>>,
    /// Further sequences of a conversation whose template renders earlier turns differently. Each has its own prompt
    /// and one completion. To a loss, their scored tokens are part of this example's one completion.
    pub later_sequences: Vec<Example>,
    /// A value for each completion, if the objective needs one: a label of 1 or -1, or a sample's advantage.
    /// A pair with a margin has that as its one value.
    pub advantages_or_labels: Vec<f32>,
    /// For a group of samples, the log-prob that the sampler gave each token of each completion.
    pub sampled_logprobs: Vec<Vec<f32>>,
    /// Whether the prompt is scored too, as one more sequence after the completions.
    pub scores_prompt: bool,
    /// The row's columns for the reward functions, as two lines of JSON that `columns` and `prompt_sources` parse. The
    /// text is empty unless the example is a prompt to sample from.
    pub fields: String,
}

impl Example {
    /// Returns the row for the rewards: the whole prompt as `prompt`, and the columns that are no part of that.
    pub fn columns(&self) -> Map<String, Value> {
        self.line_of_fields(0)
    }

    /// Returns the columns, such as `question` and `system`, from which the prompt was made.
    pub fn prompt_sources(&self) -> Map<String, Value> {
        self.line_of_fields(1)
    }

    fn line_of_fields(&self, index: usize) -> Map<String, Value> {
        self.fields.lines().nth(index).and_then(|line| serde_json::from_str(line).ok()).unwrap_or_default()
    }

    pub fn is_scored(&self, index_in_completion: usize) -> bool {
        !self.unscored.iter().any(|range| range.contains(&index_in_completion))
    }

    /// Returns the number of scored tokens in each completion.
    pub fn scored_counts(&self) -> impl Iterator<Item = usize> {
        let unscored: usize = self.unscored.iter().map(Range::len).sum();
        let later: usize =
            self.later_sequences.iter().map(|later| later.scored_counts().sum::<usize>()).sum();
        self.completions.iter().map(move |completion| completion.len() - unscored + later)
    }

    /// Yields this example, and then each of its later sequences.
    pub fn with_later_sequences(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.later_sequences)
    }

    /// Yields the tokens of the prompt and then of each completion, without those of later sequences.
    pub fn own_tokens(&self) -> impl Iterator<Item = u32> {
        self.prompt.iter().chain(self.completions.iter().flatten()).copied()
    }

    /// Returns the number of tokens in all of the example's sequences. A prompt counts once for each completion, as it
    /// does in TRL's `num_tokens`.
    pub fn tokens_of_sequences(&self) -> usize {
        let of_one = |own: &Self| {
            own.completions.iter().map(|completion| own.prompt.len() + completion.len()).sum::<usize>()
        };
        self.with_later_sequences().map(of_one).sum()
    }

    /// Returns the number of tokens in the prompt and the longest completion.
    pub fn length(&self) -> usize {
        self.prompt.len() + self.completions.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// Returns the text of one of the example's completions, with the scored parts in ⟦ ⟧. `text` decodes tokens.
    pub fn marked(&self, completion: &[u32], text: impl Fn(&[u32]) -> String) -> String {
        let mut marked = String::new();
        let mut start = 0;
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

    /// Returns the length of the longest of the example's sequences.
    pub fn longest_sequence(&self) -> usize {
        self.with_later_sequences().map(Self::length).max().unwrap_or(0)
    }

    /// Returns the example's cost against a pack's token budget. It adds at most this many tokens to a pack, and at
    /// most twice as many keys, since each completion gathers the prompt's keys again.
    pub fn cost(&self) -> usize {
        let tokens: usize = self.positions_in_pack().map(|positions| positions.len()).sum();
        let keys: usize = self.positions_in_pack().skip(1).map(|positions| positions.end).sum();
        tokens.max(keys / 2)
    }

    /// Yields the positions that a pack computes for the prompt, for each completion, and for each later sequence.
    /// A sequence's last token is not in the pack, and so cannot be shared either.
    pub(super) fn positions_in_pack(&self) -> impl Iterator<Item = Range<usize>> {
        let prompt = self.prompt.len();
        let completions =
            self.completions.iter().map(move |tokens| prompt..prompt + tokens.len().saturating_sub(1));
        let later = self.with_later_sequences().zip(&self.later_sequences).map(|(earlier, later)| {
            let in_pack = earlier.own_tokens().take(earlier.length() - 1);
            let shared = common_prefix_len(in_pack, later.own_tokens());
            shared..later.length() - 1
        });
        std::iter::once(0..prompt).chain(completions).chain(later)
    }

    pub fn size(&self) -> PackSize {
        let unscored: PackSize = self.positions_in_pack().map(PackSize::of_positions).sum();
        PackSize { scored: self.scored_counts().sum::<usize>() as f64, ..unscored }
    }

    /// Adds the example's sequences to `pack`.
    pub fn add_to(&self, pack: &mut Pack) -> Result<()> {
        for completion in &self.completions {
            pack.push_scoring(&self.prompt, completion, |index| self.is_scored(index))?;
        }
        for later in &self.later_sequences {
            pack.extend_last(&later.prompt, &later.completions[0], |index| later.is_scored(index));
        }
        if self.scores_prompt { pack.push(&self.prompt[..1], &self.prompt[1..]) } else { Ok(()) }
    }

    /// Returns the number of sequences that the example adds to a pack.
    pub fn sequences(&self) -> usize {
        self.completions.len() + usize::from(self.scores_prompt)
    }

    /// Returns this prompt with the completions of `other`, each truncated to `room` tokens.
    pub fn with_completions_of(&self, other: &Self, room: usize) -> Self {
        let unscored = other.unscored.iter().map(|range| range.start.min(room)..range.end.min(room));
        Self {
            completions: other
                .completions
                .iter()
                .map(|completion| completion[..room.min(completion.len())].into())
                .collect(),
            unscored: unscored.collect(),
            later_sequences: Vec::new(),
            ..self.clone()
        }
    }

    /// Returns the start and end of each unscored range, as one flat list.
    pub(super) fn unscored_bounds(&self) -> Vec<u32> {
        self.unscored.iter().flat_map(|range| [range.start as u32, range.end as u32]).collect()
    }

    /// Returns a hash that is equal for examples that a model scores alike, which keys the cache of log-probs.
    pub fn key(&self) -> u128 {
        let mut hasher = Xxh3::new();
        for list in [&self.unscored_bounds(), &self.prompt].into_iter().chain(&self.completions) {
            let numbers = [list.len() as u32].into_iter().chain(list.iter().copied());
            hasher.update(&numbers.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        }
        for later in &self.later_sequences {
            hasher.update(&later.key().to_le_bytes());
        }
        hasher.digest128()
    }
}

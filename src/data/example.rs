//! One row of data as tokens, and the purposes for which rows are read.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::Xxh3;

use super::common_prefix_len;
use super::images::ImageCatalog;
use crate::error::Result;
use crate::pack::{Pack, PackSize, SamplingMasks, begins_image, image_number, renumbered};

/// The purpose for which rows are read, which decides the columns that they need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum DataKind {
    /// The rows are for training on chosen and rejected completions.
    Pairs,
    /// The rows are pairs for a reward model, and may say by how much the chosen completion should be ahead.
    PairsWithMargins,
    /// The rows are for training on one completion, which is `chosen` in a file of pairs.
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
    pub annotation: Annotation,
    /// Whether the prompt is scored too, as one more sequence after the completions.
    pub scores_prompt: bool,
}

/// What an objective knows of an example beside its tokens.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Annotation {
    #[default]
    None,
    /// Whether each completion is good, for KTO.
    Labels(Vec<bool>),
    /// The amount by which a reward model should score the chosen completion above the rejected one.
    Margin(f32),
    /// The row of a prompt to sample from, which its rewards read.
    Prompt(RewardColumns),
    /// The sampler's record of each completion.
    Sampled(Vec<SampledCompletion>),
}

/// A prompt's row, as two JSON objects. They stay text, since most uses of an example never read them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RewardColumns {
    /// The whole prompt as `prompt`, and the columns that are no part of that.
    pub columns: String,
    /// The columns, such as `question` and `system`, from which the prompt was made.
    pub prompt_sources: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SampledCompletion {
    pub advantage: f32,
    /// The log-prob that the sampler gave each scored token.
    pub logprobs: Vec<f32>,
    pub masks: SamplingMasks,
}

impl Example {
    /// Returns `RewardColumns::columns`, which is empty unless the example is a prompt.
    pub fn columns(&self) -> Map<String, Value> {
        self.parsed(|row| &row.columns)
    }

    /// Returns `RewardColumns::prompt_sources`.
    pub fn prompt_sources(&self) -> Map<String, Value> {
        self.parsed(|row| &row.prompt_sources)
    }

    fn parsed(&self, json: fn(&RewardColumns) -> &String) -> Map<String, Value> {
        let Annotation::Prompt(row) = &self.annotation else { return Map::new() };
        serde_json::from_str(json(row)).unwrap_or_default()
    }

    /// Returns whether each completion is good. The list is empty unless the example is labelled.
    pub fn labels(&self) -> &[bool] {
        if let Annotation::Labels(labels) = &self.annotation { labels } else { &[] }
    }

    pub fn margin(&self) -> Option<f32> {
        if let Annotation::Margin(margin) = self.annotation { Some(margin) } else { None }
    }

    /// Returns the sampler's record of each completion. The list is empty unless the completions were sampled.
    pub fn sampled(&self) -> &[SampledCompletion] {
        if let Annotation::Sampled(sampled) = &self.annotation { sampled } else { &[] }
    }

    pub fn push_sampled(&mut self, tokens: Vec<u32>, record: SampledCompletion) {
        self.completions.push(tokens);
        match &mut self.annotation {
            Annotation::Sampled(sampled) => sampled.push(record),
            other => *other = Annotation::Sampled(vec![record]),
        }
    }

    /// Keeps the sampled completions for whose index and tokens `keep` returns true.
    pub fn retain_sampled(&mut self, keep: impl Fn(usize, &[u32]) -> bool) {
        let Annotation::Sampled(sampled) = &mut self.annotation else { return };
        let all = std::mem::take(&mut self.completions).into_iter().zip(std::mem::take(sampled)).enumerate();
        (self.completions, *sampled) =
            all.filter(|(index, (tokens, _))| keep(*index, tokens)).map(|(_, both)| both).unzip();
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

    /// Returns the number of each image in `own_tokens`, with its number of tokens.
    pub fn images(&self) -> Vec<(u32, usize)> {
        let mut images: Vec<(u32, usize)> = Vec::new();
        for (token, number) in self.own_tokens().filter_map(|token| Some((token, image_number(token)?))) {
            match images.last_mut().filter(|_| !begins_image(token)) {
                Some((_, tokens)) => *tokens += 1,
                None => images.push((number, 1)),
            }
        }
        images
    }

    /// Adds `offset` to the number of each image.
    pub(super) fn renumber_images(&mut self, offset: u32) {
        for token in self.prompt.iter_mut().chain(self.completions.iter_mut().flatten()) {
            *token = renumbered(*token, |number| number + offset);
        }
        self.later_sequences.iter_mut().for_each(|later| later.renumber_images(offset));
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
        for sampled in self.sampled() {
            pack.sampling_masks.extend(&sampled.masks);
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
    /// An image counts by its content, since its number depends on the other rows.
    pub fn key(&self, images: &ImageCatalog) -> u128 {
        let mut hasher = Xxh3::new();
        for (number, _) in self.images() {
            hasher.update(&images.key(number).to_le_bytes());
        }
        for list in [&self.unscored_bounds(), &self.prompt].into_iter().chain(&self.completions) {
            let numbers =
                [list.len() as u32].into_iter().chain(list.iter().map(|&token| renumbered(token, |_| 0)));
            hasher.update(&numbers.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        }
        for later in &self.later_sequences {
            hasher.update(&later.key(images).to_le_bytes());
        }
        hasher.digest128()
    }
}

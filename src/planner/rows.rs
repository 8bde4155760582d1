//! The sizes of a run's rows. Memory is planned for the largest, and time for typical ones.

use std::collections::BTreeMap;

use crate::data::{BatchSampler, DataKind, Example, Split, common_prefix_len};
use crate::engine::LrSchedule;
use crate::objective::Requirements;
use crate::pack::PackSize;
use crate::recipe::Recipe;

/// Time is estimated from the run's first steps, up to these limits.
const SAMPLED_STEPS: u64 = 16;
const SAMPLED_ROWS: usize = 4096;
/// With `data.max_length = "auto"`, this length stands for rows that have not been read, and for an episode's tools.
const ASSUMED_LENGTH: usize = 1024;

/// With rollouts a row is a prompt, and only `largest` and `largest_held_out` count its completion.
pub(crate) struct RowSizes {
    /// The most tokens that one example adds to a pack.
    pub largest: usize,
    pub largest_held_out: Option<usize>,
    /// The most tokens in one sequence.
    pub longest: usize,
    pub per_step: usize,
    /// The run's length, which is known if its data has been read.
    pub schedule: Option<LrSchedule>,
    /// Typical rows, in the order of training.
    pub(super) sample: Vec<RowSize>,
    /// The start that all of those have in common, such as a system prompt. A pack computes it once.
    pub(super) common_start: PackSize,
    /// The number of tokens of each distinct image in those rows.
    pub(super) images: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct RowSize {
    pub size: PackSize,
    /// The row's part of a pack's token budget.
    pub cost: usize,
    /// The row's tokens as `tokens_per_second` counts them.
    pub sequence_tokens: usize,
}

impl RowSizes {
    /// Returns rows that are all as long as `data.max_length` allows, and all scored.
    pub fn longest(recipe: &Recipe, kind: DataKind, has_encoder: bool) -> Self {
        let sampled = if kind == DataKind::Prompts { recipe.generation.max_tokens } else { 0 };
        let length = recipe.data.max_length.0.unwrap_or(ASSUMED_LENGTH.max(sampled + ASSUMED_LENGTH / 4));
        let completions = if kind.needs_pairs() || kind == DataKind::Labelled { 2 } else { 1 };
        // An encoder's input has `max_length` to itself.
        let source = if has_encoder { length } else { 0 };
        let largest = completions * length + source;
        let (size, sequence_tokens) = if kind == DataKind::Prompts {
            (PackSize::of_positions(0..length.saturating_sub(recipe.generation.max_tokens)), 0)
        } else {
            let scored = PackSize::of_positions(0..length).all_scored() * completions as f64;
            (scored + PackSize::of_positions(0..source), completions * (length + source))
        };
        Self {
            largest,
            longest: length,
            largest_held_out: recipe.data.eval.as_ref().map(|_| largest),
            per_step: recipe.train.batch_size,
            schedule: None,
            sample: vec![RowSize { size, cost: largest, sequence_tokens }],
            common_start: PackSize::default(),
            images: Vec::new(),
        }
    }

    /// Returns the sizes of real rows.
    pub fn of_data(
        recipe: &Recipe,
        requirements: &Requirements,
        train: &Split,
        held_out: Option<&Split>,
    ) -> Self {
        let kind = requirements.data;
        let sampled = if kind == DataKind::Prompts { recipe.generation.max_tokens } else { 0 };
        // Tools and observations lengthen a prompt by an amount that only Python knows.
        let has_episodes = requirements.episodes().is_some();
        let with_rollout = |tokens: usize| match recipe.data.max_length.0 {
            Some(most) if has_episodes => most,
            None if has_episodes => tokens + ASSUMED_LENGTH + sampled,
            _ => tokens + sampled,
        };
        let maxima = |split: &Split| {
            let grow = |[cost, length]: [usize; 2], row: Example| {
                [cost.max(row.cost()), length.max(row.longest_sequence())]
            };
            split.iter().fold([0, 0], grow).map(with_rollout)
        };
        let ([largest, longest], of_held_out) = (maxima(train), held_out.map(maxima));
        let mut batches = BatchSampler::of_recipe(recipe, train);
        let schedule = LrSchedule::new(recipe, batches.steps_per_epoch());
        let steps = SAMPLED_STEPS.min(schedule.steps).min(schedule.steps_per_epoch);
        let examples: Vec<_> =
            (1..=steps).flat_map(|step| batches.batch(step, train)).take(SAMPLED_ROWS).collect();
        let in_common = |example: &Example| common_prefix_len(&example.prompt, &examples[0].prompt);
        let size_of = |example: &Example| RowSize {
            size: example.size(),
            cost: example.cost(),
            sequence_tokens: example.tokens_of_sequences(),
        };
        Self {
            largest,
            largest_held_out: of_held_out.map(|[largest, _]| largest),
            longest: longest.max(of_held_out.map_or(0, |[_, longest]| longest)),
            per_step: recipe.train.batch_size.min(train.len()),
            schedule: Some(schedule),
            images: examples
                .iter()
                .flat_map(Example::images)
                .collect::<BTreeMap<_, _>>()
                .into_values()
                .collect(),
            sample: examples.iter().map(size_of).collect(),
            common_start: PackSize::of_positions(0..examples.iter().map(in_common).min().unwrap_or(0)),
        }
    }

    /// Keeps these rows for time, and plans memory for those of `other`.
    pub fn with_largest_of(self, other: &Self) -> Self {
        Self {
            largest: other.largest,
            largest_held_out: other.largest_held_out,
            longest: other.longest,
            ..self
        }
    }

    /// Returns the size of `rows` rows that add up to `sum`, once they lie in so many `packs`.
    pub(super) fn packed(&self, sum: PackSize, rows: usize, packs: u64) -> PackSize {
        // Sharing a start shortens the rows' segments, and removes none.
        sum + PackSize { segments: 0.0, ..self.common_start } * (packs as f64 - rows as f64).min(0.0)
    }

    /// Returns the mean of the sample.
    pub(super) fn mean(&self) -> RowSize {
        let count = self.sample.len().max(1);
        let mean =
            |amount: fn(&RowSize) -> usize| self.sample.iter().map(amount).sum::<usize>().div_ceil(count);
        RowSize {
            size: self.sample.iter().map(|row| row.size).sum::<PackSize>() * (1.0 / count as f64),
            cost: mean(|row| row.cost),
            sequence_tokens: mean(|row| row.sequence_tokens),
        }
    }
}

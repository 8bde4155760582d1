//! The held-out rows as a run keeps them, so that it can be evaluated without its data files.

use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::example::RewardColumns;
use super::{Annotation, Example, Split};
use crate::error::{AtPath, Result, bad_input};
use crate::storage::{read_json, write_bytes};

const FORMAT: u64 = 1;
/// A held-out set of this many rows gives an accuracy to within about two points.
const MOST_ROWS: usize = 2000;
const MOST_TOKENS: usize = 4_000_000;

/// Some held-out rows, with their name in `data.eval` if they have one.
pub(crate) struct EvalSet {
    pub name: Option<String>,
    pub examples: Vec<Example>,
}

#[derive(Serialize, Deserialize)]
struct SavedSets {
    format: u64,
    sets: Vec<SavedSet>,
}

#[derive(Serialize, Deserialize)]
struct SavedSet {
    name: Option<String>,
    rows: Vec<SavedRow>,
}

/// `Example` has many uses and changes freely, so the file has a form of its own.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SavedRow {
    row: u64,
    prompt_key: u64,
    prompt: Vec<u32>,
    completions: Vec<Vec<u32>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unscored: Vec<Range<usize>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    later_sequences: Vec<SavedRow>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    labels: Vec<bool>,
    /// The two JSON objects of `RewardColumns`.
    #[serde(skip_serializing_if = "Option::is_none")]
    columns: Option<[String; 2]>,
}

impl EvalSet {
    /// Takes all of `split`, or of a large one a part that is spread evenly over it.
    pub fn of(name: Option<&String>, split: &Split) -> Self {
        let spread = |count: usize| (0..count).map(move |index| split.get(index * split.len() / count));
        let rows = split.len().min(MOST_ROWS);
        let tokens: usize = spread(rows).map(|example| example.own_tokens().count()).sum();
        let affordable = (rows * MOST_TOKENS).div_ceil(tokens.max(1));
        Self { name: name.cloned(), examples: spread(rows.min(affordable)).collect() }
    }

    pub fn write_all(path: &Path, sets: &[Self]) -> Result<()> {
        let saved = |set: &Self| SavedSet {
            name: set.name.clone(),
            rows: set.examples.iter().map(SavedRow::of).collect(),
        };
        let file = SavedSets { format: FORMAT, sets: sets.iter().map(saved).collect() };
        write_bytes(path, &serde_json::to_vec(&file).writing(path)?)
    }

    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        let SavedSets { format, sets } = read_json(path)?;
        if format > FORMAT {
            bad_input!("{} has format {format}, which needs a newer zrl", path.display());
        }
        if !sets.iter().all(|set| !set.rows.is_empty() && set.rows.iter().all(SavedRow::is_intact)) {
            bad_input!("{} is damaged. Remove it, and the rows are read from the run's data", path.display());
        }
        let read = |SavedSet { name, rows }| Self {
            name,
            examples: rows.into_iter().map(SavedRow::into_example).collect(),
        };
        Ok(sets.into_iter().map(read).collect())
    }
}

impl SavedRow {
    fn of(example: &Example) -> Self {
        let columns = match example.annotation.clone() {
            Annotation::Prompt(RewardColumns { columns, prompt_sources }) => Some([columns, prompt_sources]),
            _ => None,
        };
        let labels = example.labels().into();
        let later_sequences = example.later_sequences.iter().map(Self::of).collect();
        let Example { row, prompt_key, prompt, completions, unscored, .. } = example.clone();
        Self { row, prompt_key, prompt, completions, unscored, later_sequences, labels, columns }
    }

    fn is_intact(&self) -> bool {
        let length = self.completions.iter().map(Vec::len).min().unwrap_or(0);
        !self.prompt.is_empty()
            && self.unscored.iter().all(|range| range.start <= range.end && range.end <= length)
            && self.unscored.is_sorted_by(|one, next| one.end <= next.start)
            && self.later_sequences.iter().all(|later| later.completions.len() == 1 && later.is_intact())
    }

    fn into_example(self) -> Example {
        let Self { row, prompt_key, prompt, completions, unscored, later_sequences, labels, columns } = self;
        let annotation = match columns {
            Some([columns, prompt_sources]) => Annotation::Prompt(RewardColumns { columns, prompt_sources }),
            None if labels.is_empty() => Annotation::None,
            None => Annotation::Labels(labels),
        };
        let later_sequences = later_sequences.into_iter().map(Self::into_example).collect();
        Example {
            row,
            prompt_key,
            prompt,
            completions,
            unscored,
            later_sequences,
            annotation,
            scores_prompt: false,
        }
    }
}

//! Records what became of every row: how it was rendered, and whether it was truncated or dropped.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// Something that happened to a row. One row may have several outcomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RowOutcome {
    Templated,
    AlreadyTemplated,
    Untemplated,
    SplitByTurn,
    SplitIntoWindows,
    ReasoningLost,
    SystemLost,
    TextBesideCallLost,
    InputLost,
    PartLost,
    TextChanged,
    TrailingTurnsLost,
    TurnUnscored,
    OtherTurnsScored,
    PromptScored,
    OldestTurnsRemoved,
    MiddleRemoved,
    PromptTruncated,
    SourceTruncated,
    CompletionTruncated,
    TooLong,
    CannotBeTruncated,
    BeyondContext,
    EmptyPrompt,
    EmptyCompletion,
    EmptyRejected,
    Tie,
    LabelledBad,
    Equal,
    EqualOnceTruncated,
    Malformed,
}

impl RowOutcome {
    /// Returns whether the outcome says how a row was rendered, rather than what it lost. Such variants come first.
    fn is_rendering(self) -> bool {
        self <= Self::SplitIntoWindows
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Templated => "rendered with the chat template",
            Self::AlreadyTemplated => "with no template, since the prompt carries chat markup already",
            Self::Untemplated => "as plain text, with no template",
            Self::SplitByTurn => {
                "split into several sequences, since the template renders earlier turns differently"
            }
            Self::SplitIntoWindows => "split into windows of max_length",
            Self::ReasoningLost => "trained without some reasoning, which the chat template does not print",
            Self::SystemLost => "trained without a system prompt, for which the rendered text has no place",
            Self::TextBesideCallLost => {
                "trained without the text beside a tool call, which the chat template does not print"
            }
            Self::InputLost => {
                "trained without a prompt, input or history column that has no place beside the row's other columns"
            }
            Self::PartLost => {
                "trained without a message, a tool or a tool call, which the chat template does not print"
            }
            Self::TextChanged => "trained without some words of a message, which the chat template removes",
            Self::TrailingTurnsLost => "trained without the turns that follow the last scored one",
            Self::TurnUnscored => {
                "trained with an assistant turn as context only, since it cannot be scored where it stands"
            }
            Self::OtherTurnsScored => {
                "scored on user, tool or masked turns, since all of a pair's completion counts, as in TRL"
            }
            Self::PromptScored => {
                "scored from within the prompt, which the template rewrites once a completion follows"
            }
            Self::OldestTurnsRemoved => "truncated by removing the oldest turns to fit max_length",
            Self::MiddleRemoved => "truncated in the middle of a long message to fit max_length",
            Self::PromptTruncated => "truncated at the prompt's start to fit max_length",
            Self::SourceTruncated => "truncated at the source's end to fit max_length",
            Self::CompletionTruncated => "truncated at a completion's end to fit max_length",
            Self::TooLong => "dropped as longer than max_length",
            Self::CannotBeTruncated => {
                "dropped because the system prompt, the tools, any images and a completion leave the prompt too little of max_length"
            }
            Self::BeyondContext => "dropped as longer than the model's context",
            Self::EmptyPrompt => "dropped for an empty prompt",
            Self::EmptyCompletion => "dropped for an empty completion",
            Self::EmptyRejected => "dropped for an empty rejected completion",
            Self::Tie => "dropped as a tie",
            Self::LabelledBad => "dropped for a label that says bad, unless data.columns.label is \"\"",
            Self::Equal => "dropped because chosen equals rejected",
            Self::EqualOnceTruncated => "dropped because chosen equals rejected once truncated",
            Self::Malformed => "skipped as malformed",
        }
    }
}

/// All that is to be reported of one row.
#[derive(Default)]
pub(in crate::data) struct RowNotes {
    pub outcomes: BTreeSet<RowOutcome>,
    /// The keys of the row's messages that neither zrl nor the chat template read.
    pub unread_keys: BTreeSet<String>,
    /// Whether the row's label is neither good nor bad, and so names a class.
    pub has_class_label: bool,
}

impl RowNotes {
    pub fn add(&mut self, outcome: RowOutcome) {
        self.outcomes.insert(outcome);
    }

    /// Returns whether the row's tokens hold a chat template's markup.
    pub fn has_markup(&self) -> bool {
        self.outcomes.contains(&RowOutcome::Templated)
            || self.outcomes.contains(&RowOutcome::AlreadyTemplated)
    }

    pub fn merge(&mut self, other: Self) {
        self.outcomes.extend(other.outcomes);
        self.unread_keys.extend(other.unread_keys);
        self.has_class_label |= other.has_class_label;
    }
}

/// At most this many different unread keys are named.
const MAX_UNREAD_KEYS: usize = 20;
/// Malformed rows beyond this many are counted without their reasons.
const MAX_FAULTS_LISTED: usize = 10;

/// The report on the rows of some data files, which is stored with their tokens.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    /// The number of rows that were read.
    pub records: u64,
    pub kept: u64,
    /// A description of each file's layout.
    pub layouts: Vec<String>,
    /// The guesses that the readers had to make, such as an encoding.
    pub guesses: Vec<String>,
    /// The rows with each outcome, as runs of consecutive rows given by their first and last.
    rows: BTreeMap<RowOutcome, Vec<[u64; 2]>>,
    /// The location and reason of the first malformed rows.
    faults: Vec<String>,
    pub largest_token: u32,
    /// Whether any row has named an image, so that the store has a list of them.
    pub(super) has_image_list: bool,
    /// The number of images in the rows that are kept, and the sum of their tokens.
    pub(super) images: [u64; 2],
    /// The length of the longest row that is beyond the model's context.
    pub(super) longest_dropped: usize,
    /// The added tokens, such as `<|im_start|>`, that occur in the examples.
    pub added_tokens: BTreeSet<u32>,
    /// For each key of a message that nothing read, the number of rows that have it.
    unread_keys: BTreeMap<String, u64>,
    /// Whether some label is neither good nor bad.
    pub(super) has_class_labels: bool,
    /// For each of the recipe's data sources, the number of examples that it and those before it gave.
    pub source_ends: Vec<usize>,
}

impl Summary {
    /// Records an outcome of a row. Rows must be added in ascending order.
    pub(super) fn add(&mut self, outcome: RowOutcome, row: u64) {
        let runs = self.rows.entry(outcome).or_default();
        match runs.last_mut() {
            Some([_, last]) if *last + 1 == row => *last = row,
            _ => runs.push([row, row]),
        }
    }

    /// Records all that happened to a row that is kept.
    pub(super) fn add_kept(&mut self, notes: RowNotes, row: u64) {
        self.kept += 1;
        for outcome in notes.outcomes {
            self.add(outcome, row);
        }
        self.has_class_labels |= notes.has_class_label;
        for key in notes.unread_keys {
            if self.unread_keys.len() < MAX_UNREAD_KEYS || self.unread_keys.contains_key(&key) {
                *self.unread_keys.entry(key).or_default() += 1;
            }
        }
    }

    /// Returns whether any row is in a chat template's format.
    pub fn has_chats(&self) -> bool {
        self.count(RowOutcome::Templated) + self.count(RowOutcome::AlreadyTemplated) > 0
    }

    pub(super) fn add_fault(&mut self, row: u64, fault: String) {
        self.add(RowOutcome::Malformed, row);
        if self.faults.len() < MAX_FAULTS_LISTED {
            self.faults.push(fault);
        }
    }

    pub(super) fn count(&self, outcome: RowOutcome) -> u64 {
        self.rows.get(&outcome).into_iter().flatten().map(|[first, last]| last - first + 1).sum()
    }

    /// Describes the loss that most rows have met, if there is one that the user has not asked for.
    pub fn loss_of_most_rows(&self) -> Option<String> {
        use RowOutcome::*;
        let dropped = [
            CannotBeTruncated,
            EmptyPrompt,
            EmptyCompletion,
            EmptyRejected,
            Equal,
            EqualOnceTruncated,
            Malformed,
        ];
        let damaged =
            [ReasoningLost, SystemLost, TextBesideCallLost, InputLost, PartLost].map(|outcome| vec![outcome]);
        let is_most = |outcomes: &Vec<_>| {
            2 * outcomes.iter().map(|&outcome| self.count(outcome)).sum::<u64>() > self.records
        };
        let outcomes = [dropped.to_vec()].into_iter().chain(damaged).find(is_most)?;
        let met = outcomes.into_iter().filter(|&outcome| self.count(outcome) > 0);
        let parts: Vec<_> =
            met.map(|outcome| format!("{} are {}", self.count(outcome), outcome.describe())).collect();
        Some(format!("of {} rows, {}", self.records, parts.join(", and ")))
    }

    /// Returns the number of rows that were dropped as longer than the model's context.
    pub fn beyond_context(&self) -> u64 {
        self.count(RowOutcome::BeyondContext)
    }

    /// Says how far the rows pass a model's `context`, and what would help.
    pub fn describe_beyond_context(&self, context: usize) -> String {
        format!(
            "{} of {} rows are longer than the model's context of {context} tokens, and the longest has {}. Set \
             data.max_length = {context} to truncate them, and data.overlong = \"drop\" as well to leave them out",
            self.beyond_context(),
            self.records,
            self.longest_dropped
        )
    }

    /// Returns a line that says how many rows are used, and how they were rendered.
    pub fn overview(&self) -> String {
        let ways = self.rows.keys().filter(|outcome| outcome.is_rendering());
        let ways: Vec<_> =
            ways.map(|&outcome| format!("{} {}", self.count(outcome), outcome.describe())).collect();
        let images = match self.images {
            [0, _] => String::new(),
            [1, tokens] => format!(". They have one image, of {tokens} tokens"),
            [count, tokens] => format!(". They have {count} images, of {} tokens on average", tokens / count),
        };
        format!("{} of {} rows kept: {}{images}", self.kept, self.records, ways.join("; "))
    }

    /// Returns a line for each reason why rows were dropped or lost a part, with at most `runs_shown` runs of row numbers.
    pub fn losses(&self, runs_shown: usize) -> Vec<String> {
        let line = |(&outcome, runs): (&RowOutcome, &Vec<[u64; 2]>)| {
            let run = |[first, last]: &[u64; 2]| {
                if first == last { first.to_string() } else { format!("{first}-{last}") }
            };
            let rows: Vec<_> = runs.iter().take(runs_shown).map(run).collect();
            let count = self.count(outcome);
            let more = if runs.len() > runs_shown { ", ..." } else { "" };
            let noun = if count == 1 { "row" } else { "rows" };
            format!("{count} {noun} {} ({noun} {}{more})", outcome.describe(), rows.join(", "))
        };
        let lines = self.rows.iter().filter(|(outcome, _)| !outcome.is_rendering()).map(line);
        let unread = self.unread_keys.iter().map(|(key, &count)| {
            let rows = if count == 1 { "row has" } else { "rows have" };
            let key: String = key.escape_debug().take(40).collect();
            format!(
                "{count} {rows} a message with the key `{key}`, which neither zrl nor the chat template reads"
            )
        });
        lines.chain(unread).chain(self.faults.iter().map(|fault| format!("skipped {fault}"))).collect()
    }
}

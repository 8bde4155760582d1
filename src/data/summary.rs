//! Records what became of every row: how it was rendered, and whether it was cut or dropped.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Something that happened to a row. One row may have several outcomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RowOutcome {
    Templated,
    AlreadyTemplated,
    Untemplated,
    PromptScored,
    PromptCut,
    SourceCut,
    #[serde(rename = "answer_cut")]
    CompletionCut,
    TooLong,
    EmptyPrompt,
    #[serde(rename = "empty_answer")]
    EmptyCompletion,
    EmptyRejected,
    Equal,
    EqualOnceCut,
    Malformed,
}

impl RowOutcome {
    /// Returns whether the outcome says how a row was rendered, rather than what it lost. Such variants come first.
    fn is_rendering(self) -> bool {
        self <= Self::Untemplated
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Templated => "rendered with the chat template",
            Self::AlreadyTemplated => "with no template, since the prompt carries chat markup already",
            Self::Untemplated => "as plain text, with no template",
            Self::PromptScored => {
                "scored from within the prompt, which the template rewrites once a completion follows"
            }
            Self::PromptCut => "cut at the prompt's start to fit max_length",
            Self::SourceCut => "cut at the source's end to fit max_length",
            Self::CompletionCut => "cut at a completion's end to fit max_length",
            Self::TooLong => "dropped as longer than max_length",
            Self::EmptyPrompt => "dropped for an empty prompt",
            Self::EmptyCompletion => "dropped for an empty completion",
            Self::EmptyRejected => "dropped for an empty rejected completion",
            Self::Equal => "dropped because chosen equals rejected",
            Self::EqualOnceCut => "dropped because chosen equals rejected once cut",
            Self::Malformed => "skipped as malformed",
        }
    }
}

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

    pub(super) fn add_fault(&mut self, row: u64, fault: String) {
        self.add(RowOutcome::Malformed, row);
        if self.faults.len() < MAX_FAULTS_LISTED {
            self.faults.push(fault);
        }
    }

    pub(super) fn count(&self, outcome: RowOutcome) -> u64 {
        self.rows.get(&outcome).into_iter().flatten().map(|[first, last]| last - first + 1).sum()
    }

    /// Returns a line that says how many rows are used, and how they were rendered.
    pub fn overview(&self) -> String {
        let ways = self.rows.keys().filter(|outcome| outcome.is_rendering());
        let ways: Vec<_> =
            ways.map(|&outcome| format!("{} {}", self.count(outcome), outcome.describe())).collect();
        format!("{} of {} rows kept: {}", self.kept, self.records, ways.join("; "))
    }

    /// Returns a line for each reason why rows were cut or dropped, with at most `runs_shown` runs of row numbers.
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
        lines.chain(self.faults.iter().map(|fault| format!("skipped {fault}"))).collect()
    }
}

//! What became of every row.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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
    fn is_rendering(self) -> bool {
        self <= Self::Untemplated
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Templated => "rendered with the chat template",
            Self::AlreadyTemplated => "with no template, since the prompt carries chat markup already",
            Self::Untemplated => "as plain text, with no template",
            Self::PromptScored => {
                "scored from within the prompt, which the template rewrites once it is answered"
            }
            Self::PromptCut => "cut at the prompt's start to fit max_length",
            Self::SourceCut => "cut at the source's end to fit max_length",
            Self::CompletionCut => "cut at an answer's end to fit max_length",
            Self::TooLong => "dropped as longer than max_length",
            Self::EmptyPrompt => "dropped for an empty prompt",
            Self::EmptyCompletion => "dropped for an empty answer",
            Self::EmptyRejected => "dropped for an empty rejected answer",
            Self::Equal => "dropped because chosen equals rejected",
            Self::EqualOnceCut => "dropped because chosen equals rejected once cut",
            Self::Malformed => "skipped as malformed",
        }
    }
}

/// Malformed rows beyond this many are counted without their reasons.
const MAX_FAULTS_LISTED: usize = 10;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub records: u64,
    pub kept: u64,
    /// Each file's layout, and the guesses made in reading it.
    pub layouts: Vec<String>,
    pub guesses: Vec<String>,
    /// Runs of rows, as first and last.
    rows: BTreeMap<RowOutcome, Vec<[u64; 2]>>,
    faults: Vec<String>,
    pub largest_token: u32,
}

impl Summary {
    /// Rows come in order.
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

    /// How many rows are used, and how they were rendered.
    pub fn overview(&self) -> String {
        let ways = self.rows.keys().filter(|outcome| outcome.is_rendering());
        let ways: Vec<_> =
            ways.map(|&outcome| format!("{} {}", self.count(outcome), outcome.describe())).collect();
        format!("{} of {} rows kept: {}", self.kept, self.records, ways.join("; "))
    }

    /// A line for each reason to cut or drop, with at most `runs_shown` runs of row numbers.
    pub fn losses(&self, runs_shown: usize) -> Vec<String> {
        let line = |(&outcome, runs): (&RowOutcome, &Vec<[u64; 2]>)| {
            let run = |[first, last]: &[u64; 2]| {
                if first == last { first.to_string() } else { format!("{first}-{last}") }
            };
            let rows: Vec<_> = runs.iter().take(runs_shown).map(run).collect();
            let (count, more) = (self.count(outcome), if runs.len() > runs_shown { ", ..." } else { "" });
            let noun = if count == 1 { "row" } else { "rows" };
            format!("{count} {noun} {} ({noun} {}{more})", outcome.describe(), rows.join(", "))
        };
        let lines = self.rows.iter().filter(|(outcome, _)| !outcome.is_rendering()).map(line);
        lines.chain(self.faults.iter().map(|fault| format!("skipped {fault}"))).collect()
    }
}

//! Takes records from the readers, tokenises them in parallel, and writes what is kept to the store.

use rayon::prelude::*;

use super::read::{DataFile, RawBatch, RawRecord, Sink, read};
use super::rows::{RowLayout, Sample, read_label};
use super::store::StoreWriter;
use super::summary::{RowOutcome, Summary};
use super::text::{Encoder, LengthLimits, Rejection};
use super::{DataKind, Example};
use crate::error::{Error, Result, bad_input};
use crate::recipe::DataSettings;
use crate::reporter::Reporter;

/// The first rows are tokenised on their own, and are few, so that a broken template is found out at once.
const FIRST_ROWS: usize = 4;

/// The sink that turns the records of all data files into a token store and its summary.
pub(super) struct Ingest<'run> {
    settings: &'run DataSettings,
    purpose: DataKind,
    report: &'run dyn Reporter,
    encoder: &'run Encoder<'run>,
    limits: LengthLimits,
    threads: rayon::ThreadPool,
    store: &'run mut StoreWriter,
    summary: Summary,
    /// The number of completions in each example so far, which must be the same for all.
    completions: Option<usize>,
    /// The name of the file that is being read.
    file: &'run str,
    /// The columns that have been seen in that file so far.
    columns: Vec<String>,
    /// The roles of those columns.
    layout: Option<RowLayout>,
}

impl<'run> Ingest<'run> {
    /// Writes the examples of `files` to `store`, and returns the summary. Fails if no row is usable.
    pub fn run(
        settings: &'run DataSettings,
        purpose: DataKind,
        report: &'run dyn Reporter,
        encoder: &'run Encoder,
        files: &'run [DataFile],
        store: &'run mut StoreWriter,
    ) -> Result<Summary> {
        let threads =
            rayon::ThreadPoolBuilder::new().build().map_err(|error| Error::Failure(error.to_string()))?;
        let mut ingest = Self {
            settings,
            purpose,
            report,
            encoder,
            limits: LengthLimits::new(settings, encoder.tokenizer),
            threads,
            store,
            summary: Summary::default(),
            completions: None,
            file: "",
            columns: Vec::new(),
            layout: None,
        };
        for file in files {
            ingest.read_file(file)?;
        }
        report.progress("tokenising", ingest.summary.records, ingest.summary.records, "rows");
        if ingest.summary.kept == 0 {
            bad_input!("{} has no usable row: {}", ingest.file, ingest.why_nothing_is_usable());
        }
        Ok(ingest.summary)
    }

    fn read_file(&mut self, file: &'run DataFile) -> Result<()> {
        self.file = &file.name;
        self.columns.clear();
        self.layout = None;
        let rows_before = self.summary.records;
        let promptless_before = self.summary.count(RowOutcome::EmptyPrompt);
        read(file, self)?;

        let Some(layout) = &self.layout else { return Ok(()) };
        let rows = self.summary.records - rows_before;
        let promptless = self.summary.count(RowOutcome::EmptyPrompt) - promptless_before;
        // If most pairs share no prefix, the few rows left would be those whose completions begin alike by chance.
        if 2 * promptless > rows && layout.has_implicit_prompt() {
            bad_input!(
                "{} has no prompt column, and the two sides share no start in {promptless} of its {rows} rows. \
                 If it has one, name it in data.columns.prompt",
                file.name
            );
        }
        self.summary.layouts.push(format!("{}: {layout}", file.name));
        Ok(())
    }

    fn why_nothing_is_usable(&self) -> String {
        let summary = &self.summary;
        let blank_side = [RowOutcome::EmptyCompletion, RowOutcome::EmptyRejected]
            .iter()
            .position(|&outcome| summary.count(outcome) == summary.records);
        match blank_side.and_then(|side| self.layout.as_ref()?.completion_column(side)) {
            _ if summary.records == 0 => "it has no rows at all".into(),
            Some(column) => format!("the column `{column}` is empty in every row"),
            None => summary.losses(10).join("; "),
        }
    }

    /// Detects the layout again if there are new columns, since JSON rows may bring optional keys at any point.
    fn update_layout(&mut self, columns: Vec<String>) -> Result<()> {
        let new: Vec<_> = columns.into_iter().filter(|column| !self.columns.contains(column)).collect();
        if new.is_empty() {
            return Ok(());
        }
        self.columns.extend(new);
        let layout =
            self.detect(&self.columns).map_err(|reason| Error::Input(format!("{}: {reason}", self.file)))?;
        if let Some(earlier) = self.layout.as_ref().filter(|earlier| earlier.kind != layout.kind) {
            bad_input!("{} begins as {earlier} and goes on as {layout}. Choose with data.columns", self.file);
        }
        self.layout = Some(layout);
        Ok(())
    }

    fn detect(&self, columns: &[String]) -> Result<RowLayout, String> {
        let Self { settings, purpose, .. } = *self;
        match &settings.languages {
            Some(languages) => RowLayout::of_translations(columns, languages, purpose),
            None if purpose == DataKind::Prompts => RowLayout::of_prompts(columns, &settings.columns),
            None => RowLayout::detect(columns, &settings.columns, purpose),
        }
    }

    /// Tokenises the records in parallel, and stores or counts each in order. `unit` is the word for a record's
    /// position in messages: "line" or "record".
    fn process(&mut self, records: &[RawRecord], unit: &str) -> Result<()> {
        let row_encoder = RowEncoder {
            encoder: self.encoder,
            limits: &self.limits,
            layout: self.layout.as_ref(),
            purpose: self.purpose,
            source_prefix: &self.settings.source_prefix,
            chosen_column_is_named: self.settings.columns.chosen.is_some(),
        };
        let outcomes: Vec<_> =
            self.threads.install(|| records.par_iter().map(|record| row_encoder.example(record)).collect());

        let mut kept = Vec::new();
        for (record, outcome) in records.iter().zip(outcomes) {
            let row = self.summary.records;
            self.summary.records += 1;
            let place = || format!("{}, {unit} {}", self.file, record.line);
            match outcome {
                Ok((example, _))
                    if *self.completions.get_or_insert(example.completions.len())
                        != example.completions.len() =>
                {
                    bad_input!("{}: pairs and single completions cannot be used together", place());
                }
                Ok((example, outcomes)) => {
                    for outcome in outcomes {
                        self.summary.add(outcome, row);
                    }
                    let tokens = example.completions.iter().flatten().chain(&example.prompt);
                    self.summary.largest_token =
                        tokens.fold(self.summary.largest_token, |largest, &token| largest.max(token));
                    self.summary.kept += 1;
                    kept.push(Example { row, ..example });
                }
                Err(Rejection::Dropped(outcome)) => self.summary.add(outcome, row),
                Err(Rejection::Malformed(reason)) if self.settings.skip_bad_rows => {
                    self.summary.add_fault(row, format!("{}: {reason}", place()));
                }
                Err(Rejection::Malformed(reason)) => {
                    bad_input!(
                        "{}: {reason}\n  To leave out such rows, set data.skip_bad_rows = true",
                        place()
                    );
                }
                Err(Rejection::Fatal(reason)) => bad_input!("{}: {reason}", place()),
            }
        }
        if kept.is_empty() { Ok(()) } else { self.store.write(&kept) }
    }
}

impl Sink for Ingest<'_> {
    fn uses(&self, columns: &[String]) -> Vec<String> {
        self.detect(columns).map(|layout| layout.columns()).unwrap_or_default()
    }

    fn assume(&mut self, guess: &str) {
        self.summary.guesses.push(format!("{} {guess}", self.file));
    }

    fn take(&mut self, RawBatch { columns, records, has_lines }: RawBatch) -> Result<()> {
        self.update_layout(columns)?;
        let (first, rest) =
            records.split_at(if self.summary.records == 0 { records.len().min(FIRST_ROWS) } else { 0 });
        for records in [first, rest] {
            self.process(records, if has_lines { "line" } else { "record" })?;
        }
        self.report.progress("tokenising", self.summary.records, 0, "rows");
        Ok(())
    }
}

/// The read-only state that the tokenising threads share.
struct RowEncoder<'run> {
    encoder: &'run Encoder<'run>,
    limits: &'run LengthLimits,
    layout: Option<&'run RowLayout>,
    purpose: DataKind,
    source_prefix: &'run str,
    /// Whether `data.columns` names the chosen column, which turns off the check for an overlooked prompt column.
    chosen_column_is_named: bool,
}

impl RowEncoder<'_> {
    /// Returns a record's example, with what happened to it on the way.
    fn example(&self, record: &RawRecord) -> Result<(Example, Vec<RowOutcome>), Rejection> {
        let fields = record.fields.as_ref().map_err(Clone::clone)?;
        let layout = self.layout.ok_or_else(|| "the row is empty".to_owned())?;
        let mut outcomes = Vec::new();
        let mut sample = Sample::read(fields, layout, self.purpose)?;
        if let Some(column) =
            sample.overlooked_prompt(fields, layout).filter(|_| !self.chosen_column_is_named)
        {
            return Err(Rejection::Fatal(format!(
                "no column is known as the prompt, but `{column}` looks like one. If it is, add\n  \
                 data.columns = {{ prompt = {column:?} }}\n  \
                 If the completions hold their own prompt, name them there instead"
            )));
        }

        sample.body.prefix_prompt(self.source_prefix).map_err(Rejection::Fatal)?;
        let for_rewards = (self.purpose == DataKind::Prompts).then(|| sample.for_rewards(fields, layout));
        let mut example = self.encoder.encode(sample, &mut outcomes)?;
        example.fields = for_rewards.unwrap_or_default();
        example.advantages_or_labels = match &layout.label {
            Some(column) => vec![read_label(fields, column)?],
            None if self.purpose == DataKind::Labelled => vec![1.0, -1.0],
            None => Vec::new(),
        };

        let drop_if_equal = |example: &Example, outcome| match &example.completions[..] {
            [chosen, rejected] if self.purpose != DataKind::Scoring && chosen == rejected => {
                Err(Rejection::Dropped(outcome))
            }
            _ => Ok(()),
        };
        drop_if_equal(&example, RowOutcome::Equal)?;
        self.limits.fit(&mut example, &mut outcomes).map_err(Rejection::Dropped)?;
        drop_if_equal(&example, RowOutcome::EqualOnceCut)?;
        Ok((example, outcomes))
    }
}

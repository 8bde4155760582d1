//! Takes records from the readers, tokenises them in parallel, and writes what is kept to the store.

use rayon::prelude::*;

use super::row_encoder::RowEncoder;
use super::tokens::StoreWriter;
use crate::activity::{self, Activity};
use crate::data::chat::{Encoder, LengthLimits, Rejection};
use crate::data::read::{DataFile, RawBatch, RawRecord, Sink, TextEncoding, add_new_columns, read};
use crate::data::rows::{RowLayout, is_media_column};
use crate::data::summary::{RowNotes, RowOutcome, Summary};
use crate::data::{DataKind, Example};
use crate::error::{Error, Result, bad_input};
use crate::recipe::DataSettings;
use crate::reporter::Reporter;

/// The first rows are tokenised on their own, and are few, so that a broken template is found out at once.
const FIRST_ROWS: usize = 4;

/// The files of one of the recipe's sources, and the most rows to keep from them.
pub(super) struct LocatedSource {
    pub files: Vec<DataFile>,
    pub encoding: TextEncoding,
    pub limit: Option<usize>,
}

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
    /// The number of examples in the store.
    examples: usize,
    /// The value of `summary.kept` at which the current source has reached its limit.
    full_at: u64,
    /// For each id of the vocabulary, whether it is an added token.
    is_added_token: Vec<bool>,
    /// The name of the file that is being read.
    file: &'run str,
    /// The columns that have been seen in that file so far.
    columns: Vec<String>,
    /// The roles of those columns.
    layout: Option<RowLayout>,
}

impl<'run> Ingest<'run> {
    /// Writes the examples of `sources` to `store`, and returns the summary. Fails if no row is usable.
    pub fn run(
        settings: &'run DataSettings,
        purpose: DataKind,
        report: &'run dyn Reporter,
        encoder: &'run Encoder,
        sources: &'run [LocatedSource],
        store: &'run mut StoreWriter,
    ) -> Result<Summary> {
        let parent = Activity::current();
        let share_activity = move |_| parent.iter().for_each(Activity::enter);
        let threads = rayon::ThreadPoolBuilder::new()
            .start_handler(share_activity)
            .build()
            .map_err(|error| Error::Failure(error.to_string()))?;
        let mut is_added_token = vec![false; encoder.tokenizer.size()];
        for id in encoder.tokenizer.added_tokens().into_keys() {
            is_added_token[id as usize] = true;
        }
        let mut ingest = Self {
            settings,
            purpose,
            report,
            encoder,
            limits: LengthLimits::new(settings, encoder.tokenizer, encoder.keeps_old_tokens),
            threads,
            store,
            summary: Summary::default(),
            completions: None,
            examples: 0,
            full_at: u64::MAX,
            is_added_token,
            file: "",
            columns: Vec::new(),
            layout: None,
        };
        for source in sources {
            ingest.full_at =
                source.limit.map_or(u64::MAX, |limit| ingest.summary.kept.saturating_add(limit as u64));
            for file in &source.files {
                if !ingest.is_full() {
                    ingest.read_file(file, source.encoding)?;
                }
            }
            ingest.summary.source_ends.push(ingest.examples);
        }
        report.progress("tokenising", ingest.summary.records, ingest.summary.records, "rows");
        if ingest.summary.kept == 0 {
            bad_input!("{} has no usable row: {}", ingest.file, ingest.why_nothing_is_usable());
        }
        Ok(ingest.summary)
    }

    fn read_file(&mut self, file: &'run DataFile, encoding: TextEncoding) -> Result<()> {
        self.file = &file.name;
        self.columns.clear();
        self.layout = None;
        let rows_before = self.summary.records;
        let promptless_before = self.summary.count(RowOutcome::EmptyPrompt);
        read(file, encoding, self)?;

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
            None if summary.beyond_context() > 0 => summary.describe_beyond_context(self.limits.max_length),
            None => summary.losses(10).join("; "),
        }
    }

    /// Detects the layout again if there are new columns, since JSON rows may bring optional keys at any point.
    fn update_layout(&mut self, columns: Vec<String>) -> Result<()> {
        if !add_new_columns(&mut self.columns, columns, self.file)? {
            return Ok(());
        }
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
            None if purpose == DataKind::Prompts => match RowLayout::of_prompts(columns, &settings.columns) {
                Err(_) if self.encoder.allows_blank_prompts => {
                    RowLayout::of_prompts(&[columns, &["prompt".into()]].concat(), &settings.columns)
                }
                layout => layout,
            },
            None => RowLayout::detect(columns, &settings.columns, purpose),
        }
    }

    /// Tokenises the records in parallel, and stores or counts each in order. `unit` is the word for a record's
    /// position in messages: "line" or "record".
    fn process(&mut self, records: &[RawRecord], unit: &str, is_prose: bool) -> Result<()> {
        let row_encoder = RowEncoder {
            encoder: self.encoder,
            limits: &self.limits,
            layout: self.layout.as_ref(),
            purpose: self.purpose,
            settings: self.settings,
            columns: &self.columns,
            media_columns: &self.must_be_empty(&self.columns),
            is_prose,
        };
        let encode = |record| {
            activity::advance();
            (!activity::is_interrupted()).then(|| row_encoder.examples(record))
        };
        let outcomes: Option<Vec<_>> = self.threads.install(|| records.par_iter().map(encode).collect());
        let outcomes = outcomes.ok_or(Error::Interrupted)?;

        let mut kept = Vec::new();
        for (record, outcome) in records.iter().zip(outcomes) {
            if self.is_full() {
                break;
            }
            let row = self.summary.records;
            self.summary.records += 1;
            let place = || format!("{}, {unit} {}", self.file, record.line);
            match outcome {
                Ok((examples, notes)) => {
                    let completions = examples[0].completions.len();
                    if *self.completions.get_or_insert(completions) != completions {
                        bad_input!("{}: pairs and single completions cannot be used together", place());
                    }
                    self.count_kept(&examples, notes, row);
                    kept.extend(examples.into_iter().map(|example| Example { row, ..example }));
                }
                Err(Rejection::Dropped(outcome)) => self.summary.add(outcome, row),
                Err(Rejection::BeyondContext(length)) => {
                    self.summary.add(RowOutcome::BeyondContext, row);
                    self.summary.longest_dropped = self.summary.longest_dropped.max(length);
                }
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

    /// Adds a row that is kept to the summary, with the tokens that its examples use.
    fn count_kept(&mut self, examples: &[Example], notes: RowNotes, row: u64) {
        self.summary.add_kept(notes, row);
        self.examples += examples.len();
        for token in examples.iter().flat_map(Example::with_later_sequences).flat_map(Example::own_tokens) {
            self.summary.largest_token = self.summary.largest_token.max(token);
            if self.is_added_token.get(token as usize) == Some(&true) {
                self.summary.added_tokens.insert(token);
            }
        }
    }
}

impl Sink for Ingest<'_> {
    fn uses(&self, columns: &[String]) -> Vec<String> {
        self.detect(columns).map(|layout| layout.columns()).unwrap_or_default()
    }

    fn must_be_empty(&self, columns: &[String]) -> Vec<String> {
        let has_role = self.needs(columns);
        let is_media = |name: &&String| is_media_column(name) && !has_role.contains(name);
        columns.iter().filter(is_media).filter(|_| !self.encoder.keeps_old_tokens).cloned().collect()
    }

    fn needs(&self, columns: &[String]) -> Vec<String> {
        self.detect(columns).map(|layout| layout.columns_with_roles()).unwrap_or_default()
    }

    fn assume(&mut self, guess: &str) {
        self.summary.guesses.push(format!("{} {guess}", self.file));
    }

    fn take(&mut self, RawBatch { columns, records, has_lines, is_prose }: RawBatch) -> Result<()> {
        self.update_layout(columns)?;
        let (first, rest) =
            records.split_at(if self.summary.records == 0 { records.len().min(FIRST_ROWS) } else { 0 });
        for records in [first, rest] {
            self.process(records, if has_lines { "line" } else { "record" }, is_prose)?;
        }
        self.report.progress("tokenising", self.summary.records, 0, "rows");
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.summary.kept >= self.full_at
    }
}

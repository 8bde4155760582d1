//! Takes records from the readers, tokenises them in parallel, and writes what is kept to the store.

use std::collections::HashMap;

use rayon::prelude::*;

use super::row_encoder::RowEncoder;
use super::tokens::StoreWriter;
use crate::activity::{self, Activity};
use crate::data::chat::{Encoder, LengthLimits, Rejection};
use crate::data::images::{ImageFolder, ImageProcessor, ImageWriter, RowImage};
use crate::data::read::{DataFile, RawBatch, RawRecord, Sink, TextEncoding, add_new_columns, read};
use crate::data::rows::{MediaColumns, RowLayout};
use crate::data::summary::{RowNotes, RowOutcome, Summary};
use crate::data::{DataKind, Example};
use crate::error::{Error, Result, bad_input};
use crate::pack::image_number;
use crate::recipe::DataSettings;
use crate::reporter::Reporter;

/// The first rows are tokenised on their own, and are few, so that a broken template is found out at once.
const FIRST_ROWS: usize = 4;
/// The number of rows whose images are in memory at once.
const ROWS_WITH_IMAGES: usize = 32;

type RowResult = Result<(Vec<Example>, RowNotes), Rejection>;

/// All that ingesting needs for the rows' images.
#[derive(Clone, Copy)]
pub(super) struct ImageInputs<'run> {
    pub processor: &'run dyn ImageProcessor,
    /// The folder of each data file, in the order of the sources.
    pub folders: &'run [ImageFolder],
}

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
    /// A model without a vision tower has none.
    image_inputs: Option<ImageInputs<'run>>,
    /// The writer is made for the first row that has an image.
    image_writer: Option<ImageWriter<'run>>,
    /// The index of the file that is being read, over all sources.
    file_index: usize,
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
        image_inputs: Option<ImageInputs<'run>>,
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
            image_inputs,
            image_writer: None,
            file_index: 0,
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
                ingest.file_index += 1;
            }
            ingest.summary.source_ends.push(ingest.examples);
        }
        report.progress("tokenising", ingest.summary.records, ingest.summary.records, "rows");
        if ingest.summary.kept == 0 {
            bad_input!("{} has no usable row: {}", ingest.file, ingest.why_nothing_is_usable());
        }
        if let Some(writer) = ingest.image_writer {
            ingest.summary.has_image_list = true;
            writer.finish(ingest.store.cache_dir())?;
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
        if let Some(name) = self
            .settings
            .columns
            .images
            .as_ref()
            .filter(|name| !name.is_empty() && !self.columns.contains(name))
        {
            bad_input!("data.columns.images is `{name}`, but {} has no such column", file.name);
        }
        let images = self.image_inputs.map(|_| self.media_columns(&self.columns).images);
        self.summary.layouts.push(format!("{}: {}", file.name, layout.describe(&images.unwrap_or_default())));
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

    fn media_columns(&self, columns: &[String]) -> MediaColumns {
        if self.encoder.keeps_old_tokens {
            return MediaColumns::default();
        }
        MediaColumns::find(columns, &self.needs(columns), &self.settings.columns)
    }

    /// Tokenises the records in parallel, with the `images` that have been read for them.
    fn encode(
        &self,
        records: &[RawRecord],
        images: &HashMap<String, Result<RowImage, String>>,
        is_prose: bool,
    ) -> Result<Vec<RowResult>> {
        let row_encoder = RowEncoder {
            encoder: self.encoder,
            limits: &self.limits,
            layout: self.layout.as_ref(),
            purpose: self.purpose,
            settings: self.settings,
            columns: &self.columns,
            media: &self.media_columns(&self.columns),
            image_folder: self.image_inputs.map(|inputs| &inputs.folders[self.file_index]),
            images,
            is_prose,
        };
        let encode = |record| {
            activity::advance();
            (!activity::is_interrupted()).then(|| row_encoder.examples(record))
        };
        let outcomes: Option<Vec<_>> = self.threads.install(|| records.par_iter().map(encode).collect());
        outcomes.ok_or(Error::Interrupted)
    }

    /// Tokenises the records, and stores or counts each in order. `unit` is the word for a record's position in messages: "line" or
    /// "record". Rows turn out to have images only as they are tokenised, and are then tokenised again a few at a time.
    fn process(&mut self, records: &[RawRecord], unit: &str, is_prose: bool) -> Result<()> {
        let outcomes = self.encode(records, &HashMap::new(), is_prose)?;
        let has_images = outcomes.iter().any(|outcome| !unread_images(outcome).is_empty());
        let Some(ImageInputs { processor, folders }) = self.image_inputs.filter(|_| has_images) else {
            return self.keep(records, outcomes, unit);
        };
        for (records, outcomes) in records.chunks(ROWS_WITH_IMAGES).zip(outcomes.chunks(ROWS_WITH_IMAGES)) {
            if self.is_full() {
                break;
            }
            let writer = match &mut self.image_writer {
                Some(writer) => writer,
                none => none.insert(ImageWriter::new(self.store.folder(), processor, folders)?),
            };
            let images = writer.read(self.file_index, outcomes.iter().flat_map(unread_images))?;
            self.keep(records, self.encode(records, &images, is_prose)?, unit)?;
            self.report.progress("tokenising", self.summary.records, 0, "rows");
        }
        Ok(())
    }

    fn keep(&mut self, records: &[RawRecord], outcomes: Vec<RowResult>, unit: &str) -> Result<()> {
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
                Err(Rejection::UnreadImages(_)) => {
                    return Err(Error::Failure("a row's images were not read, which is a bug in zrl".into()));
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
        for (_, tokens) in examples[0].with_later_sequences().last().map(Example::images).unwrap_or_default()
        {
            self.summary.images = [self.summary.images[0] + 1, self.summary.images[1] + tokens as u64];
        }
        let tokens = examples.iter().flat_map(Example::with_later_sequences).flat_map(Example::own_tokens);
        for token in tokens.filter(|&token| image_number(token).is_none()) {
            self.summary.largest_token = self.summary.largest_token.max(token);
            if self.is_added_token.get(token as usize) == Some(&true) {
                self.summary.added_tokens.insert(token);
            }
        }
    }
}

fn unread_images(outcome: &RowResult) -> &[String] {
    if let Err(Rejection::UnreadImages(references)) = outcome { references } else { &[] }
}

impl Sink for Ingest<'_> {
    fn uses(&self, columns: &[String]) -> Vec<String> {
        self.detect(columns).map(|layout| layout.columns()).unwrap_or_default()
    }

    fn media(&self, columns: &[String]) -> Vec<String> {
        self.media_columns(columns).all()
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

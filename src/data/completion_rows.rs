//! Reads rows that have a prompt and one completion as text, for grading. No tokenizer is needed.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::DataKind;
use super::images::ImageFolder;
use super::read::{RawBatch, Sink, SplitChoice, TextEncoding, add_new_columns, locate, read};
use super::rows::{MediaColumns, RowLayout, Sample, list_images};
use super::summary::RowNotes;
use crate::error::{Error, Result, bad_input};
use crate::hub::Pins;
use crate::recipe::DataSettings;
use crate::reporter::Reporter;

pub(crate) struct CompletionRow {
    /// The row's number across all data files, from 0.
    pub row: u64,
    /// The row as the file has it.
    pub fields: Map<String, Value>,
    /// Reward functions get these columns: the whole prompt as `prompt`, and those that hold neither it nor the completion.
    pub columns: Map<String, Value>,
    pub completion: String,
    pub has_images: bool,
}

/// Returns the rows of `data.train`, and the files that they came from.
pub(crate) fn read_completion_rows(
    settings: &DataSettings,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<(Vec<CompletionRow>, Vec<PathBuf>)> {
    let choice = SplitChoice {
        subset: settings.subset.as_deref(),
        split: settings.split.as_deref(),
        usual_splits: &["train"],
    };
    let mut sink = Collector {
        settings,
        report,
        file: String::new(),
        folder: ImageFolder::default(),
        columns: Vec::new(),
        rows: Vec::new(),
        records: 0,
        full_at: 0,
    };
    let mut paths = Vec::new();
    for (files, source) in locate(&settings.train.0, choice, pins, report)?.into_iter().zip(&settings.train.0)
    {
        sink.full_at = sink.rows.len().saturating_add(source.limit.unwrap_or(usize::MAX));
        for file in files {
            sink.file = file.name.clone();
            sink.folder = file.image_folder(true);
            sink.columns.clear();
            read(&file, TextEncoding::of(settings, pins), &mut sink)?;
            paths.push(file.path);
        }
    }
    if sink.rows.is_empty() {
        bad_input!("{} has no usable row", sink.file);
    }
    Ok((sink.rows, paths))
}

struct Collector<'run> {
    settings: &'run DataSettings,
    report: &'run dyn Reporter,
    /// The name of the file that is being read, and its columns so far.
    file: String,
    columns: Vec<String>,
    folder: ImageFolder,
    rows: Vec<CompletionRow>,
    records: u64,
    /// The number of rows at which the current source has reached its limit.
    full_at: usize,
}

impl Collector<'_> {
    fn media_columns(&self, columns: &[String]) -> MediaColumns {
        MediaColumns::find(columns, &self.needs(columns), &self.settings.columns)
    }
}

impl Sink for Collector<'_> {
    fn uses(&self, columns: &[String]) -> Vec<String> {
        RowLayout::of_prompts(columns, &self.settings.columns).map(|_| columns.into()).unwrap_or_default()
    }

    fn needs(&self, columns: &[String]) -> Vec<String> {
        let with_completion = |mut layout: RowLayout| {
            let completion = layout.take_completion(&self.settings.columns).unwrap_or_default();
            layout.columns_with_roles().into_iter().chain(completion).collect()
        };
        RowLayout::of_prompts(columns, &self.settings.columns).map(with_completion).unwrap_or_default()
    }

    fn media(&self, columns: &[String]) -> Vec<String> {
        self.media_columns(columns).all()
    }

    fn assume(&mut self, guess: &str) {
        self.report.warn(&format!("{} {guess}", self.file));
    }

    fn take(&mut self, RawBatch { columns, records, has_lines, .. }: RawBatch) -> Result<()> {
        add_new_columns(&mut self.columns, columns, &self.file)?;
        let in_file = |reason| Error::Input(format!("{}: {reason}", self.file));
        let mut layout = RowLayout::of_prompts(&self.columns, &self.settings.columns).map_err(in_file)?;
        let completion_column = layout.take_completion(&self.settings.columns).map_err(in_file)?;
        let media = self.media_columns(&self.columns);

        for record in records {
            if self.is_full() {
                break;
            }
            let row = self.records;
            self.records += 1;
            let place =
                format!("{}, {} {}", self.file, if has_lines { "line" } else { "record" }, record.line);
            match record.fields.and_then(|fields| {
                read_row(row, fields, &layout, completion_column.as_deref(), (&media, &self.folder))
            }) {
                Ok(row) => self.rows.push(row),
                Err(reason) if self.settings.skip_bad_rows => {
                    self.report.warn(&format!("{place} is left out: {reason}"))
                }
                Err(reason) => {
                    bad_input!("{place}: {reason}\n  To leave out such rows, set data.skip_bad_rows = true")
                }
            }
        }
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.rows.len() >= self.full_at
    }
}

fn read_row(
    row: u64,
    mut fields: Map<String, Value>,
    layout: &RowLayout,
    completion_column: Option<&str>,
    (media, folder): (&MediaColumns, &ImageFolder),
) -> Result<CompletionRow, String> {
    let sample = Sample::read(&fields, layout, DataKind::Prompts, false, &mut RowNotes::default())?;
    let mut sample = sample.ok_or("the row has no prompt")?;
    let completion = sample.take_completion(&fields, completion_column)?;
    let listed = media.images_in(&fields)?;
    let references = sample.take_images(listed.clone(), false)?;
    let mut columns = sample.for_rewards(&fields, layout);
    list_images(&mut columns, &references, media, folder)?;
    list_images(&mut fields, &listed, media, folder)?;
    Ok(CompletionRow { row, columns, fields, completion, has_images: !references.is_empty() })
}

//! The token store: a cache folder with the examples in an Arrow file, and a summary that holds that file's
//! fingerprint.

use std::fs::File;
use std::io::BufWriter;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use arrow_array::RecordBatch;
use arrow_array::types::{Float32Type, UInt8Type, UInt32Type, UInt64Type};
use arrow_ipc::writer::FileWriter;
use arrow_schema::ArrowError;
use serde::{Deserialize, Serialize};

use crate::activity;
use crate::data::arrow_file::{list_at, lists, number_at, numbers};
use crate::data::example::{Annotation, RewardColumns};
use crate::data::summary::Summary;
use crate::data::{Example, arrow_file};
use crate::error::{AtPath, Error, Result};
use crate::storage::{InUse, StagedDir, WatchedFile, fingerprint_file, read_json, write_json};

const TOKENS: &str = "tokens.arrow";
const SUMMARY: &str = "summary.json";

/// The indices of the columns, in the order in which `batch` writes them.
mod column {
    pub const ROW: usize = 0;
    pub const PROMPT_KEY: usize = 1;
    pub const PROMPT: usize = 2;
    pub const CHOSEN: usize = 3;
    pub const REJECTED: usize = 4;
    pub const UNSCORED: usize = 5;
    pub const LABELS: usize = 6;
    pub const MARGIN: usize = 7;
    pub const COLUMNS: usize = 8;
    pub const PROMPT_SOURCES: usize = 9;
    pub const LATER_SEQUENCES: usize = 10;
}

/// The content of summary.json.
#[derive(Serialize, Deserialize)]
struct StoredSummary {
    tokens_fingerprint: String,
    #[serde(flatten)]
    summary: Summary,
}

/// The tokenised examples of some data files, memory-mapped from a token store.
pub(crate) struct Dataset {
    batches: Vec<RecordBatch>,
    /// The index of each batch's first example.
    starts: Vec<usize>,
    /// The mapped file, with its size and time when it was checked.
    file: (WatchedFile, FileState),
    _in_use: InUse,
    pub summary: Summary,
    /// The path of summary.json, which lists every row that was truncated or dropped.
    pub summary_path: PathBuf,
    /// The fingerprint of the content of the data files.
    pub source_fingerprint: String,
    pub source_paths: Vec<PathBuf>,
    /// The store numbers its images from 0, and the command's catalog from this on.
    pub(super) first_image: u32,
    /// A hash of the images that the rows name, and of their processing.
    pub(super) image_fingerprint: Option<String>,
}

impl Dataset {
    /// Opens the store in `folder`, and fails unless it is complete and undamaged.
    pub(in crate::data) fn open(folder: &Path, cache_dir: &Path) -> Result<Self> {
        let _in_use = InUse::mark(folder);
        let tokens = folder.join(TOKENS);
        let summary_path = folder.join(SUMMARY);
        let StoredSummary { tokens_fingerprint, summary } = read_json(&summary_path)?;
        if fingerprint_file(&tokens, cache_dir)? != tokens_fingerprint {
            return Err("it is damaged").reading(&tokens);
        }
        let file = WatchedFile::open(&tokens).reading(&tokens)?;
        let state = state_of(&file).reading(&tokens)?;
        let batches = arrow_file::map(&file)?;

        let mut starts = Vec::new();
        let mut rows = 0;
        for batch in &batches {
            starts.push(rows);
            rows += batch.num_rows();
        }
        Ok(Self {
            batches,
            starts,
            file: (file, state),
            _in_use,
            summary,
            summary_path,
            source_fingerprint: String::new(),
            source_paths: Vec::new(),
            first_image: 0,
            image_fingerprint: None,
        })
    }

    /// Records which data files the examples came from.
    pub(super) fn read_from(self, source_fingerprint: String, source_paths: Vec<PathBuf>) -> Self {
        Self { source_fingerprint, source_paths, ..self }
    }

    /// Fails if the store's file has been written to since it was checked, since its mapping then holds other tokens.
    pub fn require_unchanged(&self) -> Result<()> {
        let (file, state) = &self.file;
        if state_of(file).is_ok_and(|now| now == *state) {
            return Ok(());
        }
        Err(Error::Failure(format!(
            "the cached tokens in {} were changed or lost during the run",
            file.path().display()
        )))
    }

    pub fn len(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    pub fn get(&self, index: usize) -> Example {
        activity::advance();
        let (batch, row) = self.find(index);
        let list = |column| list_at::<UInt32Type>(batch.column(column), row);
        let mut example = Example {
            row: number_at::<UInt64Type>(batch.column(column::ROW), row),
            prompt_key: self.prompt_key(index),
            prompt: list(column::PROMPT).into(),
            completions: [list(column::CHOSEN), list(column::REJECTED)]
                .into_iter()
                .filter(|completion| !completion.is_empty())
                .map(Vec::from)
                .collect(),
            unscored: ranges(list(column::UNSCORED)),
            later_sequences: unflatten(list(column::LATER_SEQUENCES)),
            annotation: annotation_at(batch, row),
            scores_prompt: false,
        };
        if self.first_image > 0 {
            example.renumber_images(self.first_image);
        }
        example
    }

    pub(in crate::data) fn prompt_key(&self, index: usize) -> u64 {
        let (batch, row) = self.find(index);
        number_at::<UInt64Type>(batch.column(column::PROMPT_KEY), row)
    }

    /// Returns the batch that holds the example at `index`, and the example's row in that batch.
    fn find(&self, index: usize) -> (&RecordBatch, usize) {
        let batch = self.starts.partition_point(|&start| start <= index) - 1;
        (&self.batches[batch], index - self.starts[batch])
    }
}

type FileState = (u64, SystemTime);

fn state_of(file: &WatchedFile) -> std::io::Result<FileState> {
    let metadata = file.call(File::metadata)?;
    Ok((metadata.len(), metadata.modified()?))
}

/// Writes a token store, which appears under its name only when committed.
pub(super) struct StoreWriter {
    folder: StagedDir,
    cache_dir: PathBuf,
    path: PathBuf,
    tokens: FileWriter<BufWriter<WatchedFile>>,
}

impl StoreWriter {
    pub fn new(target: &Path, cache_dir: &Path) -> Result<Self> {
        let folder = StagedDir::new(target)?;
        let path = folder.path().join(TOKENS);
        let file = WatchedFile::create(&path).writing(&path)?;
        let tokens = batch(&[])
            .and_then(|empty| FileWriter::try_new_buffered(file, &empty.schema()))
            .writing(&path)?;
        Ok(Self { folder, cache_dir: cache_dir.into(), path, tokens })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn cache_dir(&self) -> &Path {
        &self.cache_dir
    }

    pub fn write(&mut self, examples: &[Example]) -> Result<()> {
        batch(examples).and_then(|batch| self.tokens.write(&batch)).writing(&self.path)
    }

    pub fn commit(mut self, summary: Summary) -> Result<()> {
        self.tokens.finish().writing(&self.path)?;
        let tokens_fingerprint = fingerprint_file(&self.path, &self.cache_dir)?;
        write_json(&self.folder.path().join(SUMMARY), &StoredSummary { tokens_fingerprint, summary })?;
        self.folder.commit()
    }
}

fn batch(examples: &[Example]) -> Result<RecordBatch, ArrowError> {
    let completions = |side| {
        examples.iter().map(move |example| example.completions.get(side).map_or(&[][..], Vec::as_slice))
    };
    let labels =
        |example: &Example| example.labels().iter().map(|&is_good| u8::from(is_good)).collect::<Vec<_>>();
    let of_prompts = |json: fn(&RewardColumns) -> &String| {
        examples.iter().map(move |example| match &example.annotation {
            Annotation::Prompt(row) => json(row).as_bytes(),
            _ => &[],
        })
    };
    RecordBatch::try_from_iter([
        ("row", numbers::<UInt64Type>(examples.iter().map(|example| example.row))),
        ("prompt_key", numbers::<UInt64Type>(examples.iter().map(|example| example.prompt_key))),
        ("prompt", lists::<UInt32Type>(examples.iter().map(|example| &example.prompt))),
        ("chosen", lists::<UInt32Type>(completions(0))),
        ("rejected", lists::<UInt32Type>(completions(1))),
        ("unscored", lists::<UInt32Type>(examples.iter().map(Example::unscored_bounds))),
        ("labels", lists::<UInt8Type>(examples.iter().map(labels))),
        ("margin", lists::<Float32Type>(examples.iter().map(|example| Vec::from_iter(example.margin())))),
        ("columns", lists::<UInt8Type>(of_prompts(|row| &row.columns))),
        ("prompt_sources", lists::<UInt8Type>(of_prompts(|row| &row.prompt_sources))),
        (
            "later_sequences",
            lists::<UInt32Type>(examples.iter().map(|example| flatten(&example.later_sequences))),
        ),
    ])
}

fn annotation_at(batch: &RecordBatch, row: usize) -> Annotation {
    let bytes = |column| list_at::<UInt8Type>(batch.column(column), row);
    let text = |column| String::from_utf8_lossy(bytes(column)).into_owned();
    if let [margin] = list_at::<Float32Type>(batch.column(column::MARGIN), row) {
        Annotation::Margin(*margin)
    } else if !bytes(column::LABELS).is_empty() {
        Annotation::Labels(bytes(column::LABELS).iter().map(|&label| label == 1).collect())
    } else if !bytes(column::COLUMNS).is_empty() {
        Annotation::Prompt(RewardColumns {
            columns: text(column::COLUMNS),
            prompt_sources: text(column::PROMPT_SOURCES),
        })
    } else {
        Annotation::None
    }
}

/// Writes each sequence as its prompt, its completion and its unscored bounds, each preceded by its length.
fn flatten(sequences: &[Example]) -> Vec<u32> {
    let mut flat = Vec::new();
    for sequence in sequences {
        for list in [&sequence.prompt, &sequence.completions[0], &sequence.unscored_bounds()] {
            flat.push(list.len() as u32);
            flat.extend(list);
        }
    }
    flat
}

fn unflatten(mut flat: &[u32]) -> Vec<Example> {
    let mut lists = Vec::new();
    while let Some((&length, rest)) = flat.split_first() {
        let list;
        (list, flat) = rest.split_at(length as usize);
        lists.push(list);
    }
    let sequence = |&[prompt, completion, bounds]: &[&[u32]; 3]| Example {
        prompt: prompt.into(),
        completions: vec![completion.into()],
        unscored: ranges(bounds),
        ..Example::default()
    };
    lists.as_chunks().0.iter().map(sequence).collect()
}

fn ranges(bounds: &[u32]) -> Vec<Range<usize>> {
    bounds.chunks_exact(2).map(|ends| ends[0] as usize..ends[1] as usize).collect()
}

//! The token store: a folder with the examples in Arrow, and a summary that vouches for them.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_array::types::{Float32Type, UInt8Type, UInt32Type, UInt64Type};
use arrow_ipc::writer::FileWriter;
use arrow_schema::ArrowError;
use serde::{Deserialize, Serialize};

use super::Example;
use super::arrow_file::{self, list_at, lists, number_at, numbers};
use super::summary::Summary;
use crate::error::{AtPath, Result};
use crate::storage::{StagedDir, fingerprint_file, read_json, write_json};

const TOKENS: &str = "tokens.arrow";
const SUMMARY: &str = "summary.json";

#[derive(Serialize, Deserialize)]
struct StoredSummary {
    tokens_fingerprint: String,
    #[serde(flatten)]
    summary: Summary,
}

pub(crate) struct Dataset {
    batches: Vec<RecordBatch>,
    /// The index of each batch's first example.
    starts: Vec<usize>,
    pub summary: Summary,
    /// Lists every row that was cut or dropped.
    pub summary_path: PathBuf,
    /// Of the files that were read.
    pub source_fingerprint: String,
    pub source_paths: Vec<PathBuf>,
}

impl Dataset {
    /// Fails unless the folder holds a whole store.
    pub(super) fn open(folder: &Path, cache_dir: &Path) -> Result<Self> {
        let (tokens, summary_path) = (folder.join(TOKENS), folder.join(SUMMARY));
        let StoredSummary { tokens_fingerprint, summary } = read_json(&summary_path)?;
        if fingerprint_file(&tokens, cache_dir)? != tokens_fingerprint {
            return Err("it is damaged").reading(&tokens);
        }
        let batches = arrow_file::map(&tokens)?;
        let starts = batches
            .iter()
            .scan(0, |next, batch| Some(std::mem::replace(next, *next + batch.num_rows())))
            .collect();
        Ok(Self {
            batches,
            starts,
            summary,
            summary_path,
            source_fingerprint: String::new(),
            source_paths: Vec::new(),
        })
    }

    pub(super) fn read_from(self, source_fingerprint: String, source_paths: Vec<PathBuf>) -> Self {
        Self { source_fingerprint, source_paths, ..self }
    }

    pub fn len(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    pub fn get(&self, index: usize) -> Example {
        let (batch, row) = self.find(index);
        let list = |column| list_at::<UInt32Type>(batch.column(column), row);
        Example {
            row: number_at::<UInt64Type>(batch.column(0), row),
            prompt_key: self.prompt_key(index),
            prompt: list(2).into(),
            completions: [list(3), list(4)]
                .into_iter()
                .filter(|completion| !completion.is_empty())
                .map(Vec::from)
                .collect(),
            unscored: list(5).chunks_exact(2).map(|ends| ends[0] as usize..ends[1] as usize).collect(),
            advantages_or_labels: list_at::<Float32Type>(batch.column(6), row).into(),
            scores_prompt: false,
            fields: String::from_utf8_lossy(list_at::<UInt8Type>(batch.column(7), row)).into(),
        }
    }

    pub(super) fn prompt_key(&self, index: usize) -> u64 {
        let (batch, row) = self.find(index);
        number_at::<UInt64Type>(batch.column(1), row)
    }

    fn find(&self, index: usize) -> (&RecordBatch, usize) {
        let batch = self.starts.partition_point(|&start| start <= index) - 1;
        (&self.batches[batch], index - self.starts[batch])
    }
}

pub(super) struct StoreWriter {
    folder: StagedDir,
    path: PathBuf,
    tokens: FileWriter<BufWriter<File>>,
}

impl StoreWriter {
    pub fn new(target: &Path) -> Result<Self> {
        let folder = StagedDir::new(target)?;
        let path = folder.path().join(TOKENS);
        let file = File::create(&path).writing(&path)?;
        let tokens = batch(&[])
            .and_then(|empty| FileWriter::try_new_buffered(file, &empty.schema()))
            .writing(&path)?;
        Ok(Self { folder, path, tokens })
    }

    pub fn write(&mut self, examples: &[Example]) -> Result<()> {
        batch(examples).and_then(|batch| self.tokens.write(&batch)).writing(&self.path)
    }

    pub fn commit(mut self, summary: Summary, cache_dir: &Path) -> Result<()> {
        self.tokens.finish().writing(&self.path)?;
        let tokens_fingerprint = fingerprint_file(&self.path, cache_dir)?;
        write_json(&self.folder.path().join(SUMMARY), &StoredSummary { tokens_fingerprint, summary })?;
        self.folder.commit()
    }
}

fn batch(examples: &[Example]) -> Result<RecordBatch, ArrowError> {
    let completions = |side| {
        examples.iter().map(move |example| example.completions.get(side).map_or(&[][..], Vec::as_slice))
    };
    RecordBatch::try_from_iter([
        ("row", numbers::<UInt64Type>(examples.iter().map(|example| example.row))),
        ("prompt_key", numbers::<UInt64Type>(examples.iter().map(|example| example.prompt_key))),
        ("prompt", lists::<UInt32Type>(examples.iter().map(|example| &example.prompt))),
        ("chosen", lists::<UInt32Type>(completions(0))),
        ("rejected", lists::<UInt32Type>(completions(1))),
        ("unscored", lists::<UInt32Type>(examples.iter().map(Example::unscored_bounds))),
        ("merits", lists::<Float32Type>(examples.iter().map(|example| &example.advantages_or_labels))),
        ("fields", lists::<UInt8Type>(examples.iter().map(|example| &example.fields))),
    ])
}

//! Writes the table of log-probs that `zrl logprobs` produces.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use polars_core::prelude::{Column, DataFrame, PolarsResult};
use polars_io::SerWriter;
use polars_io::prelude::{IpcWriter, ParquetWriter};
use serde_json::Value;

use crate::data::Example;
use crate::error::{AtPath, Error, Result, bad_input};
use crate::storage::StagedFile;

#[derive(Clone, Copy)]
enum OutputFormat {
    Csv,
    JsonLines,
    Parquet,
    Arrow,
}

/// The two columns of the chosen, the rejected or the only completion.
#[derive(Default)]
struct CompletionColumns {
    logprob_sums: Vec<f64>,
    token_counts: Vec<u64>,
}

/// The output table, which is collected in memory and written at the end.
pub(crate) struct ScoreTable {
    path: PathBuf,
    format: OutputFormat,
    rows: Vec<u64>,
    prompt_tokens: Vec<u64>,
    sides: Vec<CompletionColumns>,
}

impl ScoreTable {
    /// Returns an empty table. The file's name and folder are checked now, so that the scoring is not done in vain.
    pub fn new(path: &Path) -> Result<Self> {
        let format = match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            _ if path.is_dir() => bad_input!("--output {} is a folder", path.display()),
            "csv" => OutputFormat::Csv,
            "jsonl" => OutputFormat::JsonLines,
            "parquet" => OutputFormat::Parquet,
            "arrow" => OutputFormat::Arrow,
            _ => bad_input!("--output {} must end in .csv, .jsonl, .parquet or .arrow", path.display()),
        };
        StagedFile::new(path).map_err(|error| Error::Input(error.to_string()))?;
        Ok(Self { path: path.into(), format, rows: Vec::new(), prompt_tokens: Vec::new(), sides: Vec::new() })
    }

    /// Adds a row. `logprobs` has a value for each of the example's scored tokens.
    pub fn push(&mut self, example: &Example, logprobs: &[f32]) {
        self.rows.push(example.row);
        self.prompt_tokens.push(example.prompt.len() as u64);
        self.sides.resize_with(example.completions.len(), Default::default);
        let mut logprobs = logprobs.iter().copied().map(f64::from);
        for (side, count) in self.sides.iter_mut().zip(example.scored_counts()) {
            side.logprob_sums.push(logprobs.by_ref().take(count).sum());
            side.token_counts.push(count as u64);
        }
    }

    pub fn write(self) -> Result<()> {
        let names: &[_] = match self.sides.len() {
            1 => &[("ref_logps", "completion_tokens")],
            _ => &[("ref_chosen_logps", "chosen_tokens"), ("ref_rejected_logps", "rejected_tokens")],
        };
        let sides = || names.iter().zip(&self.sides);
        let mut columns = vec![Column::new("row".into(), &self.rows)];
        columns.extend(sides().map(|((name, _), side)| Column::new((*name).into(), &side.logprob_sums)));
        columns.push(Column::new("prompt_tokens".into(), &self.prompt_tokens));
        columns.extend(sides().map(|((_, name), side)| Column::new((*name).into(), &side.token_counts)));
        let mut table = DataFrame::new(self.rows.len(), columns).writing(&self.path)?;

        let staged = StagedFile::new(&self.path)?;
        let mut file = BufWriter::new(staged.file());
        match self.format {
            OutputFormat::Csv => polars_io::prelude::CsvWriter::new(&mut file).finish(&mut table),
            OutputFormat::Parquet => ParquetWriter::new(&mut file).finish(&mut table).map(drop),
            OutputFormat::Arrow => IpcWriter::new(&mut file).finish(&mut table),
            OutputFormat::JsonLines => write_json_lines(&mut file, &table),
        }
        .writing(&self.path)?;
        file.flush().writing(&self.path)?;
        drop(file);
        staged.commit()
    }
}

fn write_json_lines(file: &mut impl Write, table: &DataFrame) -> PolarsResult<()> {
    for row in 0..table.height() {
        writeln!(file, "{}", json_row(table, row))?;
    }
    Ok(())
}

fn json_row(table: &DataFrame, row: usize) -> Value {
    let cell = |column: &Column| match column.u64() {
        Ok(counts) => Value::from(counts.get(row)),
        Err(_) => Value::from(column.f64().ok().and_then(|sums| sums.get(row))),
    };
    table.columns().iter().map(|column| (column.name().to_string(), cell(column))).collect()
}

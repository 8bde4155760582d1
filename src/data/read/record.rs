//! The records that every reader produces, the sink that receives them, and the limits on their size.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::error::{Result, bad_input};

/// The limit on one record, which is about a million tokens. A longer row is far more likely to be an unclosed quote.
pub(super) const MAX_RECORD_BYTES: usize = 4 << 20;
/// A batch ends at this many records or at `MAX_BATCH_BYTES`, whichever comes first, which bounds the memory in use.
pub(super) const MAX_BATCH_RECORDS: usize = 4096;
pub(super) const MAX_BATCH_BYTES: usize = 8 << 20;

/// The limit on the different keys in one JSON file.
const MAX_KEYS: usize = 16_384;

/// A record's values, by column name.
pub(in crate::data) type Fields = Map<String, Value>;

/// One row of a file, before its columns are interpreted.
pub(in crate::data) struct RawRecord {
    /// The line on which the record begins, from 1. In a format without lines, this is the record's number.
    pub line: u64,
    /// The record's values, or the reason why the record is malformed.
    pub fields: Result<Fields, String>,
}

/// Consecutive records of one file.
#[derive(Default)]
pub(in crate::data) struct RawBatch {
    /// The names of all the batch's columns, whether they are used or not.
    pub columns: Vec<String>,
    pub records: Vec<RawRecord>,
    /// Whether `RawRecord::line` counts lines of text, rather than records.
    pub has_lines: bool,
    /// Whether the records are consecutive blocks of one long text, and not rows.
    pub is_prose: bool,
}

/// The consumer of the records that a reader finds.
pub(in crate::data) trait Sink {
    /// Returns those of `columns` that the sink would use, or none if it does not understand them as a header.
    fn uses(&self, columns: &[String]) -> Vec<String>;
    /// Returns those of the used columns that a row cannot do without. The others only go to the reward functions.
    fn needs(&self, columns: &[String]) -> Vec<String> {
        self.uses(columns)
    }
    /// Returns those of `columns` that hold images, video or audio.
    fn media(&self, _columns: &[String]) -> Vec<String> {
        Vec::new()
    }
    /// Records a guess that the reader had to make, to be shown as a warning. `guess` follows the file's name in a
    /// sentence.
    fn assume(&mut self, guess: &str);
    /// Consumes the next batch of records.
    fn take(&mut self, batch: RawBatch) -> Result<()>;
    /// Returns whether the sink has all the rows that it wants, so that the rest of the file need not be read.
    fn is_full(&self) -> bool;
}

/// Adds a batch's new columns to those that `file` has shown so far, and returns whether there were any.
pub(in crate::data) fn add_new_columns(
    seen: &mut Vec<String>,
    columns: Vec<String>,
    file: &str,
) -> Result<bool> {
    let known: HashSet<_> = seen.iter().collect();
    let new: Vec<_> = columns.into_iter().filter(|column| !known.contains(column)).collect();
    let has_new = !new.is_empty();
    seen.extend(new);
    if seen.len() > MAX_KEYS {
        bad_input!("{file} has more than the limit of {MAX_KEYS} different columns");
    }
    Ok(has_new)
}

/// Returns the fault of a record that exceeds `MAX_RECORD_BYTES`.
pub(super) fn too_long() -> String {
    format!(
        "the row is longer than the limit of {} MiB. Is a quote or bracket left open?",
        MAX_RECORD_BYTES >> 20
    )
}

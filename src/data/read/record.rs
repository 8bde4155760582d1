//! The records that every reader produces, the sink that receives them, and the limits on their size.

use serde_json::{Map, Value};

use crate::error::Result;

/// About a million tokens. Beyond it, a row is far more likely to be an unclosed quote.
pub(super) const MAX_RECORD_BYTES: usize = 4 << 20;
/// A batch ends at whichever of these it reaches first, which bounds the memory in use.
pub(super) const MAX_BATCH_RECORDS: usize = 4096;
pub(super) const MAX_BATCH_BYTES: usize = 8 << 20;

pub(in crate::data) type Fields = Map<String, Value>;

pub(in crate::data) struct RawRecord {
    /// From 1. For a format without lines, the record's number.
    pub line: u64,
    /// Or what is wrong with the record.
    pub fields: Result<Fields, String>,
}

#[derive(Default)]
pub(in crate::data) struct RawBatch {
    /// Every column that the batch has, used or not.
    pub columns: Vec<String>,
    pub records: Vec<RawRecord>,
    pub has_lines: bool,
}

/// Takes what a reader finds.
pub(in crate::data) trait Sink {
    /// Which of these columns would be used: none if they are not a header that it understands.
    fn uses(&self, columns: &[String]) -> Vec<String>;
    /// A guess that the reader had to make.
    fn assume(&mut self, guess: &str);
    fn take(&mut self, batch: RawBatch) -> Result<()>;
}

pub(super) fn too_long() -> String {
    format!(
        "the row is longer than the limit of {} MiB. Is a quote or bracket left open?",
        MAX_RECORD_BYTES >> 20
    )
}

//! Any supported file, as a stream of records.

mod arrow_json;
mod csv;
mod csv_parser;
mod encoding;
mod json;
mod locate;
mod table;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use serde_json::{Map, Value};

pub(super) use locate::{DataFile, locate};

use crate::error::{AtPath, Result, bad_input};
use crate::storage::refuse_lfs_pointer;

/// About a million tokens. Beyond it, a row is far more likely to be an unclosed quote.
pub(super) const LONGEST_RECORD: usize = 4 << 20;
/// A batch ends at whichever of these it reaches first, which bounds the memory in use.
const RECORDS_IN_A_BATCH: usize = 4096;
const BYTES_IN_A_BATCH: usize = 8 << 20;

pub(super) type Fields = Map<String, Value>;

pub(super) struct RawRecord {
    /// From 1. For a format without lines, the record's number.
    pub line: u64,
    /// Or what is wrong with the record.
    pub fields: Result<Fields, String>,
}

#[derive(Default)]
pub(super) struct Batch {
    /// Every column that the batch has, used or not.
    pub columns: Vec<String>,
    pub records: Vec<RawRecord>,
    pub has_lines: bool,
}

/// Takes what a reader finds.
pub(super) trait Sink {
    /// Which of these columns would be used: none if they are not a header that it understands.
    fn uses(&self, columns: &[String]) -> Vec<String>;
    /// A guess that the reader had to make.
    fn assume(&mut self, guess: &str);
    fn take(&mut self, batch: Batch) -> Result<()>;
}

/// The content decides the format where it can, and the name where it cannot.
pub(super) fn read(file: &DataFile, sink: &mut dyn Sink) -> Result<()> {
    let name = Path::new(&file.name);
    let mut start = Vec::new();
    open(&file.path).and_then(|bytes| bytes.take(64).read_to_end(&mut start)).reading(name)?;
    refuse_lfs_pointer(name, &start)?;
    match start.as_slice() {
        [] => bad_input!("{} is empty", file.name),
        [b'P', b'A', b'R', b'1', ..] => return table::read(file, table::Format::Parquet, sink),
        [b'A', b'R', b'R', b'O', b'W', b'1', ..] => return table::read(file, table::Format::ArrowFile, sink),
        [0xff, 0xff, 0xff, 0xff, ..] => return table::read(file, table::Format::ArrowStream, sink),
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            bad_input!("{} is a workbook or a zip archive: save it as CSV, or unpack it", file.name)
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', b'X', b'Z', ..]
        | [b'B', b'Z', b'h', b'1'..=b'9', ..] => {
            bad_input!("{} is compressed, and only gzip is read: unpack it first", file.name)
        }
        _ => {}
    }
    let mut text = encoding::as_utf8(file, &start, sink)?;
    let first = text.fill_buf().reading(name)?.trim_ascii_start().first().copied();
    let lower = file.name.to_lowercase();
    match lower.trim_end_matches(".gz").rsplit('.').next() {
        Some("parquet" | "arrow" | "feather") => {
            bad_input!("{} does not begin as its format must", file.name)
        }
        Some("json" | "jsonl" | "ndjson") => json::read(name, text, sink),
        Some("csv" | "tsv") => csv::read(name, text, sink),
        _ if matches!(first, Some(b'[' | b'{')) => json::read(name, text, sink),
        _ => csv::read(name, text, sink),
    }
}

/// The file's bytes, decompressed if it is gzip.
fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(if file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    })
}

/// UTF-8 text, read a byte at a time with its line number.
pub(super) struct Text<R> {
    source: R,
    line: u64,
}

impl<R: BufRead> Text<R> {
    fn new(source: R) -> Self {
        Self { source, line: 1 }
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        Ok(self.source.fill_buf()?.first().copied())
    }

    /// Any line end comes as one `\n`.
    fn next(&mut self) -> io::Result<Option<u8>> {
        let Some(byte) = self.peek()? else { return Ok(None) };
        self.source.consume(1);
        if byte == b'\r' && self.peek()? == Some(b'\n') {
            self.source.consume(1);
        }
        let ends_line = matches!(byte, b'\r' | b'\n');
        self.line += u64::from(ends_line);
        Ok(Some(if ends_line { b'\n' } else { byte }))
    }
}

fn too_long() -> String {
    format!(
        "the row is longer than the limit of {} MiB. Is a quote or bracket left open?",
        LONGEST_RECORD >> 20
    )
}

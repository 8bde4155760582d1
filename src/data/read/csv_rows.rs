//! Finds where each row of a CSV file begins and ends, and whether it is malformed. It yields no cells: polars makes those.
//!
//! polars reports no line numbers, pads a short row, and fails a whole file for one bad row. So `csv_core` goes over the text
//! first, and only sound rows reach polars.

use std::io::{self, BufRead};

use csv_core::{ReadFieldResult, Reader, ReaderBuilder, Terminator};

use super::encoding::NOT_UTF8;
use super::record::{MAX_RECORD_BYTES, too_long};

/// A field counts towards the limit on a row's size with two quotes and a delimiter, so empty ones are bounded too.
const FIELD_OVERHEAD: usize = 3;
const UNCLOSED_QUOTE: &str = "the file ends inside a quote that opens in this row";
const TEXT_AFTER_QUOTE: &str =
    "text follows a closing quote. Quote the whole cell, and double each quote inside it";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Dialect {
    pub delimiter: u8,
    /// Whether spaces after a delimiter are only padding, as in `a, b, c`.
    pub padded: bool,
}

#[derive(Default)]
pub(super) struct CsvRow {
    /// The line on which the row begins, from 1.
    pub line: u64,
    /// The row as CSV text, with a delimiter after each field.
    pub text: Vec<u8>,
    pub fields: usize,
    /// The number of fields that hold more than white space.
    pub filled_fields: usize,
    /// The number of fields after the first that begin with a space.
    pub padded_fields: usize,
    /// The reason why the row is malformed, if it is.
    pub fault: Option<String>,
    /// Whether the row spans lines and has a fault in its quoting or length, so that it may have swallowed other rows.
    pub may_hide_rows: bool,
}

impl CsvRow {
    /// Returns the row's size in bytes, as it counts towards the limits on a row and a batch.
    pub fn size(&self) -> usize {
        self.text.len() + FIELD_OVERHEAD * self.fields
    }
}

/// An iterator over the rows that are not blank. Every line of `source` must end in `\n` alone.
pub(super) struct CsvRows<R> {
    source: R,
    reader: Reader,
    dialect: Dialect,
    /// The line of the next byte.
    line: u64,
    /// The field that was read last, as it is written. It ends a little beyond `MAX_RECORD_BYTES`.
    field: Vec<u8>,
    /// `csv_core` must write each field's content somewhere, and nothing reads it.
    discarded: Vec<u8>,
}

enum FieldEnd {
    Delimiter,
    Line,
    File,
}

impl<R: BufRead> CsvRows<R> {
    pub fn new(source: R, dialect: Dialect) -> Self {
        let mut reader =
            ReaderBuilder::new().delimiter(dialect.delimiter).terminator(Terminator::Any(b'\n')).build();
        // csv_core would skip a byte order mark in its first input, which is a cell's text here.
        reader.read_field(b"\n", &mut [0]);
        Self { source, reader, dialect, line: 1, field: Vec::new(), discarded: vec![0; 1 << 14] }
    }

    fn read_row(&mut self) -> io::Result<Option<CsvRow>> {
        self.line += self.skip_all(b'\n')?;
        if self.source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut row = CsvRow { line: self.line, ..CsvRow::default() };
        let mut spans_lines = false;
        loop {
            if self.dialect.padded && row.fields > 0 {
                self.skip_all(b' ')?;
            }
            let end = self.read_field()?;
            spans_lines |= self.field.trim_ascii_end().contains(&b'\n');
            if row.size() + self.field.len() > MAX_RECORD_BYTES {
                // The rest of the row is still read, to find where the next one begins.
                row.fault = Some(too_long());
            } else {
                self.add_field(&mut row, matches!(end, FieldEnd::File));
            }
            if !matches!(end, FieldEnd::Delimiter) {
                break;
            }
        }
        row.may_hide_rows = spans_lines && row.fault.is_some();
        if row.text.contains(&0) || std::str::from_utf8(&row.text).is_err() {
            row.fault.get_or_insert_with(|| NOT_UTF8.into());
        }
        Ok(Some(row))
    }

    /// Reads the next field into `self.field`, without the delimiter or the newline that ends it.
    fn read_field(&mut self) -> io::Result<FieldEnd> {
        self.field.clear();
        loop {
            let input = self.source.fill_buf()?;
            let is_at_end = input.is_empty();
            let (result, consumed, _) = self.reader.read_field(input, &mut self.discarded);
            let bytes = &input[..consumed];
            self.line += bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
            let end = match result {
                _ if is_at_end => Some(FieldEnd::File),
                ReadFieldResult::Field { record_end: true } => Some(FieldEnd::Line),
                ReadFieldResult::Field { record_end: false } => Some(FieldEnd::Delimiter),
                _ => None,
            };
            if self.field.len() <= MAX_RECORD_BYTES {
                self.field.extend(&bytes[..consumed.saturating_sub(usize::from(end.is_some()))]);
            }
            self.source.consume(consumed);
            if let Some(end) = end {
                return Ok(end);
            }
        }
    }

    fn add_field(&self, row: &mut CsvRow, ends_file: bool) {
        let mut content = &self.field[..];
        row.padded_fields += usize::from(row.fields > 0 && content.starts_with(b" "));
        if let Some(quoted) = content.strip_prefix(b"\"") {
            match closing_quote(quoted) {
                Some(end) if quoted[end + 1..].iter().all(|&byte| byte == b' ') => content = &quoted[..end],
                None if ends_file => row.fault = Some(UNCLOSED_QUOTE.into()),
                _ => drop(row.fault.get_or_insert_with(|| TEXT_AFTER_QUOTE.into())),
            }
            row.text.extend_from_slice(&self.field[..self.field.len().min(content.len() + 2)]);
        } else if content.contains(&b'"') {
            // In `5" disk` the quote is text, but polars would take it for the start of a quoted field.
            let escaped = content.split(|&byte| byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]);
            row.text.extend([b"\"", &escaped[..], b"\""].concat());
        } else {
            row.text.extend_from_slice(content);
        }
        row.text.push(self.dialect.delimiter);
        row.fields += 1;
        row.filled_fields += usize::from(!content.trim_ascii().is_empty());
    }

    /// Skips a run of `byte`, and returns its length.
    fn skip_all(&mut self, byte: u8) -> io::Result<u64> {
        let mut skipped = 0;
        while self.source.fill_buf()?.first() == Some(&byte) {
            self.source.consume(1);
            skipped += 1;
        }
        Ok(skipped)
    }
}

impl<R: BufRead> Iterator for CsvRows<R> {
    type Item = io::Result<CsvRow>;

    fn next(&mut self) -> Option<Self::Item> {
        let is_blank = |row: &CsvRow| row.filled_fields == 0 && row.fault.is_none();
        std::iter::from_fn(|| self.read_row().transpose()).find(|row| !row.as_ref().is_ok_and(is_blank))
    }
}

/// Returns the position of the first quote that is not doubled.
fn closing_quote(quoted: &[u8]) -> Option<usize> {
    let mut start = 0;
    loop {
        start += quoted[start..].iter().position(|&byte| byte == b'"')?;
        if quoted.get(start + 1) != Some(&b'"') {
            return Some(start);
        }
        start += 2;
    }
}

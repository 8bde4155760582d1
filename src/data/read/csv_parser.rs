//! Splits CSV text into rows and cells, and notes each row's line and fault.
//!
//! polars cannot do this job. It reports no line numbers, pads a short row so that it looks like one with empty cells,
//! fails a whole file for one stray quote or invalid byte, and reads only one kind of line end at a time.

use std::borrow::Cow;
use std::io::{self, BufRead};

use super::encoding::NOT_UTF8;
use super::lines::LineReader;
use super::record::{MAX_RECORD_BYTES, too_long};

/// A cell counts towards the limit on a row's size with two quotes and a delimiter, so empty cells are bounded too.
const CELL_OVERHEAD: usize = 3;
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
    pub cells: Vec<String>,
    /// The row's size in bytes, as it counts towards the limits on a row and a batch.
    pub size: usize,
    /// The reason why the row is malformed, if it is.
    pub fault: Option<String>,
    /// Whether the row spans lines and has a fault in its quoting or length, so that it may have swallowed other rows.
    pub may_hide_rows: bool,
}

impl CsvRow {
    /// Returns the number of cells that hold more than white space.
    pub fn filled_cells(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim_ascii().is_empty()).count()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    CellStart,
    Unquoted,
    Quoted,
    /// The last byte was a quote within a quoted cell, which either ends the cell or is the first of a doubled quote.
    AfterQuote,
    /// Spaces have followed the cell's closing quote.
    Closed,
}

/// Returns the next row that is not blank, or `None` at the end of the text.
pub(super) fn next_row(text: &mut LineReader<impl BufRead>, dialect: Dialect) -> io::Result<Option<CsvRow>> {
    while text.peek()?.is_some() {
        let row = parse_row(text, dialect)?;
        if row.filled_cells() > 0 || row.fault.is_some() {
            return Ok(Some(row));
        }
    }
    Ok(None)
}

fn parse_row(text: &mut LineReader<impl BufRead>, dialect: Dialect) -> io::Result<CsvRow> {
    let mut row = CsvRow { line: text.line, ..CsvRow::default() };
    let mut cell = Vec::new();
    let mut state = State::CellStart;
    let mut spans_lines = false;
    let mut is_text = true;
    loop {
        if row.size + cell.len() > MAX_RECORD_BYTES {
            // The rest of the row is still parsed, to find where the next one begins.
            row = CsvRow { line: row.line, fault: Some(too_long()), ..CsvRow::default() };
            cell.clear();
        }
        let byte = match text.next()? {
            Some(byte) => byte,
            None if state == State::Quoted => {
                row.fault = Some(UNCLOSED_QUOTE.into());
                break;
            }
            None => b'\n',
        };

        if state != State::Quoted && (byte == b'\n' || byte == dialect.delimiter) {
            let content = String::from_utf8_lossy(&cell);
            is_text &= matches!(content, Cow::Borrowed(_)) && !cell.contains(&0);
            row.cells.push(content.into_owned());
            row.size += cell.len() + CELL_OVERHEAD;
            if byte == b'\n' {
                break;
            }
            cell.clear();
            state = State::CellStart;
            continue;
        }

        let is_content;
        (state, is_content) = match (state, byte) {
            (State::CellStart, b'"') => (State::Quoted, false),
            (State::CellStart, b' ') if dialect.padded && !row.cells.is_empty() => (State::CellStart, false),
            (State::CellStart | State::Unquoted, _) => (State::Unquoted, true),
            (State::Quoted, b'"') => (State::AfterQuote, false),
            (State::Quoted, _) | (State::AfterQuote, b'"') => (State::Quoted, true),
            (State::AfterQuote | State::Closed, b' ') => (State::Closed, false),
            (State::AfterQuote | State::Closed, _) => {
                row.fault.get_or_insert_with(|| TEXT_AFTER_QUOTE.into());
                (State::Unquoted, true)
            }
        };
        if is_content {
            spans_lines |= text.line > row.line && byte != b'\n';
            cell.push(byte);
        }
    }

    row.may_hide_rows = spans_lines && row.fault.is_some();
    if !is_text {
        row.fault.get_or_insert_with(|| NOT_UTF8.into());
    }
    Ok(row)
}

//! Reads CSV as people save it. The delimiter and the header row are sniffed, and every cell is text.

use std::cmp::Reverse;
use std::io::BufRead;
use std::path::Path;

use super::csv_parser::{CsvRow, Dialect, next_row};
use super::encoding::NOT_UTF8;
use super::lines::LineReader;
use super::record::{MAX_BATCH_BYTES, MAX_BATCH_RECORDS, RawBatch, RawRecord, Sink};
use crate::error::{AtPath, Result, bad_input};

const DELIMITERS: [u8; 4] = *b",\t;|";
/// The header is looked for in this many rows, since titles and notes may stand above it.
const ROWS_SNIFFED: usize = 30;
const MAX_COLUMNS: usize = 4096;

struct Header {
    dialect: Dialect,
    /// The number of non-blank rows above the header.
    index: usize,
    names: Vec<String>,
}

/// How likely a row is to be the header. The fields are compared in order, and the greatest score wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HeaderScore {
    known_columns: usize,
    /// The number of rows from this one on that are as wide. It counts only where no column is known.
    rows_of_same_width: usize,
    earliness: Reverse<usize>,
    width: usize,
}

pub(super) fn read(name: &Path, mut source: impl BufRead, sink: &mut dyn Sink) -> Result<()> {
    let head = source.fill_buf().reading(name)?;
    let header = sniff(head, sink);
    // A header with invalid bytes is passed over, so those are the likely reason why none is understood.
    if header.as_ref().is_none_or(|header| sink.uses(&header.names).is_empty())
        && let Err(error) = std::str::from_utf8(head)
        && error.error_len().is_some()
    {
        let line = head[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        bad_input!("{}, line {line}: {NOT_UTF8}", name.display());
    }
    let Some(Header { dialect, index, names }) = header else {
        bad_input!("{} has no header row that can be read", name.display());
    };
    let mut text = LineReader::new(source);
    let mut rows = std::iter::from_fn(|| next_row(&mut text, dialect).transpose()).skip(index).peekable();
    let Some(header) = rows.next().transpose().reading(name)? else { return Ok(()) };
    if index > 0 {
        sink.assume(&format!("has its header on line {}; what is above is left out", header.line));
    }
    let used = sink.uses(&names);
    if let Some(twice) = used.iter().find(|used| names.iter().filter(|name| name == used).count() > 1) {
        bad_input!("{} has two columns named `{twice}`", name.display());
    }

    loop {
        let mut batch = RawBatch { columns: names.clone(), has_lines: true, ..RawBatch::default() };
        let mut bytes = 0;
        while batch.records.len() < MAX_BATCH_RECORDS
            && bytes < MAX_BATCH_BYTES
            && let Some(row) = rows.next().transpose().reading(name)?
        {
            if let Some(fault) = row.fault.as_ref().filter(|_| row.may_hide_rows) {
                // There is no telling how many rows the quote has swallowed, or where the next one begins. The rows
                // before it go to the sink first, so that the earliest error is the one reported.
                sink.take(batch)?;
                bad_input!(
                    "{}, line {}: {fault}. It runs over several lines, so it cannot be skipped",
                    name.display(),
                    row.line
                );
            }
            bytes += row.size;
            if !repeats_header(&row, &header) {
                batch.records.push(to_record(row, &names));
            }
        }
        sink.take(batch)?;
        if sink.is_full() || rows.peek().is_none() {
            return Ok(());
        }
    }
}

/// Returns whether a text that begins with `head` has a header that the sink understands.
pub(super) fn has_known_header(head: &[u8], sink: &dyn Sink) -> bool {
    // One known word on a later line may well be a heading in prose.
    sniff(head, sink).is_some_and(|header| sink.uses(&header.names).len() > usize::from(header.index > 0))
}

/// Returns whether `row` is the header again, perhaps behind a byte order mark, as in files that were concatenated.
fn repeats_header(row: &CsvRow, header: &CsvRow) -> bool {
    let without_marks = row.cells.iter().map(|cell| cell.trim_start_matches('\u{feff}'));
    row.fault.is_none() && (row.cells == header.cells || without_marks.eq(&header.cells))
}

fn to_record(row: CsvRow, names: &[String]) -> RawRecord {
    let width = row.cells.len();
    let fields = if let Some(fault) = row.fault {
        Err(fault)
    } else if width != names.len() {
        let hint = if width > names.len() { ". Is a cell missing its quotes?" } else { "" };
        Err(format!("the row has {width} fields, but the header has {}{hint}", names.len()))
    } else {
        Ok(names.iter().cloned().zip(row.cells.into_iter().map(Into::into)).collect())
    };
    RawRecord { line: row.line, fields }
}

/// Returns the row and delimiter with which the sink finds the most columns to use. If it finds none, the likeliest row
/// is returned all the same, so that the error can list its names.
fn sniff(head: &[u8], sink: &dyn Sink) -> Option<Header> {
    let mut candidates = Vec::new();
    for delimiter in DELIMITERS {
        let mut text = LineReader::new(head);
        let dialect = Dialect { delimiter, padded: true };
        let rows: Vec<_> =
            std::iter::from_fn(|| next_row(&mut text, dialect).ok()?).take(ROWS_SNIFFED).collect();
        for (index, row) in rows.iter().enumerate() {
            if row.fault.is_none() && row.cells.len() <= MAX_COLUMNS {
                let dialect = Dialect { delimiter, padded: is_padded(head, row, delimiter) };
                candidates
                    .push((score(&rows, index, sink), Header { dialect, index, names: row.cells.clone() }));
            }
        }
    }
    // `max_by_key` keeps the last of equal scores, and the first delimiter should win a tie.
    candidates.into_iter().rev().max_by_key(|(score, _)| *score).map(|(_, header)| header)
}

fn score(rows: &[CsvRow], index: usize, sink: &dyn Sink) -> HeaderScore {
    let row = &rows[index];
    let width = row.cells.len();
    let is_widest_so_far = rows[..index].iter().all(|above| above.filled_cells() < row.filled_cells());
    let used = sink.uses(&row.cells).len();
    // One known word, such as `text`, may well be a cell of data.
    let known_columns = if used > 1 || is_widest_so_far { used } else { 0 };
    let rows_of_same_width = if known_columns == 0 && row.filled_cells() > 1 && is_widest_so_far {
        rows[index..].iter().filter(|below| below.cells.len() == width).count()
    } else {
        0
    };
    HeaderScore { known_columns, rows_of_same_width, earliness: Reverse(index), width }
}

/// Returns whether a space follows every delimiter, in the header and in the row below it.
fn is_padded(head: &[u8], header: &CsvRow, delimiter: u8) -> bool {
    let mut text = LineReader::new(head);
    while text.line < header.line && matches!(text.next(), Ok(Some(_))) {}
    let mut next_row_is_padded = || {
        let Ok(Some(row)) = next_row(&mut text, Dialect { delimiter, padded: false }) else { return false };
        let padded_cells = row.cells.iter().skip(1).filter(|cell| cell.starts_with(' ')).count();
        row.cells.len() > 1 && padded_cells + 1 >= header.cells.len()
    };
    (0..2).all(|_| next_row_is_padded())
}

//! Reads CSV as people save it. The delimiter and the header row are sniffed, and every cell is text.
//!
//! csv_rows.rs finds each row's line and any fault, and polars parses the sound rows a batch at a time (csv_cells.rs).

use std::cmp::Reverse;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use super::csv_cells::cells_of;
use super::csv_rows::{CsvRow, CsvRows, Dialect};
use super::encoding::NOT_UTF8;
use super::lines::Newlines;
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
    let header = sniff(head, sink).reading(name)?;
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
    let mut rows = rows_of(source, dialect).skip(index).peekable();
    let Some(header) = rows.next().transpose().reading(name)? else { return Ok(()) };
    if index > 0 {
        sink.assume(&format!("has its header on line {}; what is above is left out", header.line));
    }
    let used = sink.uses(&names);
    if let Some(twice) = used.iter().find(|used| names.iter().filter(|name| name == used).count() > 1) {
        bad_input!("{} has two columns named `{twice}`", name.display());
    }

    loop {
        let mut batch: Vec<CsvRow> = Vec::new();
        let mut bytes = 0;
        let mut runaway = None;
        while batch.len() < MAX_BATCH_RECORDS
            && bytes < MAX_BATCH_BYTES
            && let Some(row) = rows.next().transpose().reading(name)?
        {
            if row.may_hide_rows {
                runaway = Some(row);
                break;
            }
            bytes += row.size();
            batch.push(row);
        }
        let records = to_records(batch, &names, dialect).reading(name)?;
        sink.take(RawBatch { columns: names.clone(), records, has_lines: true, ..RawBatch::default() })?;
        // There is no telling how many rows a quote has swallowed, or where the next one begins. The rows before it have
        // gone to the sink first, so that the earliest error is the one reported.
        if let Some(CsvRow { line, fault: Some(fault), .. }) = runaway {
            bad_input!(
                "{}, line {line}: {fault}. It runs over several lines, so it cannot be skipped",
                name.display()
            );
        }
        if sink.is_full() || rows.peek().is_none() {
            return Ok(());
        }
    }
}

fn rows_of(text: impl Read, dialect: Dialect) -> impl Iterator<Item = io::Result<CsvRow>> {
    CsvRows::new(BufReader::with_capacity(1 << 16, Newlines::new(text)), dialect)
}

/// Returns whether a text that begins with `head` has a header that the sink understands.
pub(super) fn has_known_header(head: &[u8], sink: &dyn Sink) -> bool {
    // One known word on a later line may well be a heading in prose.
    sniff(head, sink)
        .ok()
        .flatten()
        .is_some_and(|header| sink.uses(&header.names).len() > usize::from(header.index > 0))
}

/// Leaves out any row that is the header again, perhaps behind a byte order mark, as in files that were concatenated.
fn to_records(mut rows: Vec<CsvRow>, names: &[String], dialect: Dialect) -> io::Result<Vec<RawRecord>> {
    for row in rows.iter_mut().filter(|row| row.fields != names.len()) {
        let hint = if row.fields > names.len() { ". Is a cell missing its quotes?" } else { "" };
        row.fault.get_or_insert(format!(
            "the row has {} fields, but the header has {}{hint}",
            row.fields,
            names.len()
        ));
    }
    let sound: Vec<_> = rows.iter().filter(|row| row.fault.is_none()).collect();
    let mut parsed = cells_of(&sound, dialect.delimiter)?.into_iter();
    let mut records = Vec::new();
    for CsvRow { line, fault, .. } in rows {
        let fields = match fault {
            Some(fault) => Err(fault),
            None => {
                let cells = parsed.next().unwrap_or_default();
                if cells == names || cells.iter().map(|cell| cell.trim_start_matches('\u{feff}')).eq(names) {
                    continue;
                }
                Ok(names.iter().cloned().zip(cells.into_iter().map(Into::into)).collect())
            }
        };
        records.push(RawRecord { line, fields });
    }
    Ok(records)
}

/// Returns the row and delimiter with which the sink finds the most columns to use. If it finds none, the likeliest row
/// is returned all the same, so that the error can list its names.
fn sniff(head: &[u8], sink: &dyn Sink) -> io::Result<Option<Header>> {
    let mut candidates = Vec::new();
    for delimiter in DELIMITERS {
        let first_rows = |padded| {
            rows_of(head, Dialect { delimiter, padded })
                .take(ROWS_SNIFFED + 1)
                .collect::<io::Result<Vec<_>>>()
        };
        let (mut rows, as_written) = (first_rows(true)?, first_rows(false)?);
        rows.truncate(ROWS_SNIFFED);
        let (indices, sound): (Vec<_>, Vec<_>) = rows
            .iter()
            .enumerate()
            .filter(|(_, row)| row.fault.is_none() && row.fields <= MAX_COLUMNS)
            .unzip();
        for (index, names) in indices.into_iter().zip(cells_of(&sound, delimiter)?) {
            let dialect = Dialect { delimiter, padded: is_padded(&as_written, &rows[index]) };
            candidates.push((score(&rows, index, &names, sink), Header { dialect, index, names }));
        }
    }
    // `max_by_key` keeps the last of equal scores, and the first delimiter should win a tie.
    Ok(candidates.into_iter().rev().max_by_key(|(score, _)| *score).map(|(_, header)| header))
}

fn score(rows: &[CsvRow], index: usize, names: &[String], sink: &dyn Sink) -> HeaderScore {
    let row = &rows[index];
    let width = row.fields;
    let is_widest_so_far = rows[..index].iter().all(|above| above.filled_fields < row.filled_fields);
    let used = sink.uses(names).len();
    // One known word, such as `text`, may well be a cell of data.
    let known_columns = if used > 1 || is_widest_so_far { used } else { 0 };
    let rows_of_same_width = if known_columns == 0 && row.filled_fields > 1 && is_widest_so_far {
        rows[index..].iter().filter(|below| below.fields == width).count()
    } else {
        0
    };
    HeaderScore { known_columns, rows_of_same_width, earliness: Reverse(index), width }
}

/// Returns whether a space follows every delimiter, in the header and in the row below it.
fn is_padded(as_written: &[CsvRow], header: &CsvRow) -> bool {
    let from_header = as_written.iter().skip_while(|row| row.line < header.line);
    from_header.take(2).filter(|row| row.fields > 1 && row.padded_fields + 1 >= header.fields).count() == 2
}

//! CSV as it is saved: the delimiter and the header are found, and every cell is text.

use std::cmp::Reverse;
use std::io::{BufRead, Cursor};
use std::path::Path;
use std::sync::Arc;

use polars_core::prelude::{DataType, PolarsResult, Schema};
use polars_io::SerReader;
use polars_io::prelude::CsvReadOptions;

use super::csv_frame::{Dialect, Frame, next_frame};
use super::{BYTES_IN_A_BATCH, Batch, RECORDS_IN_A_BATCH, RawRecord, Sink, Text};
use crate::error::{AtPath, Result, bad_input};

const DELIMITERS: [u8; 4] = *b",\t;|";
/// Titles and notes may fill this many rows above the header.
const ROWS_SNIFFED: usize = 30;
const MOST_COLUMNS: usize = 4096;

struct Header {
    dialect: Dialect,
    /// The number of records above it.
    index: usize,
    names: Vec<String>,
}

pub(super) fn read(name: &Path, mut source: impl BufRead, sink: &mut dyn Sink) -> Result<()> {
    let Some(Header { dialect, index, names }) = sniff(source.fill_buf().reading(name)?, sink) else {
        bad_input!("{} has no header row that can be read", name.display());
    };
    let mut text = Text::new(source);
    let mut frames = std::iter::from_fn(|| next_frame(&mut text, dialect).transpose()).skip(index);
    let Some(header) = frames.next().transpose().reading(name)? else { return Ok(()) };
    if index > 0 {
        sink.assume(&format!("has its header on line {}; what is above is left out", header.line));
    }
    let used = sink.uses(&names);
    if let Some(twice) = used.iter().find(|used| names.iter().filter(|name| name == used).count() > 1) {
        bad_input!("{} has two columns named `{twice}`", name.display());
    }
    let mut frames = frames.peekable();
    loop {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < RECORDS_IN_A_BATCH
            && bytes < BYTES_IN_A_BATCH
            && let Some(mut frame) = frames.next().transpose().reading(name)?
        {
            if let Some(fault) = frame.fault.as_ref().filter(|_| frame.may_hide_rows) {
                // There is no telling how many rows the quote has swallowed, or where the next one begins.
                let records = records(batch, &names).reading(name)?;
                sink.take(Batch { columns: names.clone(), records, has_lines: true })?;
                bad_input!(
                    "{}, line {}: {fault}. It runs over several lines, so it cannot be skipped",
                    name.display(),
                    frame.line
                );
            }
            if frame.fault.is_none() && frame.fields != names.len() {
                let hint = if frame.fields > names.len() { ". Is a cell missing its quotes?" } else { "" };
                frame.fault = Some(format!(
                    "the row has {} fields, but the header has {}{hint}",
                    frame.fields,
                    names.len()
                ));
            }
            bytes += frame.bytes.len();
            // Files that were joined repeat their header, perhaps behind a byte order mark.
            if frame.bytes != header.bytes
                && String::from_utf8_lossy(&frame.bytes).replacen('\u{feff}', "", 1).as_bytes()
                    != header.bytes
            {
                batch.push(frame);
            }
        }
        let records = records(batch, &names).reading(name)?;
        sink.take(Batch { columns: names.clone(), records, has_lines: true })?;
        if frames.peek().is_none() {
            return Ok(());
        }
    }
}

fn records(frames: Vec<Frame>, names: &[String]) -> PolarsResult<Vec<RawRecord>> {
    let sound: Vec<_> = frames.iter().filter(|frame| frame.fault.is_none()).collect();
    let mut rows = cells(&sound, names.len())?.into_iter();
    let record = |frame: Frame| {
        let mut fields =
            || names.iter().cloned().zip(rows.next().into_iter().flatten().map(Into::into)).collect();
        RawRecord { line: frame.line, fields: frame.fault.map_or_else(|| Ok(fields()), Err) }
    };
    Ok(frames.into_iter().map(record).collect())
}

/// Each frame's cells.
fn cells(frames: &[&Frame], columns: usize) -> PolarsResult<Vec<Vec<String>>> {
    let mut rows = vec![Vec::with_capacity(columns); frames.len()];
    if frames.is_empty() {
        return Ok(rows);
    }
    let schema: Schema = (0..columns).map(|index| (index.to_string().into(), DataType::String)).collect();
    let bytes: Vec<u8> = frames.iter().flat_map(|frame| &frame.bytes).copied().collect();
    let options = CsvReadOptions::default().with_has_header(false).with_schema(Some(Arc::new(schema)));
    let table = options.into_reader_with_file_handle(Cursor::new(bytes)).finish()?;
    polars_core::prelude::polars_ensure!(table.height() == frames.len(), ComputeError: "its rows cannot be told apart");
    for column in table.columns() {
        for (row, cell) in rows.iter_mut().zip(column.str()?.iter()) {
            row.push(cell.unwrap_or_default().to_owned());
        }
    }
    Ok(rows)
}

/// The header is the row in which the sink finds most columns to use. If it finds none, the likeliest row is
/// returned all the same, so that the error can list its names.
fn sniff(head: &[u8], sink: &dyn Sink) -> Option<Header> {
    let mut candidates = Vec::new();
    for delimiter in DELIMITERS {
        let mut text = Text::new(head);
        let dialect = Dialect { delimiter, padded: true };
        let frames: Vec<_> =
            std::iter::from_fn(|| next_frame(&mut text, dialect).ok()?).take(ROWS_SNIFFED).collect();
        for (index, frame) in frames
            .iter()
            .enumerate()
            .filter(|(_, frame)| frame.fault.is_none() && frame.fields <= MOST_COLUMNS)
        {
            let names = cells(&[frame], frame.fields).ok()?.concat();
            let is_widest_so_far = frames[..index].iter().all(|above| above.filled < frame.filled);
            // One known word, such as `text`, may well be a cell of data.
            let used =
                Some(sink.uses(&names).len()).filter(|&used| used > 1 || is_widest_so_far).unwrap_or(0);
            let rows_like_it = frames[index..].iter().filter(|below| below.fields == frame.fields).count();
            let regularity = if used == 0 && frame.filled > 1 && is_widest_so_far { rows_like_it } else { 0 };
            let dialect = Dialect { delimiter, padded: is_padded(head, frame, delimiter) };
            candidates
                .push(((used, regularity, Reverse(index), frame.fields), Header { dialect, index, names }));
        }
    }
    candidates.into_iter().rev().max_by_key(|(merit, _)| *merit).map(|(_, header)| header)
}

/// Whether a space follows every delimiter, in the header and in the row below it.
fn is_padded(head: &[u8], header: &Frame, delimiter: u8) -> bool {
    let mut text = Text::new(head);
    while text.line < header.line && matches!(text.next(), Ok(Some(_))) {}
    let mut has_spaces = || {
        let frame = next_frame(&mut text, Dialect { delimiter, padded: false }).ok().flatten();
        frame.is_some_and(|frame| {
            frame.fields > 1
                && frame.bytes.windows(4).filter(|bytes| bytes == b"\",\" ").count() + 1 >= header.fields
        })
    };
    (0..2).all(|_| has_spaces())
}

//! Reads a file of any supported format as a stream of records.
//!
//! locate.rs finds the files of a source. `read` decompresses one (file.rs), decodes its text (encoding.rs), and picks the reader: csv.rs,
//! json.rs, prose.rs, or table.rs for Parquet and Arrow. Each sends batches of `RawRecord`s to a `Sink` (record.rs).

mod arrow_json;
mod arrow_size;
mod csv;
mod csv_cells;
mod csv_rows;
mod encoding;
mod file;
mod json;
mod lines;
mod locate;
mod prose;
mod record;
mod table;

use std::io::{BufRead, Read};
use std::path::Path;

pub(super) use encoding::TextEncoding;
pub(super) use file::DataFile;
pub(crate) use file::TEMPORARY_ROWS;
use file::open;
pub(crate) use locate::SplitChoice;
pub(super) use locate::locate;
pub(super) use record::{Fields, RawBatch, RawRecord, Sink, add_new_columns};

use crate::error::{AtPath, Result, bad_input};
use crate::storage::refuse_lfs_pointer;

/// Sends the file's records to `sink`. The content decides the format where it can, and the file's name where it
/// cannot.
pub(super) fn read(file: &DataFile, encoding: TextEncoding, sink: &mut dyn Sink) -> Result<()> {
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
        [0xfd, b'7', b'z', b'X', b'Z', ..] | [b'B', b'Z', b'h', b'1'..=b'9', ..] => {
            bad_input!("{} is compressed, and only gzip and Zstandard are read: unpack it first", file.name)
        }
        _ => {}
    }

    let mut text = encoding::as_utf8(file, &start, encoding)?;
    let head = text.fill_buf().reading(name)?;
    let opening: Vec<_> = head.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(2).collect();
    let lower = file.name.to_lowercase();
    match lower.rsplit('.').find(|extension| !["gz", "zst", "zstd"].contains(extension)) {
        Some("parquet" | "arrow" | "feather") => {
            bad_input!("{} does not begin as its format must", file.name)
        }
        Some("json" | "jsonl" | "ndjson") => json::read(name, text, sink),
        Some("csv" | "tsv") => csv::read(name, text, sink),
        // A text file may hold JSON or CSV, and prose too may begin with a bracket.
        Some("txt" | "text" | "md")
            if opening != b"[{" && opening != b"{\"" && !csv::has_known_header(head, sink) =>
        {
            prose::read(name, text, sink)
        }
        _ if matches!(opening.first(), Some(b'[' | b'{')) => json::read(name, text, sink),
        _ => csv::read(name, text, sink),
    }
}

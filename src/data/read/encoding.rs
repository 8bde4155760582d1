//! Opens a text file as a stream of UTF-8.

use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::file::{DataFile, open};
use super::record::Sink;
use crate::error::{AtPath, Result, bad_input};
use crate::storage::guess_encoding;

/// The first `fill_buf` returns up to this many bytes, from which a reader sniffs the file's dialect.
const LOOKAHEAD: usize = 1 << 18;

pub(super) type Utf8Reader = BufReader<io::Chain<Cursor<Vec<u8>>, Box<dyn Read>>>;

/// Returns the file's text without its byte order mark. `start` holds the file's first bytes.
///
/// Invalid bytes in a UTF-8 file are passed on, so that the reader can report the row that has them.
pub(super) fn as_utf8(file: &DataFile, start: &[u8], sink: &mut dyn Sink) -> Result<Utf8Reader> {
    let name = Path::new(&file.name);
    let encoding = match (Encoding::for_bom(start), start) {
        (Some((encoding, _)), _) => encoding,
        // UTF-16 without a byte order mark shows as Latin characters that alternate with NUL bytes.
        (None, [1..=0xff, 0, 1..=0xff, 0, ..]) => UTF_16LE,
        (None, [0, 1..=0xff, 0, 1..=0xff, ..]) => UTF_16BE,
        (None, _) => open(&file.path).map(BufReader::new).and_then(guess_encoding).reading(name)?,
    };

    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding((encoding != UTF_8).then_some(encoding)).utf8_passthru(true).strip_bom(true);
    let mut text: Box<dyn Read> = Box::new(decoder.build(open(&file.path).reading(name)?));
    let mut head = Vec::new();
    text.by_ref().take(LOOKAHEAD as u64).read_to_end(&mut head).reading(name)?;

    if head.iter().take(start.len()).any(|&byte| byte == 0) {
        bad_input!(
            "{} has NUL bytes, and is not Parquet or Arrow. If it is text, save it as UTF-8",
            file.name
        );
    } else if encoding == WINDOWS_1252 {
        sink.assume("is not UTF-8, and is read as Windows-1252");
    } else if ![UTF_8, UTF_16LE, UTF_16BE].contains(&encoding) {
        bad_input!("{} is not UTF-8, UTF-16 or Windows-1252: save it as UTF-8", file.name);
    }
    Ok(BufReader::with_capacity(LOOKAHEAD, Cursor::new(head).chain(text)))
}

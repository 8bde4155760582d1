//! Finds a text file's encoding.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs::{UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{DataFile, Sink, open};
use crate::error::{AtPath, Result, bad_input};

/// A reader may look this far ahead, to sniff a dialect.
const LOOKAHEAD: usize = 1 << 18;

pub(super) type Utf8 = BufReader<io::Chain<Cursor<Vec<u8>>, Box<dyn Read>>>;

/// The file's text without a byte order mark. Bytes that break a UTF-8 file are left in, to be blamed on their row.
pub(super) fn as_utf8(file: &DataFile, start: &[u8], sink: &mut dyn Sink) -> Result<Utf8> {
    let name = Path::new(&file.name);
    let encoding = match start {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            bad_input!("{} is UTF-32: save it as UTF-8", file.name)
        }
        [0xff, 0xfe, ..] | [1..=0xff, 0, 1..=0xff, 0, ..] => Some(UTF_16LE),
        [0xfe, 0xff, ..] | [0, 1..=0xff, 0, 1..=0xff, ..] => Some(UTF_16BE),
        [0xef, 0xbb, 0xbf, ..] => None,
        _ if start.contains(&0) => {
            bad_input!("{} has NUL bytes, so it is not text, and it is not Parquet or Arrow", file.name)
        }
        _ => match open(&file.path).and_then(census).reading(name)? {
            Census { stray, in_sequences, .. } if stray <= in_sequences => None,
            // Western text has accents here and there. Other scripts have whole words of such bytes.
            Census { stray, in_long_runs, unassigned, .. } if 2 * in_long_runs > stray || unassigned > 0 => {
                bad_input!("{} is not UTF-8, UTF-16 or Windows-1252: save it as UTF-8", file.name)
            }
            _ => {
                sink.assume("is not UTF-8, and is read as Windows-1252");
                Some(WINDOWS_1252)
            }
        },
    };
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.encoding(encoding).utf8_passthru(true).strip_bom(true);
    let mut text: Box<dyn Read> = Box::new(builder.build(open(&file.path).reading(name)?));
    let mut head = Vec::new();
    text.by_ref().take(LOOKAHEAD as u64).read_to_end(&mut head).reading(name)?;
    Ok(BufReader::with_capacity(LOOKAHEAD, Cursor::new(head).chain(text)))
}

/// Counts of the bytes beyond ASCII.
#[derive(Default)]
struct Census {
    /// In valid UTF-8.
    in_sequences: u64,
    stray: u64,
    /// Stray, and the third or later in a row.
    in_long_runs: u64,
    /// Stray, and no character in Windows-1252.
    unassigned: u64,
}

fn census(bytes: impl Read) -> io::Result<Census> {
    let (mut bytes, mut census, mut part) = (BufReader::new(bytes), Census::default(), Vec::new());
    loop {
        part.clear();
        // Parts end at a line, so that no sequence is split.
        bytes.by_ref().take(1 << 20).read_to_end(&mut part)?;
        bytes.by_ref().take(1 << 24).read_until(b'\n', &mut part)?;
        if part.is_empty() {
            return Ok(census);
        }
        let mut run = 0;
        for chunk in part.utf8_chunks() {
            let beyond_ascii = chunk.valid().bytes().filter(|byte| !byte.is_ascii()).count();
            census.in_sequences += beyond_ascii as u64;
            if beyond_ascii < chunk.valid().len() {
                run = 0;
            }
            for byte in chunk.invalid() {
                run += 1;
                census.stray += 1;
                census.in_long_runs += if run == 3 { 3 } else { u64::from(run > 3) };
                census.unassigned += u64::from([0x81, 0x8d, 0x8f, 0x90, 0x9d].contains(byte));
            }
        }
    }
}

//! Opens a text file as a stream of UTF-8.

use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::file::{DataFile, open};
use crate::error::{AtPath, Result, bad_input};
use crate::hub::Pins;
use crate::old_runs::{OldRule, guess_encoding};
use crate::recipe::DataSettings;

/// The fault of a row with invalid bytes. They could be text in any of many encodings, so only the user can tell which.
pub(super) const NOT_UTF8: &str = "the row has bytes that are not UTF-8. If the file has another encoding, name it in \
    data.encoding, as in data.encoding = \"windows-1252\"";

/// The first `fill_buf` returns up to this many bytes, from which a reader sniffs the file's dialect.
const LOOKAHEAD: usize = 1 << 18;

pub(super) type Utf8Reader = BufReader<io::Chain<Cursor<Vec<u8>>, Box<dyn Read>>>;

/// The encoding of files that have no byte order mark.
#[derive(Clone, Copy)]
pub(in crate::data) enum TextEncoding {
    Named(&'static Encoding),
    /// Each file has the encoding that version 0.1 took it to have, since the run began under that version.
    Guessed,
}

impl TextEncoding {
    pub fn of(settings: &DataSettings, pins: &Pins) -> Self {
        if pins.keeps(OldRule::GuessedEncoding) {
            return Self::Guessed;
        }
        Self::Named(Encoding::for_label(settings.encoding.as_bytes()).unwrap_or(UTF_8))
    }

    /// Returns the name of an encoding that the user has chosen in place of UTF-8.
    pub fn unusual_name(self) -> Option<&'static str> {
        match self {
            Self::Named(encoding) if encoding != UTF_8 => Some(encoding.name()),
            _ => None,
        }
    }
}

/// Returns the file's text without its byte order mark. `start` holds the file's first bytes.
///
/// Invalid bytes in a UTF-8 file are passed on, so that the reader can report the row that has them.
pub(super) fn as_utf8(file: &DataFile, start: &[u8], unmarked: TextEncoding) -> Result<Utf8Reader> {
    let name = Path::new(&file.name);
    let encoding = match (Encoding::for_bom(start), unmarked) {
        (Some((encoding, _)), _) | (None, TextEncoding::Named(encoding)) => encoding,
        (None, TextEncoding::Guessed) => {
            open(&file.path).and_then(|bytes| guess_encoding(bytes, start)).reading(name)?
        }
    };

    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding((encoding != UTF_8).then_some(encoding)).utf8_passthru(true).strip_bom(true);
    let mut text: Box<dyn Read> = Box::new(decoder.build(open(&file.path).reading(name)?));
    let mut head = Vec::new();
    text.by_ref().take(LOOKAHEAD as u64).read_to_end(&mut head).reading(name)?;

    if head.iter().take(start.len()).any(|&byte| byte == 0) {
        bad_input!(
            "{} has NUL bytes at its start, and is not Parquet or Arrow. If it is text, save it as UTF-8, or for \
             UTF-16 set data.encoding to \"utf-16le\" or \"utf-16be\"",
            file.name
        );
    }
    Ok(BufReader::with_capacity(LOOKAHEAD, Cursor::new(head).chain(text)))
}

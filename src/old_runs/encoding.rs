//! Finds the encoding in which version 0.1 read a data file. A stored run has no record of it, and must get the same text.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// `start` holds the first bytes of a file that has no byte order mark.
pub(crate) fn guess_encoding(file: impl Read, start: &[u8]) -> io::Result<&'static Encoding> {
    match start {
        [1..=0xff, 0, 1..=0xff, 0, ..] => return Ok(UTF_16LE),
        [0, 1..=0xff, 0, 1..=0xff, ..] => return Ok(UTF_16BE),
        _ => {}
    }
    let (mut valid, mut invalid) = (0, 0);
    for line in BufReader::new(file).split(b'\n') {
        for chunk in line?.utf8_chunks() {
            valid += chunk.valid().bytes().filter(|byte| !byte.is_ascii()).count();
            invalid += chunk.invalid().len();
        }
    }
    Ok(if invalid <= valid { UTF_8 } else { WINDOWS_1252 })
}

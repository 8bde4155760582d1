//! Guesses the encoding of text that has no byte order mark.

use std::io::{self, BufRead, Read};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};

/// A longer line is scanned in pieces, which bounds the memory in use.
const MAX_LINE_BYTES: u64 = 16 << 20;
/// The detector is slow, so it sees at most this many bytes.
const MAX_SAMPLE_BYTES: usize = 64 << 10;

/// Returns UTF-8 if at least half of the non-ASCII bytes are valid UTF-8, and otherwise a legacy code page.
///
/// chardetng rules UTF-8 out at the first invalid byte, so on its own it would garble a whole file for the sake of
/// one damaged line.
pub(crate) fn guess_encoding(mut source: impl BufRead) -> io::Result<&'static Encoding> {
    let mut valid = 0;
    let mut invalid = 0;
    let mut sample = Vec::new();
    let mut line = Vec::new();
    loop {
        // Whole lines of ASCII say nothing, and are skipped a buffer at a time.
        let buffer = source.fill_buf()?;
        if buffer.is_ascii() {
            let lines = buffer.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            source.consume(lines);
        }
        if source.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let invalid_before = invalid;
        for chunk in line.utf8_chunks() {
            valid += chunk.valid().bytes().filter(|byte| !byte.is_ascii()).count();
            invalid += chunk.invalid().len();
        }
        if invalid > invalid_before {
            sample.extend(line.iter().take(MAX_SAMPLE_BYTES - sample.len()));
        }
        line.clear();
    }
    Ok(if invalid <= valid { UTF_8 } else { guess_code_page(&sample) })
}

fn guess_code_page(sample: &[u8]) -> &'static Encoding {
    // chardetng takes a lone micro sign for Big5, and a run of curly quotes for Cyrillic. So it is asked only about
    // text that may have a word in another script: three non-ASCII bytes in a row, not all of them below 0xa0, where
    // Windows-1252 has its punctuation.
    let may_be_word =
        |run: &[u8]| run.iter().all(|&byte| byte >= 0x80) && run.iter().any(|&byte| byte >= 0xa0);
    if !sample.windows(3).any(may_be_word) {
        return WINDOWS_1252;
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(sample, false);
    // A Western top-level domain makes the detector prefer Windows-1252 to the other Latin code pages.
    detector.guess(Some(b"fr"), Utf8Detection::Deny)
}

//! Reads text a byte at a time, and keeps count of its lines.

use std::io::{self, BufRead};

/// UTF-8 text, read a byte at a time with its line number.
pub(super) struct LineReader<R> {
    source: R,
    pub line: u64,
}

impl<R: BufRead> LineReader<R> {
    pub fn new(source: R) -> Self {
        Self { source, line: 1 }
    }

    pub fn peek(&mut self) -> io::Result<Option<u8>> {
        Ok(self.source.fill_buf()?.first().copied())
    }

    /// Any line end comes as one `\n`.
    pub fn next(&mut self) -> io::Result<Option<u8>> {
        let Some(byte) = self.peek()? else { return Ok(None) };
        self.source.consume(1);
        if byte == b'\r' && self.peek()? == Some(b'\n') {
            self.source.consume(1);
        }
        let ends_line = matches!(byte, b'\r' | b'\n');
        self.line += u64::from(ends_line);
        Ok(Some(if ends_line { b'\n' } else { byte }))
    }
}

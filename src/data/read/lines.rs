//! Reads text a byte at a time, and keeps count of its lines.

use std::io::{self, BufRead};

/// A reader of single bytes that knows which line it is on.
pub(super) struct LineReader<R> {
    source: R,
    /// The line of the next byte, from 1.
    pub line: u64,
}

impl<R: BufRead> LineReader<R> {
    pub fn new(source: R) -> Self {
        Self { source, line: 1 }
    }

    pub fn peek(&mut self) -> io::Result<Option<u8>> {
        Ok(self.source.fill_buf()?.first().copied())
    }

    /// Returns the next byte. Every kind of line end is returned as one newline.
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

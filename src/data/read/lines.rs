//! Reads text with any kind of line end as if each were `\n`.

use std::io::{self, BufRead, Read};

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

    pub fn next(&mut self) -> io::Result<Option<u8>> {
        let Some(byte) = self.peek()? else { return Ok(None) };
        self.source.consume(1);
        self.line += u64::from(byte == b'\n');
        Ok(Some(byte))
    }
}

/// A reader that turns `\r\n` and `\r` into `\n`.
pub(super) struct Newlines<R> {
    source: R,
    is_after_return: bool,
}

impl<R> Newlines<R> {
    pub fn new(source: R) -> Self {
        Self { source, is_after_return: false }
    }
}

impl<R: Read> Read for Newlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.source.read(buffer)?;
            if !self.is_after_return && !buffer[..read].contains(&b'\r') {
                return Ok(read);
            }
            let mut kept = 0;
            for index in 0..read {
                let byte = buffer[index];
                if !(std::mem::replace(&mut self.is_after_return, byte == b'\r') && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}

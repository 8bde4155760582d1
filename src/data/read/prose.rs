//! Reads a file of running text, for continued pre-training.

use std::io::Read;
use std::path::Path;

use super::encoding::NOT_UTF8;
use super::record::{Fields, MAX_BATCH_BYTES, RawBatch, RawRecord, Sink};
use crate::error::{AtPath, Result};
use crate::storage::with_newlines;

/// A text is tokenised in blocks of at most this size, each as a document of its own.
const BLOCK_BYTES: usize = 1 << 20;
const COLUMN: &str = "text";

pub(super) fn read(name: &Path, mut source: impl Read, sink: &mut dyn Sink) -> Result<()> {
    let mut records = Vec::new();
    let mut pending = Vec::new();
    let mut line = 1;
    loop {
        source.by_ref().take((BLOCK_BYTES - pending.len()) as u64).read_to_end(&mut pending).reading(name)?;
        let is_last = pending.len() < BLOCK_BYTES;
        let rest = pending.split_off(if is_last { pending.len() } else { end_of_block(&pending) });
        let block = std::mem::replace(&mut pending, rest);
        if !block.trim_ascii().is_empty() {
            records.push(to_record(&block, line));
        }
        line += count_lines(&block);

        if is_last || records.len() * BLOCK_BYTES >= MAX_BATCH_BYTES {
            let records = std::mem::take(&mut records);
            sink.take(RawBatch { columns: vec![COLUMN.into()], records, has_lines: true, is_prose: true })?;
        }
        if is_last || sink.is_full() {
            return Ok(());
        }
    }
}

/// Returns the length of the longest start of `bytes` that ends a line, or else a word, or else a character.
fn end_of_block(bytes: &[u8]) -> usize {
    let after_last = |mark: u8| bytes.iter().rposition(|&byte| byte == mark).map(|index| index + 1);
    let last_character = || bytes.iter().rposition(|byte| byte & 0xc0 != 0x80).filter(|&start| start > 0);
    after_last(b'\n').or(after_last(b' ')).or_else(last_character).unwrap_or(bytes.len())
}

fn to_record(block: &[u8], line: u64) -> RawRecord {
    match std::str::from_utf8(block) {
        Ok(text) => {
            RawRecord { line, fields: Ok(Fields::from_iter([(COLUMN.into(), with_newlines(text).into())])) }
        }
        Err(error) => RawRecord {
            line: line + count_lines(&block[..error.valid_up_to()]),
            fields: Err(NOT_UTF8.into()),
        },
    }
}

fn count_lines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}

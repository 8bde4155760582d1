//! Finds where each CSV record begins and ends, and checks it.
//!
//! polars reports no line numbers, pads short rows, and loses count at a stray quote. So it is handed only
//! records that were framed here, with every field quoted.

use std::io::{self, BufRead};

use super::{LONGEST_RECORD, Text, too_long};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Dialect {
    pub delimiter: u8,
    /// Spaces after a delimiter are for looks, as in `a, b, c`.
    pub padded: bool,
}

pub(super) struct Frame {
    pub line: u64,
    /// Its fault lies in its quoting or length and it spans lines, so it may have swallowed other rows.
    pub may_hide_rows: bool,
    /// Comma-separated, quoted fields and a newline.
    pub bytes: Vec<u8>,
    pub fields: usize,
    /// The fields that hold more than white space.
    pub filled: usize,
    pub fault: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    FieldStart,
    Bare,
    Quoted,
    /// After a quote within a quoted field, which either ends it or is the first of two.
    AfterQuote,
    Closed,
}

/// The next record that is not blank.
pub(super) fn next_frame(text: &mut Text<impl BufRead>, dialect: Dialect) -> io::Result<Option<Frame>> {
    while text.peek()?.is_some() {
        let frame = frame(text, dialect)?;
        if frame.filled > 0 || frame.fault.is_some() {
            return Ok(Some(frame));
        }
    }
    Ok(None)
}

fn frame(text: &mut Text<impl BufRead>, dialect: Dialect) -> io::Result<Frame> {
    let mut frame =
        Frame { line: text.line, may_hide_rows: false, bytes: vec![b'"'], fields: 0, filled: 0, fault: None };
    let (mut state, mut filled, mut spans_lines) = (State::FieldStart, false, false);
    loop {
        let byte = text.next()?;
        if frame.bytes.len() > LONGEST_RECORD {
            frame.fault = Some(too_long());
            frame.bytes.clear();
        }
        let ends_record = matches!(byte, None | Some(b'\n'));
        if state == State::Quoted && byte.is_none() {
            frame.fault = Some("the file ends inside a quote that opens in this row".into());
            break;
        }
        if state != State::Quoted && (ends_record || byte == Some(dialect.delimiter)) {
            frame.fields += 1;
            frame.filled += usize::from(std::mem::take(&mut filled));
            frame.bytes.extend(if ends_record { b"\"\n".as_slice() } else { b"\",\"" });
            if ends_record {
                break;
            }
            state = State::FieldStart;
            continue;
        }
        let byte = byte.unwrap_or_default();
        let is_content;
        (state, is_content) = match (state, byte) {
            (State::FieldStart, b'"') => (State::Quoted, false),
            (State::FieldStart, b' ') if dialect.padded && frame.fields > 0 => (State::FieldStart, false),
            (State::FieldStart | State::Bare, _) => (State::Bare, true),
            (State::Quoted, b'"') => (State::AfterQuote, false),
            (State::Quoted, _) | (State::AfterQuote, b'"') => (State::Quoted, true),
            (State::AfterQuote | State::Closed, b' ') => (State::Closed, false),
            (State::AfterQuote | State::Closed, _) => {
                let fault =
                    "text follows a closing quote. Quote the whole cell, and double each quote inside it";
                frame.fault.get_or_insert_with(|| fault.into());
                (State::Bare, true)
            }
        };
        if is_content {
            spans_lines |= text.line > frame.line && byte != b'\n';
            filled |= !byte.is_ascii_whitespace();
            frame.bytes.push(byte);
            if byte == b'"' {
                frame.bytes.push(byte);
            }
        }
    }
    frame.may_hide_rows = spans_lines && frame.fault.is_some();
    if frame.fault.is_none() && (std::str::from_utf8(&frame.bytes).is_err() || frame.bytes.contains(&0)) {
        frame.fault = Some("the row has bytes that are not UTF-8 text, unlike the rest of the file".into());
    }
    Ok(frame)
}

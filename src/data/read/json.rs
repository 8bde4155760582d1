//! JSON Lines, and JSON arrays or sequences of objects, a record at a time.

use std::io::{self, BufRead};
use std::path::Path;

use serde_json::Value;

use super::lines::LineReader;
use super::record::{
    Fields, MAX_BATCH_BYTES, MAX_BATCH_RECORDS, MAX_RECORD_BYTES, RawBatch, RawRecord, Sink, too_long,
};
use crate::data::python_repr::parse_repr;
use crate::error::{AtPath, Result, bad_input};

/// Keys under which a file may wrap its list of records.
const WRAPPERS: [&str; 6] = ["data", "train", "rows", "records", "examples", "items"];

/// A record's first line and its text, or why it has none.
type JsonText = (u64, Result<Vec<u8>, String>);

pub(super) fn read(name: &Path, mut source: impl BufRead, sink: &mut dyn Sink) -> Result<()> {
    let head = source.fill_buf().reading(name)?;
    let compact: Vec<u8> = head.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(32).collect();
    let lines: Vec<_> = head
        .split(|byte| b"\r\n".contains(byte))
        .filter(|line| !line.trim_ascii().is_empty())
        .take(3)
        .collect();
    let is_record = |line: &&[u8]| line.starts_with(b"{") && parse(line).is_ok();
    let has_wrapper_key =
        WRAPPERS.iter().any(|key| compact.starts_with(format!("{{\"{key}\":[{{").as_bytes()));
    let wrapped = has_wrapper_key && !(lines.len() > 1 && is_record(&lines[0]));
    let closing: &[u8] = if wrapped {
        b"]}"
    } else if compact.starts_with(b"[") {
        b"]"
    } else {
        b""
    };
    // Going by lines lets a broken one be skipped. Objects that span lines must go by their brackets.
    let by_lines = closing.is_empty() && lines.iter().any(is_record);

    let mut text = LineReader::new(source);
    while !closing.is_empty() && text.next().reading(name)?.is_some_and(|byte| byte != b'[') {}
    let (mut batch, mut bytes) = (RawBatch::default(), 0);
    loop {
        let framed = if by_lines { next_line(&mut text) } else { next_object(&mut text) }.reading(name)?;
        let ended = framed.is_none();
        if let Some((line, json)) = framed {
            bytes += json.as_ref().map_or(0, Vec::len);
            let fields = json.and_then(|json| parse(&json));
            for key in fields.iter().flat_map(Fields::keys) {
                if !batch.columns.contains(key) {
                    batch.columns.push(key.clone());
                }
            }
            batch.records.push(RawRecord { line, fields });
        }
        if ended || batch.records.len() == MAX_BATCH_RECORDS || bytes > MAX_BATCH_BYTES {
            sink.take(RawBatch { has_lines: true, ..std::mem::take(&mut batch) })?;
            bytes = 0;
        }
        if ended {
            return expect_end(name, &mut text, closing);
        }
    }
}

fn expect_end(name: &Path, text: &mut LineReader<impl BufRead>, closing: &[u8]) -> Result<()> {
    let mut rest = Vec::new();
    while rest.len() <= closing.len()
        && let Some(byte) = text.next().reading(name)?
    {
        rest.extend(Some(byte).filter(|byte| !byte.is_ascii_whitespace()));
    }
    let (name, line) = (name.display(), text.line);
    if rest.len() < closing.len() {
        bad_input!("{name}, line {line}: the file ends before its list does. Was it cut short?");
    } else if rest != closing && !(closing == b"]}" && rest.starts_with(b"],")) {
        let found = String::from_utf8_lossy(&rest);
        bad_input!(
            "{name}, line {line}: found `{found}` where a JSON object or the end of the file should be"
        );
    }
    Ok(())
}

fn next_line(text: &mut LineReader<impl BufRead>) -> io::Result<Option<JsonText>> {
    while text.peek()?.is_some() {
        let (line, mut bytes) = (text.line, Vec::new());
        while let Some(byte) = text.next()?.filter(|&byte| byte != b'\n') {
            if bytes.len() <= MAX_RECORD_BYTES {
                bytes.push(byte);
            }
        }
        if !bytes.trim_ascii().is_empty() {
            return Ok(Some((
                line,
                if bytes.len() > MAX_RECORD_BYTES { Err(too_long()) } else { Ok(bytes) },
            )));
        }
    }
    Ok(None)
}

/// `None` at anything but an object.
fn next_object(text: &mut LineReader<impl BufRead>) -> io::Result<Option<JsonText>> {
    while text.peek()?.is_some_and(|byte| byte.is_ascii_whitespace() || byte == b',') {
        text.next()?;
    }
    if text.peek()? != Some(b'{') {
        return Ok(None);
    }
    let (line, mut bytes) = (text.line, Vec::new());
    let (mut depth, mut in_string, mut escaped) = (0_u64, false, false);
    while let Some(byte) = text.next()? {
        if bytes.len() <= MAX_RECORD_BYTES {
            bytes.push(byte);
        }
        match byte {
            _ if std::mem::take(&mut escaped) => {}
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            b'{' if !in_string => depth += 1,
            b'}' if !in_string => depth -= 1,
            _ => {}
        }
        if depth == 0 {
            break;
        }
    }
    Ok(Some((line, if bytes.len() > MAX_RECORD_BYTES { Err(too_long()) } else { Ok(bytes) })))
}

fn parse(bytes: &[u8]) -> Result<Fields, String> {
    let text = std::str::from_utf8(bytes)
        .map_err(|_| "the row has bytes that are not UTF-8, unlike the rest of the file")?;
    // Files that were joined may have a byte order mark in the middle.
    let text = text.trim_start_matches('\u{feff}');
    let value = serde_json::from_str(text).or_else(|error| {
        // Python writes these, though JSON has no such numbers.
        let from_python = text.contains("NaN") || text.contains("Infinity");
        let reason = error.to_string();
        let reason = match reason.split(" at line ").next().unwrap_or_default() {
            "recursion limit exceeded" => "it is nested deeper than the limit of 128 levels",
            other => other,
        };
        from_python
            .then(|| parse_repr(text).ok())
            .flatten()
            .ok_or(format!("the row is not valid JSON: {reason}"))
    });
    match value? {
        Value::Object(fields) => Ok(fields),
        _ => Err("the row is not a JSON object".into()),
    }
}

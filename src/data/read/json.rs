//! Reads JSON Lines, and JSON arrays or sequences of objects, one record at a time.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde_json::Value;
use serde_json::value::RawValue;

use super::encoding::NOT_UTF8;
use super::lines::{LineReader, Newlines};
use super::record::{
    Fields, MAX_BATCH_BYTES, MAX_BATCH_RECORDS, MAX_RECORD_BYTES, RawBatch, RawRecord, Sink, too_long,
};
use crate::data::python_repr::parse_repr;
use crate::error::{AtPath, Result, bad_input};

/// The keys under which a file may wrap its list of records, as in `{"data": [...]}`.
const WRAPPERS: [&str; 6] = ["data", "train", "rows", "records", "examples", "items"];

/// One record's JSON text, not yet parsed.
struct JsonText {
    /// The line on which the record begins, from 1.
    line: u64,
    /// The text, which is cut short just beyond `MAX_RECORD_BYTES`.
    bytes: Vec<u8>,
}

/// How a file's records are joined.
struct Framing {
    /// The brackets that must follow the last record, which are none unless the records are in a list.
    closing: &'static [u8],
    /// Whether each line is a record, which lets a broken one be skipped. Otherwise records are found by their braces.
    by_lines: bool,
}

/// Returns the framing that a file's first bytes suggest.
fn sniff(head: &[u8]) -> Framing {
    let compact: Vec<u8> = head.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(32).collect();
    let lines: Vec<_> = head
        .split(|byte| b"\r\n".contains(byte))
        .filter(|line| !line.trim_ascii().is_empty())
        .take(3)
        .collect();
    let is_record = |line: &&[u8]| matches!(line.first(), Some(b'{' | b'[')) && parse(line).is_ok();
    let has_wrapper_key =
        WRAPPERS.iter().any(|key| compact.starts_with(format!("{{\"{key}\":[{{").as_bytes()));
    if has_wrapper_key && !(lines.len() > 1 && is_record(&lines[0])) {
        Framing { closing: b"]}", by_lines: false }
    } else if compact.starts_with(b"[") && !lines.first().is_some_and(is_record) {
        Framing { closing: b"]", by_lines: false }
    } else {
        Framing { closing: b"", by_lines: lines.iter().any(is_record) }
    }
}

pub(super) fn read(name: &Path, mut source: impl BufRead, sink: &mut dyn Sink) -> Result<()> {
    let Framing { closing, by_lines } = sniff(source.fill_buf().reading(name)?);
    let mut text = LineReader::new(BufReader::with_capacity(1 << 16, Newlines::new(source)));
    // The records of a list begin after its opening bracket.
    while !closing.is_empty() && text.next().reading(name)?.is_some_and(|byte| byte != b'[') {}

    let mut batch = RawBatch::default();
    let mut columns = HashSet::new();
    let mut bytes = 0;
    loop {
        let framed = if by_lines { next_line(&mut text) } else { next_object(&mut text) }.reading(name)?;
        let ended = framed.is_none();
        if let Some(JsonText { line, bytes: json }) = framed {
            let fields = if json.len() > MAX_RECORD_BYTES {
                Err(too_long())
            } else {
                bytes += json.len();
                parse(&json)
            };
            for key in fields.iter().flat_map(Fields::keys) {
                if !columns.contains(key) {
                    columns.insert(key.clone());
                    batch.columns.push(key.clone());
                }
            }
            batch.records.push(RawRecord { line, fields });
        }
        if ended || batch.records.len() == MAX_BATCH_RECORDS || bytes > MAX_BATCH_BYTES {
            sink.take(RawBatch { has_lines: true, ..std::mem::take(&mut batch) })?;
            columns.clear();
            bytes = 0;
        }
        if sink.is_full() {
            return Ok(());
        }
        if ended {
            return expect_end(name, &mut text, closing);
        }
    }
}

/// Fails unless the text goes on with `closing` and then ends. More keys may follow a wrapped list.
fn expect_end(name: &Path, text: &mut LineReader<impl BufRead>, closing: &[u8]) -> Result<()> {
    let mut rest = Vec::new();
    while rest.len() <= closing.len()
        && let Some(byte) = text.next().reading(name)?
    {
        if !byte.is_ascii_whitespace() {
            rest.push(byte);
        }
    }

    let name = name.display();
    let line = text.line;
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

/// Returns the next line that is not blank.
fn next_line(text: &mut LineReader<impl BufRead>) -> io::Result<Option<JsonText>> {
    while text.peek()?.is_some() {
        let line = text.line;
        let mut bytes = Vec::new();
        while let Some(byte) = text.next()?.filter(|&byte| byte != b'\n') {
            if bytes.len() <= MAX_RECORD_BYTES {
                bytes.push(byte);
            }
        }
        if !bytes.trim_ascii().is_empty() {
            return Ok(Some(JsonText { line, bytes }));
        }
    }
    Ok(None)
}

/// Returns the next object, which is found by matching its braces, or `None` if anything else comes next.
fn next_object(text: &mut LineReader<impl BufRead>) -> io::Result<Option<JsonText>> {
    while text.peek()?.is_some_and(|byte| byte.is_ascii_whitespace() || byte == b',') {
        text.next()?;
    }
    if text.peek()? != Some(b'{') {
        return Ok(None);
    }

    let line = text.line;
    let mut bytes = Vec::new();
    let mut depth = 0_u64;
    let mut in_string = false;
    let mut escaped = false;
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
    Ok(Some(JsonText { line, bytes }))
}

/// Replaces each column that is an integer beyond 64 bits by its digits as text, since a float has lost most of them.
fn with_exact_integers(mut fields: Fields, json: &str) -> Fields {
    let is_huge = |value: &Value| {
        value.is_f64() && value.as_f64().is_some_and(|number| number.abs() >= i64::MAX as f64)
    };
    if fields.values().any(is_huge) {
        let written: HashMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
        for (name, value) in fields.iter_mut().filter(|(_, value)| is_huge(value)) {
            if let Some(digits) =
                written.get(name).map(|raw| raw.get()).filter(|raw| !raw.contains(['.', 'e', 'E']))
            {
                *value = digits.into();
            }
        }
    }
    fields
}

fn is_message(item: &Value) -> bool {
    let has = |key| item.get(key).is_some();
    (has("role") && (has("content") || has("tool_calls"))) || (has("from") && has("value"))
}

/// Parses one record, or returns the reason why it is malformed.
fn parse(bytes: &[u8]) -> Result<Fields, String> {
    let text = std::str::from_utf8(bytes).map_err(|_| NOT_UTF8)?;
    // Files that were joined may have a byte order mark in the middle.
    let text = text.trim_start_matches('\u{feff}');
    let value = serde_json::from_str(text).or_else(|error| {
        // Python's `json` writes NaN and Infinity, though JSON has no such numbers.
        if (text.contains("NaN") || text.contains("Infinity"))
            && let Ok(value) = parse_repr(text)
        {
            return Ok(value);
        }
        let reason = error.to_string();
        let reason = match reason.split(" at line ").next().unwrap_or_default() {
            "recursion limit exceeded" => "it is nested deeper than the limit of 128 levels",
            other => other,
        };
        Err(format!("the row is not valid JSON: {reason}"))
    });
    match value? {
        Value::Object(fields) => Ok(with_exact_integers(fields, text)),
        // Some files have a bare list of messages on each line.
        Value::Array(items) if !items.is_empty() && items.iter().all(is_message) => {
            Ok([("messages".into(), items.into())].into_iter().collect())
        }
        _ => Err("the row is not a JSON object".into()),
    }
}

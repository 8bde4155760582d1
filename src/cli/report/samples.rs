//! Completions for the report, with those of several runs for the same prompt in one row.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checkpoint::names::SAMPLES;

const ROWS_SHOWN: usize = 8;
/// A long run's samples take gigabytes, so only this much of the file's end is read.
const BYTES_READ: u64 = 16 << 20;
const MOST_CHARACTERS: usize = 4000;

#[derive(Serialize)]
pub(super) struct Row {
    prompt: String,
    /// The completion of the model that the first run began from, if that is known.
    before: Option<String>,
    /// The completion of each run, if it has one for this prompt.
    cells: Vec<Option<Cell>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Cell {
    completion: String,
    step: Option<u64>,
    reward: Option<f64>,
}

#[derive(Deserialize)]
struct SampleLine {
    prompt: Value,
    #[serde(flatten)]
    cell: Cell,
}

/// Returns the latest samples of the runs that train on their own. Prompts that more of the runs have come first.
pub(super) fn side_by_side(folders: &[PathBuf]) -> Vec<Row> {
    let mut by_prompt: BTreeMap<String, Vec<Option<Cell>>> = BTreeMap::new();
    for (run, folder) in folders.iter().enumerate() {
        for SampleLine { prompt, cell } in last_lines(&folder.join(SAMPLES)).unwrap_or_default() {
            let cell = Cell { completion: shortened(&cell.completion), ..cell };
            by_prompt.entry(text_of(&prompt)).or_insert_with(|| vec![None; folders.len()])[run] = Some(cell);
        }
    }
    let row = |(prompt, cells): (String, _)| Row { prompt: shortened(&prompt), before: None, cells };
    let mut rows: Vec<_> = by_prompt.into_iter().map(row).collect();
    let steps = |row: &Row| row.cells.iter().flatten().map(|cell| cell.step).collect::<Vec<_>>();
    rows.sort_by_cached_key(|row| std::cmp::Reverse((steps(row).len(), steps(row).into_iter().min())));
    rows.truncate(ROWS_SHOWN);
    rows
}

/// Returns the greedy completions from the runs' `verdicts`.
pub(super) fn answers(verdicts: &[Option<&Value>]) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::new();
    for (run, verdict) in verdicts.iter().enumerate() {
        for answer in verdict.and_then(|verdict| verdict["answers"].as_array()).into_iter().flatten() {
            let [prompt, before, completion] =
                ["prompt", "before", "after"].map(|name| shortened(&text_of(&answer[name])));
            let index = rows.iter().position(|row| row.prompt == prompt).unwrap_or(rows.len());
            if index == rows.len() {
                rows.push(Row { prompt, before: Some(before), cells: vec![None; verdicts.len()] });
            }
            rows[index].cells[run] = Some(Cell { completion, step: None, reward: None });
        }
    }
    rows
}

/// A line that does not parse is skipped: the first may be the end of one, and a run in progress may be writing the last.
fn last_lines(path: &Path) -> std::io::Result<Vec<SampleLine>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(BYTES_READ)))?;
    let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
    Ok(lines.filter_map(|line| serde_json::from_slice(&line).ok()).collect())
}

/// Returns a text as it is, and messages each after its role.
fn text_of(prompt: &Value) -> String {
    let of_message =
        |message: &Value| format!("{}: {}", text_of(&message["role"]), text_of(&message["content"]));
    match prompt {
        Value::String(text) => text.clone(),
        Value::Array(messages) => messages.iter().map(of_message).collect::<Vec<_>>().join("\n"),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

fn shortened(text: &str) -> String {
    match text.char_indices().nth(MOST_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

//! `zrl report`: one HTML page about some runs. It has no script and loads nothing.

mod chart;

use std::fs;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use minijinja::value::Serde;
use serde::Serialize;
use serde_json::{Value, json};

use super::console::{print_line, print_result};
use crate::error::{AtPath, Error, Result, bad_input};
use crate::storage::{read_json, write_text};
use crate::train::{HARDEST, Hardest, METRICS, Metrics, RECORD};
use chart::{Chart, Series};

const PAGE: &str = include_str!("page.html");
const GENERATOR_TAG: &str = "<meta name=\"generator\" content=\"zrl report\">";

/// Each with the metrics that it may show, of which a run has one at most.
const CHARTS: [(&str, &[&str]); 9] = [
    ("Loss", &["loss"]),
    ("Reward margin", &["rewards/margins", "margin"]),
    ("Accuracy", &["rewards/accuracies", "accuracy"]),
    ("Reward of samples", &["reward"]),
    ("Tokens in a sample", &["completions/mean_length"]),
    ("KL divergence", &["kl"]),
    ("Rows a second", &["speed"]),
    ("Gradient norm", &["grad_norm"]),
    ("Learning rate", &["learning_rate"]),
];

#[derive(Serialize)]
struct RunSummary {
    name: String,
    record: Value,
    hardest: Option<Hardest>,
    /// Of the rank that took most: on its GPU, or else in host memory.
    peak: MemoryUsage,
    models: Vec<MemoryUsage>,
    #[serde(skip)]
    lines: Vec<Metrics>,
}

/// A part of one rank's memory.
#[derive(Serialize)]
struct MemoryUsage {
    name: String,
    bytes: u64,
    size: String,
    /// Of the steps' and evaluations' time.
    seconds: Option<f64>,
}

pub(super) fn write(folders: &[PathBuf], path: &Path) -> Result<()> {
    let runs = folders.iter().map(|folder| RunSummary::read(folder)).collect::<Result<Vec<_>>>()?;
    let chart = |(title, names): &(&'static str, &[&str])| {
        let of_run = |(index, run): (usize, &RunSummary)| {
            [false, true].map(|held_out| run.series(index, names, held_out))
        };
        Chart::new(title, runs.iter().enumerate().flat_map(of_run).collect())
    };
    let (charts, most): (Vec<_>, _) =
        (CHARTS.iter().filter_map(chart).collect(), runs.iter().map(|run| run.peak.bytes).max());
    // By this name, every value is escaped as HTML.
    let page = minijinja::Environment::new()
        .render_named_str(
            "page.html",
            PAGE,
            Serde(json!({ "runs": runs, "charts": charts, "most_bytes": most.unwrap_or(0).max(1) })),
        )
        .map_err(|error| Error::Input(format!("a run's {RECORD} cannot be shown: {error}")))?;
    if path == Path::new("-") {
        return print_result(|out| out.write_all(page.as_bytes()));
    }
    let is_report =
        || fs::read_to_string(path).is_ok_and(|there| there.is_empty() || there.contains(GENERATOR_TAG));
    if path.exists() && !(path.is_file() && is_report()) {
        bad_input!("{} exists already, and is no report of zrl's. Choose another --output", path.display());
    }
    write_text(path, &page)?;
    print_result(|out| writeln!(out, "report: {}", path.display()))
}

impl RunSummary {
    fn read(folder: &Path) -> Result<Self> {
        let (record, metrics, hardest) = (folder.join(RECORD), folder.join(METRICS), folder.join(HARDEST));
        if !record.exists() {
            bad_input!("{} is no run's folder: it has no {RECORD}", folder.display());
        }
        let (mut record, text): (Metrics, _) = (
            read_json(&record)?,
            optional(&metrics, |path| fs::read(path).reading(path)).unwrap_or_default(),
        );
        // A run that is under way may be in the middle of a line.
        let mut lines: Vec<Metrics> =
            text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect();
        for line in &mut lines {
            let speed =
                number(line, "examples").zip(number(line, "seconds")).map(|(rows, seconds)| rows / seconds);
            line.insert("speed".into(), json!(speed));
        }
        // The record is only as new as the last save.
        record.extend(lines.last().and_then(|line| Some(("step".into(), line.get("step")?.clone()))));
        record.extend(
            lines
                .iter()
                .rfind(|line| line.contains_key("eval_examples"))
                .map(|line| ("evaluation".into(), json!(line))),
        );
        let record = Value::Object(record);
        let kind = if record["device"] == "cuda" { "device_bytes" } else { "host_bytes" };
        let peaks =
            record["peak_memory"].as_array().into_iter().flatten().filter_map(|rank| rank[kind].as_u64());
        let models = record["models"].as_object().into_iter().flatten();
        let of_model = |(name, model): (&String, &Value)| {
            MemoryUsage::new(name, model["held_bytes"].as_u64(), model["seconds"].as_f64())
        };
        Ok(Self {
            name: folder.to_string_lossy().trim_end_matches('/').into(),
            hardest: optional(&hardest, read_json),
            peak: MemoryUsage::new("peak", peaks.max(), None),
            models: models.map(of_model).collect(),
            record,
            lines,
        })
    }

    fn series(&self, run: usize, names: &[&str], held_out: bool) -> Series {
        let point = |line: &Metrics| {
            let value = names
                .iter()
                .find_map(|name| number(line, &format!("{}{name}", if held_out { "eval_" } else { "" })));
            Some([number(line, "step")?, value?])
        };
        Series { run, held_out, points: self.lines.iter().filter_map(point).collect() }
    }
}

impl MemoryUsage {
    fn new(name: &str, bytes: Option<u64>, seconds: Option<f64>) -> Self {
        let size = bytes.map(|bytes| ByteSize(bytes).to_string()).unwrap_or_default();
        Self { name: name.replace('_', " "), bytes: bytes.unwrap_or(0), size, seconds }
    }
}

/// One file that cannot be read does not spoil the page.
fn optional<T>(path: &Path, read: impl FnOnce(&Path) -> Result<T>) -> Option<T> {
    path.exists().then(|| read(path))?.inspect_err(|error| print_line(&format!("warning: {error}"))).ok()
}

fn number(line: &Metrics, name: &str) -> Option<f64> {
    line.get(name)?.as_f64()
}

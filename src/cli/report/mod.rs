//! `zrl report`, which writes one HTML page about one or more runs. The page has no script and loads nothing.

mod chart;
mod recipes;
mod samples;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use minijinja::value::Serde;
use serde::Serialize;
use serde_json::{Value, json};

use super::console::{print_line, print_result};
use crate::checkpoint::names::{HARDEST, METRICS, RUN_JSON, VERDICT};
use crate::error::{AtPath, Error, Result, bad_input};
use crate::logging::Hardest;
use crate::reporter::Metrics;
use crate::storage::{read_bytes, read_json, read_string, write_text};
use chart::{Chart, Point, Series};

const PAGE: &str = include_str!("page.html");
/// The tag in page.html by which an earlier report is recognised, and so may be overwritten.
const GENERATOR_TAG: &str = "<meta name=\"generator\" content=\"zrl report\">";

/// Each chart's title, with the names that its metric has under different objectives. A run logs at most one of them.
const CHARTS: [(&str, &[&str]); 13] = [
    ("Loss", &["loss"]),
    ("Reward margin", &["rewards/margins", "margin"]),
    ("Accuracy", &["rewards/accuracies", "accuracy"]),
    ("Mean reward", &["reward"]),
    ("Completion length in tokens", &["completions/mean_length"]),
    ("KL divergence", &["kl", "reverse_kl"]),
    ("Entropy", &["entropy"]),
    ("Share of completions that are truncated", &["completions/clipped_ratio"]),
    ("Tool calls in an episode", &["tools/call_frequency"]),
    ("Share of tool calls that fail", &["tools/failure_frequency"]),
    ("Rows per second", &["speed"]),
    ("Gradient norm", &["grad_norm"]),
    ("Learning rate", &["learning_rate"]),
];

/// The facts about one run that the page shows.
#[derive(Serialize)]
struct RunReport {
    name: String,
    /// The content of run.json, brought up to date from the metrics log.
    record: Value,
    hardest: Option<Hardest>,
    /// The result of the latest `zrl eval` of the run.
    verdict: Option<Value>,
    /// Whether the folder is that of a `zrl.Engine`, which has metrics and no run.json.
    is_own_loop: bool,
    /// The peak memory of the rank that used the most: GPU memory, or host memory in a run on CPUs.
    peak: MemoryUsage,
    models: Vec<MemoryUsage>,
    /// The lines of the metrics log.
    #[serde(skip)]
    lines: Vec<Metrics>,
}

/// An amount of one rank's memory: either its peak, or what one model holds between passes.
#[derive(Serialize)]
struct MemoryUsage {
    name: String,
    bytes: u64,
    /// The same amount as `bytes`, formatted for people.
    size: String,
    /// The time that the model's passes took, in training steps and evaluations.
    seconds: Option<f64>,
}

/// Writes the page about the runs in `folders` to `path`, or to standard output if that is `-`.
pub(super) fn write(folders: &[PathBuf], path: &Path) -> Result<()> {
    let runs = folders.iter().map(|folder| RunReport::read(folder)).collect::<Result<Vec<_>>>()?;
    let page = render(&runs, folders)?;
    if path == Path::new("-") {
        return print_result(|out| out.write_all(page.as_bytes()));
    }
    let is_report = || read_string(path).is_ok_and(|text| text.is_empty() || text.contains(GENERATOR_TAG));
    if path.exists() && !(path.is_file() && is_report()) {
        bad_input!("{} exists already, and is not a zrl report. Choose another --output", path.display());
    }
    write_text(path, &page)?;
    print_result(|out| writeln!(out, "report: {}", path.display()))
}

fn render(runs: &[RunReport], folders: &[PathBuf]) -> Result<String> {
    let mut charts: Vec<_> = CHARTS.iter().filter_map(|(title, names)| chart(title, names, runs)).collect();
    let own_names: BTreeSet<_> = runs.iter().flat_map(RunReport::own_metrics).collect();
    for name in own_names {
        let reward = name.strip_prefix("rewards/").and_then(|rest| rest.strip_suffix("/mean"));
        charts.extend(chart(
            &reward.map_or(name.into(), |reward| format!("Reward: {reward}")),
            &[name],
            runs,
        ));
    }
    let records: Vec<_> = runs.iter().map(|run| &run.record).collect();
    let max_bytes = runs.iter().map(|run| run.peak.bytes).max().unwrap_or(0).max(1);
    let context = json!({
        "runs": runs,
        "charts": charts,
        "max_bytes": max_bytes,
        "differences": recipes::differences(&records),
        "samples": samples::side_by_side(folders),
        "answers": samples::answers(&runs.iter().map(|run| run.verdict.as_ref()).collect::<Vec<_>>()),
    });
    // The template's name must end in .html, which makes minijinja escape every value.
    minijinja::Environment::new()
        .render_named_str("page.html", PAGE, Serde(context))
        .map_err(|error| Error::Input(format!("a run's {RUN_JSON} cannot be shown: {error}")))
}

/// Returns the chart of one metric, with a training curve and a held-out curve for each run that logged them.
fn chart(title: &str, names: &[&str], runs: &[RunReport]) -> Option<Chart> {
    let mut series = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        for held_out in [false, true] {
            series.push(Series { run: index, held_out, points: run.points(names, held_out) });
        }
    }
    Chart::new(title, series)
}

impl RunReport {
    fn read(folder: &Path) -> Result<Self> {
        let record_path = folder.join(RUN_JSON);
        let is_own_loop = !record_path.exists();
        if is_own_loop && !folder.join(METRICS).exists() {
            bad_input!("{} is not a run's folder: it has no {RUN_JSON}", folder.display());
        }
        let mut record: Metrics = if is_own_loop { Metrics::new() } else { read_json(&record_path)? };
        let lines = read_metrics_log(&folder.join(METRICS));

        // run.json is only as new as the last save, so the step and the evaluation come from the log.
        if let Some(step) = lines.last().and_then(|line| line.get("step")) {
            record.insert("step".into(), step.clone());
        }
        if let Some(evaluation) = lines.iter().rfind(|line| line.contains_key("eval_examples")) {
            record.insert("evaluation".into(), json!(evaluation));
        }
        let record = Value::Object(record);

        let peak_key = if record["device"] == "cuda" { "device_bytes" } else { "host_bytes" };
        let ranks = record["peak_memory"].as_array().into_iter().flatten();
        let peak = ranks.filter_map(|rank| rank[peak_key].as_u64()).max();
        let mut models = Vec::new();
        for (name, model) in record["models"].as_object().into_iter().flatten() {
            models.push(MemoryUsage::new(name, model["held_bytes"].as_u64(), model["seconds"].as_f64()));
        }

        Ok(Self {
            name: folder.to_string_lossy().trim_end_matches('/').into(),
            hardest: read_optional(&folder.join(HARDEST), read_json),
            verdict: read_optional(&folder.join(VERDICT), read_json),
            is_own_loop,
            peak: MemoryUsage::new("peak", peak, None),
            models,
            record,
            lines,
        })
    }

    /// Returns the metrics that only some runs have, and that each get a chart: every reward's, and all that a loop has logged.
    fn own_metrics(&self) -> BTreeSet<&str> {
        let is_own = |name: &&str| match self.is_own_loop {
            true => {
                !["step", "seconds"].contains(name) && CHARTS.iter().all(|(_, known)| !known.contains(name))
            }
            false => name.starts_with("rewards/") && name.ends_with("/mean"),
        };
        let names = self.lines.iter().flat_map(Metrics::keys);
        let of_training =
            names.map(|name| if self.is_own_loop { name.trim_start_matches("eval_") } else { name });
        of_training.filter(is_own).collect()
    }

    /// Returns a metric's value at each step that logged it, under any of its `names`.
    fn points(&self, names: &[&str], held_out: bool) -> Vec<Point> {
        let prefix = if held_out { "eval_" } else { "" };
        let point = |line: &Metrics| {
            let value = names.iter().find_map(|name| number(line, &format!("{prefix}{name}")))?;
            Some(Point { x: number(line, "step")?, y: value })
        };
        self.lines.iter().filter_map(point).collect()
    }
}

impl MemoryUsage {
    fn new(name: &str, bytes: Option<u64>, seconds: Option<f64>) -> Self {
        let size = bytes.map(|bytes| ByteSize(bytes).to_string()).unwrap_or_default();
        Self { name: name.replace('_', " "), bytes: bytes.unwrap_or(0), size, seconds }
    }
}

/// Reads the metrics log, and adds the rows per second to each line as `speed`.
fn read_metrics_log(path: &Path) -> Vec<Metrics> {
    let text = read_optional(path, |path| read_bytes(path).reading(path)).unwrap_or_default();
    // A line that does not parse is skipped, since a run in progress may have written only part of it.
    let mut lines: Vec<Metrics> =
        text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect();
    for line in &mut lines {
        let speed =
            number(line, "examples").zip(number(line, "seconds")).map(|(rows, seconds)| rows / seconds);
        line.insert("speed".into(), json!(speed));
    }
    lines
}

/// Reads a file that the page can do without. A file that exists but cannot be read gives a warning.
fn read_optional<T>(path: &Path, read: impl FnOnce(&Path) -> Result<T>) -> Option<T> {
    if !path.exists() {
        return None;
    }
    read(path).inspect_err(|error| print_line(&format!("warning: {error}"))).ok()
}

fn number(line: &Metrics, name: &str) -> Option<f64> {
    line.get(name)?.as_f64()
}

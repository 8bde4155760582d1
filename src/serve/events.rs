//! A job's event log, which has one line of JSON for each event.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use super::job::now;
use crate::storage::{WatchedFile, read_bytes};

/// Appends an event to the log. Errors are ignored, since losing an event is better than failing the job.
pub(super) fn append(path: &Path, level: &str, message: &str, metrics: Option<Value>) {
    let kind = if metrics.is_some() { "metrics" } else { "message" };
    let event =
        json!({ "created_at": now(), "level": level, "message": message, "type": kind, "data": metrics });
    // The line break comes first, so that a line that a crash cut short does not corrupt the next one.
    let line = format!("\n{event}");
    if let Ok(mut file) = WatchedFile::with_options(path, File::options().create(true).append(true)) {
        let _ = file.write_all(line.as_bytes());
    }
}

/// Returns a job's events as OpenAI's event objects, newest first. An event's id comes from its line number.
pub(super) fn read(path: &Path, job: &str) -> Vec<Value> {
    let text = read_bytes(path).unwrap_or_default();
    let lines = text.split(|&byte| byte == b'\n').enumerate();
    let event = |(number, line)| {
        let mut event = serde_json::from_slice::<Value>(line).ok().filter(Value::is_object)?;
        event["object"] = json!("fine_tuning.job.event");
        event["id"] = json!(format!("{}-{number}", job.replace("ftjob", "ftevent")));
        Some(event)
    };
    let mut events: Vec<_> = lines.filter_map(event).collect();
    events.reverse();
    events
}

//! A job's events, a line each.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use super::job::now;

/// A lost event is not worth a job, so errors are passed over.
pub(super) fn append(path: &Path, level: &str, message: &str, metrics: Option<Value>) {
    let kind = if metrics.is_some() { "metrics" } else { "message" };
    let event =
        json!({ "created_at": now(), "level": level, "message": message, "type": kind, "data": metrics });
    // The line break comes first, so that a line which a crash cut short spoils no other.
    let line = format!("\n{event}");
    let _ = File::options()
        .create(true)
        .append(true)
        .open(path)
        .and_then(|mut file| file.write_all(line.as_bytes()));
}

/// The latest first.
pub(super) fn read(path: &Path, job: &str) -> Vec<Value> {
    let text = fs::read(path).unwrap_or_default();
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

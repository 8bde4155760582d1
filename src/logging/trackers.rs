//! Passes a run's metrics to Python, for `output.report_to` and for the caller's `on_metrics`.

use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::metrics::line_of_step;
use crate::checkpoint::RunStatus;
use crate::checkpoint::names::TRACKERS;
use crate::distributed::World;
use crate::error::{Error, Result};
use crate::python::{Caller, Worker};
use crate::recipe::{Recipe, dotted};
use crate::reporter::{Metrics, Reporter};

/// Python logs on a thread of its own, so a worker answers at once, or at the end within a minute.
const PATIENCE: Duration = Duration::from_secs(90);

/// The run's link to W&B, MLflow and `on_metrics`. Every method is collective, and a tracker's failure is only a warning.
pub(crate) struct Trackers<'run> {
    world: &'run World,
    python: &'run Worker,
    report: &'run dyn Reporter,
    /// Whether Python wants the metrics. It is the same on all ranks.
    is_active: bool,
}

#[derive(Deserialize)]
struct Answer {
    is_active: bool,
    warnings: Vec<String>,
    /// The traceback of an exception in `on_metrics`.
    failure: Option<String>,
}

impl<'run> Trackers<'run> {
    pub fn new(world: &'run World, python: &'run Worker, report: &'run dyn Reporter) -> Self {
        Self { world, python, report, is_active: false }
    }

    /// Starts each tracker's run. After a `step` above 0, it continues the one that the output folder names.
    pub fn begin(&mut self, recipe: &Recipe, folder: &Path, step: u64) -> Result<()> {
        let trackers = recipe.output.trackers();
        self.is_active = self.world.on_first_rank(|| Ok(!trackers.is_empty() || Caller::exists()))?;
        let mut config = serde_json::to_value(recipe).unwrap_or_default();
        // A reward program's arguments may be secret.
        for rule in
            config["grpo"]["rewards"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut)
        {
            rule.shift_remove("command");
        }
        let arguments = json!({
            "trackers": trackers,
            "ids_file": folder.join(TRACKERS).to_string_lossy(),
            "name": folder.file_name().unwrap_or_default().to_string_lossy(),
            "config": dotted(config),
            "is_resumed": step > 0,
        });
        self.call("begin_tracking", arguments)
    }

    /// Fails if the caller's `on_metrics` raises.
    pub fn add_metrics(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        self.call("track", json!({ "line": line_of_step(step, metrics) }))
    }

    /// Waits until the trackers have all metrics. `status` is `None` for a run that has failed.
    pub fn end(&mut self, status: Option<RunStatus>) -> Result<()> {
        self.call("end_tracking", json!({ "status": status }))
    }

    fn call(&mut self, name: &str, arguments: Value) -> Result<()> {
        if !self.is_active {
            return Ok(());
        }
        self.world.enter("the reporting of metrics");
        // The caller's own function may take as long as it likes.
        let patience = if Caller::exists() { Duration::MAX } else { PATIENCE };
        self.is_active = self.world.on_first_rank(|| {
            let answer = self.python.call(name, arguments, patience).unwrap_or_else(|error| Answer {
                is_active: false,
                warnings: vec![format!("the run goes on without output.report_to: {error}")],
                failure: None,
            });
            for warning in &answer.warnings {
                self.report.warn_of("tracker", warning);
            }
            answer.failure.map_or(Ok(answer.is_active), |traceback| Err(Error::Failure(traceback)))
        })?;
        Ok(())
    }
}

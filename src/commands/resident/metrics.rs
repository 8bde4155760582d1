//! A loop's metrics.jsonl and TensorBoard events, in the form that a run's have.

use std::path::{Path, PathBuf};

use crate::checkpoint::Progress;
use crate::checkpoint::names::RUN_JSON;
use crate::distributed::World;
use crate::error::Result;
use crate::logging::Logs;
use crate::reporter::{Metrics, Reporter};

pub(super) struct MetricsLog {
    folder: PathBuf,
    /// The step that the loop has resumed after. Later lines of an earlier start are dropped.
    first_step: u64,
    /// Rank 0 opens the logs for the first line, so that a loop which only samples leaves nothing behind.
    logs: Option<Logs>,
    has_warned: bool,
}

impl MetricsLog {
    pub fn new(folder: &Path, first_step: u64) -> Self {
        Self { folder: folder.into(), first_step, logs: None, has_warned: false }
    }

    /// Collective. Appends each line with its step.
    pub fn write(&mut self, world: &World, lines: &[(u64, Metrics)], report: &dyn Reporter) -> Result<()> {
        world.on_first_rank(|| {
            let logs = match &mut self.logs {
                Some(logs) => logs,
                None if self.folder.join(RUN_JSON).exists() => {
                    if !std::mem::replace(&mut self.has_warned, true) {
                        report.warn(
                            "output.dir holds a run with metrics of its own, so this loop's are not written",
                        );
                    }
                    return Ok(());
                }
                None => {
                    // A loop's own evaluation of its last saved step stays.
                    let progress = Progress {
                        step: self.first_step,
                        evaluation: Some(Metrics::new()),
                        ..Progress::default()
                    };
                    self.logs.insert(Logs::open(&self.folder, &progress, false)?)
                }
            };
            lines.iter().try_for_each(|(step, metrics)| logs.add_metrics(*step, metrics))
        })
    }
}

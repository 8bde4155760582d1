//! metrics.jsonl: a line for each step and each evaluation.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::checkpoint::Progress;
use crate::error::{AtPath, Result};
use crate::storage::StagedFile;

pub(super) const METRICS: &str = "metrics.jsonl";

pub(crate) type Metrics = Map<String, Value>;

/// Only rank 0 has a file.
#[derive(Default)]
pub(super) struct MetricsLog(Option<(PathBuf, File)>);

impl MetricsLog {
    /// Keeps the lines of what has been done, so that each step stands once after a resume.
    pub fn open(folder: &Path, done: &Progress) -> Result<Self> {
        let path = folder.join(METRICS);
        let is_done = |line: &Metrics| match line.get("step").and_then(Value::as_u64) {
            Some(step) if step == done.step && line.contains_key("eval_loss") => done.evaluation.is_some(),
            step => step.is_some_and(|step| step <= done.step),
        };
        let old = if path.exists() { fs::read(&path).reading(&path)? } else { Vec::new() };
        let lines = old.split_inclusive(|&byte| byte == b'\n');
        let kept: Vec<_> =
            lines.filter(|line| serde_json::from_slice(line).is_ok_and(|line| is_done(&line))).collect();
        let staged = StagedFile::new(&path)?;
        staged.file().write_all(&kept.concat()).writing(&path)?;
        staged.commit()?;
        let file = File::options().append(true).open(&path).writing(&path)?;
        Ok(Self(Some((path, file))))
    }

    pub fn write(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        let line: Metrics = [("step".into(), step.into())].into_iter().chain(metrics.clone()).collect();
        let text = format!("{}\n", Value::Object(line));
        self.0.iter_mut().try_for_each(|(path, file)| file.write_all(text.as_bytes()).writing(path))
    }

    pub fn sync(&self) -> Result<()> {
        self.0.iter().try_for_each(|(path, file)| file.sync_data().writing(path))
    }
}

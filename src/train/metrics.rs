//! metrics.jsonl and samples.jsonl: lines that each belong to a step.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::checkpoint::Progress;
use crate::error::{AtPath, Result};
use crate::storage::StagedFile;

pub(crate) const METRICS: &str = "metrics.jsonl";
pub(super) const SAMPLES: &str = "samples.jsonl";

pub(crate) type Metrics = Map<String, Value>;

/// Only rank 0 has a file.
#[derive(Default)]
pub(super) struct StepLog(Option<(PathBuf, File)>);

impl StepLog {
    /// Keeps the lines of what has been done, so that each step stands once after a resume.
    pub fn open(path: &Path, done: &Progress) -> Result<Self> {
        let is_done = |line: &Metrics| match line.get("step").and_then(Value::as_u64) {
            Some(step) if step == done.step && line.contains_key("eval_examples") => {
                done.evaluation.is_some()
            }
            step => step.is_some_and(|step| step <= done.step),
        };
        let staged = StagedFile::new(path)?;
        let old = path.exists().then(|| File::open(path).reading(path)).transpose()?;
        for line in old.into_iter().flat_map(|file| BufReader::new(file).split(b'\n')) {
            let line = line.reading(path)?;
            if serde_json::from_slice(&line).is_ok_and(|line| is_done(&line)) {
                staged.file().write_all(&[&line[..], b"\n"].concat()).writing(path)?;
            }
        }
        staged.commit()?;
        let file = File::options().append(true).open(path).writing(path)?;
        Ok(Self(Some((path.into(), file))))
    }

    pub fn write(&mut self, step: u64, facts: &Metrics) -> Result<()> {
        let Some((path, file)) = &mut self.0 else { return Ok(()) };
        let line: Metrics = [("step".into(), step.into())].into_iter().chain(facts.clone()).collect();
        file.write_all(format!("{}\n", Value::Object(line)).as_bytes()).writing(path)
    }

    pub fn sync(&self) -> Result<()> {
        self.0.iter().try_for_each(|(path, file)| file.sync_data().writing(path))
    }
}

//! The logs that grow as a run goes. Only rank 0 opens them.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::tensorboard::EventWriter;
use crate::checkpoint::Progress;
use crate::checkpoint::names::{HARDEST, METRICS, SAMPLES};
use crate::data::{Split, Tokenizer};
use crate::error::{AtPath, Result};
use crate::reporter::Metrics;
use crate::storage::{StagedFile, WatchedFile, write_json};

const HARDEST_KEPT: usize = 20;

pub(crate) struct Logs {
    folder: PathBuf,
    metrics: StepLines,
    samples: Option<StepLines>,
    events: EventWriter,
}

/// The result of one evaluation on the held-out rows.
pub(crate) struct Evaluation {
    pub metrics: Metrics,
    /// For each held-out pair, by how much its chosen completion is ahead. The list is empty for other kinds of row.
    pub margins: Vec<f64>,
}

/// The content of hardest.json: the held-out pairs with the lowest margins, the worst first.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hardest {
    step: u64,
    pairs: Vec<HardPair>,
}

#[derive(Serialize, Deserialize)]
struct HardPair {
    row: u64,
    margin: f64,
    prompt: String,
    chosen: String,
    rejected: String,
}

impl Logs {
    /// Opens the logs of a run that has come as far as `progress`.
    pub fn open(folder: &Path, progress: &Progress, has_samples: bool) -> Result<Self> {
        Ok(Self {
            folder: folder.into(),
            metrics: StepLines::open(&folder.join(METRICS), progress)?,
            samples: has_samples.then(|| StepLines::open(&folder.join(SAMPLES), progress)).transpose()?,
            events: EventWriter::begin(folder, progress.step)?,
        })
    }

    pub fn add_metrics(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        self.metrics.write(step, metrics)?;
        self.events.write(step, metrics)
    }

    pub fn add_samples(&mut self, step: u64, samples: &[Metrics]) -> Result<()> {
        if let Some(lines) = &mut self.samples {
            for sample in samples {
                lines.write(step, sample)?;
            }
        }
        Ok(())
    }

    pub fn add_evaluation(
        &mut self,
        step: u64,
        evaluation: &Evaluation,
        held_out: &Split,
        tokenizer: &Tokenizer,
    ) -> Result<()> {
        let mut margins: Vec<_> =
            evaluation.margins.iter().enumerate().filter(|(_, margin)| margin.is_finite()).collect();
        margins.sort_by(|one, other| one.1.total_cmp(other.1));
        let describe = |&(index, &margin): &(usize, &f64)| {
            let pair = held_out.get(index);
            HardPair {
                row: pair.row,
                margin,
                prompt: tokenizer.decode_completion(&pair.prompt),
                chosen: tokenizer.decode_completion(&pair.completions[0]),
                rejected: tokenizer.decode_completion(&pair.completions[1]),
            }
        };
        let pairs: Vec<_> = margins.iter().take(HARDEST_KEPT).map(describe).collect();
        if !pairs.is_empty() {
            write_json(&self.folder.join(HARDEST), &Hardest { step, pairs })?;
        }
        self.add_metrics(step, &evaluation.metrics)
    }

    pub fn sync(&self) -> Result<()> {
        for lines in [&self.metrics].into_iter().chain(&self.samples) {
            lines.file.sync().writing(&lines.path)?;
        }
        Ok(())
    }
}

/// A file of JSON Lines that each belong to a step.
struct StepLines {
    path: PathBuf,
    file: WatchedFile,
}

impl StepLines {
    /// Drops the lines that come after `progress`, so that each step stands once after a resume.
    fn open(path: &Path, progress: &Progress) -> Result<Self> {
        let is_done = |line: &Metrics| match line.get("step").and_then(Value::as_u64) {
            Some(step) if step == progress.step && line.keys().any(|name| name.starts_with("eval_")) => {
                progress.evaluation.is_some()
            }
            step => step.is_some_and(|step| step <= progress.step),
        };
        let staged = StagedFile::new(path)?;
        if path.exists() {
            for line in BufReader::new(WatchedFile::open(path).reading(path)?).split(b'\n') {
                let line = line.reading(path)?;
                if serde_json::from_slice(&line).is_ok_and(|line| is_done(&line)) {
                    staged.file().write_all(&[&line[..], b"\n"].concat()).writing(path)?;
                }
            }
        }
        staged.commit()?;
        Ok(Self {
            path: path.into(),
            file: WatchedFile::with_options(path, File::options().append(true)).writing(path)?,
        })
    }

    fn write(&mut self, step: u64, facts: &Metrics) -> Result<()> {
        self.file.write_all(format!("{}\n", line_of_step(step, facts)).as_bytes()).writing(&self.path)
    }
}

pub(super) fn line_of_step(step: u64, facts: &Metrics) -> Value {
    Value::Object([("step".into(), step.into())].into_iter().chain(facts.clone()).collect())
}

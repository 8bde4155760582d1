//! All that a run notes down as it goes. Only rank 0 has files.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::data::{Example, Split, Tokenizer};
use crate::error::{AtPath, Result};
use crate::storage::{StagedFile, write_json};
use crate::train::checkpoint::Progress;
use crate::train::measure::Evaluation;
use crate::train::tensorboard::{Events, TENSORBOARD};

pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const HARDEST: &str = "hardest.json";
const SAMPLES: &str = "samples.jsonl";
pub(crate) const LOGS: [&str; 4] = [METRICS, SAMPLES, HARDEST, TENSORBOARD];
const HARDEST_KEPT: usize = 20;

pub(crate) type Metrics = Map<String, Value>;

pub(crate) struct Logs {
    folder: PathBuf,
    metrics: Lines,
    samples: Option<Lines>,
    events: Events,
}

/// The held-out pairs with the lowest margins, the worst first.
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
    pub fn open(folder: &Path, done: &Progress, has_samples: bool) -> Result<Self> {
        Ok(Self {
            folder: folder.into(),
            metrics: Lines::open(&folder.join(METRICS), done)?,
            samples: has_samples.then(|| Lines::open(&folder.join(SAMPLES), done)).transpose()?,
            events: Events::begin(folder, done.step)?,
        })
    }

    pub fn add_metrics(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        self.metrics.write(step, metrics).and_then(|()| self.events.write(step, metrics))
    }

    pub fn add_sample(&mut self, step: u64, sample: &Metrics) -> Result<()> {
        self.samples.iter_mut().try_for_each(|samples| samples.write(step, sample))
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
            let Example { row, prompt, completions, .. } = held_out.get(index);
            let [prompt, chosen, rejected] =
                [&prompt, &completions[0], &completions[1]].map(|tokens| tokenizer.decode_completion(tokens));
            HardPair { row, margin, prompt, chosen, rejected }
        };
        let pairs: Vec<_> = margins.iter().take(HARDEST_KEPT).map(describe).collect();
        if !pairs.is_empty() {
            write_json(&self.folder.join(HARDEST), &Hardest { step, pairs })?;
        }
        self.add_metrics(step, &evaluation.metrics)
    }

    pub fn sync(&self) -> Result<()> {
        let mut all = [&self.metrics].into_iter().chain(&self.samples);
        all.try_for_each(|Lines { path, file }| file.sync_data().writing(path))
    }
}

/// A file of JSON Lines that each belong to a step.
struct Lines {
    path: PathBuf,
    file: File,
}

impl Lines {
    /// Keeps the lines of what has been done, so that each step stands once after a resume.
    fn open(path: &Path, done: &Progress) -> Result<Self> {
        let is_done = |line: &Metrics| match line.get("step").and_then(Value::as_u64) {
            Some(step) if step == done.step && line.keys().any(|name| name.starts_with("eval_")) => {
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
        Ok(Self { path: path.into(), file: File::options().append(true).open(path).writing(path)? })
    }

    fn write(&mut self, step: u64, facts: &Metrics) -> Result<()> {
        let line: Metrics = [("step".into(), step.into())].into_iter().chain(facts.clone()).collect();
        self.file.write_all(format!("{}\n", Value::Object(line)).as_bytes()).writing(&self.path)
    }
}

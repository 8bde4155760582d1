//! What every rank does: it takes the next task from rank 0, and works on it with the others.
//!
//! Between tasks the ranks wait at the store and in no collective, so an idle server meets no timeout.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::events;
use super::job::JobError;
use super::job_store::{JobOutcome, JobStore, LogprobRequest};
use super::server_dir::ServerDir;
use crate::distributed::World;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::recipe::{Keys, Method, Recipe, word_for};
use crate::reporter::Reporter;
use crate::torch::memory;
use crate::train::{Metrics, Outcome, SharedBase, StepHook};

/// In a scoring's scratch folder.
pub(super) const ROWS: &str = "rows.jsonl";
pub(super) const SCORES: &str = "scores.jsonl";
const POLL: Duration = Duration::from_millis(50);
/// After an error that all ranks share, they arrive together. One that stays away is stuck in a collective.
const REGROUP_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_METRIC_EVENTS: u64 = 1000;
/// An adapter's checkpoint is small, so a crash need not cost more than this.
const SAVE_EVERY: &str = "1m";

#[derive(Serialize, Deserialize)]
enum WorkerTask {
    Train { id: String, method: Method, keys: Keys },
    Logprobs,
    Stop,
}

pub(super) struct Worker<'server> {
    world: &'server World,
    recipe: &'server Recipe,
    base: &'server SharedBase,
    folder: &'server ServerDir,
    /// Rank 0 has it.
    job_store: Option<&'server JobStore>,
    console: &'server dyn Reporter,
    tasks_done: Cell<u64>,
    /// Some rank has had a signal.
    is_stopping: Cell<bool>,
}

impl<'server> Worker<'server> {
    pub fn new(
        world: &'server World,
        recipe: &'server Recipe,
        base: &'server SharedBase,
        folder: &'server ServerDir,
        job_store: Option<&'server JobStore>,
        console: &'server dyn Reporter,
    ) -> Self {
        Self {
            world,
            recipe,
            base,
            folder,
            job_store,
            console,
            tasks_done: Cell::new(0),
            is_stopping: Cell::new(false),
        }
    }

    /// An error means that the ranks must be started again.
    pub fn work(&self, engine: &mut Engine) -> Result<()> {
        loop {
            match self.world.on_first_rank(|| self.next_task())? {
                WorkerTask::Train { id, method, keys } => self.train(engine, &id, method, keys)?,
                WorkerTask::Logprobs => self.serve_logprob_requests(engine)?,
                WorkerTask::Stop => return Ok(()),
            }
            memory::trim();
        }
    }

    fn next_task(&self) -> Result<WorkerTask> {
        while let Some(job_store) =
            self.job_store.filter(|_| !self.is_stopping.get() && !self.console.wants_stop())
        {
            if job_store.wait_for_work(POLL) {
                let job = job_store.start_next()?;
                return Ok(job.map_or(WorkerTask::Logprobs, |(job, keys)| WorkerTask::Train {
                    id: job.id,
                    method: job.method,
                    keys,
                }));
            }
        }
        Ok(WorkerTask::Stop)
    }

    fn train(&self, engine: &mut Engine, id: &str, method: Method, keys: Keys) -> Result<()> {
        self.console.note(&format!("{id}: started"));
        let log = JobReporter { id, job_store: self.job_store, console: self.console };
        let hook = JobStepHook { worker: self, job: id, has_failed: Cell::new(false) };
        let ended = self
            .recipe_with(keys)
            .and_then(|recipe| self.base.train(self.world, engine, method, recipe, &hook, &log));
        if let (Err(error), true) = (&ended, hook.has_failed.get()) {
            // The job is not to blame, so it goes back into the queue with no crash counted.
            self.job_store.map(|job_store| job_store.record_outcome(id, JobOutcome::Stopped)).transpose()?;
            return Err(error.clone());
        }
        if let Err(error @ (Error::Failure(_) | Error::Input(_) | Error::OutOfMemory(_))) = &ended {
            // If the other ranks are stuck, this is all that the next server learns.
            let _ = std::fs::write(self.folder.crash_message(id), error.to_string());
        }
        let (ended, in_sync) = self.regroup(engine, ended)?;
        if let Some(job_store) = self.job_store {
            let turn = match ended {
                Ok((Outcome::Finished, evaluation)) => JobOutcome::Finished(evaluation),
                Ok((Outcome::Stopped, _)) => JobOutcome::Stopped,
                Err(error) => {
                    let code = if matches!(error, Error::Input(_)) { "invalid_input" } else { "failed" };
                    JobOutcome::Failed(JobError {
                        code: code.into(),
                        message: job_store.hide_paths(&error.to_string()),
                    })
                }
            };
            self.console.note(&format!("{id}: {}", word_for(job_store.record_outcome(id, turn)?)));
        }
        self.require_in_sync(in_sync)
    }

    fn serve_logprob_requests(&self, engine: &mut Engine) -> Result<()> {
        let mut waiting = self.job_store.map(JobStore::take_logprob_requests).unwrap_or_default().into_iter();
        // Rank 0 has just written the job's events.
        self.world.wait_for_first_rank()?;
        if engine.group.any([waiting.len() > 0])? == [false] {
            return Ok(());
        }
        let tasks = self.world.on_first_rank(|| {
            Ok(waiting.as_slice().iter().map(|request| self.logprob_task(request)).collect::<Vec<_>>())
        })?;
        for (keys, output) in tasks {
            let warnings = WarningCollector::default();
            let scored = self.world.run_task(|| {
                self.base.write_logprobs(self.world, engine, &self.recipe_with(keys)?, &output, &warnings)
            });
            let (scored, in_sync) = self.regroup(engine, scored)?;
            if let Some(request) = waiting.next() {
                let warnings = warnings.0.into_inner().unwrap_or_default();
                let _ = request.reply.send(scored.map(|()| (request.scratch, warnings)));
            }
            self.require_in_sync(in_sync)?;
        }
        Ok(())
    }

    /// The keys of its recipe, and where its result goes.
    fn logprob_task(&self, LogprobRequest { scratch, adapter, .. }: &LogprobRequest) -> (Keys, PathBuf) {
        let keys = [
            ("data.train", json!(scratch.path().join(ROWS))),
            ("data.skip_bad_rows", json!(false)),
            ("model.adapter", json!(adapter.as_ref().map(|job| self.folder.adapter(&job.id)))),
            ("reference.cache", json!(false)),
            ("output.cache_dir", json!(scratch.path())),
        ];
        let template = adapter
            .as_ref()
            .and_then(|job| Some(("data.template", job.settings.get("data.template")?.clone())));
        (
            keys.into_iter().chain(template).map(|(key, value)| (key.into(), value)).collect(),
            scratch.path().join(SCORES),
        )
    }

    fn recipe_with(&self, mut keys: Keys) -> Result<Recipe> {
        keys.extend(["train.max_time", "train.keep_best"].map(|key| (key.into(), Value::Null)));
        keys.insert("output.offload_dir".into(), json!(self.recipe.offload_dir()));
        if !self.recipe.sets("train", "save_every") {
            keys.insert("train.save_every".into(), json!(SAVE_EVERY));
        }
        self.recipe.with(&keys)
    }

    /// The task's outcome on all ranks together, and whether they can take another. It fails if some never arrive.
    fn regroup<T>(&self, engine: &Engine, outcome: Result<T>) -> Result<(Result<T>, bool)> {
        let error = outcome.as_ref().err().cloned();
        if let Some(lost @ Error::Link(_)) = error {
            return Err(lost);
        }
        let name = format!("task-{}", self.tasks_done.replace(self.tasks_done.get() + 1));
        let timeout = error.as_ref().map(|_| REGROUP_TIMEOUT);
        let own = (error.clone(), engine.is_in_sync(), self.console.wants_stop());
        let all = self.world.regroup(&name, own, timeout).map_err(|stuck| error.unwrap_or(stuck))?;
        self.is_stopping.set(all.iter().any(|(.., stops)| *stops));
        let in_sync = all.iter().all(|(_, is_in_sync, _)| *is_in_sync);
        Ok((all.into_iter().find_map(|(error, ..)| error).map_or(outcome, Err), in_sync))
    }

    fn require_in_sync(&self, in_sync: bool) -> Result<()> {
        if in_sync {
            return Ok(());
        }
        // No rank may leave before rank 0 has recorded the reason.
        self.world.all_gather_object(Ok(()))?;
        Err(Error::Failure("a task failed in the middle of a pass".into()))
    }
}

struct JobStepHook<'job> {
    worker: &'job Worker<'job>,
    job: &'job str,
    has_failed: Cell<bool>,
}

impl StepHook for JobStepHook<'_> {
    fn after_step(&self, engine: &mut Engine, step: u64, steps: u64, metrics: &Metrics) -> Result<()> {
        if self.worker.job_store.is_some()
            && (step == steps || step.is_multiple_of(steps.div_ceil(MAX_METRIC_EVENTS)))
        {
            let (mut data, loss) = (json!(metrics), &metrics["loss"]);
            (data["step"], data["total_steps"], data["train_loss"]) =
                (json!(step), json!(steps), loss.clone());
            let message =
                format!("Step {step}/{steps}: training loss={:.4}", loss.as_f64().unwrap_or(f64::NAN));
            events::append(&self.worker.folder.events(self.job), "info", &message, Some(data));
        }
        // A lost rank is noticed here as often as anywhere, and still counts against the job.
        self.worker
            .serve_logprob_requests(engine)
            .inspect_err(|error| self.has_failed.set(!matches!(error, Error::Link(_))))
    }
}

/// Turns a run's words into events.
struct JobReporter<'job> {
    id: &'job str,
    job_store: Option<&'job JobStore>,
    console: &'job dyn Reporter,
}

impl Reporter for JobReporter<'_> {
    fn note(&self, text: &str) {
        self.job_store
            .iter()
            .for_each(|job_store| job_store.add_event(self.id, "info", &job_store.hide_paths(text)));
    }

    fn warn(&self, text: &str) {
        self.job_store
            .iter()
            .for_each(|job_store| job_store.add_event(self.id, "warn", &job_store.hide_paths(text)));
    }

    fn wants_stop(&self) -> bool {
        self.console.wants_stop() || self.job_store.is_some_and(|job_store| job_store.is_cancelled(self.id))
    }
}

#[derive(Default)]
struct WarningCollector(Mutex<Vec<String>>);

impl Reporter for WarningCollector {
    fn warn(&self, text: &str) {
        drop(self.0.lock().map(|mut all| all.push(text.into())));
    }
}

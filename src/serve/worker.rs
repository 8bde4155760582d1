//! The loop that every rank of a server runs: it receives the next task from rank 0, and runs it with the others.
//!
//! Between tasks the ranks wait on the store and not in a collective, so an idle server never times out.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::events;
use super::job::JobError;
use super::job_store::{JobOutcome, JobStore, LogprobRequest};
use super::sampling::turn::Turn;
use super::served::queue::ServedWeights;
use super::server_dir::ServerDir;
use crate::activity;
use crate::commands;
use crate::distributed::World;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::recipe::{Keys, Method, Recipe, word_for};
use crate::reporter::{Metrics, Reporter, WarningCollector};
use crate::storage::write_text;
use crate::torch::memory;
use crate::train::{Outcome, ServerResources, SharedBase, StepHook};

/// The file with a log-prob request's rows, in its scratch folder.
pub(super) const ROWS: &str = "rows.jsonl";
/// The file with a log-prob request's result, in its scratch folder.
pub(super) const SCORES: &str = "scores.jsonl";
const POLL: Duration = Duration::from_millis(50);
/// How long a rank whose task failed waits for the others. Ranks that all have the error arrive together, so one that
/// takes longer is stuck in a collective.
const REGROUP_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_METRIC_EVENTS: u64 = 1000;
/// The default `train.save_every` of jobs. An adapter's checkpoint is small, so it is cheap to save this often.
const SAVE_EVERY: &str = "1m";

/// The next thing to do, which rank 0 broadcasts to all ranks.
#[derive(Serialize, Deserialize)]
enum WorkerTask {
    Train { id: String, method: Method, keys: Keys },
    Requests,
    Stop,
}

/// The report that each rank sends to the others after a task.
#[derive(Serialize, Deserialize)]
struct RankReport {
    error: Option<Error>,
    /// Whether this rank's engine can run another pass, which it cannot after failing in the middle of one.
    is_in_sync: bool,
    wants_stop: bool,
}

/// One rank's side of the server.
pub(super) struct Worker<'server> {
    world: &'server World,
    recipe: &'server Recipe,
    base: &'server SharedBase,
    folder: &'server ServerDir,
    /// Only rank 0 has the job store.
    job_store: Option<&'server JobStore>,
    console: &'server dyn Reporter,
    /// The number of tasks so far, which names the barrier after each.
    tasks_done: Cell<u64>,
    /// Whether any rank has received a signal to stop.
    is_stopping: Cell<bool>,
    /// A running job has the ranks to itself until this time, so that a steady flow of requests cannot starve it.
    next_turn: Cell<Instant>,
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
            next_turn: Cell::new(Instant::now()),
        }
    }

    /// Runs tasks until the server is asked to stop. After an error, the ranks must be restarted.
    pub fn work(&self, engine: &mut Engine) -> Result<()> {
        loop {
            self.world.enter("the wait for a job");
            match self.world.on_first_rank(|| self.next_task())? {
                WorkerTask::Train { id, method, keys } => self.train(engine, &id, method, keys)?,
                WorkerTask::Requests => self.serve_requests(engine, false)?,
                WorkerTask::Stop => return Ok(()),
            }
            memory::trim();
        }
    }

    /// Waits on rank 0 until there is something to do.
    fn next_task(&self) -> Result<WorkerTask> {
        let Some(job_store) = self.job_store else { return Ok(WorkerTask::Stop) };
        while !self.is_stopping.get() && !self.console.wants_stop() {
            job_store.retry_unsaved_records();
            let has_work = job_store.wait_for_work(POLL);
            // Waiting for work is all that an idle server can do, so each round counts.
            activity::advance();
            if has_work {
                return Ok(match job_store.start_next() {
                    Some((job, keys)) => WorkerTask::Train { id: job.id, method: job.method, keys },
                    None => WorkerTask::Requests,
                });
            }
        }
        Ok(WorkerTask::Stop)
    }

    /// Runs one job, and records its outcome. A job that fails is not an error here, unless the ranks cannot go on.
    fn train(&self, engine: &mut Engine, id: &str, method: Method, keys: Keys) -> Result<()> {
        self.console.note(&format!("{id}: started"));
        let log = JobReporter { id, job_store: self.job_store, console: self.console };
        let hook = JobStepHook { worker: self, job: id, has_failed: Cell::new(false) };
        let host = ServerResources { engine, base: self.base, hook: &hook };
        let ended = self
            .recipe_with(keys)
            .and_then(|recipe| commands::train(self.world, method, recipe, false, Some(host), &log))
            .map(|summary| (summary.outcome, summary.evaluation));

        if let Err(error) = &ended
            && hook.has_failed.get()
        {
            // A request failed between two steps, so the job goes back into the queue with no crash counted.
            if let Some(job_store) = self.job_store {
                job_store.record_outcome(id, JobOutcome::Stopped);
            }
            return Err(error.clone());
        }
        if let Err(error @ (Error::Failure(_) | Error::Input(_) | Error::OutOfMemory(_))) = &ended {
            // If the other ranks are stuck, this file is all that the restarted server learns about the error.
            let _ = write_text(&self.folder.crash_message(id), &error.to_string());
        }

        let (ended, in_sync) = self.regroup(engine, ended)?;
        if let Some(job_store) = self.job_store {
            let outcome = match ended {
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
            let status = job_store.record_outcome(id, outcome);
            self.console.note(&format!("{id}: {}", word_for(status)));
        }
        self.require_in_sync(in_sync)
    }

    /// Runs all waiting log-prob requests, and a turn of sampling. Every rank calls this, when the server is idle and after each
    /// training step.
    fn serve_requests(&self, engine: &mut Engine, interrupts_job: bool) -> Result<()> {
        let waiting = self.job_store.map(JobStore::take_logprob_requests).unwrap_or_default();
        let may_sample = !interrupts_job || Instant::now() >= self.next_turn.get();
        let has_streams = self.job_store.is_some_and(|job_store| job_store.streams.next_weights().is_some());
        // Rank 0 may be slow to write the job's events, so the others wait for it outside the collective.
        self.world.wait_for_first_rank()?;
        let [scores, samples] = engine.group.any([!waiting.is_empty(), may_sample && has_streams])?;
        if scores {
            self.serve_logprob_requests(engine, waiting)?;
        }
        let next_weights = || Ok(self.job_store.and_then(|job_store| job_store.streams.next_weights()));
        if samples && let Some(weights) = self.world.on_first_rank(next_weights)? {
            self.sample(engine, &weights, interrupts_job)?;
        }
        Ok(())
    }

    /// Runs one turn of sampling. A turn that fails is not an error here, unless the ranks cannot go on.
    fn sample(&self, engine: &mut Engine, weights: &ServedWeights, interrupts_job: bool) -> Result<()> {
        let Self { world, recipe, base, job_store, console, .. } = *self;
        let began = Instant::now();
        let turn = Turn { world, recipe, base, job_store, console, weights, interrupts_job };
        let sampled = world.run_task(|| turn.run(engine));
        let (sampled, in_sync) = self.regroup(engine, sampled)?;
        if let Some(job_store) = job_store {
            job_store.streams.end_turn(weights, sampled.as_ref().err());
        }
        if interrupts_job {
            self.next_turn.set(Instant::now() + began.elapsed() / 2);
        }
        self.require_in_sync(in_sync)
    }

    fn serve_logprob_requests(&self, engine: &mut Engine, waiting: Vec<LogprobRequest>) -> Result<()> {
        let mut waiting = waiting.into_iter();
        let tasks = self.world.on_first_rank(|| {
            Ok(waiting.as_slice().iter().map(|request| self.logprob_task(request)).collect::<Vec<_>>())
        })?;
        for (keys, output) in tasks {
            let warnings = WarningCollector::default();
            let scored = self.world.run_task(|| {
                let host = Some((&mut *engine, self.base));
                commands::write_logprobs(self.world, &self.recipe_with(keys)?, &output, host, &warnings)
            });
            let (scored, in_sync) = self.regroup(engine, scored)?;
            if let Some(request) = waiting.next() {
                let warnings = warnings.into_warnings();
                let _ = request.reply.send(scored.map(|()| (request.scratch, warnings)));
            }
            self.require_in_sync(in_sync)?;
        }
        Ok(())
    }

    /// Returns the recipe keys of a log-prob request, and the file that its result goes to.
    fn logprob_task(&self, LogprobRequest { scratch, adapter, .. }: &LogprobRequest) -> (Keys, PathBuf) {
        let keys = [
            ("data.train", json!(scratch.path().join(ROWS))),
            ("data.skip_bad_rows", json!(false)),
            ("model.adapter", json!(adapter.as_ref().map(|job| self.folder.adapter(&job.id)))),
            ("reference.cache", json!(false)),
            ("output.cache_dir", json!(scratch.path())),
        ];
        let mut keys = Keys::from(keys.map(|(key, value)| (key.into(), value)));
        if let Some(job) = adapter
            && let Some(template) = job.settings.get("data.template")
        {
            keys.insert("data.template".into(), template.clone());
        }
        (keys, scratch.path().join(SCORES))
    }

    /// Returns the server's recipe with a task's `keys` applied, and with the settings that every task gets.
    fn recipe_with(&self, mut keys: Keys) -> Result<Recipe> {
        keys.extend(["train.max_time", "train.keep_best"].map(|key| (key.into(), Value::Null)));
        keys.insert("output.offload_dir".into(), json!(self.recipe.offload_dir()));
        if !self.recipe.sets("train", "save_every") {
            keys.insert("train.save_every".into(), json!(SAVE_EVERY));
        }
        // A job's settings say "all-linear" for the default too, so only the server's own recipe can choose experts.
        let lora = self.recipe.lora.clone().unwrap_or_default();
        let has_servers_targets =
            lora.targets.is_some() && keys.get("lora.targets").is_none_or(|own| *own == json!(lora.targets));
        if !has_servers_targets && lora.target_parameters.is_none() {
            keys.insert("lora.target_parameters".into(), serde_json::json!([]));
        }
        self.recipe.with(&keys)
    }

    /// Brings the ranks together after a task. Returns the lowest failed rank's error, or else this rank's `outcome`,
    /// and whether all ranks are still in sync to run another task. Fails if some rank is lost or never arrives.
    fn regroup<T>(&self, engine: &Engine, outcome: Result<T>) -> Result<(Result<T>, bool)> {
        let error = outcome.as_ref().err().cloned();
        if let Some(lost @ Error::Link(_)) = error {
            return Err(lost);
        }

        let name = format!("task-{}", self.tasks_done.replace(self.tasks_done.get() + 1));
        // A rank that has failed must give up before the heartbeat does, which would not know the reason.
        let timeout = error.is_some().then_some(REGROUP_TIMEOUT.min(self.recipe.train.timeout.0 / 2));
        let own = RankReport {
            error: error.clone(),
            is_in_sync: engine.is_in_sync(),
            wants_stop: self.console.wants_stop(),
        };
        let reports = self.world.regroup(&name, own, timeout).map_err(|stuck| error.unwrap_or(stuck))?;

        self.is_stopping.set(reports.iter().any(|report| report.wants_stop));
        let in_sync = reports.iter().all(|report| report.is_in_sync);
        let first_error = reports.into_iter().find_map(|report| report.error);
        Ok((first_error.map_or(outcome, Err), in_sync))
    }

    /// Fails on every rank if the ranks are out of sync, which makes the launcher restart them.
    fn require_in_sync(&self, in_sync: bool) -> Result<()> {
        if in_sync {
            return Ok(());
        }
        // No rank may leave before rank 0 has recorded the reason.
        self.world.all_gather_object(Ok(()))?;
        Err(Error::Failure("a task failed in the middle of a pass".into()))
    }
}

/// The hook that runs after each step of a job. It logs the step's metrics, and serves waiting requests.
struct JobStepHook<'job> {
    worker: &'job Worker<'job>,
    job: &'job str,
    /// Whether the job was ended by an error in a request, for which the job is not to blame.
    has_failed: Cell<bool>,
}

impl StepHook for JobStepHook<'_> {
    fn after_step(&self, engine: &mut Engine, step: u64, steps: u64, metrics: &Metrics) -> Result<()> {
        let is_logged = step == steps || step.is_multiple_of(steps.div_ceil(MAX_METRIC_EVENTS));
        if self.worker.job_store.is_some() && is_logged {
            let loss = &metrics["loss"];
            let mut data = json!(metrics);
            data["step"] = json!(step);
            data["total_steps"] = json!(steps);
            data["train_loss"] = loss.clone();
            let message =
                format!("Step {step}/{steps}: training loss={:.4}", loss.as_f64().unwrap_or(f64::NAN));
            events::append(&self.worker.folder.events(self.job), "info", &message, Some(data));
        }
        // A lost rank may be noticed here whatever killed it, so that error still counts as a crash of the job.
        self.worker
            .serve_requests(engine, true)
            .inspect_err(|error| self.has_failed.set(!matches!(error, Error::Link(_))))
    }
}

/// A `Reporter` that turns a job's notes and warnings into events, and stops the job if it is cancelled.
struct JobReporter<'job> {
    id: &'job str,
    job_store: Option<&'job JobStore>,
    console: &'job dyn Reporter,
}

impl JobReporter<'_> {
    fn add_event(&self, level: &str, text: &str) {
        if let Some(job_store) = self.job_store {
            job_store.add_event(self.id, level, &job_store.hide_paths(text));
        }
    }
}

impl Reporter for JobReporter<'_> {
    fn note(&self, text: &str) {
        self.add_event("info", text);
    }

    fn warn(&self, text: &str) {
        self.add_event("warn", text);
    }

    fn wants_stop(&self) -> bool {
        self.console.wants_stop() || self.job_store.is_some_and(|job_store| job_store.is_cancelled(self.id))
    }
}

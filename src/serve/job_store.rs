//! Rank 0's store of uploads, jobs and waiting requests. A client's change to an upload or a job is written
//! to disk before it takes effect.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use bytesize::ByteSize;
use serde_json::json;
use tokio::sync::oneshot;

use super::api_error::ApiError;
use super::events;
use super::job::{Job, JobError, JobStatus, Upload, new_id, now};
use super::request::JobRequest;
use super::served::catalog::{Catalog, TextFormat};
use super::served::names::BaseNames;
use super::served::queue::{ServedWeights, StreamQueue};
use super::server_dir::{FORMAT, RECORD, ServerDir};
use crate::checkpoint::RunState;
use crate::checkpoint::names::CHECKPOINTS;
use crate::error::Result;
use crate::recipe::{Keys, Recipe};
use crate::reporter::{Metrics, Reporter};
use crate::storage::{StagedDir, WatchedFile, read_string, remove_atomically, write_json};

/// A job fails once the ranks have gone down this many times while it was running.
const MAX_CRASHES: u32 = 2;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The state that the HTTP handlers share with rank 0's worker loop.
pub(super) struct JobStore {
    pub folder: ServerDir,
    pub recipe: Recipe,
    base_names: BaseNames,
    pub catalog: Catalog,
    pub streams: StreamQueue,
    state: Mutex<StoreState>,
    /// Notified when a job or a request is queued.
    work_queued: Condvar,
    /// The lock on the folder, which keeps other servers out.
    _lock: WatchedFile,
}

/// The part of the store that its mutex guards. Uploads and jobs are in order of arrival.
#[derive(Default)]
pub(super) struct StoreState {
    /// Whether the base model has been loaded.
    pub is_ready: bool,
    pub uploads: Vec<Upload>,
    pub jobs: Vec<Job>,
    logprob_requests: VecDeque<LogprobRequest>,
    /// The jobs whose latest change could not be written, and the time of the last try.
    unsaved: BTreeSet<String>,
    last_retry: Option<Instant>,
}

/// A queued request for log-probs.
pub(super) struct LogprobRequest {
    /// The folder that holds the request's rows, and that the result is written to.
    pub scratch: tempfile::TempDir,
    /// The job whose adapter is to be used, or `None` for the base model.
    pub adapter: Option<Job>,
    /// The channel that returns `scratch` to the HTTP handler, with any warnings.
    pub reply: oneshot::Sender<Result<(tempfile::TempDir, Vec<String>)>>,
}

/// The way in which one attempt at running a job ended.
pub(super) enum JobOutcome {
    /// The job trained to its end, with these held-out metrics if it has any.
    Finished(Option<Metrics>),
    /// The job was interrupted, and goes back into the queue unless it was cancelled.
    Stopped,
    Failed(JobError),
}

impl JobStore {
    /// Locks the folder and loads its records. Jobs that were running when the last server went down are recovered.
    pub fn open(
        folder: ServerDir,
        recipe: Recipe,
        base_names: BaseNames,
        catalog: Catalog,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let _lock = folder.lock_and_clean()?;
        let mut state = StoreState::default();
        for (id, record) in folder.files()? {
            match record {
                Ok(upload) => state.uploads.push(upload),
                Err(error) => report.warn(&format!("the file {id} is left out: {error}")),
            }
        }
        for (id, record) in folder.jobs()? {
            state.jobs.push(record.unwrap_or_else(|error| {
                report.warn(&format!("the job {id} counts as failed: {error}"));
                Job::with_damaged_record(id)
            }));
        }
        state.uploads.sort_by_key(|upload| upload.number);
        state.jobs.sort_by_key(|job| job.number);

        let jobs = state.jobs.clone();
        let job_store = Self {
            folder,
            recipe,
            base_names,
            catalog,
            streams: StreamQueue::default(),
            state: Mutex::new(state),
            work_queued: Condvar::new(),
            _lock,
        };
        for job in jobs {
            match job.status {
                JobStatus::Running => job_store.recover(&job.id),
                _ => job_store.clean_up(&job),
            }
        }
        Ok(job_store)
    }

    /// Counts a crash against a job that was running when the ranks went down. The job is queued again, or fails if
    /// it has crashed too often.
    fn recover(&self, id: &str) {
        let reason = match read_string(&self.folder.crash_message(id)) {
            Ok(message) => format!(": {}", self.hide_paths(&message)),
            Err(_) => String::new(),
        };
        // The count and the new status go into one write, so that another crash cannot separate them.
        let job = self.advance(id, |job| {
            job.crashes += 1;
            if job.crashes < MAX_CRASHES {
                job.status = JobStatus::Queued;
            } else {
                let message =
                    format!("the ranks went down twice during this job, so it is not tried again{reason}");
                job.status = JobStatus::Failed;
                job.error = Some(JobError { code: "crashed".into(), message });
            }
        });

        if let Some(error) = job.and_then(|job| job.error) {
            self.add_event(id, "error", &error.message);
        } else {
            let message = format!("the ranks went down during this job, and it will resume{reason}");
            self.add_event(id, "warn", &message);
        }
    }

    /// Locks the store's state.
    pub fn state(&self) -> MutexGuard<'_, StoreState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_ready(&self) {
        self.state().is_ready = true;
    }

    /// Returns the name by which clients know the base model: its Hub id, or the last part of its folder's path.
    pub fn base_name(&self) -> String {
        self.base_names.listed.clone()
    }

    /// Returns the job whose id or adapter name is `model`, or `None` if `model` names the base model. An unknown
    /// name is an error, and so is a job that has not succeeded.
    pub fn adapter_of(&self, model: &str) -> Result<Option<Job>, ApiError> {
        if self.base_names.has(model) {
            return Ok(None);
        }
        match self.state().jobs.iter().find(|job| job.id == model || job.adapter_name == model) {
            Some(job) if job.status == JobStatus::Succeeded => Ok(Some(job.clone())),
            Some(job) => Err(ApiError::invalid(format!(
                "the job {} has no adapter, since it is {}",
                job.id,
                json!(job.status)
            ))),
            None if self.catalog.find(model).is_some() => {
                Err(ApiError::invalid(format!("{model:?} is no job's adapter, so it can only be sampled")))
            }
            None => Err(ApiError::not_found("model", model).with_hint(&format!(
                "This server's base is {:?}, and /v1/models lists the rest",
                self.base_name()
            ))),
        }
    }

    /// Returns the weights and the format of any model that a request for completions may name.
    pub fn sampled_model(&self, name: &str) -> Result<(ServedWeights, Arc<TextFormat>), ApiError> {
        if !self.state().is_ready {
            return Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "loading",
                "the base model is being loaded",
            ));
        }
        let mut data = self.recipe.data.clone();
        let (weights, has_own_format) = match self.catalog.find(name) {
            Some(model) => (model.weights, !model.is_loaded),
            None if let Some(job) = self.adapter_of(name)? => {
                let mut keys = job.settings.clone();
                keys.retain(|key, _| key == "data.template" || key.starts_with("data.chat_template_kwargs"));
                data = self.recipe.with(&keys)?.data;
                (ServedWeights::Adapter(self.folder.adapter(&job.id)), true)
            }
            None => (ServedWeights::Base, false),
        };
        let adapter = if has_own_format { weights.folder() } else { None };
        let format = self.catalog.format(&self.recipe, adapter, &data, || self.folder.pins())?;
        Ok((weights, format))
    }

    /// Fails if `bytes` more would take all uploads together over `serve.max_stored`.
    pub fn require_storage(&self, state: &StoreState, bytes: u64) -> Result<(), ApiError> {
        let limit = self.recipe.serve.max_stored.0;
        let stored: u64 = state.uploads.iter().map(|upload| upload.bytes).sum();
        if stored.saturating_add(bytes) > limit {
            let message = format!(
                "all files together may take at most {} (serve.max_stored). Delete some",
                ByteSize(limit)
            );
            return Err(ApiError::too_large(message));
        }
        Ok(())
    }

    /// Numbers an upload, and commits it with its record. `staged` must hold the data already.
    pub fn add_upload(&self, mut upload: Upload, staged: StagedDir) -> Result<Upload, ApiError> {
        let mut state = self.state();
        self.require_storage(&state, upload.bytes)?;
        upload.number = state.uploads.last().map_or(0, |last| last.number + 1);
        write_json(&staged.path().join(RECORD), &upload)?;
        staged.commit()?;
        state.uploads.push(upload.clone());
        Ok(upload)
    }

    /// Deletes an upload, unless a queued or running job needs it.
    pub fn remove_upload(&self, id: &str) -> Result<(), ApiError> {
        let mut state = self.state();
        state.upload(id)?;
        if let Some(job) = state.jobs.iter().find(|job| job.is_active() && job.files().any(|file| file == id))
        {
            return Err(ApiError::invalid(format!("the job {} still needs this file", job.id)));
        }
        remove_atomically(&self.folder.file(id))?;
        state.uploads.retain(|upload| upload.id != id);
        Ok(())
    }

    pub fn data_path(&self, upload: &Upload) -> PathBuf {
        self.folder.file(&upload.id).join(&upload.stored_as)
    }

    /// Checks a request, and puts its job at the end of the queue.
    pub fn add_job(&self, request: JobRequest) -> Result<Job, ApiError> {
        let parent = self.adapter_of(&request.model)?;
        let (settings, learning_rate_multiplier) =
            request.resolve(&self.recipe, parent.as_ref().map(|job| &job.settings))?;
        let id = new_id("ftjob")?;
        let base = self.base_name();
        let short_base = base.rsplit('/').next().unwrap_or_default();
        let suffix = request.suffix.as_deref().unwrap_or_default();

        let mut state = self.state();
        let job = Job {
            format: FORMAT,
            adapter_name: format!("ft:{short_base}:{suffix}:{id}"),
            id,
            number: state.jobs.last().map_or(0, |last| last.number + 1),
            created_at: now(),
            finished_at: None,
            status: JobStatus::Queued,
            error: None,
            crashes: 0,
            method: request.method(),
            model: if parent.is_some() { request.model } else { base },
            parent: parent.map(|job| job.id),
            training_file: request.training_file,
            validation_file: request.validation_file,
            settings,
            learning_rate_multiplier,
            metadata: request.metadata,
            evaluation: None,
            trained_tokens: None,
        };
        for file in job.files() {
            state.upload(file)?;
        }
        let limit = self.recipe.serve.max_queue;
        if state.jobs.iter().filter(|job| job.status == JobStatus::Queued).count() >= limit {
            return Err(ApiError::busy(format!("{limit} jobs are waiting already (serve.max_queue)")));
        }

        let staged = StagedDir::new(&self.folder.job(&job.id))?;
        write_json(&staged.path().join(RECORD), &job)?;
        staged.commit()?;
        self.add_event(&job.id, "info", "queued");
        state.jobs.push(job.clone());
        self.work_queued.notify_all();
        Ok(job)
    }

    /// Cancels a job. A running job stops before its next step. Cancelling twice is not an error.
    pub fn cancel(&self, id: &str) -> Result<Job, ApiError> {
        let mut was_active = false;
        let job = self.update(id, |job| {
            was_active = job.is_active();
            if was_active {
                job.status = JobStatus::Cancelled;
            }
        })?;
        let job = job.ok_or_else(|| ApiError::not_found("job", id))?;
        if job.status != JobStatus::Cancelled {
            return Err(ApiError::invalid(format!("the job has ended already, as {}", json!(job.status))));
        }
        if was_active {
            self.add_event(id, "info", "cancelled");
        }
        Ok(job)
    }

    pub fn is_cancelled(&self, id: &str) -> bool {
        self.state().job(id).is_ok_and(|job| job.status == JobStatus::Cancelled)
    }

    pub fn add_logprob_request(&self, request: LogprobRequest) {
        self.state().logprob_requests.push_back(request);
        self.work_queued.notify_all();
    }

    /// Empties the queue of log-prob requests, and returns those whose clients are still connected.
    pub fn take_logprob_requests(&self) -> Vec<LogprobRequest> {
        self.state().logprob_requests.drain(..).filter(|request| !request.reply.is_closed()).collect()
    }

    /// Wakes the worker after a change to the streams or the catalog.
    pub fn announce_work(&self) {
        // The lock keeps the notice from falling between the worker's check and its wait.
        let _state = self.state();
        self.work_queued.notify_all();
    }

    /// Returns whether the ranks should stop sampling from `weights`, for other work than streams or because those are unloaded.
    pub fn has_other_work(&self, weights: &ServedWeights) -> bool {
        let is_unloaded = matches!(weights, ServedWeights::Whole(_))
            && self.catalog.models().iter().all(|model| model.weights != *weights);
        is_unloaded || self.state().has_queued_work()
    }

    /// Waits up to `timeout` for a queued job or a request, and returns whether there is one.
    pub fn wait_for_work(&self, timeout: Duration) -> bool {
        let is_idle =
            |state: &mut StoreState| !state.has_queued_work() && self.streams.next_weights().is_none();
        self.work_queued
            .wait_timeout_while(self.state(), timeout, is_idle)
            .is_ok_and(|(_, waited)| !waited.timed_out())
    }

    /// Marks the oldest waiting job as running, and returns it with the keys of its recipe.
    pub fn start_next(&self) -> Option<(Job, Keys)> {
        let next =
            self.state().jobs.iter().find(|job| job.status == JobStatus::Queued).map(|job| job.id.clone());
        let id = next?;
        // The lock was released in between, so a client may have cancelled the job.
        let job = self.advance(&id, |job| {
            if job.is_active() {
                job.status = JobStatus::Running;
            }
        });
        let job = job.filter(Job::is_active)?;

        let state = self.state();
        let folder = &self.folder;
        let path = |file: &String| json!(state.upload(file).ok().map(|upload| self.data_path(upload)));
        let mut keys = job.settings.clone();
        if let Some(file) = &job.validation_file {
            keys.insert("data.eval".into(), path(file));
        }
        let paths = [
            ("data.train", path(&job.training_file)),
            ("model.adapter", json!(job.parent.as_ref().map(|parent| folder.adapter(parent)))),
            ("output.dir", json!(folder.run(&job.id))),
            ("output.cache_dir", json!(folder.cache(&job.id))),
        ];
        keys.extend(paths.map(|(key, path)| (key.into(), path)));
        self.add_event(&job.id, "info", "started");
        Some((job, keys))
    }

    /// Records how an attempt at a job ended, and returns the job's new status. A cancelled job stays cancelled.
    pub fn record_outcome(&self, id: &str, outcome: JobOutcome) -> JobStatus {
        let trained_tokens = RunState::read(&self.folder.run(id)).and_then(|run| run.trained_tokens);
        let job = self.advance(id, |job| match outcome {
            _ if job.status == JobStatus::Cancelled => {}
            JobOutcome::Finished(evaluation) => {
                job.status = JobStatus::Succeeded;
                job.evaluation = evaluation;
                job.trained_tokens = trained_tokens;
            }
            JobOutcome::Stopped => job.status = JobStatus::Queued,
            JobOutcome::Failed(error) => {
                job.status = JobStatus::Failed;
                job.error = Some(error);
            }
        });
        let Some(job) = job else { return JobStatus::Cancelled };

        match (job.status, &job.error) {
            (_, Some(error)) => self.add_event(id, "error", &error.message),
            (JobStatus::Succeeded, _) => {
                self.add_event(id, "info", &format!("succeeded: the adapter is {}", job.adapter_name))
            }
            (JobStatus::Queued, _) => {
                self.add_event(id, "info", "saved, and will resume when the server starts again")
            }
            _ => {}
        }
        // Until the record says that the job has succeeded, a restart needs its checkpoints.
        if job.status != JobStatus::Succeeded || !self.state().unsaved.contains(id) {
            self.clean_up(&job);
        }
        job.status
    }

    /// Removes what an ended job no longer needs. A failed one keeps its checkpoints.
    fn clean_up(&self, job: &Job) {
        let cache = self.folder.cache(&job.id);
        let run = self.folder.run(&job.id);
        let unneeded = match job.status {
            JobStatus::Queued | JobStatus::Running => vec![],
            JobStatus::Failed => vec![cache],
            JobStatus::Succeeded => vec![cache, run.join(CHECKPOINTS)],
            JobStatus::Cancelled => vec![cache, run],
        };
        for folder in unneeded {
            let _ = fs::remove_dir_all(folder);
        }
    }

    /// Applies `change` to a job, on disk first and then in memory. Returns the changed job, or `None` for an unknown
    /// id.
    fn update(&self, id: &str, change: impl FnOnce(&mut Job)) -> Result<Option<Job>> {
        let mut state = self.state();
        let Some(stored) = state.jobs.iter_mut().find(|job| job.id == id) else { return Ok(None) };
        let job = stored.clone().changed_by(change);
        self.write_record(&job)?;
        *stored = job.clone();
        Ok(Some(job))
    }

    /// Does what `update` does for a change that the ranks have made. That holds even if the disk is full, so that one job
    /// cannot stop the server, and its record is written later.
    fn advance(&self, id: &str, change: impl FnOnce(&mut Job)) -> Option<Job> {
        let mut state = self.state();
        let stored = state.jobs.iter_mut().find(|job| job.id == id)?;
        *stored = stored.clone().changed_by(change);
        let job = stored.clone();
        if self.write_record(&job).is_err() {
            state.unsaved.insert(id.into());
        }
        Some(job)
    }

    pub fn retry_unsaved_records(&self) {
        let mut state = self.state();
        if state.unsaved.is_empty() || state.last_retry.is_some_and(|last| last.elapsed() < RETRY_INTERVAL) {
            return;
        }
        state.last_retry = Some(Instant::now());
        let StoreState { jobs, unsaved, .. } = &mut *state;
        unsaved.retain(|id| jobs.iter().any(|job| job.id == *id && self.write_record(job).is_err()));
    }

    fn write_record(&self, job: &Job) -> Result<()> {
        write_json(&self.folder.job(&job.id).join(RECORD), job)
    }

    pub fn add_event(&self, job: &str, level: &str, message: &str) {
        events::append(&self.folder.events(job), level, message, None);
    }

    /// Replaces the server's paths in a message with the names that clients know.
    pub fn hide_paths(&self, message: &str) -> String {
        let mut text = message.to_owned();
        for upload in self.state().uploads.iter().filter(|upload| message.contains(&upload.id)) {
            text = text.replace(&*self.data_path(upload).to_string_lossy(), &upload.filename);
        }
        text = text.replace(&format!("{}/", self.folder.path().display()), "");
        if self.recipe.model.path.contains('/') {
            text = text.replace(&self.recipe.model.path, &self.base_name());
        }
        text
    }
}

impl StoreState {
    fn has_queued_work(&self) -> bool {
        !self.logprob_requests.is_empty() || self.jobs.iter().any(|job| job.status == JobStatus::Queued)
    }

    pub fn upload(&self, id: &str) -> Result<&Upload, ApiError> {
        self.uploads.iter().find(|upload| upload.id == id).ok_or_else(|| ApiError::not_found("file", id))
    }

    pub fn job(&self, id: &str) -> Result<&Job, ApiError> {
        self.jobs.iter().find(|job| job.id == id).ok_or_else(|| ApiError::not_found("job", id))
    }
}

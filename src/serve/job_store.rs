//! Rank 0's account of uploads, jobs and waiting requests. Every change is on disk before it is made known.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytesize::ByteSize;
use serde_json::json;
use tokio::sync::oneshot;

use super::api_error::ApiError;
use super::events;
use super::job::{Job, JobError, JobStatus, Upload, new_id, now};
use super::request::JobRequest;
use super::server_dir::{FORMAT, RECORD, ServerDir};
use crate::error::Result;
use crate::recipe::{Keys, Recipe};
use crate::storage::{StagedDir, remove_atomically, write_json};
use crate::train::{CHECKPOINTS, Metrics};

const MAX_CRASHES: u32 = 2;

pub(super) struct JobStore {
    pub folder: ServerDir,
    pub recipe: Recipe,
    state: Mutex<StoreState>,
    changed: Condvar,
    _lock: File,
}

/// Uploads and jobs are in order of arrival.
#[derive(Default)]
pub(super) struct StoreState {
    pub is_ready: bool,
    pub uploads: Vec<Upload>,
    pub jobs: Vec<Job>,
    logprob_requests: VecDeque<LogprobRequest>,
}

/// A request for log-probs. Its rows lie in `scratch`, where the result is to go too.
pub(super) struct LogprobRequest {
    pub scratch: tempfile::TempDir,
    pub adapter: Option<Job>,
    /// It gets the folder back, with the warnings.
    pub reply: oneshot::Sender<Result<(tempfile::TempDir, Vec<String>)>>,
}

/// How a job's turn ended.
pub(super) enum JobOutcome {
    Finished(Option<Metrics>),
    Stopped,
    Failed(JobError),
}

impl JobStore {
    pub fn open(folder: ServerDir, recipe: Recipe) -> Result<Self> {
        let _lock = folder.lock_and_clean()?;
        let mut state =
            StoreState { uploads: folder.files()?, jobs: folder.jobs()?, ..StoreState::default() };
        state.uploads.sort_by_key(|upload| upload.number);
        state.jobs.sort_by_key(|job| job.number);
        let jobs = state.jobs.clone();
        let job_store = Self { folder, recipe, state: Mutex::new(state), changed: Condvar::new(), _lock };
        for job in jobs {
            match job.status {
                JobStatus::Running => job_store.recover(&job.id)?,
                _ => job_store.clean_up(&job),
            }
        }
        Ok(job_store)
    }

    /// The job was running when the ranks went down.
    fn recover(&self, id: &str) -> Result<()> {
        let reason = fs::read_to_string(self.folder.crash_message(id))
            .map(|words| format!(": {}", self.hide_paths(&words)));
        let reason = reason.unwrap_or_default();
        let job = self.update(id, |job| {
            job.crashes += 1;
            // A second crash is counted and judged in one write.
            job.status = if job.crashes < MAX_CRASHES { JobStatus::Queued } else { JobStatus::Failed };
            if job.status == JobStatus::Failed {
                let message =
                    format!("the ranks went down twice during this job, so it is not tried again{reason}");
                job.error = Some(JobError { code: "crashed".into(), message });
            }
        })?;
        match job.and_then(|job| job.error) {
            Some(job_error) => self.add_event(id, "error", &job_error.message),
            None => self.add_event(
                id,
                "warn",
                &format!("the ranks went down during this job, and it will resume{reason}"),
            ),
        }
        Ok(())
    }

    pub fn state(&self) -> MutexGuard<'_, StoreState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_ready(&self) {
        self.state().is_ready = true;
    }

    /// What clients call the base: its Hub id, or its folder's own name.
    pub fn base_name(&self) -> String {
        let path = &self.recipe.model.path;
        let folder = Path::new(path)
            .canonicalize()
            .ok()
            .and_then(|folder| Some(folder.file_name()?.to_string_lossy().into()));
        folder.unwrap_or(path.clone())
    }

    /// The job whose adapter has this name, or `None` for the base.
    pub fn adapter_of(&self, model: &str) -> Result<Option<Job>, ApiError> {
        if model == self.base_name() || model == self.recipe.model.path {
            return Ok(None);
        }
        match self.state().jobs.iter().find(|job| job.id == model || job.adapter_name == model) {
            Some(job) if job.status == JobStatus::Succeeded => Ok(Some(job.clone())),
            Some(job) => Err(ApiError::invalid(format!(
                "the job {} has no adapter, since it is {}",
                job.id,
                json!(job.status)
            ))),
            None => Err(ApiError::not_found("model", model)
                .with_hint(&format!("This server's base is {:?}", self.base_name()))),
        }
    }

    pub fn require_storage(&self, state: &StoreState, bytes: u64) -> Result<(), ApiError> {
        let limit = self.recipe.serve.max_stored.0;
        match state.uploads.iter().map(|upload| upload.bytes).sum::<u64>().saturating_add(bytes) > limit {
            true => Err(ApiError::too_large(format!(
                "all files together may take {} (serve.max_stored). Delete some",
                ByteSize(limit)
            ))),
            false => Ok(()),
        }
    }

    /// `staged` holds the data already.
    pub fn add_upload(&self, mut upload: Upload, staged: StagedDir) -> Result<Upload, ApiError> {
        let mut state = self.state();
        self.require_storage(&state, upload.bytes)?;
        upload.number = state.uploads.last().map_or(0, |last| last.number + 1);
        write_json(&staged.path().join(RECORD), &upload)?;
        staged.commit()?;
        state.uploads.push(upload.clone());
        Ok(upload)
    }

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

    pub fn add_job(&self, request: JobRequest) -> Result<Job, ApiError> {
        let parent = self.adapter_of(&request.model)?;
        let (settings, learning_rate_multiplier) =
            request.resolve(&self.recipe, parent.as_ref().map(|job| &job.settings))?;
        let (id, base, mut state) = (new_id("ftjob")?, self.base_name(), self.state());
        let job = Job {
            format: FORMAT,
            adapter_name: format!(
                "ft:{}:{}:{id}",
                base.rsplit('/').next().unwrap_or_default(),
                request.suffix.as_deref().unwrap_or_default()
            ),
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
        };
        job.files().try_for_each(|file| state.upload(file).map(drop))?;
        let limit = self.recipe.serve.max_queue;
        if state.jobs.iter().filter(|job| job.status == JobStatus::Queued).count() >= limit {
            return Err(ApiError::busy(format!("{limit} jobs are waiting already (serve.max_queue)")));
        }
        let staged = StagedDir::new(&self.folder.job(&job.id))?;
        write_json(&staged.path().join(RECORD), &job)?;
        staged.commit()?;
        self.add_event(&job.id, "info", "queued");
        state.jobs.push(job.clone());
        self.changed.notify_all();
        Ok(job)
    }

    /// A running job sees it before its next step.
    pub fn cancel(&self, id: &str) -> Result<Job, ApiError> {
        let mut was_active = false;
        let job = self.update(id, |job| {
            was_active = job.is_active();
            job.status = if was_active { JobStatus::Cancelled } else { job.status };
        })?;
        match job.ok_or_else(|| ApiError::not_found("job", id))? {
            job if job.status != JobStatus::Cancelled => {
                Err(ApiError::invalid(format!("the job has ended already, as {}", json!(job.status))))
            }
            job => {
                if was_active {
                    self.add_event(id, "info", "cancelled");
                }
                Ok(job)
            }
        }
    }

    pub fn is_cancelled(&self, id: &str) -> bool {
        self.state().job(id).is_ok_and(|job| job.status == JobStatus::Cancelled)
    }

    pub fn add_logprob_request(&self, request: LogprobRequest) {
        self.state().logprob_requests.push_back(request);
        self.changed.notify_all();
    }

    /// All whose clients are still there.
    pub fn take_logprob_requests(&self) -> Vec<LogprobRequest> {
        self.state().logprob_requests.drain(..).filter(|request| !request.reply.is_closed()).collect()
    }

    /// Whether there is work, after waiting a little for some.
    pub fn wait_for_work(&self, timeout: Duration) -> bool {
        let is_idle = |state: &mut StoreState| {
            state.logprob_requests.is_empty() && !state.jobs.iter().any(|job| job.status == JobStatus::Queued)
        };
        self.changed
            .wait_timeout_while(self.state(), timeout, is_idle)
            .is_ok_and(|(_, waited)| !waited.timed_out())
    }

    /// Marks the oldest waiting job as running, and returns it with the keys of its recipe.
    pub fn start_next(&self) -> Result<Option<(Job, Keys)>> {
        let next =
            self.state().jobs.iter().find(|job| job.status == JobStatus::Queued).map(|job| job.id.clone());
        let start =
            |job: &mut Job| job.status = if job.is_active() { JobStatus::Running } else { job.status };
        let job = next.map(|id| self.update(&id, start)).transpose()?.flatten();
        let Some(job) = job.filter(Job::is_active) else { return Ok(None) };
        let (state, folder) = (self.state(), &self.folder);
        let path = |file: &String| json!(state.upload(file).ok().map(|upload| self.data_path(upload)));
        let mut keys = job.settings.clone();
        keys.extend(job.validation_file.iter().map(|file| ("data.eval".into(), path(file))));
        let places = [
            ("data.train", path(&job.training_file)),
            ("model.adapter", json!(job.parent.as_ref().map(|parent| folder.adapter(parent)))),
            ("output.dir", json!(folder.run(&job.id))),
            ("output.cache_dir", json!(folder.cache(&job.id))),
        ];
        keys.extend(places.map(|(key, place)| (key.into(), place)));
        self.add_event(&job.id, "info", "started");
        Ok(Some((job, keys)))
    }

    pub fn record_outcome(&self, id: &str, turn: JobOutcome) -> Result<JobStatus> {
        let job = self.update(id, |job| match turn {
            _ if job.status == JobStatus::Cancelled => {}
            JobOutcome::Finished(evaluation) => {
                (job.status, job.evaluation) = (JobStatus::Succeeded, evaluation)
            }
            JobOutcome::Stopped => job.status = JobStatus::Queued,
            JobOutcome::Failed(job_error) => (job.status, job.error) = (JobStatus::Failed, Some(job_error)),
        })?;
        let Some(job) = job else { return Ok(JobStatus::Cancelled) };
        match (job.status, &job.error) {
            (_, Some(job_error)) => self.add_event(id, "error", &job_error.message),
            (JobStatus::Succeeded, _) => {
                self.add_event(id, "info", &format!("succeeded: the adapter is {}", job.adapter_name))
            }
            (JobStatus::Queued, _) => {
                self.add_event(id, "info", "saved, and will resume when the server starts again")
            }
            _ => {}
        }
        self.clean_up(&job);
        Ok(job.status)
    }

    /// Removes what an ended job no longer needs. A failed one keeps its checkpoints.
    fn clean_up(&self, job: &Job) {
        let (cache, run) = (self.folder.cache(&job.id), self.folder.run(&job.id));
        let unneeded = match job.status {
            JobStatus::Queued | JobStatus::Running => vec![],
            JobStatus::Failed => vec![cache],
            JobStatus::Succeeded => vec![cache, run.join(CHECKPOINTS)],
            JobStatus::Cancelled => vec![cache, run],
        };
        unneeded.iter().for_each(|folder| drop(fs::remove_dir_all(folder)));
    }

    fn update(&self, id: &str, update: impl FnOnce(&mut Job)) -> Result<Option<Job>> {
        let mut state = self.state();
        let Some(known) = state.jobs.iter_mut().find(|job| job.id == id) else { return Ok(None) };
        let mut job = known.clone();
        update(&mut job);
        job.finished_at = job.finished_at.or((!job.is_active()).then(now));
        write_json(&self.folder.job(id).join(RECORD), &job)?;
        *known = job.clone();
        Ok(Some(job))
    }

    pub fn add_event(&self, job: &str, level: &str, message: &str) {
        events::append(&self.folder.events(job), level, message, None);
    }

    /// A message with the names that clients know, in place of the server's paths.
    pub fn hide_paths(&self, message: &str) -> String {
        let named = |text: String, upload: &Upload| {
            text.replace(&*self.data_path(upload).to_string_lossy(), &upload.filename)
        };
        let text = self
            .state()
            .uploads
            .iter()
            .filter(|upload| message.contains(&upload.id))
            .fold(message.into(), named);
        let text = text.replace(&format!("{}/", self.folder.path().display()), "");
        match self.recipe.model.path.contains('/') {
            true => text.replace(&self.recipe.model.path, &self.base_name()),
            false => text,
        }
    }
}

impl StoreState {
    pub fn upload(&self, id: &str) -> Result<&Upload, ApiError> {
        self.uploads.iter().find(|upload| upload.id == id).ok_or_else(|| ApiError::not_found("file", id))
    }

    pub fn job(&self, id: &str) -> Result<&Job, ApiError> {
        self.jobs.iter().find(|job| job.id == id).ok_or_else(|| ApiError::not_found("job", id))
    }
}

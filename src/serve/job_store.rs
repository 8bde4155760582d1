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
use super::folder::{FORMAT, Folder, RECORD};
use super::job::{Fault, Job, Status, Upload, new_id, now};
use super::request::JobRequest;
use crate::error::Result;
use crate::recipe::{Keys, Recipe};
use crate::storage::{StagedDir, remove_atomically, write_json};
use crate::train::{CHECKPOINTS, Metrics};

const MOST_CRASHES: u32 = 2;

pub(super) struct JobStore {
    pub folder: Folder,
    pub recipe: Recipe,
    books: Mutex<Books>,
    changed: Condvar,
    _lock: File,
}

/// Uploads and jobs are in order of arrival.
#[derive(Default)]
pub(super) struct Books {
    pub is_ready: bool,
    pub uploads: Vec<Upload>,
    pub jobs: Vec<Job>,
    scorings: VecDeque<Scoring>,
}

/// A request for log-probs. Its rows lie in `scratch`, where the result is to go too.
pub(super) struct Scoring {
    pub scratch: tempfile::TempDir,
    pub adapter: Option<Job>,
    /// It gets the folder back, with the warnings.
    pub reply: oneshot::Sender<Result<(tempfile::TempDir, Vec<String>)>>,
}

/// How a job's turn ended.
pub(super) enum Turn {
    Finished(Option<Metrics>),
    Stopped,
    Failed(Fault),
}

impl JobStore {
    pub fn open(folder: Folder, recipe: Recipe) -> Result<Self> {
        let _lock = folder.claim()?;
        let mut books = Books { uploads: folder.files()?, jobs: folder.jobs()?, ..Books::default() };
        books.uploads.sort_by_key(|upload| upload.number);
        books.jobs.sort_by_key(|job| job.number);
        let jobs = books.jobs.clone();
        let job_store = Self { folder, recipe, books: Mutex::new(books), changed: Condvar::new(), _lock };
        for job in jobs {
            match job.status {
                Status::Running => job_store.recover(&job.id)?,
                _ => job_store.tidy(&job),
            }
        }
        Ok(job_store)
    }

    /// The job was running when the ranks went down.
    fn recover(&self, id: &str) -> Result<()> {
        let said = fs::read_to_string(self.folder.last_words(id))
            .map(|words| format!(": {}", self.for_clients(&words)));
        let said = said.unwrap_or_default();
        let job = self.change(id, |job| {
            job.crashes += 1;
            // A second crash is counted and judged in one write.
            job.status = if job.crashes < MOST_CRASHES { Status::Queued } else { Status::Failed };
            if job.status == Status::Failed {
                let message =
                    format!("the ranks went down twice during this job, so it is not tried again{said}");
                job.error = Some(Fault { code: "crashed".into(), message });
            }
        })?;
        match job.and_then(|job| job.error) {
            Some(fault) => self.tell(id, "error", &fault.message),
            None => self.tell(
                id,
                "warn",
                &format!("the ranks went down during this job, and it will resume{said}"),
            ),
        }
        Ok(())
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_ready(&self) {
        self.books().is_ready = true;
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
        match self.books().jobs.iter().find(|job| job.id == model || job.adapter_name == model) {
            Some(job) if job.status == Status::Succeeded => Ok(Some(job.clone())),
            Some(job) => Err(ApiError::invalid(format!(
                "the job {} has no adapter, since it is {}",
                job.id,
                json!(job.status)
            ))),
            None => Err(ApiError::unknown("model", model)
                .hinting(&format!("This server's base is {:?}", self.base_name()))),
        }
    }

    pub fn require_room(&self, books: &Books, bytes: u64) -> Result<(), ApiError> {
        let limit = self.recipe.serve.max_stored.0;
        match books.uploads.iter().map(|upload| upload.bytes).sum::<u64>().saturating_add(bytes) > limit {
            true => Err(ApiError::too_large(format!(
                "all files together may take {} (serve.max_stored). Delete some",
                ByteSize(limit)
            ))),
            false => Ok(()),
        }
    }

    /// `staged` holds the data already.
    pub fn add_upload(&self, mut upload: Upload, staged: StagedDir) -> Result<Upload, ApiError> {
        let mut books = self.books();
        self.require_room(&books, upload.bytes)?;
        upload.number = books.uploads.last().map_or(0, |last| last.number + 1);
        write_json(&staged.path().join(RECORD), &upload)?;
        staged.commit()?;
        books.uploads.push(upload.clone());
        Ok(upload)
    }

    pub fn remove_upload(&self, id: &str) -> Result<(), ApiError> {
        let mut books = self.books();
        books.upload(id)?;
        if let Some(job) = books.jobs.iter().find(|job| job.is_open() && job.files().any(|file| file == id)) {
            return Err(ApiError::invalid(format!("the job {} still needs this file", job.id)));
        }
        remove_atomically(&self.folder.file(id))?;
        books.uploads.retain(|upload| upload.id != id);
        Ok(())
    }

    pub fn data_path(&self, upload: &Upload) -> PathBuf {
        self.folder.file(&upload.id).join(&upload.stored_as)
    }

    pub fn add_job(&self, request: JobRequest) -> Result<Job, ApiError> {
        let parent = self.adapter_of(&request.model)?;
        let (settings, learning_rate_multiplier) =
            request.resolve(&self.recipe, parent.as_ref().map(|job| &job.settings))?;
        let (id, base, mut books) = (new_id("ftjob")?, self.base_name(), self.books());
        let job = Job {
            format: FORMAT,
            adapter_name: format!(
                "ft:{}:{}:{id}",
                base.rsplit('/').next().unwrap_or_default(),
                request.suffix.as_deref().unwrap_or_default()
            ),
            id,
            number: books.jobs.last().map_or(0, |last| last.number + 1),
            created_at: now(),
            finished_at: None,
            status: Status::Queued,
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
        job.files().try_for_each(|file| books.upload(file).map(drop))?;
        let limit = self.recipe.serve.max_queue;
        if books.jobs.iter().filter(|job| job.status == Status::Queued).count() >= limit {
            return Err(ApiError::busy(format!("{limit} jobs are waiting already (serve.max_queue)")));
        }
        let staged = StagedDir::new(&self.folder.job(&job.id))?;
        write_json(&staged.path().join(RECORD), &job)?;
        staged.commit()?;
        self.tell(&job.id, "info", "queued");
        books.jobs.push(job.clone());
        self.changed.notify_all();
        Ok(job)
    }

    /// A running job sees it before its next step.
    pub fn cancel(&self, id: &str) -> Result<Job, ApiError> {
        let mut was_open = false;
        let job = self.change(id, |job| {
            was_open = job.is_open();
            job.status = if was_open { Status::Cancelled } else { job.status };
        })?;
        match job.ok_or_else(|| ApiError::unknown("job", id))? {
            job if job.status != Status::Cancelled => {
                Err(ApiError::invalid(format!("the job has ended already, as {}", json!(job.status))))
            }
            job => {
                if was_open {
                    self.tell(id, "info", "cancelled");
                }
                Ok(job)
            }
        }
    }

    pub fn is_cancelled(&self, id: &str) -> bool {
        self.books().job(id).is_ok_and(|job| job.status == Status::Cancelled)
    }

    pub fn add_scoring(&self, scoring: Scoring) {
        self.books().scorings.push_back(scoring);
        self.changed.notify_all();
    }

    /// All whose clients are still there.
    pub fn take_scorings(&self) -> Vec<Scoring> {
        self.books().scorings.drain(..).filter(|scoring| !scoring.reply.is_closed()).collect()
    }

    /// Whether there is work, after waiting a little for some.
    pub fn wait_for_work(&self, patience: Duration) -> bool {
        let is_idle = |books: &mut Books| {
            books.scorings.is_empty() && !books.jobs.iter().any(|job| job.status == Status::Queued)
        };
        self.changed
            .wait_timeout_while(self.books(), patience, is_idle)
            .is_ok_and(|(_, waited)| !waited.timed_out())
    }

    /// Marks the oldest waiting job as running, and returns it with the keys of its recipe.
    pub fn start_next(&self) -> Result<Option<(Job, Keys)>> {
        let next =
            self.books().jobs.iter().find(|job| job.status == Status::Queued).map(|job| job.id.clone());
        let start = |job: &mut Job| job.status = if job.is_open() { Status::Running } else { job.status };
        let job = next.map(|id| self.change(&id, start)).transpose()?.flatten();
        let Some(job) = job.filter(Job::is_open) else { return Ok(None) };
        let (books, folder) = (self.books(), &self.folder);
        let path = |file: &String| json!(books.upload(file).ok().map(|upload| self.data_path(upload)));
        let mut keys = job.settings.clone();
        keys.extend(job.validation_file.iter().map(|file| ("data.eval".into(), path(file))));
        let places = [
            ("data.train", path(&job.training_file)),
            ("model.adapter", json!(job.parent.as_ref().map(|parent| folder.adapter(parent)))),
            ("output.dir", json!(folder.run(&job.id))),
            ("output.cache_dir", json!(folder.cache(&job.id))),
        ];
        keys.extend(places.map(|(key, place)| (key.into(), place)));
        self.tell(&job.id, "info", "started");
        Ok(Some((job, keys)))
    }

    pub fn end_turn(&self, id: &str, turn: Turn) -> Result<Status> {
        let job = self.change(id, |job| match turn {
            _ if job.status == Status::Cancelled => {}
            Turn::Finished(evaluation) => (job.status, job.evaluation) = (Status::Succeeded, evaluation),
            Turn::Stopped => job.status = Status::Queued,
            Turn::Failed(fault) => (job.status, job.error) = (Status::Failed, Some(fault)),
        })?;
        let Some(job) = job else { return Ok(Status::Cancelled) };
        match (job.status, &job.error) {
            (_, Some(fault)) => self.tell(id, "error", &fault.message),
            (Status::Succeeded, _) => {
                self.tell(id, "info", &format!("succeeded: the adapter is {}", job.adapter_name))
            }
            (Status::Queued, _) => {
                self.tell(id, "info", "saved, and will resume when the server starts again")
            }
            _ => {}
        }
        self.tidy(&job);
        Ok(job.status)
    }

    /// Removes what an ended job no longer needs. A failed one keeps its checkpoints.
    fn tidy(&self, job: &Job) {
        let (cache, run) = (self.folder.cache(&job.id), self.folder.run(&job.id));
        let spent = match job.status {
            Status::Queued | Status::Running => vec![],
            Status::Failed => vec![cache],
            Status::Succeeded => vec![cache, run.join(CHECKPOINTS)],
            Status::Cancelled => vec![cache, run],
        };
        spent.iter().for_each(|folder| drop(fs::remove_dir_all(folder)));
    }

    fn change(&self, id: &str, change: impl FnOnce(&mut Job)) -> Result<Option<Job>> {
        let mut books = self.books();
        let Some(known) = books.jobs.iter_mut().find(|job| job.id == id) else { return Ok(None) };
        let mut job = known.clone();
        change(&mut job);
        job.finished_at = job.finished_at.or((!job.is_open()).then(now));
        write_json(&self.folder.job(id).join(RECORD), &job)?;
        *known = job.clone();
        Ok(Some(job))
    }

    pub fn tell(&self, job: &str, level: &str, message: &str) {
        events::append(&self.folder.events(job), level, message, None);
    }

    /// A message with the names that clients know, in place of the server's paths.
    pub fn for_clients(&self, message: &str) -> String {
        let named = |text: String, upload: &Upload| {
            text.replace(&*self.data_path(upload).to_string_lossy(), &upload.filename)
        };
        let text = self
            .books()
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

impl Books {
    pub fn upload(&self, id: &str) -> Result<&Upload, ApiError> {
        self.uploads.iter().find(|upload| upload.id == id).ok_or_else(|| ApiError::unknown("file", id))
    }

    pub fn job(&self, id: &str) -> Result<&Job, ApiError> {
        self.jobs.iter().find(|job| job.id == id).ok_or_else(|| ApiError::unknown("job", id))
    }
}

//! The records of uploads and jobs, as they are stored and as clients see them.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::request::is_builtin_template;
use crate::error::{Error, Result};
use crate::recipe::{Keys, Method};

/// A finished job's adapter can be downloaded as a file, whose id is this prefix followed by the job's id.
pub(super) const RESULT_PREFIX: &str = "file-";

/// An uploaded data file, as its record.json stores it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Upload {
    pub format: u64,
    pub id: String,
    /// The sequence number, which orders uploads by arrival.
    pub number: u64,
    pub created_at: u64,
    /// The name that the client gave the file. It is never used in a path.
    pub filename: String,
    /// The name of the data file in the upload's folder.
    pub stored_as: String,
    pub bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum JobStatus {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

/// A fine-tuning job, as its record.json stores it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Job {
    pub format: u64,
    pub id: String,
    /// The sequence number, which orders jobs by arrival.
    pub number: u64,
    pub created_at: u64,
    pub finished_at: Option<u64>,
    pub status: JobStatus,
    pub error: Option<JobError>,
    /// The number of times that the ranks went down while this job was running.
    pub crashes: u32,
    pub method: Method,
    /// The name of the model that the job starts from: the base model, or an adapter as the client named it.
    pub model: String,
    /// The id of the job whose adapter this one starts from, if it does not start from the base model.
    pub parent: Option<String>,
    /// The name of this job's adapter, which clients see as `fine_tuned_model` once the job has succeeded.
    pub adapter_name: String,
    pub training_file: String,
    pub validation_file: Option<String>,
    /// The value of every recipe key that a job may set, so that later changes to the server's recipe do not affect
    /// it.
    pub settings: Keys,
    pub learning_rate_multiplier: f64,
    pub metadata: Option<BTreeMap<String, String>>,
    /// The last held-out metrics, once the job has succeeded.
    pub evaluation: Option<serde_json::Map<String, Value>>,
    /// The tokens of all the job's steps, once it has succeeded.
    #[serde(default)]
    pub trained_tokens: Option<u64>,
}

/// The reason that a job failed, as clients see it under `error`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct JobError {
    pub code: String,
    pub message: String,
}

impl Upload {
    /// Returns the upload as OpenAI's file object.
    pub fn to_json(&self) -> Value {
        file_json(&self.id, self.bytes, self.created_at, &self.filename, "fine-tune")
    }
}

fn file_json(id: &str, bytes: u64, created_at: u64, filename: &str, purpose: &str) -> Value {
    json!({
        "object": "file",
        "id": id,
        "bytes": bytes,
        "created_at": created_at,
        "filename": filename,
        "purpose": purpose,
        "status": "processed",
    })
}

impl Job {
    /// Makes the failed job that stands for a folder whose record cannot be read. The folder is left as it is.
    pub fn with_damaged_record(id: String) -> Self {
        Self {
            format: 0,
            adapter_name: id.clone(),
            id,
            number: 0,
            created_at: 0,
            finished_at: Some(now()),
            status: JobStatus::Failed,
            error: Some(JobError {
                code: "damaged_record".into(),
                message: "the job's record.json cannot be read".into(),
            }),
            crashes: 0,
            method: Method::Sft,
            model: String::new(),
            parent: None,
            training_file: String::new(),
            validation_file: None,
            settings: Keys::new(),
            learning_rate_multiplier: 1.0,
            metadata: None,
            evaluation: None,
            trained_tokens: None,
        }
    }

    /// Applies `change`, and notes the time if that ends the job.
    pub fn changed_by(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        if !self.is_active() {
            self.finished_at.get_or_insert_with(now);
        }
        self
    }

    /// Returns whether the job is queued or running.
    pub fn is_active(&self) -> bool {
        matches!(self.status, JobStatus::Queued | JobStatus::Running)
    }

    /// Returns the ids of the uploads that the job reads.
    pub fn files(&self) -> impl Iterator<Item = &String> {
        [&self.training_file].into_iter().chain(&self.validation_file)
    }

    fn result_file_id(&self) -> String {
        format!("{RESULT_PREFIX}{}", self.id)
    }

    /// Returns OpenAI's file object for the archive of the job's adapter, whose size is `bytes`.
    pub fn result_file_json(&self, bytes: u64) -> Value {
        let created_at = self.finished_at.unwrap_or_default();
        let filename = format!("{}.tar", self.id);
        file_json(&self.result_file_id(), bytes, created_at, &filename, "fine-tune-results")
    }

    /// Returns the adapter of a job that has succeeded as OpenAI's checkpoint object. `train_loss` is that of its last `step`.
    pub fn checkpoint_json(&self, step: u64, train_loss: Option<f64>) -> Value {
        let held_out_loss = self.evaluation.as_ref().and_then(|metrics| metrics.get("eval_loss"));
        json!({
            "object": "fine_tuning.job.checkpoint",
            "id": self.id.replace("ftjob", "ftckpt"),
            "created_at": self.finished_at,
            "fine_tuning_job_id": self.id,
            "fine_tuned_model_checkpoint": self.adapter_name,
            "step_number": step,
            "metrics": {
                "step": step,
                "train_loss": train_loss,
                "full_valid_loss": held_out_loss,
            },
        })
    }

    /// Returns the job as OpenAI's fine-tuning job object, with `settings` and `evaluation` added.
    pub fn to_json(&self) -> Value {
        let setting = |key: &str| self.settings.get(key).cloned().unwrap_or_default();
        // OpenAI's `n_epochs` can express only a whole number of epochs.
        let n_epochs = match setting("train.epochs").as_f64() {
            Some(epochs) if epochs.fract() == 0.0 && setting("train.max_steps").is_null() => {
                json!(epochs as u64)
            }
            _ => json!("auto"),
        };
        let hyperparameters = json!({
            "n_epochs": n_epochs,
            "batch_size": setting("train.batch_size"),
            "learning_rate_multiplier": self.learning_rate_multiplier,
        });
        let kind = if self.method == Method::Dpo { "dpo" } else { "supervised" };
        let mut method_hyperparameters = hyperparameters.clone();
        if self.method == Method::Dpo {
            method_hyperparameters["beta"] = setting("dpo.beta");
        }

        // A template file is a path on the server, which clients must not see.
        let mut settings = self.settings.clone();
        settings.retain(|key, value| key != "data.template" || is_builtin_template(value));

        let succeeded = self.status == JobStatus::Succeeded;
        json!({
            "object": "fine_tuning.job",
            "id": self.id,
            "created_at": self.created_at,
            "finished_at": self.finished_at,
            "status": self.status,
            "error": self.error,
            "model": self.model,
            "fine_tuned_model": succeeded.then_some(&self.adapter_name),
            "organization_id": "zrl",
            "training_file": self.training_file,
            "validation_file": self.validation_file,
            "result_files": Vec::from_iter(succeeded.then(|| self.result_file_id())),
            "trained_tokens": self.trained_tokens,
            "seed": setting("train.seed"),
            "hyperparameters": hyperparameters,
            "method": { "type": kind, kind: { "hyperparameters": method_hyperparameters } },
            "metadata": self.metadata,
            "settings": settings,
            "evaluation": self.evaluation,
        })
    }
}

/// Returns a random id of the form `prefix-` and 24 hexadecimal digits.
pub(super) fn new_id(prefix: &str) -> Result<String> {
    let mut bytes = [0; 12];
    getrandom::fill(&mut bytes).map_err(|error| Error::Failure(format!("cannot generate an id: {error}")))?;
    Ok(bytes.iter().fold(format!("{prefix}-"), |id, byte| format!("{id}{byte:02x}")))
}

/// Returns the current Unix time in seconds.
pub(super) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

//! The records of uploads and jobs, as they are stored and as clients see them.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::request::is_builtin_template;
use crate::error::{Error, Result};
use crate::recipe::{Keys, Method};

/// A finished job's adapter is also a file, whose id is this and the job's.
pub(super) const RESULT_PREFIX: &str = "file-";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Upload {
    pub format: u64,
    pub id: String,
    /// Counts up in order of arrival.
    pub number: u64,
    pub created_at: u64,
    /// As the client called it. It is never part of a path.
    pub filename: String,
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

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Job {
    pub format: u64,
    pub id: String,
    pub number: u64,
    pub created_at: u64,
    pub finished_at: Option<u64>,
    pub status: JobStatus,
    pub error: Option<JobError>,
    /// The times that the ranks went down while it ran.
    pub crashes: u32,
    pub method: Method,
    /// As the client named it.
    pub model: String,
    /// The job whose adapter it starts from.
    pub parent: Option<String>,
    /// The name of its adapter, once it has succeeded.
    pub adapter_name: String,
    pub training_file: String,
    pub validation_file: Option<String>,
    /// Every recipe key that a job may set, so that a later change to the server's recipe leaves it as it is.
    pub settings: Keys,
    pub learning_rate_multiplier: f64,
    pub metadata: Option<BTreeMap<String, String>>,
    pub evaluation: Option<serde_json::Map<String, Value>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct JobError {
    pub code: String,
    pub message: String,
}

impl Upload {
    pub fn to_json(&self) -> Value {
        json!({
            "object": "file",
            "id": self.id,
            "bytes": self.bytes,
            "created_at": self.created_at,
            "filename": self.filename,
            "purpose": "fine-tune",
            "status": "processed",
        })
    }
}

impl Job {
    pub fn is_active(&self) -> bool {
        matches!(self.status, JobStatus::Queued | JobStatus::Running)
    }

    pub fn result_file_json(&self, bytes: u64) -> Value {
        let (id, created_at) = (format!("{RESULT_PREFIX}{}", self.id), self.finished_at.unwrap_or_default());
        let filename = format!("{}.tar", self.id);
        let mut to_json = Upload {
            format: self.format,
            id,
            number: 0,
            created_at,
            filename,
            stored_as: String::new(),
            bytes,
        }
        .to_json();
        to_json["purpose"] = json!("fine-tune-results");
        to_json
    }

    pub fn files(&self) -> impl Iterator<Item = &String> {
        [&self.training_file].into_iter().chain(&self.validation_file)
    }

    pub fn to_json(&self) -> Value {
        let setting = |key: &str| self.settings.get(key).cloned().unwrap_or_default();
        let epochs = setting("train.epochs").as_f64().filter(|epochs| epochs.fract() == 0.0);
        let shared = json!({
            "n_epochs": epochs.filter(|_| setting("train.max_steps").is_null()).map_or(json!("auto"), |epochs| json!(epochs as u64)),
            "batch_size": setting("train.batch_size"),
            "learning_rate_multiplier": self.learning_rate_multiplier,
        });
        let (mut own, kind) = (shared.clone(), if self.method == Method::Dpo { "dpo" } else { "supervised" });
        if self.method == Method::Dpo {
            own["beta"] = setting("dpo.beta");
        }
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
            "result_files": Vec::from_iter(succeeded.then(|| format!("{RESULT_PREFIX}{}", self.id))),
            "seed": setting("train.seed"),
            "hyperparameters": shared,
            "method": { "type": kind, kind: { "hyperparameters": own } },
            "metadata": self.metadata,
            "settings": settings,
            "evaluation": self.evaluation,
        })
    }
}

pub(super) fn new_id(prefix: &str) -> Result<String> {
    let mut bytes = [0; 12];
    getrandom::fill(&mut bytes).map_err(|error| Error::Failure(format!("cannot draw an id: {error}")))?;
    Ok(bytes.iter().fold(format!("{prefix}-"), |id, byte| format!("{id}{byte:02x}")))
}

pub(super) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

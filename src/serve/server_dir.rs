//! The layout of the server's `output.dir`, and the record of which base model its jobs belong to.

use std::fs::{self};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checkpoint::names::MODEL;
use crate::error::{AtPath, Error, Result, bad_input};
use crate::hub::Pins;
use crate::recipe::Recipe;
use crate::storage::{STAGING_PREFIX, WatchedFile, eventually, names_in, read_json, try_lock, write_json};

/// The format version of server.json, and of the record of each file and job.
pub(super) const FORMAT: u64 = 1;
const SERVER: &str = "server.json";
const LOCK: &str = ".zrl-lock";
const FILES: &str = "files";
const JOBS: &str = "jobs";
const SCRATCH: &str = "scratch";
pub(super) const RECORD: &str = "record.json";
/// How long to wait for the lock, which a server that was just killed may still hold.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// The absolute path of the server's `output.dir`.
#[derive(Clone)]
pub(super) struct ServerDir(PathBuf);

/// The content of server.json.
#[derive(Default, Serialize, Deserialize)]
struct ServerRecord {
    format: u64,
    /// The base model's path and fingerprint, once it has been opened.
    base: Option<(String, String)>,
    pins: Pins,
}

impl ServerDir {
    pub fn of(recipe: &Recipe) -> Result<Self> {
        let path = recipe.output_dir("serve");
        Ok(Self(std::path::absolute(&path).reading(&path)?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Locks the folder against other servers until the returned file is dropped, and removes what a killed server
    /// left half-written. A folder that holds anything but a server's files is rejected.
    pub fn lock_and_clean(&self) -> Result<WatchedFile> {
        let unusable = |error: Error| Error::Input(format!("output.dir cannot be used: {error}"));
        let is_server_dir = self.0.join(SERVER).exists();
        let is_ignored =
            |name: &String| [LOCK, "lost+found"].contains(&name.as_str()) || name.starts_with(STAGING_PREFIX);
        let names = names_in(&self.0)?;
        if !is_server_dir && let Some(name) = names.iter().find(|name| !is_ignored(name)) {
            bad_input!(
                "{} holds {name}, and is not a server's folder. Choose another output.dir",
                self.0.display()
            );
        }

        let Some(lock) = eventually(LOCK_TIMEOUT, || try_lock(&self.0.join(LOCK))).map_err(unusable)? else {
            bad_input!("another server is using {}", self.0.display());
        };
        if is_server_dir {
            // Reading the record rejects a folder that a newer zrl wrote.
            self.server_record()?;
        } else {
            write_json(&self.0.join(SERVER), &ServerRecord { format: FORMAT, ..ServerRecord::default() })?;
        }

        for folder in [FILES, JOBS, SCRATCH].map(|name| self.0.join(name)) {
            fs::create_dir_all(&folder).writing(&folder)?;
            for name in names_in(&folder)?.iter().filter(|name| name.starts_with(STAGING_PREFIX)) {
                fs::remove_dir_all(folder.join(name)).writing(&folder)?;
            }
        }
        Ok(lock)
    }

    /// Returns the Hub commits at which the base model was recorded, so that a restart loads the same weights.
    pub fn pins(&self) -> Result<Pins> {
        Ok(self.server_record()?.pins)
    }

    /// Records the base model. Fails if the folder has jobs for a different one, on which their adapters would be
    /// meaningless.
    pub fn bind_to_base(&self, path: &str, fingerprint: &str, pins: &Pins) -> Result<()> {
        let recorded = self.server_record()?;
        let record = ServerRecord {
            format: FORMAT,
            base: Some((path.into(), fingerprint.into())),
            pins: pins.clone(),
        };
        // A restart writes nothing, so that it works on a full disk.
        if serde_json::json!(record) == serde_json::json!(recorded) {
            return Ok(());
        }
        if let Some((recorded_path, recorded_fingerprint)) = recorded.base
            && recorded_fingerprint != fingerprint
            && !names_in(&self.0.join(JOBS))?.is_empty()
        {
            bad_input!(
                "{} holds jobs on {recorded_path} as it was then, and {path} has other weights, config or \
                 quantisation. Choose another output.dir",
                self.0.display()
            );
        }
        write_json(&self.0.join(SERVER), &record)
    }

    fn server_record(&self) -> Result<ServerRecord> {
        read_record(&self.0.join(SERVER))?
    }

    /// Reads the records of all uploaded files.
    pub fn files<T: DeserializeOwned>(&self) -> Result<Records<T>> {
        records_in(&self.0.join(FILES))
    }

    /// Reads the records of all jobs.
    pub fn jobs<T: DeserializeOwned>(&self) -> Result<Records<T>> {
        records_in(&self.0.join(JOBS))
    }

    /// Returns the folder of an uploaded file, which holds its data and its record.
    pub fn file(&self, id: &str) -> PathBuf {
        self.0.join(FILES).join(id)
    }

    /// Returns the folder of a job.
    pub fn job(&self, id: &str) -> PathBuf {
        self.0.join(JOBS).join(id)
    }

    /// Returns the folder that serves as a job's own `output.dir`.
    pub fn run(&self, job: &str) -> PathBuf {
        self.job(job).join("run")
    }

    /// Returns the folder of a finished job's adapter.
    pub fn adapter(&self, job: &str) -> PathBuf {
        self.run(job).join(MODEL)
    }

    /// Returns a job's cache folder. Each job has its own, so that no other job can change its result, and so that
    /// the cache can be removed when the job ends.
    pub fn cache(&self, job: &str) -> PathBuf {
        self.job(job).join("cache")
    }

    /// Returns the file in which a rank leaves a job's error, in case the ranks go down before it is recorded.
    pub fn crash_message(&self, job: &str) -> PathBuf {
        self.job(job).join("fault.txt")
    }

    pub fn events(&self, job: &str) -> PathBuf {
        self.job(job).join("events.jsonl")
    }

    /// Creates a temporary folder. If the server is killed before dropping it, the next start removes it.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        let folder = self.0.join(SCRATCH);
        tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(&folder).writing(&folder)
    }
}

/// The id of each file or job, with its record or the reason why that cannot be read.
pub(super) type Records<T> = Vec<(String, Result<T>)>;

/// A damaged record is one entry's fault, but one of a newer zrl makes the whole folder unusable.
fn records_in<T: DeserializeOwned>(folder: &Path) -> Result<Records<T>> {
    let ids = names_in(folder)?.into_iter().filter(|name| !name.starts_with('.'));
    ids.map(|id| Ok((id.clone(), read_record(&folder.join(id).join(RECORD))?))).collect()
}

/// The outer error is that of a newer format, and the inner one that of any damage.
fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Result<T>> {
    let json = read_json::<Value>(path);
    if let Some(format) =
        json.as_ref().ok().and_then(|json| json["format"].as_u64()).filter(|&format| format > FORMAT)
    {
        bad_input!("{} has format {format}, which needs a newer zrl", path.display());
    }
    Ok(json.and_then(|json| serde_json::from_value(json).reading(path)))
}

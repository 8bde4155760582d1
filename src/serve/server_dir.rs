//! The server's folder: where each thing lies, and which base it belongs to.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{AtPath, Error, Result, bad_input};
use crate::hub::Pins;
use crate::recipe::Recipe;
use crate::storage::{STAGING_PREFIX, eventually, names_in, read_json, try_lock, write_json};
use crate::train::MODEL;

/// Of server.json, and of each file's and job's record.
pub(super) const FORMAT: u64 = 1;
const SERVER: &str = "server.json";
const LOCK: &str = ".zrl-lock";
const FILES: &str = "files";
const JOBS: &str = "jobs";
const SCRATCH: &str = "scratch";
pub(super) const RECORD: &str = "record.json";
/// Time for a server that was just killed to let go of the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(super) struct ServerDir(PathBuf);

#[derive(Default, Serialize, Deserialize)]
struct ServerRecord {
    format: u64,
    /// The base's path and fingerprint, once it has been opened.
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

    /// Takes the folder for as long as the lock is held, and clears what a killed server left half-written.
    pub fn lock_and_clean(&self) -> Result<File> {
        let unusable = |error: Error| Error::Input(format!("output.dir cannot be used: {error}"));
        let is_server_dir = self.0.join(SERVER).exists();
        let is_ignored =
            |name: &String| [LOCK, "lost+found"].contains(&name.as_str()) || name.starts_with(STAGING_PREFIX);
        if let Some(name) = names_in(&self.0)?.iter().find(|name| !is_server_dir && !is_ignored(name)) {
            bad_input!("{} holds {name}, and no server's jobs. Choose another output.dir", self.0.display());
        }
        let Some(lock) = eventually(LOCK_TIMEOUT, || try_lock(&self.0.join(LOCK))).map_err(unusable)? else {
            bad_input!("another server is using {}", self.0.display());
        };
        match is_server_dir {
            true => self.server_record().map(drop)?,
            false => {
                write_json(&self.0.join(SERVER), &ServerRecord { format: FORMAT, ..ServerRecord::default() })?
            }
        }
        for folder in [FILES, JOBS, SCRATCH].map(|name| self.0.join(name)) {
            fs::create_dir_all(&folder).writing(&folder)?;
            for name in names_in(&folder)?.iter().filter(|name| name.starts_with(STAGING_PREFIX)) {
                fs::remove_dir_all(folder.join(name)).writing(&folder)?;
            }
        }
        Ok(lock)
    }

    /// The Hub commits that the base had when the first job could have run.
    pub fn pins(&self) -> Result<Pins> {
        Ok(self.server_record()?.pins)
    }

    /// An adapter means nothing on another base.
    pub fn bind_to_base(&self, path: &str, fingerprint: &str, pins: &Pins) -> Result<()> {
        match self.server_record()?.base {
            Some((before, known)) if known != fingerprint && !names_in(&self.0.join(JOBS))?.is_empty() => {
                bad_input!(
                    "{} holds jobs on {before} as it was then, and {path} has other weights, config or quantisation. \
                 Choose another output.dir",
                    self.0.display()
                )
            }
            _ => {
                let base = Some((path.into(), fingerprint.into()));
                write_json(&self.0.join(SERVER), &ServerRecord { format: FORMAT, base, pins: pins.clone() })
            }
        }
    }

    fn server_record(&self) -> Result<ServerRecord> {
        read_record(&self.0.join(SERVER))
    }

    pub fn files<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        records_in(&self.0.join(FILES))
    }

    pub fn jobs<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        records_in(&self.0.join(JOBS))
    }

    pub fn file(&self, id: &str) -> PathBuf {
        self.0.join(FILES).join(id)
    }

    pub fn job(&self, id: &str) -> PathBuf {
        self.0.join(JOBS).join(id)
    }

    /// A job's `output.dir`.
    pub fn run(&self, job: &str) -> PathBuf {
        self.job(job).join("run")
    }

    pub fn adapter(&self, job: &str) -> PathBuf {
        self.run(job).join(MODEL)
    }

    /// A job has a cache of its own, so that no other job can change its result and none outlives it.
    pub fn cache(&self, job: &str) -> PathBuf {
        self.job(job).join("cache")
    }

    /// What a rank said before it went down.
    pub fn crash_message(&self, job: &str) -> PathBuf {
        self.job(job).join("fault.txt")
    }

    pub fn events(&self, job: &str) -> PathBuf {
        self.job(job).join("events.jsonl")
    }

    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        let folder = self.0.join(SCRATCH);
        tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(&folder).writing(&folder)
    }
}

fn records_in<T: DeserializeOwned>(folder: &Path) -> Result<Vec<T>> {
    let folders = names_in(folder)?.into_iter().filter(|name| !name.starts_with('.'));
    folders.map(|name| read_record(&folder.join(name).join(RECORD))).collect()
}

fn read_record<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let json: Value = read_json(path)?;
    if json["format"].as_u64().is_some_and(|format| format > FORMAT) {
        bad_input!("{} has format {}, which needs a newer zrl", path.display(), json["format"]);
    }
    serde_json::from_value(json).reading(path)
}

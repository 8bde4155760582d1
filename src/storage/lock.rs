//! File locks between processes, and waiting for what another process does.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use super::atomic::parent_of;
use crate::error::{AtPath, Result};

/// Waits for the lock on `path` and takes it. The lock is held until the returned file is dropped or the process
/// dies.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let file = open_lock_file(path)?;
    // Some network file systems have no locks. Work may then be done twice, but each result is still written
    // atomically.
    let _ = file.lock();
    Ok(file)
}

/// Takes the lock on `path`, or returns `None` if another process holds it.
pub(crate) fn try_lock(path: &Path) -> Result<Option<File>> {
    let file = open_lock_file(path)?;
    Ok((!matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock))).then_some(file))
}

fn open_lock_file(path: &Path) -> Result<File> {
    fs::create_dir_all(parent_of(path)).writing(path)?;
    File::options().create(true).append(true).open(path).writing(path)
}

/// Polls `attempt` until it returns a value, or returns `None` once `timeout` has passed.
pub(crate) fn eventually<T>(timeout: Duration, attempt: impl Fn() -> Result<Option<T>>) -> Result<Option<T>> {
    let began = Instant::now();
    loop {
        match attempt()? {
            None if began.elapsed() < timeout => std::thread::sleep(Duration::from_millis(50)),
            outcome => return Ok(outcome),
        }
    }
}

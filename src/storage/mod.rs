//! Files that appear whole or not at all, locks, and fingerprints.

mod atomic;
mod encoding;
mod fingerprint;

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

pub(crate) use atomic::{
    STAGING_PREFIX, StagedDir, StagedFile, remove_atomically, sync, write_json, write_text,
};
pub(crate) use encoding::guess_encoding;
pub(crate) use fingerprint::{checksum, fingerprint, fingerprint_file};

use crate::error::{AtPath, Result, bad_input};

/// A small text file, such as a config or a template.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).reading(path)?;
    refuse_lfs_pointer(path, &bytes)?;
    // `decode` lets a byte order mark, as Windows editors write one, override the guess.
    let (text, encoding, malformed) = guess_encoding(bytes.as_slice()).reading(path)?.decode(&bytes);
    if malformed {
        bad_input!("{} has bytes that are not {} text: save it as UTF-8", path.display(), encoding.name());
    }
    Ok(text.into_owned())
}

/// Every kind of line end as `\n`.
pub(crate) fn with_newlines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).reading(path)
}

pub(crate) fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        bad_input!("{} is a Git LFS pointer, not the file itself: run `git lfs pull` there", path.display());
    }
    Ok(())
}

/// Sorted, and none if there is no such folder. Any other failure is an error, and never taken for emptiness.
pub(crate) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        entries => entries.reading(folder)?,
    };
    let names = entries.map(|entry| Ok(entry.reading(folder)?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// The folder for users' caches: `$XDG_CACHE_HOME`, or `~/.cache`.
pub(crate) fn user_cache_dir() -> PathBuf {
    let home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache");
    std::env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map_or_else(home, PathBuf::from)
}

pub(crate) fn default_cache_dir() -> PathBuf {
    user_cache_dir().join("zrl")
}

/// Waits for `path`'s lock, which lasts until the file is dropped or the process dies.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let file = open_lock_file(path)?;
    // Some network file systems have no locks. Work is then done twice, but still lands whole.
    let _ = file.lock();
    Ok(file)
}

/// `None` if another process holds the lock.
pub(crate) fn try_lock(path: &Path) -> Result<Option<File>> {
    let file = open_lock_file(path)?;
    Ok((!matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock))).then_some(file))
}

fn open_lock_file(path: &Path) -> Result<File> {
    fs::create_dir_all(parent_of(path)).writing(path)?;
    File::options().create(true).append(true).open(path).writing(path)
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Tries until `attempt` finds something, or `patience` is over.
pub(crate) fn eventually<T>(
    patience: Duration,
    attempt: impl Fn() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let began = Instant::now();
    loop {
        match attempt()? {
            None if began.elapsed() < patience => std::thread::sleep(Duration::from_millis(50)),
            outcome => return Ok(outcome),
        }
    }
}

/// On the drive that has `folder`, or would have it. Some network drives report no size at all.
pub(crate) fn free_space(folder: &Path) -> Option<u64> {
    let folder = std::path::absolute(folder).ok()?;
    let disk = folder.ancestors().find_map(|place| rustix::fs::statvfs(place).ok())?;
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

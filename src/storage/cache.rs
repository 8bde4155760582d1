//! The entries of zrl's cache folder: which are in use, and which to remove when the folder is too large.
//!
//! An entry is a file or a folder in one of `KINDS`, named by a hash. A run holds a shared lock on `NAME.use` beside
//! each folder that it reads, and that file's time says when it was last used.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::lock::open_lock_file;
use super::{STAGING_PREFIX, WatchedFile, eventually, names_in, remove_atomically};
use crate::activity::on_file;
use crate::error::{AtPath, Result};

const KINDS: [&str; 7] = ["tokens", "logprobs", EXPORTS, "kernels", "fingerprints", "verdicts", "images"];
/// An adapter may name an export as its base, so these are removed only on request.
const EXPORTS: &str = "exports";
const HASH_DIGITS: usize = 32;
/// Something half-written that has not changed for this long was left by a process that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);
/// The time that a run waits for an entry that is being removed.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

/// Keeps an entry from being removed until this is dropped or the process dies.
pub(crate) struct InUse {
    _lock: Option<WatchedFile>,
}

pub(crate) struct CacheEntry {
    pub kind: &'static str,
    pub path: PathBuf,
    pub bytes: u64,
    pub last_used: SystemTime,
}

impl InUse {
    /// Marks `entry` as in use, before it is read or made. A cache that cannot be written is not pruned either.
    pub fn mark(entry: &Path) -> Self {
        let path = marker_of(entry);
        let attempt = || {
            let file = open_lock_file(&path)?;
            let is_blocked = matches!(file.call(File::try_lock_shared), Err(TryLockError::WouldBlock));
            // A removal deletes the marker too, and a lock on a deleted file protects nothing.
            let is_deleted = file.call(File::metadata).is_ok_and(|metadata| metadata.nlink() == 0);
            let _ = file.call(|file| file.set_modified(SystemTime::now()));
            Ok((!is_blocked && !is_deleted).then_some(file))
        };
        Self { _lock: eventually(REMOVAL_TIMEOUT, attempt).ok().flatten() }
    }
}

impl CacheEntry {
    pub fn is_in_use(&self) -> bool {
        self.claim().is_none()
    }

    /// Keeps runs out of the entry, or returns `None` if one may be using it, as on a file system without locks.
    fn claim(&self) -> Option<InUse> {
        if self.is_half_written() {
            return self
                .last_used
                .elapsed()
                .is_ok_and(|age| age > ABANDONED_AFTER)
                .then_some(InUse { _lock: None });
        }
        if !self.path.is_dir() {
            return Some(InUse { _lock: None });
        }
        let file = open_lock_file(&marker_of(&self.path)).ok()?;
        file.call(File::try_lock).ok().map(|()| InUse { _lock: Some(file) })
    }

    fn is_half_written(&self) -> bool {
        self.path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(STAGING_PREFIX))
    }

    /// Returns whether the entry was removed, which it is not if it is in use.
    fn remove(&self) -> Result<bool> {
        let Some(_claim) = self.claim() else { return Ok(false) };
        if self.path.is_dir() {
            remove_atomically(&self.path)?;
        } else {
            on_file(&self.path, || fs::remove_file(&self.path)).writing(&self.path)?;
        }
        let _ = fs::remove_file(marker_of(&self.path));
        Ok(true)
    }
}

/// Returns the entries of the cache, the least recently used first. Files that zrl did not name are no entries.
pub(crate) fn cache_entries(cache_dir: &Path) -> Result<Vec<CacheEntry>> {
    let is_hash =
        |name: &str| name.len() == HASH_DIGITS && name.bytes().all(|digit| digit.is_ascii_hexdigit());
    let mut entries = Vec::new();
    for kind in KINDS {
        let folder = cache_dir.join(kind);
        for name in names_in(&folder)?.iter().filter(|name| is_hash(name) || name.starts_with(STAGING_PREFIX))
        {
            let path = folder.join(name);
            let (bytes, changed) = size_and_time(&path);
            let last_used = changed.max(size_and_time(&marker_of(&path)).1);
            entries.push(CacheEntry { kind, path, bytes, last_used });
        }
    }
    entries.sort_by_key(|entry| entry.last_used);
    Ok(entries)
}

/// Removes the least recently used entries until the rest take at most `limit` bytes, and returns the bytes freed.
/// Exports count only `with_exports`.
pub(crate) fn prune_cache(cache_dir: &Path, limit: u64, with_exports: bool) -> Result<u64> {
    let mut entries = cache_entries(cache_dir)?;
    entries.retain(|entry| with_exports || entry.kind != EXPORTS || entry.is_half_written());
    let total: u64 = entries.iter().map(|entry| entry.bytes).sum();
    let mut freed = 0;
    for entry in entries {
        if (total - freed > limit || entry.is_half_written()) && entry.remove()? {
            freed += entry.bytes;
        }
    }
    Ok(freed)
}

fn marker_of(entry: &Path) -> PathBuf {
    entry.with_extension("use")
}

/// Returns the bytes at and below `path`, and their latest change. Another process may remove any of them meanwhile.
fn size_and_time(path: &Path) -> (u64, SystemTime) {
    let Ok(metadata) = on_file(path, || path.symlink_metadata()) else { return (0, SystemTime::UNIX_EPOCH) };
    let changed = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
    if !metadata.is_dir() {
        return (metadata.len(), changed);
    }
    let inside = names_in(path).unwrap_or_default().into_iter().map(|name| size_and_time(&path.join(name)));
    inside.fold((0, changed), |(bytes, latest), (more, changed)| (bytes + more, latest.max(changed)))
}

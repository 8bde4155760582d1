//! Lists folders, finds the cache folders, and measures free space.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::activity::on_file;
use crate::error::{AtPath, Result};

/// Returns the sorted names of a folder's entries, or none if the folder does not exist. Any other failure is an
/// error, so that it is never mistaken for an empty folder.
pub(crate) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match on_file(folder, || fs::read_dir(folder)) {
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

/// Returns the folder for the user's caches: `$XDG_CACHE_HOME`, or else `~/.cache`.
pub(crate) fn user_cache_dir() -> PathBuf {
    let home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache");
    std::env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map_or_else(home, PathBuf::from)
}

pub(crate) fn default_cache_dir() -> PathBuf {
    user_cache_dir().join("zrl")
}

/// Returns the free bytes on the file system that holds `folder`, or would hold it. Returns `None` if the file system reports no
/// size at all, as some network drives do.
pub(crate) fn free_space(folder: &Path) -> Option<u64> {
    let folder = std::path::absolute(folder).ok()?;
    let disk = folder.ancestors().find_map(|ancestor| rustix::fs::statvfs(ancestor).ok())?;
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

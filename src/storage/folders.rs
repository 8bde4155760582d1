//! Lists folders, finds the cache folders, and measures free space.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::error::{AtPath, Result};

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

/// On the drive that has `folder`, or would have it. Some network drives report no size at all.
pub(crate) fn free_space(folder: &Path) -> Option<u64> {
    let folder = std::path::absolute(folder).ok()?;
    let disk = folder.ancestors().find_map(|ancestor| rustix::fs::statvfs(ancestor).ok())?;
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

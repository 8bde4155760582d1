//! Atomic writes. Content is written under a hidden name, synced and then renamed, so a crash leaves either the old
//! version or the new one, and never a partial one.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::{Builder, TempDir, TempPath};

use super::WatchedFile;
use crate::activity::on_file;
use crate::error::{AtPath, Result};

/// The prefix of the names of files and folders that are still being written, or are being deleted.
pub(crate) const STAGING_PREFIX: &str = ".zrl-partial-";

/// A temporary file that becomes `target` when committed, and is removed otherwise.
pub(crate) struct StagedFile {
    file: WatchedFile,
    temporary: TempPath,
}

impl StagedFile {
    pub fn new(target: &Path) -> Result<Self> {
        let parent = parent_of(target);
        // A temporary file is private by default, but this one should get whatever the umask allows.
        let permissions = Permissions::from_mode(0o666);
        let create = || {
            fs::create_dir_all(parent)?;
            Builder::new().prefix(STAGING_PREFIX).permissions(permissions).tempfile_in(parent)
        };
        let (file, temporary) = on_file(target, create).writing(target)?.into_parts();
        Ok(Self { file: WatchedFile::new(file, target), temporary })
    }

    pub fn file(&self) -> &WatchedFile {
        &self.file
    }

    pub fn commit(self) -> Result<()> {
        let target = self.file.path();
        self.file.sync().writing(target)?;
        on_file(target, || self.temporary.persist(target)).writing(target)?;
        sync(parent_of(target))
    }
}

/// A temporary folder of files that becomes `target` when committed, and is removed otherwise.
pub(crate) struct StagedDir {
    dir: TempDir,
    target: PathBuf,
}

impl StagedDir {
    pub fn new(target: &Path) -> Result<Self> {
        let parent = parent_of(target);
        let create = || {
            fs::create_dir_all(parent).and_then(|()| Builder::new().prefix(STAGING_PREFIX).tempdir_in(parent))
        };
        let dir = on_file(target, create).writing(target)?;
        Ok(Self { dir, target: target.to_owned() })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Syncs the files and renames the folder to its target. This fails if the target exists and is not empty.
    pub fn commit(self) -> Result<()> {
        for entry in fs::read_dir(self.path()).writing(&self.target)? {
            sync(&entry.writing(&self.target)?.path())?;
        }
        sync(self.path())?;
        on_file(&self.target, || fs::rename(self.path(), &self.target)).writing(&self.target)?;
        let _ = self.dir.keep();
        sync(parent_of(&self.target))
    }
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_text(path, &(serde_json::to_string_pretty(value).writing(path)? + "\n"))
}

pub(crate) fn write_text(path: &Path, text: &str) -> Result<()> {
    write_bytes(path, text.as_bytes())
}

pub(crate) fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    let staged = StagedFile::new(path)?;
    staged.file().write_all(bytes).writing(path)?;
    staged.commit()
}

/// Renames a folder away before deleting its files, so that a half-deleted folder never stands under its name.
pub(crate) fn remove_atomically(folder: &Path) -> Result<()> {
    let Ok(trash) = on_file(folder, || Builder::new().prefix(STAGING_PREFIX).tempdir_in(parent_of(folder)))
    else {
        // A full disk has no room even for an empty folder.
        return on_file(folder, || fs::remove_dir_all(folder)).writing(folder);
    };
    let removed = trash.path().join("removed");
    on_file(folder, || fs::rename(folder, &removed)).writing(folder)?;
    // Deleting a large file takes a while, so each one counts as progress. A link to a folder is not followed.
    let files = if removed.is_symlink() { None } else { fs::read_dir(&removed).ok() };
    for file in files.into_iter().flatten().flatten() {
        let _ = on_file(folder, || fs::remove_file(file.path()));
    }
    on_file(folder, || trash.close()).writing(folder)
}

/// Flushes a file or folder to the disk.
fn sync(path: &Path) -> Result<()> {
    match WatchedFile::open(path).and_then(|file| file.sync()) {
        // Some file systems cannot sync a folder.
        Err(error) if path.is_dir() && error.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        outcome => outcome.writing(path),
    }
}

/// Returns the folder that holds `path`, which is `.` for a bare file name.
pub(super) fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

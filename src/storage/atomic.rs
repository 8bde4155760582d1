//! Atomic writes. Content is written under a hidden name, synced and then renamed, so a crash leaves either the old
//! version or the new one, and never a partial one.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::{Builder, NamedTempFile, TempDir};

use crate::error::{AtPath, Result};

/// The prefix of the names of files and folders that are still being written, or are being deleted.
pub(crate) const STAGING_PREFIX: &str = ".zrl-partial-";

/// A temporary file that becomes `target` when committed, and is removed otherwise.
pub(crate) struct StagedFile {
    file: NamedTempFile,
    target: PathBuf,
}

impl StagedFile {
    pub fn new(target: &Path) -> Result<Self> {
        let parent = parent_of(target);
        fs::create_dir_all(parent).writing(target)?;
        // A temporary file is private by default, but this one should get whatever the umask allows.
        let permissions = Permissions::from_mode(0o666);
        let file = Builder::new()
            .prefix(STAGING_PREFIX)
            .permissions(permissions)
            .tempfile_in(parent)
            .writing(target)?;
        Ok(Self { file, target: target.to_owned() })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    pub fn commit(self) -> Result<()> {
        self.file().sync_all().writing(&self.target)?;
        self.file.persist(&self.target).writing(&self.target)?;
        sync(parent_of(&self.target))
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
        fs::create_dir_all(parent).writing(target)?;
        let dir = Builder::new().prefix(STAGING_PREFIX).tempdir_in(parent).writing(target)?;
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
        fs::rename(self.path(), &self.target).writing(&self.target)?;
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
    let trash = Builder::new().prefix(STAGING_PREFIX).tempdir_in(parent_of(folder));
    match trash {
        Ok(trash) => fs::rename(folder, trash.path().join("removed")).and_then(|()| trash.close()),
        // A full disk has no room even for an empty folder.
        Err(_) => fs::remove_dir_all(folder),
    }
    .writing(folder)
}

/// Flushes a file or folder to the disk.
pub(crate) fn sync(path: &Path) -> Result<()> {
    match File::open(path).and_then(|file| file.sync_all()) {
        // Some file systems cannot sync a folder.
        Err(error) if path.is_dir() && error.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        outcome => outcome.writing(path),
    }
}

/// Returns the folder that holds `path`, which is `.` for a bare file name.
pub(super) fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

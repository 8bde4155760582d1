//! Write under a hidden name, sync, then rename: a crash leaves the old thing or the new, never a part.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::{Builder, NamedTempFile, TempDir};

use crate::error::{AtPath, Result};

pub(crate) const STAGING_PREFIX: &str = ".zrl-partial-";

/// A file that is removed unless committed.
pub(crate) struct StagedFile {
    file: NamedTempFile,
    target: PathBuf,
}

impl StagedFile {
    pub fn new(target: &Path) -> Result<Self> {
        let parent = parent_of(target);
        fs::create_dir_all(parent).writing(target)?;
        let usual = Permissions::from_mode(0o666);
        let file =
            Builder::new().prefix(STAGING_PREFIX).permissions(usual).tempfile_in(parent).writing(target)?;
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

/// A folder of files that is removed unless committed.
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

    /// Fails if the target exists and is not empty.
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
    let staged = StagedFile::new(path)?;
    staged.file().write_all(text.as_bytes()).writing(path)?;
    staged.commit()
}

/// Takes a folder from under its name at once, and only then deletes its files.
pub(crate) fn remove_atomically(folder: &Path) -> Result<()> {
    let trash = Builder::new().prefix(STAGING_PREFIX).tempdir_in(parent_of(folder));
    match trash {
        Ok(trash) => fs::rename(folder, trash.path().join("removed")).and_then(|()| trash.close()),
        // A full disk has no room even for an empty folder.
        Err(_) => fs::remove_dir_all(folder),
    }
    .writing(folder)
}

pub(crate) fn sync(path: &Path) -> Result<()> {
    match File::open(path).and_then(|file| file.sync_all()) {
        // Some file systems cannot sync a folder.
        Err(error) if path.is_dir() && error.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        outcome => outcome.writing(path),
    }
}

pub(super) fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

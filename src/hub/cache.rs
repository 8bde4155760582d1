//! The Hub cache on disk, laid out and locked as `huggingface_hub` does it, so that both share one copy.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::names::{RepoKind, is_commit};
use crate::error::{AtPath, Result};
use crate::storage::{StagedFile, lock, user_cache_dir};

pub(super) fn hf_home() -> PathBuf {
    path_from_env("HF_HOME").unwrap_or_else(|| user_cache_dir().join("huggingface"))
}

pub(super) fn path_from_env(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

pub(super) struct RepoCache {
    dir: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub fn new(kind: RepoKind, id: &str) -> Self {
        let root = path_from_env("HF_HUB_CACHE")
            .or_else(|| path_from_env("HUGGINGFACE_HUB_CACHE"))
            .unwrap_or_else(|| hf_home().join("hub"));
        let folder = format!("{}--{}", kind.plural(), id.replace('/', "--"));
        Self { dir: root.join(&folder), locks: root.join(".locks").join(folder) }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        Some(fs::read_to_string(self.dir.join("refs").join(revision)).ok()?.trim().to_owned())
    }

    /// Best effort, since a cache that is shared read-only is still of use.
    pub fn set_commit(&self, revision: &str, commit: &str) {
        if self.commit_of(revision).as_deref() != Some(commit)
            && let Ok(staged) = StagedFile::new(&self.dir.join("refs").join(revision))
            && staged.file().write_all(commit.as_bytes()).is_ok()
        {
            let _ = staged.commit();
        }
    }

    pub fn file(&self, commit: &str, file: &str) -> Option<PathBuf> {
        Some(self.snapshot_path(commit, file)).filter(|path| path.exists())
    }

    pub fn known_missing(&self, commit: &str, file: &str) -> bool {
        self.missing_marker(commit, file).exists()
    }

    /// Best effort: without the mark the Hub is asked again.
    pub fn mark_missing(&self, commit: &str, file: &str) {
        let _ = StagedFile::new(&self.missing_marker(commit, file)).and_then(StagedFile::commit);
    }

    /// Links `file` into the snapshot, after `download` has completed its blob if that is not here yet.
    pub fn add(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let _lock = lock(&self.locks.join(format!("{etag}.lock")))?;
        let blobs = self.dir.join("blobs");
        let blob = blobs.join(etag);
        if !blob.exists() {
            fs::create_dir_all(&blobs).writing(&blobs)?;
            let partial = blobs.join(format!("{etag}.incomplete"));
            download(&partial)?;
            fs::rename(&partial, &blob).writing(&blob)?;
        }
        let link = self.snapshot_path(commit, file);
        if !link.exists() {
            fs::create_dir_all(link.parent().unwrap_or(&self.dir)).writing(&link)?;
            // The link may be there already, dangling.
            let _ = fs::remove_file(&link);
            let up = "../".repeat(Path::new(file).components().count() + 1);
            std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), &link)
                .or_else(|_| fs::rename(&blob, &link))
                .writing(&link)?;
        }
        Ok(link)
    }

    /// Where the names of a commit's files are kept, so that a glob means the same offline.
    pub fn listing(&self, commit: &str) -> PathBuf {
        self.dir.join(".zrl-listings").join(commit)
    }

    fn snapshot_path(&self, commit: &str, file: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit).join(file)
    }

    fn missing_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.dir.join(".no_exist").join(commit).join(file)
    }
}

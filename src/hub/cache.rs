//! The Hub cache on disk. It is laid out and locked as `huggingface_hub` does it, so that zrl and Python share one
//! copy.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::names::{RepoKind, is_commit};
use crate::error::{AtPath, Result};
use crate::storage::{StagedFile, lock, read_json, read_string, user_cache_dir, write_json};

/// How long another process's download may stand still before this one goes on without its lock. Python's downloads write
/// in bursts, and do not touch the lock's file.
const DOWNLOAD_PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);

const LISTINGS: &str = ".zrl-listings";

pub(super) fn hf_home() -> PathBuf {
    path_from_env("HF_HOME").unwrap_or_else(|| user_cache_dir().join("huggingface"))
}

/// Returns the path in an environment variable, with a leading `~` expanded, or `None` if it is unset or empty.
pub(super) fn path_from_env(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

/// One repository's part of the cache: its blobs, the snapshots that link to them, and the refs that name commits.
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

    /// Returns the commit that `revision` named when the Hub was last asked.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        Some(read_string(&self.dir.join("refs").join(revision)).ok()?.trim().to_owned())
    }

    /// Records the commit that `revision` names. Failures are ignored, since a read-only shared cache is still of
    /// use.
    pub fn set_commit(&self, revision: &str, commit: &str) {
        if self.commit_of(revision).as_deref() != Some(commit)
            && let Ok(staged) = StagedFile::new(&self.dir.join("refs").join(revision))
            && staged.file().write_all(commit.as_bytes()).is_ok()
        {
            let _ = staged.commit();
        }
    }

    /// Returns the path of a commit's file, if that file is cached.
    pub fn file(&self, commit: &str, file: &str) -> Option<PathBuf> {
        Some(self.snapshot_path(commit, file)).filter(|path| path.exists())
    }

    pub fn known_missing(&self, commit: &str, file: &str) -> bool {
        self.missing_marker(commit, file).exists()
    }

    /// Records that a commit has no such file. Failures are ignored, since without the marker the Hub is just asked
    /// again.
    pub fn mark_missing(&self, commit: &str, file: &str) {
        let _ = StagedFile::new(&self.missing_marker(commit, file)).and_then(StagedFile::commit);
    }

    /// Links `file` into the commit's snapshot and returns the link. If the blob is not cached yet, `download` is
    /// first called to complete the partial file that it is given.
    pub fn add(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let blobs = self.dir.join("blobs");
        let partial = blobs.join(format!("{etag}.incomplete"));
        let _lock = lock(&self.locks.join(format!("{etag}.lock")), &partial, DOWNLOAD_PATIENCE)?;
        let blob = blobs.join(etag);
        if !blob.exists() {
            fs::create_dir_all(&blobs).writing(&blobs)?;
            download(&partial)?;
            // Where locks do nothing, another process may have finished the same file and renamed it first.
            fs::rename(&partial, &blob)
                .or_else(|error| if blob.exists() { Ok(()) } else { Err(error) })
                .writing(&blob)?;
        }

        let link = self.snapshot_path(commit, file);
        if !link.exists() {
            fs::create_dir_all(link.parent().unwrap_or(&self.dir)).writing(&link)?;
            // The link may be there already, dangling.
            let _ = fs::remove_file(&link);
            let up = "../".repeat(Path::new(file).components().count() + 1);
            // On a file system without symbolic links, the blob itself moves into the snapshot.
            std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), &link)
                .or_else(|_| if link.exists() { Ok(()) } else { fs::rename(&blob, &link) })
                .writing(&link)?;
        }
        Ok(link)
    }

    /// Returns the Hub's list of a commit's files, which is kept so that a glob matches the same files offline.
    /// `huggingface_hub` keeps such a list too.
    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        let of_python = || {
            let tree: serde_json::Value =
                read_json(&self.dir.join("trees").join(format!("{commit}.json"))).ok()?;
            Some(tree["files"].as_object()?.keys().cloned().collect())
        };
        read_json(&self.dir.join(LISTINGS).join(commit)).ok().or_else(of_python)
    }

    /// Keeps the list of a commit's files. Failures are ignored, since without it the Hub is just asked again.
    pub fn set_listing(&self, commit: &str, names: &[String]) {
        let _ = write_json(&self.dir.join(LISTINGS).join(commit), &names);
    }

    /// Returns the kept list of a commit's files, or else the files of its snapshot, which Python may have downloaded.
    pub fn file_names(&self, commit: &str) -> Vec<String> {
        self.listing(commit).unwrap_or_else(|| {
            let snapshot = self.snapshot_path(commit, "");
            let pattern = format!("{}**/*", glob::Pattern::escape(&snapshot.to_string_lossy()));
            let files = glob::glob(&pattern).into_iter().flatten().flatten().filter(|path| path.is_file());
            files.filter_map(|path| Some(path.strip_prefix(&snapshot).ok()?.to_str()?.into())).collect()
        })
    }

    pub fn snapshot_path(&self, commit: &str, file: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit).join(file)
    }

    fn missing_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.dir.join(".no_exist").join(commit).join(file)
    }
}

//! One source of files, which is a local folder or one commit of a Hub repository.

use std::path::{Path, PathBuf};

use super::Pins;
use super::cache::RepoCache;
use super::client::Client;
use super::download::download;
use super::errors::HubError;
use super::names::{RepoKind, is_repo_id, is_safe_relative_path};
use crate::error::{Error, Result, bad_input};
use crate::old_runs::OldRule;
use crate::reporter::Reporter;
use crate::storage::names_in;

/// A source of files: a local folder, or one commit of a Hub repository.
pub(crate) struct Repo {
    /// The path or Hub id, as the user wrote it.
    name: String,
    location: Location,
}

enum Location {
    Folder(PathBuf),
    Hub {
        cache: RepoCache,
        commit: String,
        /// The client is `None` when only the cache may be used.
        client: Option<Client>,
        /// Whether a file that is not cached counts as absent, as it did for a run that version 0.1 began.
        trusts_cache: bool,
    },
}

impl Repo {
    /// Opens a model's folder or Hub repository. `probe` is a file that the repository must have: the request for it
    /// reveals the revision's commit.
    pub fn model(
        name: &str,
        revision: Option<&str>,
        probe: &str,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let path = Path::new(name);
        if path.is_dir() {
            return Ok(Self::in_folder(name));
        }
        if path.exists() {
            bad_input!("{name} is a file; a model is the folder that holds config.json, or a Hub id");
        }
        if !is_repo_id(name) {
            bad_input!("there is no folder {name}, and that is not a Hub id such as owner/model");
        }
        Self::on_hub(RepoKind::Model, name, revision.unwrap_or("main"), Some(probe), pins, report)
    }

    pub(super) fn in_folder(name: &str) -> Self {
        Self { name: name.into(), location: Location::Folder(name.into()) }
    }

    /// Returns whether a model's folder has this file, or the Hub cache does.
    pub fn is_at_hand(name: &str, revision: Option<&str>, file: &str) -> bool {
        let revision = revision.unwrap_or("main");
        let is_cached = || {
            let cache = RepoCache::new(RepoKind::Model, name);
            cache.commit_of(revision).is_some_and(|commit| cache.file(&commit, file).is_some())
        };
        Path::new(name).join(file).is_file()
            || (is_repo_id(name) && is_safe_relative_path(revision) && is_cached())
    }

    /// Opens a Hub repository and pins its commit. The commit is found by asking for `probe`, or else for the list of
    /// files. If that request fails, a cached commit is used with a warning.
    pub(super) fn on_hub(
        kind: RepoKind,
        id: &str,
        revision: &str,
        probe: Option<&str>,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let pin = format!("{}/{id}@{revision}", kind.plural());
        let revision = &pins.get(&pin).unwrap_or(revision.into());
        if !is_safe_relative_path(revision) {
            bad_input!("`{revision}` is not a revision of {id}");
        }

        let cache = RepoCache::new(kind, id);
        let is_cached = |commit: &String| {
            probe.map_or(!cache.file_names(commit).is_empty(), |probe| cache.file(commit, probe).is_some())
        };
        let cached = cache.commit_of(revision).filter(is_cached);

        let mut client = Client::from_env(kind, id);
        // A machine without a network should not wait long to learn that it must use its cached copy.
        let first_client =
            if cached.is_some() { client.clone().map(Client::impatient) } else { client.clone() };
        let asked = match (&first_client, probe) {
            // A commit never changes, so there is nothing to ask.
            (Some(_), _)
                if cached.as_ref() == Some(revision)
                    && (probe.is_some() || cache.listing(revision).is_some()) =>
            {
                None
            }
            (Some(client), Some(probe)) => {
                Some(client.head_file(revision, probe, report).map(|file| file.commit))
            }
            (Some(client), None) => Some(client.list(revision, report).map(|(commit, names)| {
                cache.set_listing(&commit, &names);
                commit
            })),
            (None, _) => None,
        };

        let wanted = probe.unwrap_or("list of files");
        let commit = match (asked, cached) {
            (Some(Ok(commit)), _) => {
                cache.set_commit(revision, &commit);
                commit
            }
            (None, Some(commit)) => commit,
            (None, None) => bad_input!(
                "{id} is not a folder and is not in the Hub cache at {}, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set",
                cache.dir().display()
            ),
            (Some(Err(error)), Some(commit)) => {
                report.warn_of("hub", &format!("{}. Using the cached copy", error.explain(id, wanted)));
                client = None;
                commit
            }
            (Some(Err(error)), None) => return Err(Error::Input(error.explain(id, wanted))),
        };
        pins.set(&pin, &commit);
        Ok(Self {
            name: id.into(),
            location: Location::Hub {
                cache,
                commit,
                client,
                trusts_cache: pins.keeps(OldRule::TrustedHubCache),
            },
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the local folder, or `None` for a Hub repository.
    pub fn folder(&self) -> Option<&Path> {
        match &self.location {
            Location::Folder(folder) => Some(folder),
            Location::Hub { .. } => None,
        }
    }

    /// Returns a path or id, and a revision, that find the same files from any working directory.
    pub fn address(&self) -> (String, Option<String>) {
        match &self.location {
            Location::Folder(folder) => {
                (std::path::absolute(folder).unwrap_or(folder.clone()).to_string_lossy().into(), None)
            }
            Location::Hub { commit, .. } => (self.name.clone(), Some(commit.clone())),
        }
    }

    /// Returns a local path to the file, which is downloaded if needed, or `None` if the repository has no such file.
    pub fn find(&self, file: &str, report: &dyn Reporter) -> Result<Option<PathBuf>> {
        if !is_safe_relative_path(file) {
            bad_input!("{} names the file {file}, which lies outside it", self.name);
        }
        let (cache, commit, client) = match &self.location {
            Location::Folder(folder) => return Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Location::Hub { cache, commit, client, .. } => (cache, commit, client),
        };
        if let Some(cached) = cache.file(commit, file) {
            return Ok(Some(cached));
        }
        let Some(client) = client else { return Ok(None) };
        if cache.known_missing(commit, file) {
            return Ok(None);
        }

        match client.head_file(commit, file, report) {
            Ok(remote) => {
                let download = |partial: &Path| download(client, &remote, partial, report);
                cache.add(commit, file, &remote.etag, download).map(Some)
            }
            Err(HubError::NoFile { certain }) => {
                if certain {
                    cache.mark_missing(commit, file);
                }
                Ok(None)
            }
            Err(error) => Err(Error::Input(error.explain(&self.name, file))),
        }
    }

    /// Returns a local path to the file as `find` does, but fails if there is no such file.
    pub fn require(&self, file: &str, report: &dyn Reporter) -> Result<PathBuf> {
        self.find(file, report)?.ok_or_else(|| self.lacks(file))
    }

    /// Returns the path of every file of the repository. Without the Hub's own list, those in the cache are returned.
    pub(super) fn file_names(&self, report: &dyn Reporter) -> Vec<String> {
        let (cache, commit, client) = match &self.location {
            Location::Folder(folder) => return files_below(folder),
            Location::Hub { cache, commit, client, .. } => (cache, commit, client),
        };
        if let Some(client) = client.as_ref().filter(|_| cache.listing(commit).is_none())
            && let Ok((_, names)) = client.list(commit, report)
        {
            cache.set_listing(commit, &names);
            return names;
        }
        cache.file_names(commit)
    }

    /// Returns the names of the files in a subfolder, or none if it cannot be listed.
    pub fn files_in(&self, subfolder: &str, report: &dyn Reporter) -> Vec<String> {
        if let Some(folder) = self.folder() {
            return names_in(&folder.join(subfolder)).unwrap_or_default();
        }
        let inside = |path: &String| Some(path.strip_prefix(subfolder)?.strip_prefix('/')?.to_owned());
        self.file_names(report).iter().filter_map(inside).filter(|name| !name.contains('/')).collect()
    }

    /// Fails if a file that `find` did not get may still exist: it is not cached, and the Hub cannot be asked.
    pub fn require_known_absent(&self, file: &str) -> Result<()> {
        let Location::Hub { cache, commit, client: None, trusts_cache: false } = &self.location else {
            return Ok(());
        };
        let is_unlisted = cache.listing(commit).is_some_and(|names| names.iter().all(|name| name != file));
        if is_unlisted || cache.known_missing(commit, file) {
            return Ok(());
        }
        bad_input!(
            "{file} of {} is not in the Hub cache, and the Hub cannot be asked whether it has one. Run once with the Hub in \
             reach, or if there is no such file, name the folder {} in place of the id",
            self.name,
            cache.snapshot_path(commit, "").display()
        )
    }

    /// Returns the error which says that the repository has no `what`.
    pub fn lacks(&self, what: &str) -> Error {
        let offline = matches!(self.location, Location::Hub { client: None, .. });
        let hint = if offline { " in the Hub cache, and the Hub is not in use" } else { "" };
        Error::Input(format!("{} has no {what}{hint}", self.name))
    }
}

/// Returns the path of each file in `folder` or below it, relative to `folder`.
fn files_below(folder: &Path) -> Vec<String> {
    // The glob drops a leading `./`, which an absolute path does not have.
    let folder = std::path::absolute(folder).unwrap_or(folder.into());
    let pattern = format!("{}/**/*", glob::Pattern::escape(&folder.to_string_lossy()));
    let files = glob::glob(&pattern).into_iter().flatten().flatten().filter(|path| path.is_file());
    files.filter_map(|path| Some(path.strip_prefix(&folder).ok()?.to_str()?.into())).collect()
}

//! Finds the files of a model or dataset, in a local folder or on the Hugging Face Hub.

mod cache;
mod client;
mod names;
mod pins;

use std::path::{Path, PathBuf};

use cache::RepoCache;
use client::{Client, HubError};
use names::{RepoKind, is_repo_id, is_safe_relative_path};
pub(crate) use pins::Pins;

use crate::error::{Error, Result, bad_input};
use crate::reporter::Reporter;
use crate::storage::{read_json, write_json};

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
            return Ok(Self { name: name.into(), location: Location::Folder(path.into()) });
        }
        if path.exists() {
            bad_input!("{name} is a file; a model is the folder that holds config.json, or a Hub id");
        }
        if !is_repo_id(name) {
            bad_input!("there is no folder {name}, and that is not a Hub id such as owner/model");
        }
        Self::on_hub(RepoKind::Model, name, revision.unwrap_or("main"), Some(probe), pins, report)
    }

    /// Returns local paths to the files of a Hub dataset that match `pattern`, sorted by name. They are downloaded if
    /// needed.
    pub fn dataset_files(
        id: &str,
        revision: &str,
        pattern: &str,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Vec<PathBuf>> {
        if !is_repo_id(id) {
            bad_input!("{id} is not the id of a dataset, such as owner/name");
        }
        let is_glob = pattern.contains(['*', '?', '[']);
        let repo =
            Self::on_hub(RepoKind::Dataset, id, revision, (!is_glob).then_some(pattern), pins, report)?;
        let listing = match &repo.location {
            Location::Hub { cache, commit, .. } if is_glob => cache.listing(commit),
            _ => return Ok(vec![repo.require(pattern, report)?]),
        };

        let glob =
            glob::Pattern::new(pattern).map_err(|error| Error::Input(format!("{pattern}: {error}")))?;
        let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        let mut names: Vec<String> = read_json(&listing)?;
        names.retain(|name| glob.matches_with(name, options));
        names.sort();
        if names.is_empty() {
            return Err(repo.lacks(&format!("file that matches {pattern}")));
        }
        names.iter().map(|name| repo.require(name, report)).collect()
    }

    /// Opens a Hub repository and pins its commit. The commit is found by asking for `probe`, or else for the list of
    /// files. If that request fails, a cached commit is used with a warning.
    fn on_hub(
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
            probe.map_or(cache.listing(commit).exists(), |probe| cache.file(commit, probe).is_some())
        };
        let cached = cache.commit_of(revision).filter(is_cached);

        let mut client = Client::from_env(kind, id);
        let asked = match (&client, probe) {
            // A commit never changes, so there is nothing to ask.
            (Some(_), _) if cached.as_ref() == Some(revision) => None,
            (Some(client), Some(probe)) => Some(client.head_file(revision, probe).map(|file| file.commit)),
            (Some(client), None) => Some(match client.list(revision) {
                Ok((commit, names)) => {
                    write_json(&cache.listing(&commit), &names)?;
                    Ok(commit)
                }
                Err(error) => Err(error),
            }),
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
                "{id} is not a folder and is not in the Hub cache at {}, and HF_HUB_OFFLINE is set",
                cache.dir().display()
            ),
            (Some(Err(error)), Some(commit)) => {
                report.warn(&format!("{}. Using the cached copy", error.explain(id, wanted)));
                client = None;
                commit
            }
            (Some(Err(error)), None) => return Err(Error::Input(error.explain(id, wanted))),
        };
        pins.set(&pin, &commit);
        Ok(Self { name: id.into(), location: Location::Hub { cache, commit, client } })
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
            Location::Hub { cache, commit, client } => (cache, commit, client),
        };
        if let Some(cached) = cache.file(commit, file) {
            return Ok(Some(cached));
        }
        let Some(client) = client else { return Ok(None) };
        if cache.known_missing(commit, file) {
            return Ok(None);
        }

        match client.head_file(commit, file) {
            Ok(remote) => {
                let download = |partial: &Path| client.download(&remote, file, partial, report);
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

    /// Returns whether the file may exist although `find` cannot get it: it is not cached, and the Hub cannot be
    /// asked.
    pub fn may_have(&self, file: &str) -> bool {
        let Location::Hub { cache, commit, client: None } = &self.location else { return false };
        cache.file(commit, file).is_none() && !cache.known_missing(commit, file)
    }

    /// Returns the error which says that the repository has no `what`.
    pub fn lacks(&self, what: &str) -> Error {
        let offline = matches!(self.location, Location::Hub { client: None, .. });
        let hint = if offline { " in the Hub cache, and the Hub is not in use" } else { "" };
        Error::Input(format!("{} has no {what}{hint}", self.name))
    }
}

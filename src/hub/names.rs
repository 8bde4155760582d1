//! The kinds of Hub repository, and checks on the names of repositories, revisions and files.

use std::path::{Component, Path};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RepoKind {
    Model,
    Dataset,
}

impl RepoKind {
    /// Returns the word for this kind in the Hub's API routes and in the names of cache folders.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::Dataset => "datasets",
        }
    }
}

/// Returns whether `revision` is a full commit hash, rather than a branch or tag.
pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Returns whether `name` has the form `name` or `owner/name`.
pub(super) fn is_repo_id(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}

/// Returns whether a name from a server or an index file can be joined to a folder without escaping it.
pub(super) fn is_safe_relative_path(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

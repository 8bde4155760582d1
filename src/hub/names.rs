//! The kinds of Hub repository, and checks on the names of repositories, revisions and files.

use std::path::{Component, Path};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RepoKind {
    Model,
    Dataset,
}

impl RepoKind {
    pub fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::Dataset => "datasets",
        }
    }
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub(super) fn is_repo_id(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}

/// Whether a name from a server or an index file is safe to join to a folder.
pub(super) fn is_safe_relative_path(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

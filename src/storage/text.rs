//! Reads small text and JSON files.

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::guess_encoding;
use crate::error::{AtPath, Result, bad_input};

/// Returns the content of a small text file, such as a config or a template.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).reading(path)?;
    refuse_lfs_pointer(path, &bytes)?;
    // `decode` lets a byte order mark, as Windows editors write one, override the guess.
    let (text, encoding, malformed) = guess_encoding(bytes.as_slice()).reading(path)?.decode(&bytes);
    if malformed {
        bad_input!("{} has bytes that are not {} text: save it as UTF-8", path.display(), encoding.name());
    }
    Ok(text.into_owned())
}

/// Returns `text` with every kind of line end replaced by a newline.
pub(crate) fn with_newlines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).reading(path)
}

/// Fails if `start`, the first bytes of the file at `path`, shows that the file is a Git LFS pointer.
pub(crate) fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        bad_input!("{} is a Git LFS pointer, not the file itself: run `git lfs pull` there", path.display());
    }
    Ok(())
}

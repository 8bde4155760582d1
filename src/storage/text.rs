//! Reads small text and JSON files.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::file::not_regular;
use super::{WatchedFile, read_bytes};
use crate::error::{AtPath, Result, bad_input};

/// Returns the content of a small text file, such as a config or a template.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    decode(path, &read_bytes(path).reading(path)?)
}

/// Does what `read_text` does, but also takes a pipe such as `/dev/stdin`, if that has a writer.
pub(crate) fn read_text_or_pipe(path: &Path) -> Result<String> {
    let bytes = WatchedFile::open_anything(path, File::options().read(true))
        .and_then(WatchedFile::read_small)
        .reading(path)?;
    if bytes.is_empty() && path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo()) {
        return Err(not_regular()).reading(path);
    }
    decode(path, &bytes)
}

fn decode(path: &Path, bytes: &[u8]) -> Result<String> {
    refuse_lfs_pointer(path, bytes)?;
    // `decode` lets a byte order mark, as Windows editors write one, name another encoding.
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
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

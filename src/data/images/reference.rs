//! Reads the bytes of the image that a row refers to, by a path or by a data URI.

use std::path::{Path, PathBuf};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;

use crate::storage::read_bytes;

const MOST_BYTES: u64 = 64 << 20;
/// A PNG and a JPEG begin so in base64, which some data sets hold without the start of a data URI.
const BARE_BASE64: [&str; 2] = ["iVBORw0KGgo", "/9j/"];
const QUOTED_CHARACTERS: usize = 200;

/// The folder from which a data file's relative paths start.
#[derive(Clone, Default)]
pub(in crate::data) struct ImageFolder {
    pub path: PathBuf,
    /// The reason why rows from this file may name no path.
    pub refusal: Option<&'static str>,
    /// Whether the folder is gone once the command has ended.
    pub is_temporary: bool,
}

impl ImageFolder {
    /// Returns the file that `reference` names, or `None` if it holds the image itself.
    pub(super) fn file_of(&self, reference: &str) -> Result<Option<PathBuf>, String> {
        if base64_in(reference).is_some() {
            return Ok(None);
        }
        let path = reference.strip_prefix("file://").unwrap_or(reference);
        match self.refusal {
            _ if path.contains("://") => {
                Err(format!("{} is a URL, which zrl does not fetch. Download it first", describe(reference)))
            }
            Some(reason) => Err(format!("{} is a path, and {reason}", describe(reference))),
            None => Ok(Some(self.path.join(path))),
        }
    }

    pub(super) fn read(&self, reference: &str) -> Result<Vec<u8>, String> {
        match self.file_of(reference)? {
            Some(path) => read_image_file(&path),
            None => {
                let letters = base64_in(reference).unwrap_or_default().split_ascii_whitespace();
                let bytes = BASE64_STANDARD.decode(letters.collect::<String>());
                bytes.map_err(|error| format!("an image's base64 is damaged: {error}"))
            }
        }
    }

    /// Returns a reference to the same image that holds in a file in any other folder.
    pub fn portable(&self, reference: &str) -> Result<String, String> {
        Ok(match self.file_of(reference)? {
            Some(path) if self.is_temporary && path.starts_with(&self.path) => {
                as_data_uri(&read_image_file(&path)?)
            }
            Some(path) => path.to_string_lossy().into(),
            None => reference.into(),
        })
    }
}

pub(super) fn read_image_file(path: &Path) -> Result<Vec<u8>, String> {
    let fault = |reason: &dyn std::fmt::Display| format!("{}: {reason}", describe(&path.to_string_lossy()));
    let metadata = path.metadata().map_err(|error| fault(&error))?;
    // Opening a pipe would never return.
    if !metadata.is_file() {
        return Err(fault(&"it is not a file"));
    } else if metadata.len() > MOST_BYTES {
        return Err(fault(&format!("it is larger than the limit of {} MiB", MOST_BYTES >> 20)));
    }
    read_bytes(path).map_err(|error| fault(&error))
}

/// Returns the words by which a message names an image.
pub(super) fn describe(reference: &str) -> String {
    if base64_in(reference).is_some() {
        return "an image in the row".into();
    }
    format!("the image {:?}", reference.chars().take(QUOTED_CHARACTERS).collect::<String>())
}

fn base64_in(reference: &str) -> Option<&str> {
    if BARE_BASE64.iter().any(|start| reference.starts_with(start)) {
        return Some(reference);
    }
    Some(reference.strip_prefix("data:")?.split_once(";base64,")?.1)
}

/// Returns the media type that a file's first bytes show, if that is an image's.
fn media_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0xff, 0xd8, ..] => Some("image/jpeg"),
        [0x89, b'P', ..] => Some("image/png"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', ..] => Some("image/webp"),
        [b'G', b'I', b'F', b'8', ..] => Some("image/gif"),
        [b'B', b'M', _, _, _, _, 0, 0, ..] => Some("image/bmp"),
        [b'I', b'I', b'*', 0, ..] | [b'M', b'M', 0, b'*', ..] => Some("image/tiff"),
        _ => None,
    }
}

/// zrl goes by an image's content, but other programs that read the URI may want its type.
pub(in crate::data) fn as_data_uri(bytes: &[u8]) -> String {
    format!("data:{};base64,{}", media_type(bytes).unwrap_or_default(), BASE64_STANDARD.encode(bytes))
}

/// Returns the image that a portable `reference` stands for, as a data URI. A row must not make zrl send any other file away.
pub(crate) fn data_uri_of(reference: &str) -> Result<String, String> {
    let bytes = ImageFolder::default().read(reference)?;
    media_type(&bytes).ok_or_else(|| format!("{} is not an image file", describe(reference)))?;
    Ok(as_data_uri(&bytes))
}

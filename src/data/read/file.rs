//! A data file on this machine, which may be compressed with gzip or Zstandard.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use flate2::read::MultiGzDecoder;

use crate::activity;
use crate::data::images::ImageFolder;
use crate::storage::WatchedFile;

/// The name of a temporary folder with rows from memory begins with this, here and in python/zrl/_program/temporary.py.
pub(crate) const TEMPORARY_ROWS: &str = "zrl-temporary-";

pub(in crate::data) struct DataFile {
    /// The name by which messages refer to the file.
    pub name: String,
    pub path: PathBuf,
    pub is_from_hub: bool,
}

impl DataFile {
    pub fn is_temporary(path: &Path) -> bool {
        path.parent()
            .and_then(Path::file_name)
            .is_some_and(|folder| folder.to_string_lossy().starts_with(TEMPORARY_ROWS))
    }

    /// Returns the folder from which the paths of the rows' images start. Someone else's rows must not reach this machine's files.
    pub fn image_folder(&self, reads_paths: bool) -> ImageFolder {
        let full = std::path::absolute(&self.path).unwrap_or(self.path.clone());
        let refusal = match (reads_paths, self.is_from_hub) {
            (false, _) => Some(
                "a job reads nothing outside its upload. Put the images into the file, as bytes or as data URIs",
            ),
            (_, true) => Some(
                "a data set on the Hub cannot name files. Download it with its images, and name its file in the recipe",
            ),
            _ => None,
        };
        let path = full.parent().unwrap_or(&full).into();
        ImageFolder { path, refusal, is_temporary: Self::is_temporary(&self.path) }
    }
}

const GZIP: &[u8] = &[0x1f, 0x8b];
const ZSTD: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];
/// This is the largest window that `zstd --long` writes, as published corpora often use.
const ZSTD_WINDOW_LOG: u32 = 31;
/// Text shrinks to between a third and a twentieth. Any file may expand to `ALWAYS_UNPACKED_BYTES`, and a larger one
/// by this factor.
const MAX_EXPANSION: u64 = 250;
const ALWAYS_UNPACKED_BYTES: u64 = 256 << 20;
/// The limit on an unbroken run of white space, which is four times that on a whole row.
const MAX_BLANK_BYTES: usize = 16 << 20;

/// A file's bytes after decompression, which end in an error if they pass a limit.
struct Bounded {
    bytes: Box<dyn Read>,
    packed_size: u64,
    size_so_far: u64,
    blank_run: usize,
}

/// Returns whether a file that begins with these bytes is compressed.
pub(super) fn is_compressed(start: &[u8]) -> bool {
    start.starts_with(GZIP) || start.starts_with(ZSTD)
}

/// Returns a reader of the file's bytes, which decompresses them if the file is compressed.
pub(super) fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let file = WatchedFile::open(path)?;
    let packed_size = file.size()?;
    let mut file = BufReader::with_capacity(1 << 16, file);
    let start = file.fill_buf()?;
    let bytes: Box<dyn Read> = if start.starts_with(GZIP) {
        Box::new(MultiGzDecoder::new(file))
    } else if start.starts_with(ZSTD) {
        let mut decoder = zstd::Decoder::with_buffer(file)?;
        decoder.window_log_max(ZSTD_WINDOW_LOG)?;
        Box::new(decoder)
    } else {
        Box::new(file)
    };
    Ok(Box::new(Bounded { bytes, packed_size, size_so_far: 0, blank_run: 0 }))
}

/// Fails if data of `packed_size` expands beyond the limit.
pub(super) fn check_expansion(packed_size: u64, size: u64) -> io::Result<()> {
    if size <= ALWAYS_UNPACKED_BYTES.max(packed_size.saturating_mul(MAX_EXPANSION)) {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "its {} expand beyond the limit of {MAX_EXPANSION} times their size. If that is right, save it without compression",
        ByteSize(packed_size)
    )))
}

impl Read for Bounded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A few bytes of the file may expand to much, so the file's own checks come too seldom.
        if activity::is_interrupted() {
            return Err(io::Error::other("the run is stopping"));
        }
        let read = self.bytes.read(buffer)?;
        activity::advance();
        self.size_so_far += read as u64;
        check_expansion(self.packed_size, self.size_so_far)?;

        let is_blank = buffer[..read].iter().all(u8::is_ascii_whitespace);
        self.blank_run = if is_blank { self.blank_run + read } else { 0 };
        if self.blank_run > MAX_BLANK_BYTES {
            return Err(io::Error::other(format!(
                "it has more blank lines in a row than the limit of {} MiB",
                MAX_BLANK_BYTES >> 20
            )));
        }
        Ok(read)
    }
}

//! A data file on this machine, which may be gzipped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;

pub(in crate::data) struct DataFile {
    /// The name by which messages refer to the file.
    pub name: String,
    pub path: PathBuf,
}

/// Returns a reader of the file's bytes, which decompresses them if the file is gzipped.
pub(super) fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(if file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    })
}

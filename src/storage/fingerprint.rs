//! Fingerprints of content, which tell changed things apart. They are no defence against forgery.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::{lock, read_json, write_json};
use crate::error::{AtPath, Result};

const MIN_CACHED_BYTES: u64 = 64 << 20;
/// A file written again within one tick of a coarse clock would keep its times.
const MIN_CACHED_AGE: Duration = Duration::from_secs(3);

pub(crate) fn fingerprint(value: &impl Serialize) -> String {
    format!("{:032x}", xxh3_128(&serde_json::to_vec(value).unwrap_or_default()))
}

/// The fingerprint of a file's content. That of a large file is remembered in `cache_dir` until it changes.
pub(crate) fn fingerprint_file(path: &Path, cache_dir: &Path) -> Result<String> {
    let file = File::open(path).reading(path)?;
    let metadata = file.metadata().reading(path)?;
    let age = metadata.modified().ok().and_then(|time| time.elapsed().ok());
    if metadata.len() < MIN_CACHED_BYTES || age.is_none_or(|age| age < MIN_CACHED_AGE) {
        return hash(file).reading(path);
    }
    let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
    let state = fingerprint(&(
        path.canonicalize().reading(path)?.to_string_lossy(),
        metadata.ino(),
        metadata.len(),
        times,
    ));
    let memo = cache_dir.join("fingerprints").join(state);
    let _lock = lock(&memo.with_extension("lock"))?;
    if let Ok(remembered) = read_json(&memo) {
        return Ok(remembered);
    }
    let hashed = hash(file).reading(path)?;
    write_json(&memo, &hashed)?;
    Ok(hashed)
}

/// The same fingerprint, always read from the disk.
pub(crate) fn checksum(path: &Path) -> Result<String> {
    File::open(path).and_then(hash).reading(path)
}

fn hash(mut file: File) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Xxh3::new(), vec![0; 1 << 20]);
    loop {
        match io::Read::read(&mut file, &mut buffer)? {
            0 => return Ok(format!("{:032x}", hasher.digest128())),
            read => hasher.update(&buffer[..read]),
        }
    }
}

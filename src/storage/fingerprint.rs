//! Fingerprints of content, which detect changes. They are not cryptographic, so they are no defence against forgery.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::{USUAL_PATIENCE, WatchedFile, lock, read_json, write_json};
use crate::error::{AtPath, Result};

/// A smaller file is hashed every time, since that is cheap.
const MIN_CACHED_BYTES: u64 = 64 << 20;
/// A younger file is hashed every time, since a write within the same tick of a coarse clock would not change its
/// times.
const MIN_CACHED_AGE: Duration = Duration::from_secs(3);

/// Returns the 128-bit hash of the value's JSON form, in hexadecimal.
pub(crate) fn fingerprint(value: &impl Serialize) -> String {
    format!("{:032x}", xxh3_128(&serde_json::to_vec(value).unwrap_or_default()))
}

/// Returns the name in the cache of something that zrl computes from `inputs`. It differs between any two builds whose
/// sources differ, so that no result from before a correction is ever reused.
pub(crate) fn cache_key(inputs: &impl Serialize) -> String {
    fingerprint(&(env!("ZRL_BUILD"), inputs))
}

/// Returns the fingerprint of a file's content. A large file's fingerprint is cached in `cache_dir` until the file
/// changes.
pub(crate) fn fingerprint_file(path: &Path, cache_dir: &Path) -> Result<String> {
    let file = WatchedFile::open(path).reading(path)?;
    let metadata = file.call(File::metadata).reading(path)?;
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
    let _lock = lock(&memo.with_extension("lock"), &memo, USUAL_PATIENCE)?;
    if let Ok(remembered) = read_json(&memo) {
        return Ok(remembered);
    }
    let hashed = hash(file).reading(path)?;
    // Without the memo the file is only hashed again.
    let _ = write_json(&memo, &hashed);
    Ok(hashed)
}

/// Returns the same value as `fingerprint_file`, but always reads the file and never uses the cache.
pub(crate) fn checksum(path: &Path) -> Result<String> {
    WatchedFile::open(path).and_then(hash).reading(path)
}

fn hash(mut file: WatchedFile) -> io::Result<String> {
    let mut hasher = Xxh3::new();
    let mut buffer = vec![0; 1 << 20];
    loop {
        match io::Read::read(&mut file, &mut buffer)? {
            0 => return Ok(format!("{:032x}", hasher.digest128())),
            read => hasher.update(&buffer[..read]),
        }
    }
}

//! Downloads one file, resuming where a connection broke, and checks it against its hash.
//!
//! Every byte is written at its own offset. So two processes that download into one partial file, on a file system whose
//! locks do nothing, write the same bytes to the same places, and cannot mix the file up.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use ureq::Body;
use ureq::http::Response;

use super::client::{Client, PAUSES, RemoteFile, from_hub, pause};
use super::errors::HubError;
use crate::activity;
use crate::error::{AtPath, Error, Result};
use crate::reporter::Reporter;
use crate::storage::WatchedFile;

const BUFFER_BYTES: usize = 1 << 20;

/// Completes the file at `partial`. If the result does not match its hash, the download starts afresh, once.
pub(super) fn download(
    client: &Client,
    remote: &RemoteFile,
    partial: &Path,
    report: &dyn Reporter,
) -> Result<()> {
    for _ in 0..2 {
        let mut file = WatchedFile::with_options(
            partial,
            File::options().create(true).truncate(false).read(true).write(true),
        )
        .writing(partial)?;
        let length = file.size().reading(partial)?;
        // Bytes that are there already can be trusted only if the whole will be checked.
        let can_resume = hasher(remote, 0).is_some() && remote.size.is_some_and(|size| length < size);
        let mut transfer =
            Transfer { client, remote, file: &file, position: if can_resume { length } else { 0 }, report };
        transfer.complete(partial)?;
        let length = transfer.position;
        if matches_hash(&mut file, remote, length).reading(partial)? {
            return file.sync().writing(partial);
        }
        let _ = fs::remove_file(partial);
    }
    Err(Error::Failure(format!(
        "{} of {} does not match its hash on the Hub, even when downloaded again",
        remote.name, client.id
    )))
}

struct Transfer<'download> {
    client: &'download Client,
    remote: &'download RemoteFile,
    file: &'download WatchedFile,
    /// The number of leading bytes that the file has.
    position: u64,
    report: &'download dyn Reporter,
}

impl Transfer<'_> {
    /// Requests the rest of the file, again and again for as long as that makes progress.
    fn complete(&mut self, path: &Path) -> Result<()> {
        let RemoteFile { name, size, .. } = self.remote;
        let mut pauses = PAUSES.iter();
        let mut furthest = self.position;
        loop {
            let response = match self.client.get_file(self.remote, self.position, self.report) {
                Ok(response) => response,
                Err(error @ HubError::Unreachable(_)) => {
                    return Err(Error::Failure(error.explain(&self.client.id, name)));
                }
                Err(error) => return Err(Error::Input(error.explain(&self.client.id, name))),
            };
            let reason = match self.receive(response).writing(path)? {
                Ok(()) if size.is_none_or(|size| size == self.position) => {
                    return self.file.call(|file| file.set_len(self.position)).writing(path);
                }
                Ok(()) => "the file came with the wrong length".into(),
                Err(broken) => broken.to_string(),
            };
            if size.is_none_or(|size| self.position >= size) {
                self.position = 0;
            }
            if self.position > furthest {
                (furthest, pauses) = (self.position, PAUSES.iter());
            } else if let Some(&seconds) = pauses.next() {
                pause(
                    &format!("the download of {name} broke ({reason})"),
                    Duration::from_secs(seconds),
                    self.report,
                );
            } else {
                return Err(Error::Failure(HubError::Unreachable(reason).explain(&self.client.id, name)));
            }
        }
    }

    /// Writes as much as one response delivers. The outer error is the disk's, and the inner one the network's.
    fn receive(&mut self, response: Response<Body>) -> io::Result<io::Result<()>> {
        if response.status() != 206 {
            self.position = 0;
        }

        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        let task = format!("downloading {}", self.remote.name);
        loop {
            let read = match from_hub(|| body.read(&mut buffer)) {
                Ok(0) => return Ok(Ok(())),
                Ok(read) => read,
                Err(error) => return Ok(Err(error)),
            };
            if activity::is_interrupted() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            self.file.write_all_at(&buffer[..read], self.position)?;
            self.position += read as u64;
            if let Some(size) = self.remote.size.filter(|size| size >> 20 > 8) {
                self.report.progress(&task, self.position >> 20, size >> 20, "MiB");
            }
        }
    }
}

/// Starts the hash that the file's ETag is: SHA-256 for a large file, and Git's blob id for a small one. Returns
/// `None` for an ETag that is neither, as a mirror's may be.
fn hasher(remote: &RemoteFile, length: u64) -> Option<Context> {
    match remote.etag.len() {
        _ if !remote.etag.bytes().all(|digit| digit.is_ascii_hexdigit()) => None,
        64 => Some(Context::new(&SHA256)),
        40 => {
            let mut hasher = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            hasher.update(format!("blob {length}\0").as_bytes());
            Some(hasher)
        }
        _ => None,
    }
}

/// Reads the file from its start, which is where its cursor still is.
fn matches_hash(file: &mut WatchedFile, remote: &RemoteFile, length: u64) -> io::Result<bool> {
    let Some(mut hasher) = hasher(remote, length) else { return Ok(true) };
    let mut buffer = vec![0; BUFFER_BYTES];
    while let read @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
    }
    let digest: String = hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(digest.eq_ignore_ascii_case(&remote.etag))
}

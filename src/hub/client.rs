//! The HTTP client that lists and downloads a Hub repository's files.

use std::fs::{self, File};
use std::io::{BufReader, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use super::cache::{hf_home, path_from_env};
use super::names::{RepoKind, is_commit, is_safe_relative_path};
use crate::error::{AtPath, Error, Result};
use crate::reporter::Reporter;

const MAX_REDIRECTS: usize = 5;
const ATTEMPTS_WITHOUT_PROGRESS: usize = 3;
/// A connection is renewed this often, so that one that has stalled cannot hang a download.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(300);

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    kind: RepoKind,
    id: String,
    token: Option<String>,
}

/// A file's metadata, as the Hub gives it in response to a HEAD request.
pub(super) struct RemoteFile {
    pub commit: String,
    /// The hash of the file's content, which names its blob in the cache.
    pub etag: String,
    url: String,
    size: Option<u64>,
}

pub(super) enum HubError {
    Gated,
    NoRepo,
    NoRevision,
    /// The file does not exist. `certain` is true if the Hub itself said so, and false if a proxy may have.
    NoFile {
        certain: bool,
    },
    Unreachable(String),
}

impl HubError {
    /// Returns the message for the user, given the repository and the file that were asked for.
    pub fn explain(&self, id: &str, file: &str) -> String {
        match self {
            Self::Gated => format!(
                "{id} is gated or private: accept its terms on the Hub, then set HF_TOKEN to a token that may read it"
            ),
            Self::NoRepo => format!(
                "{id} is neither a folder nor a Hub repository that you can read. If it is private or gated, set HF_TOKEN"
            ),
            Self::NoRevision => format!("{id} has no such revision on the Hub"),
            Self::NoFile { .. } => format!("{id} is not a folder, and the Hub has no {file} under that name"),
            Self::Unreachable(reason) => format!("cannot reach the Hub for {file} of {id}: {reason}"),
        }
    }
}

impl Client {
    /// Returns a client configured by the `HF_*` environment variables, or `None` if `HF_HUB_OFFLINE` forbids
    /// requests.
    pub fn from_env(kind: RepoKind, id: &str) -> Option<Self> {
        let text = |name: &str| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        if text("HF_HUB_OFFLINE").is_some_and(is_on) {
            return None;
        }
        let token_file = path_from_env("HF_TOKEN_PATH").unwrap_or_else(|| hf_home().join("token"));
        let token = text("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok());

        #[allow(deprecated, reason = "it lacks only post-quantum key exchange, and builds far faster")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("zrl/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(CONNECTION_LIFETIME))
            .timeout_recv_body(Some(CONNECTION_LIFETIME));

        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Some(Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            kind,
            id: id.into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        })
    }

    /// Returns the metadata of a file at `revision`, without downloading it.
    pub fn head_file(&self, revision: &str, file: &str) -> Result<RemoteFile, HubError> {
        let file: Vec<_> = file.split('/').map(escape).collect();
        let prefix = if self.kind == RepoKind::Dataset { "datasets/" } else { "" };
        let mut url =
            format!("{}/{prefix}{}/resolve/{}/{}", self.endpoint, self.id, escape(revision), file.join("/"));
        for _ in 0..MAX_REDIRECTS {
            // A redirect to the storage network is not followed, since the redirect's own headers describe the file.
            let request = self.authorised(self.agent.head(&url)).config().max_redirects(0).build();
            let response = request.call().map_err(|error| HubError::Unreachable(error.to_string()))?;
            check_status(&response)?;
            if let Some(moved) = header(&response, "location").filter(|to| to.starts_with('/')) {
                url = format!("{}{moved}", self.endpoint);
                continue;
            }

            let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let own_length = header(&response, "content-length").filter(|_| response.status().is_success());
            let size = header(&response, "x-linked-size").or(own_length).and_then(|size| size.parse().ok());
            return match (header(&response, "x-repo-commit"), etag) {
                (Some(commit), Some(etag)) if is_commit(commit) && is_safe_relative_path(etag) => {
                    Ok(RemoteFile { commit: commit.into(), etag: etag.into(), url, size })
                }
                _ => Err(HubError::Unreachable(format!("{} does not respond like the Hub", self.endpoint))),
            };
        }
        Err(HubError::Unreachable("too many redirects".into()))
    }

    /// Returns the revision's commit and the names of its files.
    pub fn list(&self, revision: &str) -> Result<(String, Vec<String>), HubError> {
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url =
            format!("{}/api/{}/{}/revision/{}", self.endpoint, self.kind.plural(), self.id, escape(revision));
        let response = self.authorised(self.agent.get(url)).call();
        let response = response.map_err(|error| HubError::Unreachable(error.to_string()))?;
        check_status(&response)?;
        match serde_json::from_reader(BufReader::new(response.into_body().into_reader())) {
            Ok(Listing { sha, siblings }) if is_commit(&sha) => {
                Ok((sha, siblings.into_iter().map(|file| file.rfilename).collect()))
            }
            _ => Err(HubError::Unreachable(format!("{} does not respond like the Hub", self.endpoint))),
        }
    }

    /// Downloads the file into `partial`, resuming from the bytes that it holds already. A broken connection is
    /// retried for as long as the download makes progress.
    pub fn download(
        &self,
        remote: &RemoteFile,
        name: &str,
        partial: &Path,
        report: &dyn Reporter,
    ) -> Result<()> {
        let file = File::options().create(true).append(true).open(partial).writing(partial)?;
        let length = || file.metadata().map(|metadata| metadata.len()).writing(partial);
        let mut failed_attempts = 0;
        loop {
            // A download can be resumed only if the partial file is known to be shorter than the whole.
            if remote.size.is_none_or(|size| length().is_ok_and(|downloaded| downloaded >= size)) {
                file.set_len(0).writing(partial)?;
            }
            let before = length()?;
            let outcome = self.append(remote, name, &file, before, report).writing(partial)?;
            let after = length()?;
            let reason = match outcome {
                Ok(()) if remote.size.is_none_or(|size| size == after) => {
                    return file.sync_all().writing(partial);
                }
                Ok(()) => "the file came with the wrong length".into(),
                Err(HubError::Unreachable(reason)) => reason,
                Err(error) => return Err(Error::Input(error.explain(&self.id, name))),
            };

            let progressed = before < after && remote.size.is_some_and(|size| after < size);
            failed_attempts += usize::from(!progressed);
            if failed_attempts == ATTEMPTS_WITHOUT_PROGRESS {
                return Err(Error::Failure(HubError::Unreachable(reason).explain(&self.id, name)));
            }
        }
    }

    /// Appends to `file` as much as one request delivers. The outer error is the disk's, and the inner one the
    /// network's.
    fn append(
        &self,
        remote: &RemoteFile,
        name: &str,
        mut file: &File,
        mut downloaded: u64,
        report: &dyn Reporter,
    ) -> std::io::Result<Result<(), HubError>> {
        let mut request = self.authorised(self.agent.get(&remote.url));
        if downloaded > 0 {
            request = request.header("range", format!("bytes={downloaded}-"));
        }
        let response = request.call().map_err(|error| HubError::Unreachable(error.to_string()));
        let response = match response.and_then(|response| check_status(&response).map(|()| response)) {
            Ok(response) => response,
            Err(error) => return Ok(Err(error)),
        };
        // Any status but 206 means that the server is sending the file from its start.
        if response.status() != 206 {
            file.set_len(0)?;
            downloaded = 0;
        }

        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 20];
        let task = format!("downloading {name}");
        loop {
            match body.read(&mut buffer) {
                Ok(0) => return Ok(Ok(())),
                Ok(read) => {
                    file.write_all(&buffer[..read])?;
                    downloaded += read as u64;
                    if let Some(size) = remote.size.filter(|size| size >> 20 > 8) {
                        report.progress(&task, downloaded >> 20, size >> 20, "MiB");
                    }
                }
                Err(error) => return Ok(Err(HubError::Unreachable(error.to_string()))),
            }
        }
    }

    fn authorised<State>(&self, request: RequestBuilder<State>) -> RequestBuilder<State> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

fn check_status(response: &Response<Body>) -> Result<(), HubError> {
    Err(match (response.status().as_u16(), header(response, "x-error-code")) {
        (..=399, _) => return Ok(()),
        (_, Some("RepoNotFound")) => HubError::NoRepo,
        (_, Some("RevisionNotFound")) => HubError::NoRevision,
        (_, Some("GatedRepo")) | (403, _) => HubError::Gated,
        (401, _) => HubError::NoRepo,
        (404, code) => HubError::NoFile { certain: code == Some("EntryNotFound") },
        (status, _) => HubError::Unreachable(format!("it responded with status {status}")),
    })
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Percent-encodes one segment of a URL's path.
fn escape(segment: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
    segment
        .bytes()
        .map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

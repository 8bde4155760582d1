//! The HTTP client that lists and requests a Hub repository's files.

use std::io::{BufReader, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::Deserialize;
use ureq::config::{ConfigBuilder, RedirectAuthHeaders};
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body, RequestBuilder};

use super::cache::{hf_home, path_from_env};
use super::errors::{HubError, header, hiding};
use super::names::{RepoKind, is_commit, is_safe_relative_path};
use crate::activity::{Blocker, blocked_on};
use crate::reporter::Reporter;
use crate::storage::read_string;

const MAX_REDIRECTS: usize = 10;
/// A connection is renewed this often, so that one that has stalled is replaced before `train.timeout` ends the job.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(120);
/// The statuses with which a server says that it is busy, and that the same request may succeed later.
const BUSY: [u16; 6] = [408, 429, 500, 502, 503, 504];
/// The seconds to wait before each further attempt, which are huggingface_hub's.
pub(super) const PAUSES: [u64; 5] = [1, 2, 4, 8, 8];
/// The Hub serves no response that is longer, so a larger file is asked for in ranges.
const LONGEST_RESPONSE: u64 = 50_000_000_000;
const LONGEST_RANGE: u64 = 10_000_000_000;
/// The Hub's rate limits last five minutes. A request that is told to wait much longer fails instead.
const LONGEST_WAIT: Duration = Duration::from_secs(360);

#[derive(Clone)]
pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    kind: RepoKind,
    pub id: String,
    token: Option<String>,
    /// The number of further attempts after a request has got no response at all.
    reconnections: usize,
}

/// A file's metadata, as the Hub gives it in response to a HEAD request.
pub(super) struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// The hash of the file's content, which names its blob in the cache.
    pub etag: String,
    url: String,
    pub size: Option<u64>,
}

impl Client {
    /// Returns a client configured by the `HF_*` environment variables, or `None` if `HF_HUB_OFFLINE` or
    /// `TRANSFORMERS_OFFLINE` forbids requests.
    pub fn from_env(kind: RepoKind, id: &str) -> Option<Self> {
        let text = |name: &str| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        if text("HF_HUB_OFFLINE").or(text("TRANSFORMERS_OFFLINE")).is_some_and(is_on) {
            return None;
        }
        let token_file = path_from_env("HF_TOKEN_PATH").unwrap_or_else(|| hf_home().join("token"));
        let token =
            text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(|| read_string(&token_file).ok());
        let token = token.filter(|_| !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on));

        let config = http_config()
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_recv_response(Some(CONNECTION_LIFETIME))
            .timeout_recv_body(Some(CONNECTION_LIFETIME));

        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Some(Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            kind,
            id: id.into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            reconnections: PAUSES.len(),
        })
    }

    /// Returns a client that tries only once more if the Hub does not respond.
    pub fn impatient(self) -> Self {
        Self { reconnections: 1, ..self }
    }

    /// Returns the metadata of a file at `revision`, without downloading it.
    pub fn head_file(
        &self,
        revision: &str,
        name: &str,
        report: &dyn Reporter,
    ) -> Result<RemoteFile, HubError> {
        let file: Vec<_> = name.split('/').map(escape).collect();
        let prefix = if self.kind == RepoKind::Dataset { "datasets/" } else { "" };
        let mut url =
            format!("{}/{prefix}{}/resolve/{}/{}", self.endpoint, self.id, escape(revision), file.join("/"));
        for _ in 0..MAX_REDIRECTS {
            let request =
                || self.authorised(self.agent.head(&url), &url).config().max_redirects(0).build().call();
            let response = self.send(request, report)?;
            // A redirect to the storage network is not followed, since the redirect's own headers describe the file.
            if let Some(location) =
                header(&response, "location").filter(|_| header(&response, "x-linked-etag").is_none())
            {
                let target = join_url(&url, location)
                    .ok_or_else(|| HubError::Unreachable("it redirects to no valid URL".into()))?;
                if origin(&target) == origin(&url) || header(&response, "x-repo-commit").is_none() {
                    url = target;
                    continue;
                }
            }

            let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let own_length = header(&response, "content-length").filter(|_| response.status().is_success());
            let size = header(&response, "x-linked-size").or(own_length).and_then(|size| size.parse().ok());
            return match (header(&response, "x-repo-commit"), etag) {
                (Some(commit), Some(etag)) if is_commit(commit) && is_safe_relative_path(etag) => {
                    Ok(RemoteFile { name: name.into(), commit: commit.into(), etag: etag.into(), url, size })
                }
                _ => Err(HubError::Unreachable(format!("{} does not respond like the Hub", self.endpoint))),
            };
        }
        Err(HubError::Unreachable("too many redirects".into()))
    }

    /// Returns the revision's commit and the names of its files.
    pub fn list(&self, revision: &str, report: &dyn Reporter) -> Result<(String, Vec<String>), HubError> {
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
        // The body is read within the attempt, so that a connection that breaks in it is made again too.
        let request = || {
            let (head, body) = self.authorised(self.agent.get(&url), &url).call()?.into_parts();
            Ok(Response::from_parts(head, Body::builder().data(body.into_with_config().read_to_vec()?)))
        };
        let response = self.send(request, report)?;
        match serde_json::from_reader(BufReader::new(response.into_body().into_reader())) {
            Ok(Listing { sha, siblings }) if is_commit(&sha) => {
                Ok((sha, siblings.into_iter().map(|file| file.rfilename).collect()))
            }
            _ => Err(HubError::Unreachable(format!("{} does not respond like the Hub", self.endpoint))),
        }
    }

    /// Requests a file's content from the byte `first` on, or a long range of it. Any status but 206 means that it comes from its start.
    pub fn get_file(
        &self,
        remote: &RemoteFile,
        first: u64,
        report: &dyn Reporter,
    ) -> Result<Response<Body>, HubError> {
        let range = match remote.size {
            Some(size) if size > LONGEST_RESPONSE => {
                Some(format!("bytes={first}-{}", size.min(first + LONGEST_RANGE) - 1))
            }
            _ if first > 0 => Some(format!("bytes={first}-")),
            _ => None,
        };
        let request = || {
            let request = self.authorised(self.agent.get(&remote.url), &remote.url);
            if let Some(range) = &range { request.header("range", range) } else { request }.call()
        };
        self.send(request, report)
    }

    /// Makes a request, and makes it again after a pause if the server is busy or does not respond.
    fn send(
        &self,
        request: impl Fn() -> Result<Response<Body>, ureq::Error>,
        report: &dyn Reporter,
    ) -> Result<Response<Body>, HubError> {
        let token = self.token.as_deref();
        let mut retries = 0;
        loop {
            let usual_pause = PAUSES.get(retries).copied().map(Duration::from_secs);
            match (from_hub(&request), usual_pause) {
                (Ok(response), Some(usual)) if BUSY.contains(&response.status().as_u16()) => {
                    let wait = requested_wait(&response).unwrap_or(usual);
                    if wait > LONGEST_WAIT {
                        return HubError::check(&response, token).map(|()| response);
                    }
                    pause(&format!("the Hub is busy (status {})", response.status().as_u16()), wait, report);
                }
                (Ok(response), _) => return HubError::check(&response, token).map(|()| response),
                (Err(error), Some(usual)) if may_pass(&error) && retries < self.reconnections => {
                    pause(&hiding(token, &format!("the Hub does not respond ({error})")), usual, report)
                }
                (Err(error), _) => return Err(HubError::Unreachable(hiding(token, &error.to_string()))),
            }
            retries += 1;
        }
    }

    /// Adds the token to a request, unless `url` is on another server than the endpoint.
    fn authorised<State>(&self, request: RequestBuilder<State>, url: &str) -> RequestBuilder<State> {
        match self.token.as_ref().filter(|_| origin(url) == origin(&self.endpoint)) {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

/// Returns the settings that all of zrl's HTTP clients share.
pub(crate) fn http_config() -> ConfigBuilder<AgentScope> {
    #[allow(deprecated, reason = "it lacks only post-quantum key exchange, and builds far faster")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("zrl/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .timeout_connect(Some(Duration::from_secs(10)))
}

/// Makes a call that may block on the network.
pub(super) fn from_hub<T>(call: impl FnOnce() -> T) -> T {
    let _blocked = blocked_on(Blocker::Resource("the Hub".into()));
    call()
}

/// Tells the user why a request will be made again, and waits until then.
pub(super) fn pause(reason: &str, wait: Duration, report: &dyn Reporter) {
    report.note(&format!("{reason}; trying again in {:.1} s", wait.as_secs_f64()));
    let _pausing = blocked_on(Blocker::Unwatched);
    std::thread::sleep(wait);
}

/// Returns whether an error may be gone a moment later, as a bad certificate or a bad URL will not be.
fn may_pass(error: &ureq::Error) -> bool {
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
    match error {
        // rustls reports a certificate that it refuses as invalid data.
        Io(error) => error.kind() != ErrorKind::InvalidData,
        other => matches!(
            other,
            Timeout(_) | HostNotFound | ConnectionFailed | ConnectProxyFailed(_) | Protocol(_)
        ),
    }
}

/// Returns the pause that `Retry-After` asks for, or else the Hub's own `RateLimit` header.
fn requested_wait(response: &Response<Body>) -> Option<Duration> {
    let Some(retry_after) = header(response, "retry-after") else {
        let seconds =
            header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="))?;
        return seconds.parse().ok().filter(|_| response.status() == 429).map(Duration::from_secs);
    };
    let until_date =
        || DateTime::parse_from_rfc2822(retry_after).ok()?.signed_duration_since(Utc::now()).to_std().ok();
    retry_after.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// Returns the scheme and the authority of a URL, as in `https://huggingface.co`.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme_str()?, uri.authority()?))
}

/// Resolves a redirect's location against the URL that was asked for.
fn join_url(base: &str, location: &str) -> Option<String> {
    let base = fluent_uri::Iri::parse(base).ok()?;
    Some(fluent_uri::IriRef::parse(location).ok()?.resolve_against(&base).ok()?.into_string())
}

/// Percent-encodes one segment of a URL's path.
fn escape(segment: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
    segment
        .bytes()
        .map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

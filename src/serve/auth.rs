//! The server's address, and the check of who may send requests to it.

use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use subtle::ConstantTimeEq;

use super::api_error::ApiError;
use super::peer::Peer;
use crate::error::{Error, Result, bad_input};

/// The environment variable that holds the bearer token. Other users could read a key in a recipe or an argument.
pub(crate) const API_KEY: &str = "ZRL_API_KEY";
const MIN_KEY_LEN: usize = 16;

/// The address to listen on, and the key that clients must send. Only a loopback address may go without a key.
#[derive(Clone)]
pub(crate) struct Auth {
    address: SocketAddr,
    key: Option<String>,
}

impl Auth {
    pub fn new(listen: &str, key: Option<String>) -> Result<Self> {
        let Some(address) = listen.to_socket_addrs().into_iter().flatten().min_by_key(SocketAddr::is_ipv6)
        else {
            bad_input!("--listen {listen} is not an address with a port, such as 127.0.0.1:8080");
        };
        let is_valid =
            |key: &String| key.len() >= MIN_KEY_LEN && key.bytes().all(|byte| byte.is_ascii_graphic());
        if key.as_ref().is_some_and(|key| !is_valid(key)) {
            bad_input!(
                "{API_KEY} must have at least {MIN_KEY_LEN} printable ASCII characters, and no spaces"
            );
        }
        if key.is_none() && !address.ip().is_loopback() {
            bad_input!(
                "{address} can be reached from other machines: set {API_KEY} to a secret that clients must send"
            );
        }
        Ok(Self { address, key })
    }

    pub(super) fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Opens the listening socket.
    pub fn open(&self) -> Result<TcpListener> {
        TcpListener::bind(self.address)
            .map_err(|error| Error::Input(format!("cannot listen on {}: {error}", self.address)))
    }

    /// Checks a request's bearer token. A server without a key checks that the request is from a local program of
    /// its own user.
    pub(super) fn authorize(&self, headers: &HeaderMap, peer: &Peer) -> Result<(), ApiError> {
        match &self.key {
            Some(key) => require_key(headers, key),
            None => require_local(headers).and_then(|()| require_own_user(peer)),
        }
    }
}

fn require_key(headers: &HeaderMap, key: &str) -> Result<(), ApiError> {
    let credentials = header_text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    if let Some((scheme, token)) = credentials
        && scheme.eq_ignore_ascii_case("bearer")
        && bool::from(token.as_bytes().ct_eq(key.as_bytes()))
    {
        return Ok(());
    }
    let message = "send the server's key as `Authorization: Bearer KEY`";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

/// Rejects requests from web pages. A page can make a browser call loopback directly, which sets `Origin`, or through
/// a host name of its own (DNS rebinding), which shows in `Host`.
fn require_local(headers: &HeaderMap) -> Result<(), ApiError> {
    let is_for_loopback = header_text(headers, header::HOST).is_none_or(is_loopback_host);
    if is_for_loopback && !headers.contains_key(header::ORIGIN) {
        return Ok(());
    }
    let message = format!("without {API_KEY}, only programs that call localhost are served");
    Err(ApiError::new(StatusCode::FORBIDDEN, "not_local", message))
}

fn require_own_user(peer: &Peer) -> Result<(), ApiError> {
    if peer.is_own_user() {
        return Ok(());
    }
    let message = format!("without {API_KEY}, only the user who started the server is served");
    Err(ApiError::new(StatusCode::FORBIDDEN, "other_user", message))
}

fn header_text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

fn is_loopback_host(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    })
}

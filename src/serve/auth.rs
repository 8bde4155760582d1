//! Where the server listens, and whom it lets in.

use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use subtle::ConstantTimeEq;

use super::api_error::ApiError;
use crate::error::{Error, Result, bad_input};

/// The variable that holds the bearer token. In a recipe or an argument, others could read it.
pub(crate) const API_KEY: &str = "ZRL_API_KEY";
const MIN_KEY_LEN: usize = 16;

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
            bad_input!("{API_KEY} must have at least {MIN_KEY_LEN} letters, digits or signs, and no spaces");
        }
        if key.is_none() && !address.ip().is_loopback() {
            bad_input!(
                "{address} can be reached from other machines: set {API_KEY} to a secret that clients must send"
            );
        }
        Ok(Self { address, key })
    }

    pub fn open(&self) -> Result<TcpListener> {
        TcpListener::bind(self.address)
            .map_err(|error| Error::Input(format!("cannot listen on {}: {error}", self.address)))
    }

    pub(super) fn authorize(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        if let Some(key) = &self.key {
            let file_response = text(header::AUTHORIZATION).and_then(|value| value.split_once(' '));
            return match file_response {
                Some((scheme, file_response))
                    if scheme.eq_ignore_ascii_case("bearer")
                        && bool::from(file_response.as_bytes().ct_eq(key.as_bytes())) =>
                {
                    Ok(())
                }
                _ => Err(ApiError::new(
                    StatusCode::UNAUTHORIZED,
                    "invalid_api_key",
                    "send the server's key as `Authorization: Bearer KEY`",
                )),
            };
        }
        // A web page can make a browser call loopback, directly or through a name of its own.
        match headers.contains_key(header::ORIGIN) || !text(header::HOST).is_none_or(is_loopback_host) {
            true => Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "not_local",
                format!("without {API_KEY}, only programs that call localhost are served"),
            )),
            false => Ok(()),
        }
    }
}

fn is_loopback_host(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    })
}

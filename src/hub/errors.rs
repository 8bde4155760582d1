//! The ways in which a request to the Hub fails, and what to tell the user of each.

use ureq::Body;
use ureq::http::Response;

pub(super) enum HubError {
    /// The Hub refused the request. `said` is its own explanation, which may be empty.
    Refused {
        reason: Reason,
        said: String,
    },
    /// The file does not exist. `certain` is true if the Hub itself said so, and false if a proxy may have.
    NoFile {
        certain: bool,
    },
    Unreachable(String),
}

#[derive(Clone, Copy)]
pub(super) enum Reason {
    BadToken,
    Gated,
    NoRepo,
    NoRevision,
}

impl HubError {
    /// Returns the error that a response stands for, if it is one. A mirror may repeat the `token`, which is then hidden.
    pub fn check(response: &Response<Body>, token: Option<&str>) -> Result<(), Self> {
        let said = header(response, "x-error-message")
            .map(|text| format!(". The Hub says: {}", hiding(token, text)))
            .unwrap_or_default();
        let blames_token =
            ["credentials", "expired", "invalid token"].iter().any(|word| said.to_lowercase().contains(word));
        let reason = match (response.status().as_u16(), header(response, "x-error-code")) {
            (..=399, _) => return Ok(()),
            (401, _) if blames_token => Reason::BadToken,
            (_, Some("RepoNotFound")) => Reason::NoRepo,
            (_, Some("RevisionNotFound")) => Reason::NoRevision,
            (_, Some("GatedRepo")) | (403, _) => Reason::Gated,
            (401, _) => Reason::NoRepo,
            (404, code) => return Err(Self::NoFile { certain: code == Some("EntryNotFound") }),
            (status, _) => return Err(Self::Unreachable(format!("it responded with status {status}{said}"))),
        };
        Err(Self::Refused { reason, said })
    }

    /// Returns the message for the user, given the repository and the file that were asked for.
    pub fn explain(&self, id: &str, file: &str) -> String {
        match self {
            Self::Refused { reason: Reason::BadToken, said } => {
                format!(
                    "the Hub does not accept your token for {id}: run `hf auth login` again, or renew HF_TOKEN{said}"
                )
            }
            Self::Refused { reason: Reason::Gated, said } => format!(
                "{id} is gated or private: accept its terms on the Hub, then set HF_TOKEN to a token that may read it{said}"
            ),
            Self::Refused { reason: Reason::NoRepo, said } => format!(
                "{id} is neither a folder nor a Hub repository that you can read. If it is private or gated, set HF_TOKEN{said}"
            ),
            Self::Refused { reason: Reason::NoRevision, said } => {
                format!("{id} has no such revision on the Hub{said}")
            }
            Self::NoFile { .. } => format!("{id} is not a folder, and the Hub has no {file} under that name"),
            Self::Unreachable(reason) => format!("cannot reach the Hub for {file} of {id}: {reason}"),
        }
    }
}

/// Returns a header's value if it is printable ASCII, which is then safe to show in a terminal.
pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(super) fn hiding(token: Option<&str>, text: &str) -> String {
    token.map_or_else(|| text.into(), |token| text.replace(token, "***"))
}

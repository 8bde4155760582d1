//! The one error type. Its variants say whose problem it is, which decides the exit status.

use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// What went wrong, as a message for the user. Its serialised form is for the ranks of one job, and may change.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// Bad usage or input, which the user can correct.
    #[error("{0}")]
    Input(String),
    /// A failure while running.
    #[error("{0}")]
    Failure(String),
    /// Contact with another rank was lost. The cause usually lies with that rank.
    #[error("{0}")]
    Link(String),
}

/// A result whose error is zrl's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns an [`Error::Input`] with a formatted message.
macro_rules! bad_input {
    ($($message:tt)*) => {
        return Err($crate::error::Error::Input(format!($($message)*)))
    };
}
pub(crate) use bad_input;

/// Names the file that an error is about.
pub(crate) trait AtPath<T> {
    /// The file is the user's input.
    fn reading(self, path: &Path) -> Result<T>;
    /// The file is zrl's output.
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> AtPath<T> for Result<T, E> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Input(format!("cannot read {}: {error}", path.display())))
    }

    fn writing(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Failure(format!("cannot write {}: {error}", path.display())))
    }
}

//! The crate's one error type. Its variant says whose problem an error is, which decides the exit status.

use std::fmt::{self, Display};
use std::path::Path;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::activity::is_interrupted;

/// An error, with a message for the user. The serialised form passes between the ranks of one job, and may change.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The usage or the input is wrong, and the user can correct it.
    #[error("{0}")]
    Input(String),
    /// Something failed while running, through no fault of the input.
    #[error("{0}")]
    Failure(String),
    /// Contact with another rank was lost. The cause usually lies with that rank.
    #[error("{0}")]
    Link(String),
    /// A rank could not allocate a tensor.
    #[error("{0}")]
    OutOfMemory(Box<OutOfMemory>),
    /// A request to stop came while there was nothing to save, and ended the work.
    #[error("stopped on request")]
    Interrupted,
}

/// The details of a failed allocation. `Display` formats them as the message for the user.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OutOfMemory {
    pub(crate) on_gpu: bool,
    /// The number of bytes that were asked for, if libtorch reported it.
    pub(crate) requested: Option<u64>,
    /// The number of bytes that tensors held, if libtorch reported it.
    pub(crate) allocated: Option<u64>,
    /// The number of bytes that were still free, if libtorch reported it.
    pub(crate) free: Option<u64>,
    /// The rank that failed and the phase that it was in. Both are filled in before the error leaves that rank.
    pub(crate) place: Option<(usize, String)>,
    /// Settings that would fit, which a caller with a memory plan may suggest.
    pub(crate) advice: Option<String>,
}

impl Display for OutOfMemory {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let memory = if self.on_gpu { "GPU memory" } else { "host memory" };
        match &self.place {
            Some((rank, phase)) => write!(out, "rank {rank} ran out of {memory} in {phase}")?,
            None => write!(out, "out of {memory}")?,
        }
        if let Some(requested) = self.requested {
            write!(out, ": it could not allocate {}", ByteSize(requested))?;
        }
        if let Some((allocated, free)) = self.allocated.zip(self.free) {
            write!(out, ", with {} in tensors and {} free", ByteSize(allocated), ByteSize(free))?;
        }
        let general_advice = "Lower train.micro_tokens or generation.batch_size, set model.offload = \"cpu\" or \
            \"disk\", or add ranks";
        write!(out, ". {}", self.advice.as_deref().unwrap_or(general_advice))
    }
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

/// Converts any error into an [`Error`] that names the file concerned.
pub(crate) trait AtPath<T> {
    /// Reports a failure to read `path` as bad input, since the file is the user's.
    fn reading(self, path: &Path) -> Result<T>;
    /// Reports a failure to write `path` as a failure while running, since the file is zrl's output.
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> AtPath<T> for Result<T, E> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|error| {
            unless_interrupted(Error::Input(format!("cannot read {}: {error}", path.display())))
        })
    }

    fn writing(self, path: &Path) -> Result<T> {
        self.map_err(|error| {
            unless_interrupted(Error::Failure(format!("cannot write {}: {error}", path.display())))
        })
    }
}

/// An interruption makes reads fail, which is no fault of their files.
fn unless_interrupted(error: Error) -> Error {
    if is_interrupted() { Error::Interrupted } else { error }
}

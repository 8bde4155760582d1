//! The one error type. Its variants say whose problem it is, which decides the exit status.

use std::fmt::{self, Display};
use std::path::Path;

use bytesize::ByteSize;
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
    /// A rank could not allocate a tensor.
    #[error("{0}")]
    OutOfMemory(Box<OutOfMemory>),
}

/// What is known of a failed allocation. Its `Display` is the message for the user.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OutOfMemory {
    pub(crate) on_gpu: bool,
    /// The bytes that were asked for, that tensors held, and that were still free, as far as libtorch says.
    pub(crate) requested: Option<u64>,
    pub(crate) allocated: Option<u64>,
    pub(crate) free: Option<u64>,
    /// The rank and its phase. They are filled in before the error leaves that rank.
    pub(crate) place: Option<(usize, String)>,
    /// Settings that would fit, from a caller that has a memory plan.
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
        let without_a_plan = "Lower train.micro_tokens or generation.batch_size, set model.offload = \"cpu\" or \
            \"disk\", or add ranks";
        write!(out, ". {}", self.advice.as_deref().unwrap_or(without_a_plan))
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

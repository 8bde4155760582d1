//! What tch lacks, through a small C++ shim. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

mod adamw;
mod bytes;
mod device;
mod ffi;
mod group;
pub(crate) mod memory;
mod seat;
mod store;
mod world;

pub(crate) use adamw::{AdamStep, fused_adamw};
pub(crate) use bytes::{bytes_of, tensor_filled_by};
pub(crate) use device::{Hardware, share_cores, usable_cores, visible_gpus};
pub(crate) use group::{Group, Transfer};
pub(crate) use seat::Seat;
pub(crate) use store::Store;
pub use world::World;

use crate::error::Error;

/// The libtorch that zrl was built with.
pub(crate) fn version() -> String {
    // SAFETY: the shim returns a string literal.
    unsafe { std::ffi::CStr::from_ptr(ffi::zrl_torch_version()) }.to_string_lossy().into_owned()
}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        Error::Failure(match error {
            tch::TchError::Torch(message) => ffi::without_trace(&message),
            other => other.to_string(),
        })
    }
}

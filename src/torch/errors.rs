//! Converts libtorch's exceptions into zrl's errors, including those that tch turns into panics.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use bytesize::ByteSize;
use regex::Regex;

use super::nccl_errors;
use crate::error::{Error, OutOfMemory, Result};

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        match error {
            tch::TchError::Torch(message) => from_message(&message, Error::Failure),
            other => Error::Failure(other.to_string()),
        }
    }
}

/// Returns an out-of-memory error if `message` reports a failed allocation, and the cause if it comes from NCCL.
/// Otherwise `wrap` makes the error from the message's first line.
pub(super) fn from_message(message: &str, wrap: impl FnOnce(String) -> Error) -> Error {
    out_of_memory(message)
        .or_else(|| nccl_errors::explain(message))
        .unwrap_or_else(|| wrap(without_trace(message)))
}

/// Runs `work`, and returns an error where tch would panic over a failed allocation.
///
/// Even tch's fallible calls panic if they take a scalar, whose destructor finds the pending error first. So do the
/// arithmetic operators that losses are written with, a user's included. Any other panic propagates.
pub(crate) fn catch_out_of_memory<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        match panic.downcast_ref::<String>().and_then(|message| out_of_memory(message)) {
            Some(error) => Err(error),
            None => resume_unwind(panic),
        }
    })
}

/// Parses an out-of-memory message, with the sizes that it mentions. Returns `None` for any other message.
fn out_of_memory(message: &str) -> Option<Error> {
    let on_host = [
        "out of memory: could not get",
        "DefaultCPUAllocator: can't allocate",
        "std::bad_alloc",
        "Failed to CUDA host alloc",
    ];
    // The caching allocator, the CUDA runtime, cuBLAS and NCCL each word the error differently.
    let on_gpu = [
        "CUDA out of memory",
        "CUDA error: out of memory",
        "STATUS_ALLOC_FAILED",
        "'out of memory'",
        "Failed to CUDA calloc",
        "Failed to CUDA malloc",
    ];
    let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    if !has_any(&on_host) && !has_any(&on_gpu) {
        return None;
    }

    let size_between = |before: &str, after: &str| {
        let pattern = Regex::new(&format!("{before} ([0-9.]+) (?:more )?(?:bytes|([KMG]iB)){after}")).ok()?;
        let found = pattern.captures(message)?;
        let unit = found.get(2).map_or("B", |unit| unit.as_str());
        format!("{} {unit}", &found[1]).parse::<ByteSize>().ok().map(|size| size.as_u64())
    };
    Some(Error::OutOfMemory(Box::new(OutOfMemory {
        on_gpu: has_any(&on_gpu),
        requested: size_between("(?:allocate|could not get|CUDA (?:[cm]alloc|host alloc)(?: async)?)", ""),
        allocated: size_between("memory", " is allocated by PyTorch"),
        free: size_between("which", " is free"),
        ..OutOfMemory::default()
    })))
}

/// Returns a libtorch error's own text, without the source location before it and the stack trace after it.
fn without_trace(message: &str) -> String {
    let line = message.lines().find(|line| !line.trim().is_empty()).unwrap_or("libtorch failed");
    let located = line.strip_prefix('[').and_then(|rest| rest.split_once("] "));
    located.map_or(line, |(_, sentence)| sentence).trim().to_owned()
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind, Tensor};

    use super::*;

    fn details(error: Error) -> (bool, [Option<u64>; 3]) {
        let Error::OutOfMemory(details) = error else { panic!("{error} is another error") };
        (details.on_gpu, [details.requested, details.allocated, details.free])
    }

    #[test]
    fn gpu_out_of_memory_is_recognised_from_every_library() {
        let allocator_message = "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 1 has a total capacity of 79.00 GiB of \
            which 512.00 MiB is free. Including non-PyTorch memory, this process has 78.50 GiB memory in use. Of the \
            allocated memory 77.00 GiB is allocated by PyTorch, and 1.00 GiB is reserved by PyTorch but unallocated.";
        assert_eq!(
            details(from_message(allocator_message, Error::Link)),
            (true, [Some(3 << 29), Some(77 << 30), Some(512 << 20)])
        );
        for message in [
            "CUDA error: out of memory",
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            "NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
        ] {
            assert_eq!(details(from_message(message, Error::Link)), (true, [None; 3]));
        }
        assert!(matches!(from_message("Connection reset by peer", Error::Link), Error::Link(_)));
    }

    #[test]
    fn a_call_with_a_scalar_that_runs_out_of_memory_is_an_error() {
        let full = || Ok(Tensor::f_full([1 << 58], 1.0, (Kind::Uint8, Device::Cpu))?);
        let (on_gpu, [requested, ..]) = details(catch_out_of_memory(full).unwrap_err());
        assert_eq!((on_gpu, requested), (false, Some(1 << 58)));
    }

    #[test]
    #[should_panic = "another mistake"]
    fn other_panics_propagate() {
        let _ = catch_out_of_memory::<()>(|| panic!("another mistake"));
    }
}

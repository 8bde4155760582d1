//! Compiles a GPU's fast paths, and finds out which of them pass their checks.
//!
//! After a fault such as an illegal address, CUDA fails every later call of the process. So a rank never tries a fast path
//! itself. `checker.rs` runs the checks in a process of their own, and `verdict.rs` finds from its failures which paths to
//! blame, and remembers that for the build, the GPU and the shape.

mod checker;
mod compiling;
mod verdict;

pub(crate) use checker::{CHECKER_COMMAND, run_checker};
pub(super) use checker::{Checker, CheckerSettings};
pub(super) use compiling::with_cuda_kernels;
pub(super) use verdict::{Rejection, Verdict, refusal};

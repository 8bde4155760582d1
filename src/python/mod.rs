//! Calls into the user's Python code. A rank asks, and the package in python/zrl answers.
//!
//! The answers come from the program that called `zrl.train`, if there is one, and otherwise from a process that the rank
//! starts. docs/architecture.md describes the protocol.

mod caller;
mod channel;
mod process;
mod worker;

pub(crate) use caller::{CALLER, Caller, exit_with_caller};
pub(crate) use process::interpreter;
pub(crate) use worker::{TrainerState, Worker};

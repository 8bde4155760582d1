//! Rollouts from a vLLM server or from `zrl serve`, which is `generation.server`.
//!
//! `SamplingServer` (source.rs) is the `RolloutSource`. After each update it exports the policy, has the server load that, and
//! compares the server's log-probs with the trainer's (check.rs). Each rank then sends its part of the prompts through a
//! `RequestPool` (pool.rs). client.rs makes the HTTP calls and retries them, and protocol.rs has vLLM's requests and replies.

mod check;
mod client;
mod pool;
mod protocol;
mod source;

pub(crate) use source::{SamplingServer, name_file_of};

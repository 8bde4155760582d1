//! The ways in which ranks divide a model and a pack, beyond one shard for each of them.
//!
//! arrangement.rs makes an `Arrangement` from a recipe's keys, which says over how many ranks a model is sharded, and among how many its
//! experts are divided. groups.rs picks the process group of each transfer. With divided experts or a shared pack, stages communicate,
//! and so every rank must run them in the same way: `PassPart` (part.rs) is one rank's part in such a pass. shared_targets.rs brings the
//! log-probs of a shared pack to the one rank that computes its loss.

pub(super) mod arrangement;
mod groups;
pub(super) mod part;
mod shared_targets;

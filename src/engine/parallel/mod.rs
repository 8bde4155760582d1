//! The ways in which ranks divide a model and a pack, beyond one shard for each of them.
//!
//! An `Arrangement` (grid.rs) says over how many ranks a model is sharded, and among how many its experts are divided, and
//! arrangement.rs makes one from a recipe's keys. `Subgroups`
//! (subgroups.rs) has the process groups that this needs. With divided experts or a shared pack, stages communicate, and so every rank
//! must run them in the same way: `PassPart` (part.rs) is one rank's part in such a pass. shared_targets.rs brings the log-probs of a
//! shared pack to the one rank that computes its loss.

pub(super) mod arrangement;
pub(super) mod grid;
pub(super) mod part;
mod shared_targets;
pub(super) mod subgroups;

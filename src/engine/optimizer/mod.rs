//! The end of a step.
//!
//! step.rs finishes the gradients' reductions and finds their global norm, and adamw.rs updates this rank's shards. lr_schedule.rs gives
//! each step's learning rate, and blend.rs moves a reference towards the policy.

pub(super) mod adamw;
mod blend;
pub(super) mod lr_schedule;
mod step;

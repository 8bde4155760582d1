//! Plans a run's memory: the search for settings that fit, and advice when none does.

mod advice;
mod machine;
mod plan;
mod workload;

pub(crate) use advice::{advice_after_out_of_memory, cheapest_change, require_fit};
pub(crate) use machine::{Machine, MachineRequest};
pub(crate) use plan::{Plan, Shortage, scoring_micro_tokens};
pub(crate) use workload::{FrozenWorkload, Workload};

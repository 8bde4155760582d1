//! Plans a run: the search for the fastest placement that fits, and advice when none does.

mod advice;
mod counter;
mod machine;
mod parallelism;
mod plan;
mod rows;
mod search;
mod step_shape;
mod summary;
mod workload;

pub(crate) use advice::{
    advice_after_out_of_memory, advice_on_compact_state, changes_that_fit, last_resort, require_fit,
};
pub(crate) use machine::{Machine, MachineRequest};
pub(crate) use plan::{Plan, Shortage};
pub(crate) use rows::RowSizes;
pub(crate) use search::{placement_for_scoring, scoring_micro_tokens};
pub(crate) use summary::short_time;
pub(crate) use workload::{FrozenWorkload, Workload};

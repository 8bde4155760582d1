//! ZeRO-3 for any number of models: it shards them, and all-gathers, computes, reduce-scatters and updates.
//!
//! `layout` groups parameters into units and shards. `schedule` lists the events of a pass in order: prefetch,
//! all-gather, forward, backward, reduce-scatter and free. `pass` walks that list, `comm` performs its transfers, and
//! `memory` and `timing` replay it to count bytes and seconds. `optimizer` and `update` then change each rank's shards.

mod activation_checkpoint;
mod batches;
mod blend;
mod buffer;
mod check;
mod comm;
mod connections;
mod coordinator;
mod export;
mod finite;
mod generate;
mod hybrid;
mod kernel_choice;
mod kernels;
mod layout;
mod logprobs;
mod lr_schedule;
mod memory;
mod model;
mod optimizer;
mod pass;
mod rates;
mod schedule;
mod snapshot;
mod state;
mod timing;
mod unit;
mod update;

#[cfg(test)]
mod tests;

pub(crate) use batches::SCORED_EXAMPLES_PER_RANK;
pub(crate) use connections::Connections;
pub use coordinator::{Engine, EngineOptions};
pub(crate) use export::{export_kind, kind_of};
pub(crate) use generate::{ContinuousBatch, Generated, Occupancy, Prompt, Sampling};
pub(crate) use kernels::{CHECKER_COMMAND, run_checker};
pub use layout::Placement;
pub use logprobs::LogProbs;
pub(crate) use lr_schedule::LrSchedule;
pub(crate) use memory::{
    GenerationSize, MemoryBytes, ModelOutline, ModelPlan, Scenario, TransientMemory, usable_bytes,
};
pub(crate) use model::LoadRequest;
pub use model::Model;
pub(crate) use rates::Rates;
pub(crate) use snapshot::{RankState, WrittenFile};
pub(crate) use state::{RankFile, SavedState};
pub(crate) use timing::{Cost, Decoding, Seconds, Speeds, Timeline, TransferBytes};
pub use update::AdamW;

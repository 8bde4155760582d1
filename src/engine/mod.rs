//! ZeRO-3 for any number of models: it shards them, and all-gathers, computes, reduce-scatters and updates.
//!
//! An `Engine` (coordinator.rs) is one rank's device and process group. It loads `Model`s, whose shards are in shards/. schedule.rs lists
//! the events of a pass in order: prefetch, all-gather, forward, backward, reduce-scatter and free. pass.rs walks that list, comm.rs performs
//! its transfers, and the result is `LogProbs` (logprobs.rs). memory/ and timing/ replay the same list to count bytes and seconds.
//!
//! parallel/ has hybrid sharding, and expert and context parallelism.
//! optimizer/ ends a step, saving/ writes checkpoints and exports, generate/ samples, and kernels/ checks a GPU's kernels at the start.

mod activation_checkpoint;
mod batches;
mod check;
mod collective_checks;
mod comm;
mod connections;
mod coordinator;
mod decoder;
mod generate;
mod kernel_choice;
mod kernels;
mod logprobs;
mod memory;
mod optimizer;
mod parallel;
mod pass;
mod rates;
mod saving;
mod schedule;
mod shards;
mod subgroups;
mod timing;

#[cfg(test)]
mod tests;

pub(crate) use batches::SCORED_EXAMPLES_PER_RANK;
pub(crate) use connections::Connections;
pub use coordinator::{Engine, EngineOptions};
pub(crate) use generate::{
    CompletionQueue, ContinuousBatch, Generated, Occupancy, Prompt, Sampling, StopCheck, Stream,
    StreamSettings, StreamedToken,
};
pub(crate) use kernels::{CHECKER_COMMAND, run_checker};
pub use logprobs::LogProbs;
pub(crate) use memory::{MemoryBytes, ModelOutline, ModelPlan, Scenario, TransientMemory, usable_bytes};
pub use optimizer::adamw::AdamW;
pub(crate) use optimizer::lr_schedule::LrSchedule;
pub(crate) use parallel::arrangement::{context_ranks_among, require_shareable_packs};
pub(crate) use rates::Rates;
pub(crate) use saving::export::{export_kind, kind_of};
pub(crate) use saving::snapshot::{RankState, WrittenFile};
pub(crate) use saving::state::{RankFile, SavedState};
pub(crate) use shards::grid::Arrangement;
pub use shards::layout::Placement;
pub(crate) use shards::model::LoadRequest;
pub use shards::model::Model;
pub(crate) use timing::{Cost, Decoding, Seconds, Speeds, Timeline, TransferBytes};

//! Counts the bytes that one rank holds and moves for one model, from the engine's own layout and schedule.

mod bytes;
mod model_plan;
mod replay;
mod room;
mod scenario;

pub(crate) use bytes::{MemoryBytes, TransferBytes, TransientMemory, usable_bytes};
pub(crate) use model_plan::ModelPlan;
pub(crate) use scenario::{GenerationSize, Scenario};

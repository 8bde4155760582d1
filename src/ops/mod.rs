//! The operations that models are made of, each with its forward and backward side by side.

mod attention;
mod compute;
mod elementwise;
mod graph;
mod head;
mod linear;
mod norm;
mod rotary;

pub(crate) use attention::Heads;
pub(crate) use compute::Compute;
pub(crate) use graph::{Graph, ParamId, Tape, Value, Weights};
pub(crate) use linear::Linear;
pub(crate) use norm::RmsNorm;
pub(crate) use rotary::Rotation;

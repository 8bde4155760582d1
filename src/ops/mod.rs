//! The operations that models are made of, each with its forward and backward side by side.

mod adamw;
mod attention;
pub(crate) mod check;
mod compute;
mod cpu;
mod dropout;
mod elementwise;
mod flash;
mod graph;
mod head;
mod linear;
pub(crate) mod nf4;
mod norm;
mod profile;
pub(crate) mod random;
mod rotary;
mod weights;

pub(crate) use adamw::Updated;
pub(crate) use attention::Heads;
pub(crate) use compute::Compute;
pub(crate) use cpu::Cpu;
pub(crate) use dropout::Noise;
pub(crate) use graph::{Graph, Tape, Value};
pub(crate) use head::logits_bytes;
pub(crate) use linear::{Linear, LowRank};
pub(crate) use norm::RmsNorm;
pub(crate) use profile::{Profile, Work};
pub(crate) use rotary::Rotation;
pub(crate) use weights::{ParamId, Stored, Weights};

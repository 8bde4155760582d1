//! The operations that models are made of, each with its forward and backward side by side.

mod adamw;
mod attention;
pub(crate) mod check;
mod compute;
mod cpu;
mod derived;
mod dropout;
mod elementwise;
mod experts;
mod flash;
mod graph;
mod head;
mod linear;
pub(crate) mod nf4;
mod norm;
mod profile;
pub(crate) mod random;
mod relative;
mod rotary;
mod weights;

pub(crate) use adamw::Updated;
pub(crate) use attention::Heads;
pub(crate) use compute::Compute;
pub(crate) use cpu::Cpu;
pub(crate) use derived::Activation;
pub(crate) use dropout::{Noise, Site};
pub(crate) use experts::Balance;
pub(crate) use graph::{Graph, Tape, Value};
pub(crate) use head::logits_bytes;
pub(crate) use linear::{Linear, LowRank};
pub(crate) use norm::RmsNorm;
pub(crate) use profile::{Profile, Work};
pub(crate) use relative::{Reach, RelativeAttention};
pub(crate) use rotary::{Rope, Rotation};
pub(crate) use weights::{ParamId, Stored, Weights};

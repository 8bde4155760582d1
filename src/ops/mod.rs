//! The operations that models are made of, each with its forward and backward side by side.
//!
//! Operations are methods of `Graph`, which records them for the backward pass. `derived.rs` explains how to
//! write a new block whose backward comes from autograd.

mod adamw;
mod attention;
pub(crate) mod check;
mod compute;
mod cpu;
mod derived;
mod dropout;
mod dropout_mask;
mod elementwise;
mod experts;
mod flash;
mod graph;
mod head;
mod head_table;
mod heads;
mod kv_cache;
mod linear;
pub(crate) mod nf4;
mod norm;
mod outputs;
mod params;
mod profile;
pub(crate) mod random;
mod relative;
mod rotary;
mod sample;
mod weights;

pub(crate) use compute::Compute;
pub(crate) use cpu::Cpu;
pub(crate) use derived::Activation;
pub(crate) use dropout_mask::{DropoutSite, DropoutState};
pub(crate) use experts::RouterLoad;
pub(crate) use graph::{Graph, Tape, Value};
pub(crate) use head::LogitBytes;
pub(crate) use heads::Heads;
pub(crate) use kv_cache::KvCache;
pub(crate) use norm::RmsNorm;
pub(crate) use outputs::{HeadValues, StageOutputs};
pub(crate) use params::{Linear, LoraUpdate, ParamId, TokenRows};
pub(crate) use profile::{OpKind, Profile};
pub(crate) use relative::{AttentionKind, RelativeAttention};
pub(crate) use rotary::{Rope, Rotation};
pub(crate) use sample::pick_tokens;
pub(crate) use weights::{Stored, Weights};

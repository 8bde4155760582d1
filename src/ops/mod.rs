//! The operations that models are made of, each with its forward and backward side by side.
//!
//! Operations are methods of `Graph`, which records them for the backward pass. `derived.rs` explains how to
//! write a new block whose backward comes from autograd.

mod adamw;
mod attention;
mod attention_indices;
pub(crate) mod check;
mod compute;
mod cpu;
mod cuda;
mod derived;
mod dropout;
mod dropout_mask;
mod elementwise;
mod experts;
mod fast_paths;
mod flash;
mod fused_head;
mod gate;
mod graph;
mod head;
mod head_chunks;
mod head_table;
mod heads;
mod kv_cache;
mod linear;
pub(crate) mod nf4;
mod norm;
mod outputs;
mod params;
mod profile;
mod projected;
pub(crate) mod random;
mod relative;
mod rotary;
mod rotary_attention;
mod router_load;
mod routing;
mod sample;
mod stacking;
mod weights;

pub(crate) use attention_indices::AttentionIndices;
pub(crate) use compute::Compute;
pub(crate) use cpu::Cpu;
use cuda::CudaKernels;
pub(crate) use dropout_mask::{DropoutSite, DropoutState};
pub(crate) use fast_paths::{FastPath, FastPaths};
pub(crate) use gate::Activation;
pub(crate) use graph::{Graph, Tape, Value};
pub(crate) use head::LogitBytes;
pub(crate) use heads::Heads;
pub(crate) use kv_cache::KvCache;
pub(crate) use norm::RmsNorm;
pub(crate) use outputs::{HeadValues, StageOutputs};
pub(crate) use params::{Linear, LoraUpdate, ParamId, TokenRows};
pub(crate) use profile::{OpKind, Profile};
pub(crate) use projected::Projected;
pub(crate) use relative::{AttentionKind, RelativeAttention};
pub(crate) use rotary::{Rope, Rotation};
pub(crate) use rotary_attention::RotaryAttention;
pub(crate) use router_load::RouterLoad;
pub(crate) use sample::pick_tokens;
pub(crate) use weights::{Stored, Weights};

//! The operations that models are made of, each with its forward and its backward side by side.
//!
//! Operations are methods of `Graph`, which records them for the backward pass. Each has one portable definition in plain libtorch
//! calls, for which a device's kernel may stand in.
//!
//! | folder | holds |
//! | --- | --- |
//! | tape/ | `Graph`, `Value` and `Weights`. derived.rs there explains how to write a new block |
//! | device/ | `Compute`, and the kernels of CPUs and GPUs |
//! | linear/ | linear layers, embeddings, LoRA's matmuls and quantised weights |
//! | residual/ | RMSNorm, and hyper-connections |
//! | attention/, delta_net/ | the two kinds of token mixer |
//! | context/ | the exchange of tokens for heads between ranks that share a pack |
//! | moe/ | routers and experts |
//! | lm_head/ | log-probs from hidden states |
//! | cache/ | the KV cache and recurrent states of generation |
//! | check/ | the comparison of every kernel with its portable definition |
//!
//! The small operations are files here: activations, dropout, sampling, AdamW and its compact state. kernel_counts.rs tells the planner what each
//! operation costs on a GPU.

mod adamw;
mod attention;
mod attention_heads;
mod block_format;
mod cache;
pub(crate) mod check;
mod compact_state;
mod context;
mod delta_heads;
mod delta_net;
mod device;
mod dropout;
mod dropout_mask;
mod elementwise;
mod gate;
mod head_share;
mod kernel_counts;
pub(crate) mod linear;
mod lm_head;
pub(crate) mod moe;
mod params;
mod permutation;
pub(crate) mod random;
mod residual;
mod sample;
mod tape;

pub(crate) use attention::decoding::cache_uploads;
pub(crate) use attention::dispatch::attention_uploads;
pub(crate) use attention::indexer::{Indexer, IndexerShape};
pub(crate) use attention::kernel_call::takes_cudnn;
pub(crate) use attention::relative::{AttentionKind, RelativeAttention};
pub(crate) use attention::rope::{Rope, Rotation};
pub(crate) use attention::self_attention::RotaryAttention;
pub(crate) use attention::spans::takes_trie_attention;
pub(crate) use attention_heads::Heads;
pub(crate) use block_format::BlockFormat;
pub(crate) use cache::DeviceCopies;
pub(crate) use cache::kv::KvPool;
pub(crate) use cache::stage::StageCache;
pub(crate) use compact_state::{MOMENT_BLOCK, Moment, join_master, split_master};
pub(crate) use delta_heads::DeltaHeads;
pub(crate) use delta_net::delta_rule::delta_rule_upload;
pub(crate) use delta_net::gates::DecayGates;
pub(crate) use delta_net::short_conv::{ConvShape, ShortConv};
pub(crate) use device::compute::Compute;
pub(crate) use device::cpu::Cpu;
use device::cuda::CudaKernels;
pub(crate) use device::fast_paths::{FastPath, FastPaths};
use device::fp8_rows::{Fp8Rows, LatestCast};
use device::triton::TritonKernels;
pub(crate) use dropout_mask::{DropoutSite, DropoutState};
pub(crate) use gate::Activation;
pub(crate) use kernel_counts::{KernelCount, KernelCounter, WeightUse};
pub(crate) use linear::projected::Projected;
pub(crate) use lm_head::limits::LogitBytes;
pub(crate) use lm_head::sampling_masks::{BYTES_OF_A_MASK_TOKEN, mask_upload};
pub(crate) use lm_head::targets::{LogitsShape, lm_head_uploads, target_rows};
pub(crate) use moe::biases::ClampedGate;
pub(crate) use moe::exchange::MOST_RECEIVED_ROWS;
pub(crate) use moe::expert_rows::ExpertRows;
pub(crate) use moe::router_load::RouterLoad;
pub(crate) use moe::routing::{GroupedChoice, Routing};
pub(crate) use params::{Linear, LmHead, LoraUpdate, ParamId, TokenRows};
pub(crate) use permutation::Permutation;
pub(crate) use residual::norm::RmsNorm;
pub(crate) use sample::{ReportedLogProbs, SampledRows, SampledToken, TokenSampler, likeliest_tokens};
pub(crate) use tape::graph::{Graph, Tape, Value};
pub(crate) use tape::outputs::{HeadValues, StageOutputs};
pub(crate) use tape::profile::{OpKind, Profile};
pub(crate) use tape::tiled::TiledInputs;
pub(crate) use tape::weights::{Stored, TeacherHead, Weights};

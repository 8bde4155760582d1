//! The parts that blocks are composed of. A token mixer lets a token read those before it, and a feed-forward computes on
//! each token alone.

mod attention;
mod biased_moe;
mod delta_net;
mod experts;
mod gated_convolution;
mod key_sharing_attention;
mod latent_attention;
mod mamba;
mod mlp;
mod moe;
mod parallel_moe;
mod projections;
mod traits;

pub(super) use attention::{AttentionConfig, AttentionVariant, OutputGate, read_heads};
pub(super) use biased_moe::BiasedMoeConfig;
pub(super) use delta_net::DeltaNetConfig;
pub(super) use experts::{ExpertFiles, ExpertsConfig};
pub(super) use gated_convolution::GatedConvolutionConfig;
pub(super) use key_sharing_attention::{KeySharingConfig, KeySource};
pub(super) use latent_attention::LatentConfig;
pub(super) use mamba::MambaConfig;
pub(super) use mlp::MlpConfig;
pub(super) use moe::{MoeConfig, RouterKind, SharedExpert};
pub(super) use parallel_moe::ParallelMoeConfig;
pub(super) use traits::{FeedForward, FeedForwardConfig, MixerConfig, PartBytes, TokenMixer};

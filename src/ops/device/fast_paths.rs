//! The ways in which a GPU departs from libtorch's plain operators. Each can be turned off by itself.

use serde::{Deserialize, Serialize};
use tch::Kind;

/// One fast path. Those that end in "kernels" in `name` run zrl's own CUDA code.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum FastPath {
    /// Layers on one input share a matmul, and weight gradients add into fp32 without a temporary.
    Matmuls,
    Norm,
    Rotary,
    Gate,
    Head,
    Dequantization,
    /// Tokens are routed, sorted and combined on the device.
    Routing,
    /// All experts run in one call of libtorch's `_grouped_mm`.
    GroupedMatmul,
    Update,
    /// A Triton kernel reads the pages of the KV cache in a decoding step.
    PagedAttention,
    /// A decoding step is captured as a CUDA graph, and replayed.
    Graphs,
    /// cuDNN attends in place of FlashAttention.
    CudnnAttention,
    /// Operands are cast to FP8 in one kernel, which is the one that computes them where that is possible.
    Fp8Casts,
    /// The convolution, the gates, the gated norm and the decoding step of DeltaNet and Mamba-2 are one kernel each.
    Recurrence,
    /// Triton kernels compute the chunks of DeltaNet and Mamba-2.
    ChunkedRule,
    /// Triton kernels attend where FlashAttention lacks a feature.
    TrieAttention,
    /// Triton kernels add up the experts' gradients, and multiply their rows where libtorch has no grouped matmul.
    ExpertMatmuls,
}

/// A set of fast paths.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FastPaths(u32);

impl FastPath {
    const ALL: [Self; 17] = [
        Self::Matmuls,
        Self::Norm,
        Self::Rotary,
        Self::Gate,
        Self::Head,
        Self::Dequantization,
        Self::Routing,
        Self::GroupedMatmul,
        Self::Update,
        Self::PagedAttention,
        Self::Graphs,
        Self::CudnnAttention,
        Self::Fp8Casts,
        Self::Recurrence,
        Self::ChunkedRule,
        Self::TrieAttention,
        Self::ExpertMatmuls,
    ];

    /// Returns the path's name in messages and in run.json.
    pub fn name(self) -> &'static str {
        match self {
            Self::Matmuls => "joined matmuls",
            Self::Norm => "RMSNorm kernels",
            Self::Rotary => "RoPE kernels",
            Self::Gate => "SwiGLU and GeGLU kernels",
            Self::Head => "log-softmax kernels",
            Self::Dequantization => "dequantisation kernels",
            Self::Routing => "routing kernels",
            Self::GroupedMatmul => "grouped matmuls",
            Self::Update => "AdamW kernels",
            Self::PagedAttention => "paged attention kernels",
            Self::Graphs => "CUDA graphs",
            Self::CudnnAttention => "cuDNN attention calls",
            Self::Fp8Casts => "FP8 cast kernels",
            Self::Recurrence => "convolution and recurrence kernels",
            Self::ChunkedRule => "chunked delta rule kernels",
            Self::TrieAttention => "attention kernels",
            Self::ExpertMatmuls => "expert matmul kernels",
        }
    }
}

impl FromIterator<FastPath> for FastPaths {
    fn from_iter<Paths: IntoIterator<Item = FastPath>>(paths: Paths) -> Self {
        paths.into_iter().fold(Self::NONE, Self::with)
    }
}

impl FastPaths {
    pub const NONE: Self = Self(0);

    /// Returns the paths of a GPU. libtorch's grouped matmul and cuDNN's attention are fast only in bf16 on Hopper and on data-centre Blackwell.
    pub fn available(matmul_kind: Kind, uses_fp8: bool, [major, _]: [i32; 2]) -> Self {
        let is_available = |path: &FastPath| match path {
            FastPath::GroupedMatmul | FastPath::CudnnAttention => {
                matmul_kind == Kind::BFloat16 && matches!(major, 9 | 10)
            }
            // Triton's tensor-core kernels begin with Ampere, and without them a decoding step cannot be captured.
            FastPath::PagedAttention | FastPath::Graphs => major >= 8,
            FastPath::ChunkedRule | FastPath::TrieAttention | FastPath::ExpertMatmuls => {
                matmul_kind == Kind::BFloat16 && major >= 8
            }
            FastPath::Fp8Casts => uses_fp8,
            _ => true,
        };
        FastPath::ALL.into_iter().filter(is_available).collect()
    }

    pub fn with(self, path: FastPath) -> Self {
        Self(self.0 | 1 << path as u32)
    }

    pub fn without(self, path: FastPath) -> Self {
        Self(self.0 & !(1 << path as u32))
    }

    pub fn contains(self, path: FastPath) -> bool {
        self.with(path) == self
    }

    pub fn iter(self) -> impl Iterator<Item = FastPath> {
        FastPath::ALL.into_iter().filter(move |&path| self.contains(path))
    }
}

//! The formats in which frozen weights stay quantised in memory.
//!
//! Each is a sequence of blocks, and a block is its codes followed by its scale. A buffer can therefore be sharded between any two
//! blocks. zrl quantises only to NF4 (linear/nf4.rs). The other two formats keep the codes and the scales of a published checkpoint.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BlockFormat {
    /// A block has 64 codes of NormalFloat4, the first in a byte's high bits, and an fp32 scale.
    Nf4,
    /// A block has 32 codes of FP4, the first in a byte's low bits, and one byte with the exponent of their scale.
    Mxfp4,
    /// A block has 128 codes of FP8 (E4M3), and an fp32 scale.
    Fp8,
}

impl BlockFormat {
    /// Returns the number of values in a block.
    pub const fn values(self) -> usize {
        match self {
            Self::Nf4 => 64,
            Self::Mxfp4 => 32,
            Self::Fp8 => 128,
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Nf4 => 36,
            Self::Mxfp4 => 17,
            Self::Fp8 => 132,
        }
    }
}

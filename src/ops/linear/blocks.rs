//! Dequantises the blocks of each `BlockFormat`.

use tch::{Kind, Tensor};

use super::nf4;
use crate::error::Result;
use crate::ops::{BlockFormat, Compute, FastPath};
use crate::torch::upload;

/// The values of the 16 codes of FP4 (E2M1).
const FP4_LEVELS: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

impl BlockFormat {
    /// Returns the values of contiguous `blocks` in fp32, with a row for each block.
    pub fn dequantize(self, blocks: &Tensor) -> Result<Tensor> {
        let blocks = blocks.f_view([-1, self.bytes() as i64])?;
        let (mut levels, scales) = match self {
            Self::Nf4 => (
                pairs_of_levels(&blocks.f_narrow(1, 0, 32)?, |byte| {
                    [nf4::LEVELS[byte / 16], nf4::LEVELS[byte % 16]]
                })?,
                blocks.f_narrow(1, 32, 4)?.f_view_dtype(Kind::Float)?,
            ),
            Self::Mxfp4 => (
                pairs_of_levels(&blocks.f_narrow(1, 0, 16)?, |byte| {
                    [FP4_LEVELS[byte % 16], FP4_LEVELS[byte / 16]]
                })?,
                // The exponent has fp32's bias.
                blocks.f_narrow(1, 16, 1)?.f_to_kind(Kind::Float)?.f_sub_scalar_(127.0)?.f_exp2_()?,
            ),
            Self::Fp8 => (
                blocks.f_narrow(1, 0, 128)?.f_view_dtype(Kind::Float8e4m3fn)?.f_to_kind(Kind::Float)?,
                blocks.f_narrow(1, 128, 4)?.f_view_dtype(Kind::Float)?,
            ),
        };
        Ok(levels.f_mul_(&scales)?)
    }
}

/// Returns the two levels of each byte of `codes`. The table holds both as one int64, so that a single lookup yields them.
fn pairs_of_levels(codes: &Tensor, levels_of: impl Fn(usize) -> [f32; 2]) -> Result<Tensor> {
    let pairs = upload(&(0..256).flat_map(levels_of).collect::<Vec<_>>(), codes.device())?
        .f_view_dtype(Kind::Int64)?;
    let levels = pairs.f_index_select(0, &codes.f_to_kind(Kind::Int)?.f_reshape([-1])?)?;
    Ok(levels.f_view_dtype(Kind::Float)?.f_view([-1, 2 * codes.size2()?.1])?)
}

impl Compute {
    /// Returns the first `elements` values that each row of `blocks` encodes, in the weights' dtype.
    pub(in crate::ops) fn dequantize(
        &self,
        format: BlockFormat,
        blocks: &Tensor,
        elements: i64,
    ) -> Result<Tensor> {
        if let Some(kernels) = self.fused(FastPath::Dequantization) {
            let levels = if format == BlockFormat::Nf4 { nf4::LEVELS } else { FP4_LEVELS };
            return kernels.dequantize(format, blocks, elements, levels);
        }
        let all = format.dequantize(&blocks.f_contiguous()?)?.f_view([blocks.size2()?.0, -1])?;
        self.activation(&all.f_narrow(1, 0, elements)?)
    }
}

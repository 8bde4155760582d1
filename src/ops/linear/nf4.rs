//! NormalFloat4 quantisation (Dettmers et al., 2023), which gives the values of bitsandbytes without double
//! quantisation.
//!
//! A block is 64 four-bit codes followed by its absmax in fp32.

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::BlockFormat;
use crate::ops::device::compute::fp32;
use crate::torch::upload;

const BLOCK: usize = BlockFormat::Nf4.values();
const CODE_BYTES: i64 = BLOCK as i64 / 2;

/// The values that the 16 codes stand for, which are quantiles of the normal distribution.
pub(super) const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// Quantises flat values, and returns the bytes of their blocks. The last block is padded with zeros.
pub(crate) fn quantize(values: &Tensor) -> Result<Tensor> {
    let padding = values.numel().next_multiple_of(BLOCK) - values.numel();
    let blocks = fp32(values)?.f_constant_pad_nd([0, padding as i64])?.f_view([-1, BLOCK as i64])?;
    let scales = blocks.f_abs()?.f_amax(1, true)?;
    let scaled = blocks.f_mul(&scales.f_clamp_min(1e-38)?.f_reciprocal()?)?;

    let bounds: Vec<_> = LEVELS.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect();
    let codes =
        scaled.f_bucketize(&upload(&bounds, values.device())?, true, false)?.f_view([-1, CODE_BYTES, 2])?;
    let bytes =
        codes.f_select(2, 0)?.f_mul_scalar(16)?.f_add_(&codes.f_select(2, 1)?)?.f_to_kind(Kind::Uint8)?;
    Ok(Tensor::f_cat(&[bytes, scales.f_view_dtype(Kind::Uint8)?], 1)?.f_view([-1])?)
}

/// Returns the fp32 tensor of this `shape` that `blocks` encode.
pub(crate) fn dequantize(blocks: &Tensor, shape: &[i64]) -> Result<Tensor> {
    Ok(BlockFormat::Nf4
        .dequantize(blocks)?
        .f_view([-1])?
        .f_narrow(0, 0, shape.iter().product())?
        .f_view(shape)?)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::testing::fixture;

    #[test]
    fn dequantized_values_equal_those_of_bitsandbytes() {
        let tensors: HashMap<_, _> =
            Tensor::read_safetensors(fixture("nf4.safetensors")).unwrap().into_iter().collect();
        for name in ["normal", "bf16", "ragged", "zeros"] {
            let values = &tensors[name];
            let theirs = &tensors[&format!("{name}.restored")];
            let ours = dequantize(&quantize(&values.flatten(0, -1)).unwrap(), &values.size()).unwrap();
            assert!(ours.to_kind(theirs.kind()).equal(theirs), "{name}");
        }
    }
}

//! Counter-based random numbers. Each is a function of a key and an index, so that any rank can generate any
//! part of a tensor.

use std::ops::Range;

use rayon::prelude::*;
use tch::Tensor;

use crate::error::Result;

/// Returns SplitMix64's output for the `index`th state after `key`.
pub(crate) fn bits(key: u64, index: u64) -> u64 {
    let state = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
}

/// Returns a uniform number in `[0, 1)`.
pub(crate) fn uniform(key: u64, index: u64) -> f32 {
    (bits(key, index) >> 40) as f32 / (1 << 24) as f32
}

/// Returns the elements at `indices` of a flat tensor that is uniform between `-bound` and `bound`.
pub(crate) fn uniform_tensor(key: u64, indices: Range<usize>, bound: f32) -> Result<Tensor> {
    draw(key, indices, |bits| bound * ((bits >> 40) as f32 / (1 << 23) as f32 - 1.0))
}

/// Returns the elements at `indices` of a flat tensor that is approximately normal. Each element is the sum of
/// four uniform numbers.
pub(crate) fn normal(key: u64, indices: Range<usize>, deviation: f32) -> Result<Tensor> {
    let scale = deviation * 3.0_f32.sqrt() / 65_536.0;
    let sum = |bits: u64| [0, 16, 32, 48].map(|shift| i32::from((bits >> shift) as u16)).iter().sum::<i32>();
    draw(key, indices, |bits| scale * (sum(bits) - 2 * 65_535) as f32)
}

fn draw(key: u64, indices: Range<usize>, value: impl Fn(u64) -> f32 + Sync) -> Result<Tensor> {
    let values = indices.into_par_iter().with_min_len(1 << 16).map(|index| value(bits(key, index as u64)));
    Ok(Tensor::f_from_slice(&values.collect::<Vec<_>>())?)
}

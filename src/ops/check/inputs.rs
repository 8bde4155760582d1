//! The reproducible tensors and packs that the checks run on.

use tch::{Device, Kind, Tensor};

use crate::error::Result;
use crate::ops::{Heads, random};
use crate::pack::Pack;

/// Draws normal values that bf16 represents exactly, so that both sides of a comparison get equal inputs.
pub(super) fn draw(key: usize, shape: &[i64], deviation: f32, kind: Kind, device: Device) -> Result<Tensor> {
    let values = random::normal(key as u64, 0..shape.iter().product::<i64>() as usize, deviation)?;
    Ok(values.f_to_kind(Kind::BFloat16)?.f_view(shape)?.f_to_kind(kind)?.f_to_device(device)?)
}

/// Returns the deviation of queries and keys with which attention's scores have a deviation of 1, as a trained model's
/// roughly do. A model whose scale is 1, such as Gemma 4, has learned norms that make them small enough.
pub(super) fn deviation_of_heads(heads: Heads) -> f32 {
    (heads.scale * (heads.head_dim as f64).sqrt()).sqrt().recip() as f32
}

/// Makes a pack whose trie has nested branches, and segments from one token up to several query blocks.
pub(super) fn sample_pack(stretch: usize, vocabulary: i64) -> Result<Pack> {
    let draw = |key, count: usize| {
        (0..count as u64).map(move |index| (random::bits(key, index) % vocabulary as u64) as u32)
    };
    let mut pack = Pack::new();
    for (shared, own, key) in [(70, 37, 1), (70, 61, 2), (33, 0, 3), (0, 9, 4)] {
        let prompt: Vec<_> = draw(0, shared * stretch).chain(draw(key, 1)).collect();
        pack.push(&prompt, &draw(key + 10, own * stretch + 1).collect::<Vec<_>>())?;
    }
    Ok(pack)
}

//! Attention on a GPU. Each segment's keys are gathered after its ancestors', so that one call of
//! variable-length FlashAttention covers the pack.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::{Compute, Graph, Heads, OpKind, Value};
use crate::data::{Pack, Segment};
use crate::error::Result;
use crate::torch::{FlashAttention, FlashShape, upload};

const WIDEST_HEAD: i64 = 256;

/// Returns whether FlashAttention supports this device, dtype and head size.
pub(super) fn is_supported(compute: Compute, heads: Heads) -> bool {
    let is_bf16 = compute.matmul_kind == Kind::BFloat16;
    compute.has_cuda_kernels() && is_bf16 && heads.width % 8 == 0 && heads.width <= WIDEST_HEAD
}

impl Graph<'_> {
    pub(super) fn attend_with_flash(
        &mut self,
        [query, key, value]: [&Value; 3],
        heads: Heads,
        pack: &Pack,
    ) -> Result<Value> {
        let rows = self.compute.indices(pack.keys.iter().copied())?;
        let key = self.select_rows(key, rows.shallow_clone())?;
        let value = self.select_rows(value, rows)?;

        let by_head = |flat: &Tensor| flat.f_contiguous()?.f_unflatten(1, [-1, heads.width]);
        let queries = SequenceBounds::of(pack, |segment| &segment.tokens);
        let keys = SequenceBounds::of(pack, |segment| &segment.keys);
        let starts = |sequences: &SequenceBounds| upload(&sequences.starts, self.compute.device);
        let inputs = [
            by_head(&query.tensor)?,
            by_head(&key.tensor)?,
            by_head(&value.tensor)?,
            starts(&queries)?,
            starts(&keys)?,
        ];
        let flash = FlashAttention::forward(
            inputs,
            FlashShape::new(queries.longest, keys.longest, heads.scale, heads.window),
        )?;

        Ok(self.record(
            OpKind::Attention,
            flash.output().f_flatten(1, 2)?,
            &[query, &key, &value],
            move |gradient, _| {
                let grad_output = gradient.f_contiguous()?.f_unflatten(1, [-1, heads.width])?;
                flash.backward(&grad_output)?.iter().map(|gradient| Ok(gradient.f_flatten(1, 2)?)).collect()
            },
        ))
    }
}

/// The boundaries of a pack's segments, as FlashAttention's `cu_seqlens` and `max_seqlen`.
struct SequenceBounds {
    /// The start of each segment, followed by the end of the last.
    starts: Vec<i32>,
    longest: usize,
}

impl SequenceBounds {
    /// Collects the boundaries of each segment's `part`. This relies on segments having no gaps between their
    /// tokens or their keys.
    fn of(pack: &Pack, part: fn(&Segment) -> &Range<usize>) -> Self {
        let parts = || pack.segments.iter().map(part);
        let starts = [0].into_iter().chain(parts().map(|part| part.end as i32)).collect();
        Self { starts, longest: parts().map(Range::len).max().unwrap_or(0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_aligned_at_the_end_shows_each_query_its_own_sequence_so_far() {
        let mut pack = Pack::new();
        let sequences: [&[u32]; 4] = [&[1, 2, 3, 4, 0], &[1, 2, 5, 6, 7, 0], &[8, 0], &[1, 2, 5, 9, 0]];
        for tokens in sequences {
            pack.push(&tokens[..1], &tokens[1..]).unwrap();
        }
        let queries = SequenceBounds::of(&pack, |segment| &segment.tokens);
        let keys = SequenceBounds::of(&pack, |segment| &segment.keys);
        assert_eq!((&queries.starts[..], queries.longest, keys.longest), (&[0, 4, 7, 8, 9][..], 4, 5));
        for (index, tokens) in sequences.iter().enumerate() {
            let rows = &pack.keys[keys.starts[index] as usize..keys.starts[index + 1] as usize];
            assert!(rows.iter().map(|&row| &pack.tokens[row as usize]).eq(&tokens[..tokens.len() - 1]));
            let own: Vec<_> = (queries.starts[index] as u32..queries.starts[index + 1] as u32).collect();
            assert!(rows.ends_with(&own));
        }
    }
}

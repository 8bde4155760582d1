//! Attention on a GPU. Each segment's keys are gathered after its ancestors', so that one call of
//! variable-length FlashAttention covers the pack.

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::{AttentionIndices, Compute, Graph, Heads, OpKind, Value};
use crate::torch::{FlashAttention, FlashShape};

const WIDEST_HEAD: i64 = 256;

/// Returns whether FlashAttention supports this device, dtype and head size. It has no soft cap.
pub(in crate::ops) fn is_supported(compute: Compute, heads: Heads) -> bool {
    let is_bf16 = compute.matmul_kind == Kind::BFloat16;
    let has_kernel = heads.head_dim % 8 == 0 && heads.head_dim <= WIDEST_HEAD && heads.soft_cap.is_none();
    compute.has_cuda_kernels() && is_bf16 && has_kernel
}

impl Graph<'_> {
    /// Copies keys and values to the rows that `attend_with_flash` reads, unless they lie there already.
    pub(super) fn gather_keys(
        &mut self,
        [key, value]: [&Value; 2],
        indices: AttentionIndices,
    ) -> Result<[Value; 2]> {
        if indices.pack.keys.iter().copied().eq(0..key.tensor.size2()?.0 as u32) {
            return Ok([key.shallow_clone(), value.shallow_clone()]);
        }
        Ok([self.select_rows(key, indices.key_rows()?)?, self.select_rows(value, indices.key_rows()?)?])
    }

    /// `key` and `value` have a row for each entry of `Pack::keys`.
    pub(super) fn attend_with_flash(
        &mut self,
        [query, key, value]: [&Value; 3],
        heads: Heads,
        indices: AttentionIndices,
    ) -> Result<Value> {
        let by_head = |flat: &Tensor| flat.f_contiguous()?.f_unflatten(1, [-1, heads.head_dim]);
        let [query_starts, key_starts] = indices.segment_starts()?;
        let [most_queries, most_keys] = indices.longest_segment();
        let inputs = [
            by_head(&query.tensor)?,
            by_head(&key.tensor)?,
            by_head(&value.tensor)?,
            query_starts,
            key_starts,
        ];
        let mut flash = FlashAttention::forward(
            inputs,
            FlashShape::new(most_queries, most_keys, heads.scale, heads.window),
        )?;
        let mut sinks = None;
        if let Some(id) = heads.sinks {
            sinks = Some((id, flash.add_sinks(&fp32(&self.weights.value(id)?)?)?));
        }

        Ok(self.record(
            OpKind::Attention,
            flash.output().f_flatten(1, 2)?,
            &[query, key, value],
            move |gradient, weights| {
                let grad_output = gradient.f_contiguous()?.f_unflatten(1, [-1, heads.head_dim])?;
                if let Some((id, probs)) = sinks
                    && let Some(mut sum) = weights.gradient(id)
                {
                    let along =
                        fp32(&grad_output)?.f_mul(flash.output())?.f_sum_dim_intlist(2, false, None)?;
                    let _ = sum.f_sub_(&along.f_mul(&probs.f_tr()?)?.f_sum_dim_intlist(0, false, None)?)?;
                }
                flash.backward(&grad_output)?.iter().map(|gradient| Ok(gradient.f_flatten(1, 2)?)).collect()
            },
        ))
    }
}

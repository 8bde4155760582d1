//! Attention in a decoding step: each sequence's one new query reads its pages of the KV cache.

use tch::Tensor;

use super::prefill::prefill_upload;
use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::{Compute, FastPath, Graph, Heads, OpKind, Value};
use crate::pack::{CacheAccess, Decode, Pack, PageTables, Upload, of_kind};

/// The portable definition gathers the keys of so many sequences at once that they have this many rows with their padding.
const GATHERED_AT_ONCE: usize = 1 << 15;

/// Returns the uploads that a layer with these heads needs to use its KV cache.
pub(crate) fn cache_uploads(compute: Compute, pack: &Pack, heads: Heads) -> Vec<Upload<'_>> {
    match &pack.cache_access {
        CacheAccess::None => Vec::new(),
        CacheAccess::Prefill(prefill) => vec![prefill_upload(prefill, heads.page_kind())],
        CacheAccess::Decode(step) if compute.cpu().is_some() => vec![new_rows_upload(step, heads)],
        CacheAccess::Decode(step) if compute.takes_paged_attention(heads) => {
            vec![new_rows_upload(step, heads), tables_upload(step, heads)]
        }
        CacheAccess::Decode(step) => vec![new_rows_upload(step, heads), gathered_rows_upload(step, heads)],
    }
}

/// Returns the upload of the row that each new token takes, in the form of the two inverting lists of `gathering_upload`.
pub(super) fn new_rows_upload(step: &Decode, heads: Heads) -> Upload<'_> {
    Upload::new("the new rows of the KV cache", heads.page_kind(), move || {
        let tables = of_kind(&step.tables, heads.page_kind())?;
        let new_rows: Vec<_> =
            (0..tables.ends.len()).filter_map(|row| tables.cache_rows(row).next_back()).collect();
        let starts: Vec<_> = (0..=new_rows.len() as i32).collect();
        Ok(vec![Tensor::f_from_slice(&starts)?, Tensor::f_from_slice(&new_rows)?])
    })
}

/// Returns the upload of `pages`, `starts` and `ends` of `PageTables`.
pub(super) fn tables_upload(step: &Decode, heads: Heads) -> Upload<'_> {
    Upload::new("the page tables", heads.page_kind(), move || {
        let PageTables { pages, width, starts, ends } = of_kind(&step.tables, heads.page_kind())?;
        let pages = Tensor::f_from_slice(pages)?.f_view([-1, *width as i64])?;
        Ok(vec![pages, Tensor::f_from_slice(starts)?, Tensor::f_from_slice(ends)?])
    })
}

/// Returns the upload of the rows that each sequence attends to, padded with row 0. Each tensor has some consecutive sequences.
fn gathered_rows_upload(step: &Decode, heads: Heads) -> Upload<'_> {
    Upload::new("the attended rows of the KV cache", heads.page_kind(), move || {
        let tables = of_kind(&step.tables, heads.page_kind())?;
        let mut groups: Vec<(Vec<usize>, usize)> = Vec::new();
        for sequence in 0..tables.ends.len() {
            let length = tables.cache_rows(sequence).len();
            match groups.last_mut() {
                Some((group, longest)) if (group.len() + 1) * length.max(*longest) <= GATHERED_AT_ONCE => {
                    group.push(sequence);
                    *longest = length.max(*longest);
                }
                _ => groups.push((vec![sequence], length)),
            }
        }
        let padded_rows = |(group, longest): (Vec<usize>, usize)| {
            let padded = |sequence| tables.cache_rows(sequence).chain(std::iter::repeat(0)).take(longest);
            Ok(Tensor::f_from_slice(&group.into_iter().flat_map(padded).collect::<Vec<_>>())?
                .f_view([-1, longest as i64])?)
        };
        groups.into_iter().map(padded_rows).collect()
    })
}

impl Graph<'_> {
    /// `keys` and `values` are all of a layer's rows in the cache, which has the new tokens already.
    pub(in crate::ops) fn attend_to_cache(
        &mut self,
        inputs: [&Tensor; 3],
        heads: Heads,
        step: &Decode,
    ) -> Result<Value> {
        let sinks = heads.sinks.map(|id| fp32(&self.weights.value(id)?)).transpose()?;
        let output = if let Some(cpu) = self.compute.cpu() {
            cpu.attend_to_cache(inputs, heads, sinks.as_ref(), of_kind(&step.tables, heads.page_kind())?)?
        } else if let Some(kernels) = self.compute.fused(FastPath::PagedAttention)
            && self.compute.takes_paged_attention(heads)
        {
            let lists = self.uploaded(tables_upload(step, heads))?;
            kernels.triton.paged_attention(
                inputs,
                heads,
                sinks.as_ref(),
                [&lists[0], &lists[1], &lists[2]],
            )?
        } else {
            self.weights.depends_on_host.set(true);
            let [query, keys, values] = inputs;
            let mut outputs = Vec::new();
            let mut first = 0;
            for rows in self.uploaded(gathered_rows_upload(step, heads))?.iter() {
                let query = query.f_narrow(0, first, rows.size2()?.0)?;
                outputs.push(self.attend_portably([&query, keys, values], heads, sinks.as_ref(), rows)?);
                first += rows.size2()?.0;
            }
            Tensor::f_cat(&outputs, 0)?
        };
        Ok(self.record(OpKind::Attention, output, &[], |_, _| Ok(Vec::new())))
    }

    /// The portable definition, which gathers each sequence's `rows` of the cache, and masks those that are padding.
    pub(super) fn attend_portably(
        &self,
        [query, keys, values]: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        rows: &Tensor,
    ) -> Result<Tensor> {
        let compute = self.compute;
        let (sequences, longest) = rows.size2()?;
        let by_head = |cached: &Tensor| -> Result<_> {
            let gathered = compute.operand(&cached.f_index_select(0, &rows.f_view([-1])?)?)?;
            Ok(gathered.f_view([sequences, longest, heads.key_value, heads.head_dim])?.f_transpose(1, 2)?)
        };
        let queries = compute.operand(query)?.f_mul_scalar(heads.scale)?;
        let queries = queries.f_reshape([sequences, heads.key_value, -1, heads.head_dim])?;

        let mut scores = fp32(&queries.f_matmul(&by_head(keys)?.f_mt()?)?)?.f_flatten(1, 2)?;
        if let Some(cap) = heads.soft_cap {
            let _ = scores.f_div_scalar_(cap)?.f_tanh_()?.f_mul_scalar_(cap)?;
        }
        let _ = scores.f_masked_fill_(&rows.f_eq(0)?.f_unsqueeze(1)?, f64::NEG_INFINITY)?;
        if let Some(sinks) = sinks {
            scores =
                Tensor::f_cat(&[scores, sinks.f_view([1, -1, 1])?.f_expand([sequences, -1, -1], false)?], 2)?;
        }

        let probs = compute.operand(&scores.f_softmax(2, None)?.f_narrow(2, 0, longest)?)?;
        let output = probs.f_unflatten(1, [heads.key_value, -1])?.f_matmul(&by_head(values)?)?;
        compute.activation(&output.f_flatten(1, 3)?)
    }
}

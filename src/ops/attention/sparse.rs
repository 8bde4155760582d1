//! Qwen4's sparse attention, in which each query reads only the keys that an indexer (indexer.rs) picks.
//!
//! Sequences within the indexer's budget attend as any layer does. Beyond it, training masks the keys that are not picked, and so
//! costs what dense attention costs. A decoding step gathers the picked keys alone.

use tch::{Kind, Tensor};

use super::decoding::{new_rows_upload, tables_upload};
use super::indexer::{Indexer, IndexerShape};
use super::portable::key_rows_upload;
use super::prefill::prefill_upload;
use super::spans::{self, KeySelection};
use crate::error::Result;
use crate::ops::cache::kv::KvCache;
use crate::ops::linear::projected::try_map;
use crate::ops::{Compute, FastPath, Graph, Heads, OpKind, Projected, RotaryAttention, Value};
use crate::pack::{Decode, PAGE_TOKENS, Pack, Upload};

/// The place of the index keys among a stage's caches, after attention's own.
const INDEX_CACHE: usize = 1;
/// A decoding step takes so many sequences at once that it gathers about this many index keys.
const GATHERED_AT_ONCE: i64 = 1 << 17;

impl IndexerShape {
    /// Returns the uploads that attention with these `heads` needs beyond those of dense attention.
    pub fn uploads(self, compute: Compute, pack: &Pack, heads: Heads) -> Vec<Upload<'_>> {
        let cached = self.cached_heads();
        let mut uploads =
            Vec::from_iter(pack.prefill().map(|prefill| prefill_upload(prefill, cached.page_kind())));
        uploads.extend(pack.decode().map(|step| new_rows_upload(step, cached)));
        if self.selects_in(pack) {
            uploads.extend(match (pack.decode(), compute.fused(FastPath::TrieAttention)) {
                (Some(step), _) => [tables_upload(step, heads), tables_upload(step, cached)],
                (None, Some(kernels)) if spans::is_supported(compute, heads) => {
                    [Self::upload(pack), spans::spans_upload(kernels.triton, pack, heads.own_share(pack))]
                }
                (None, _) => [Self::upload(pack), key_rows_upload(pack)],
            });
        }
        uploads
    }
}

impl Graph<'_> {
    /// Does what `rotary_attention` does, over the selected keys. `project` returns the indexer's queries and key side by side.
    pub fn sparse_attention(
        &mut self,
        projected: Projected<3>,
        attention: RotaryAttention,
        indexer: &Indexer,
        project: impl FnOnce(&mut Self) -> Result<Value>,
        pack: &Pack,
    ) -> Result<Value> {
        let (heads, shape) = (attention.heads, indexer.shape);
        let selects = shape.selects_in(pack);
        if !selects && pack.prefill().is_none() && !pack.is_decoding() {
            return self.rotary_attention(projected, attention, pack);
        }
        let [mut queries, mut keys] = self.without_gradients(|graph| -> Result<_> {
            let both = project(graph)?;
            let [queries, keys] = graph.split(&both, 1, [shape.heads * shape.head_dim, shape.head_dim])?;
            let normed = graph.rms_norm(&queries, indexer.query_norm)?;
            let rotated = graph.rotate(&normed, &attention.rotation, shape.head_dim)?;
            Ok([rotated.tensor, graph.cache_index_keys(shape, keys.tensor, pack)?])
        })?;
        if !selects {
            return self.rotary_attention(projected, attention, pack);
        }
        if let Some(step) = pack.decode() {
            let inputs = self.rotated_heads(projected, attention, pack)?.map(|input| input.tensor);
            let output = self.decode_sparsely(inputs, heads, indexer, &queries, pack, step)?;
            return Ok(self.record(OpKind::Attention, output, &[], |_, _| Ok(Vec::new())));
        }

        // Every rank that shares the pack needs the selection of all queries, and makes it itself.
        if let Some(shared) = self.shared_heads(1, 1, pack)? {
            [queries, keys] = try_map([queries, keys], |own| shared.of_heads(own.size2()?.1).collect(&own))?;
        }
        let bits = self.without_gradients(|graph| graph.select_in_pack(indexer, &queries, &keys, pack))?;
        let [query, key, value] = self.prepare_heads(projected, attention, None)?;
        let [mut key, mut value] = self.keys_of_own_heads([&key, &value], heads, pack)?;
        if let Some(prefill) = pack.prefill() {
            [key, value] = self.prefill_cache(0, [&key, &value], heads, prefill)?;
        }
        let selection = KeySelection { bits, step: shape.group };
        self.with_own_heads(&query, heads, pack, |graph, query, heads| {
            graph.attend_in_place([query, &key, &value], heads, Some(selection), pack)
        })
    }

    /// Stores the index keys during generation. A prefill gets them back after the cached ones.
    fn cache_index_keys(&self, shape: IndexerShape, keys: Tensor, pack: &Pack) -> Result<Tensor> {
        let halves = keys.f_chunk(2, 1)?;
        if let Some(prefill) = pack.prefill() {
            let own = [0, 1].map(|half| Value::constant(halves[half].shallow_clone()));
            let all = self.prefill_cache(INDEX_CACHE, own.each_ref(), shape.cached_heads(), prefill)?;
            return Ok(Tensor::f_cat(&all.map(|half| half.tensor), 1)?);
        }
        if let Some(step) = pack.decode() {
            let rows = &self.uploaded(new_rows_upload(step, shape.cached_heads()))?[1];
            let cache = self.weights.cache()?;
            let KvCache { keys: first, values: second } = cache.attention(INDEX_CACHE)?;
            for (cached, half) in [first, second].into_iter().zip(&halves) {
                let _ = cached.shallow_clone().f_index_put_(&[Some(rows)], half, false)?;
            }
        }
        Ok(keys)
    }

    /// Every shape here follows from the step's, so a CUDA graph can replay it.
    fn decode_sparsely(
        &mut self,
        [query, keys, values]: [Tensor; 3],
        heads: Heads,
        indexer: &Indexer,
        index_queries: &Tensor,
        pack: &Pack,
        step: &Decode,
    ) -> Result<Tensor> {
        if !self.compute.takes_paged_attention(heads) {
            // The step's other uploads are then those of the portable definition, whose shapes change.
            self.weights.depends_on_host.set(true);
        }
        let (of_attention, of_indexer) = (
            self.uploaded(tables_upload(step, heads))?,
            self.uploaded(tables_upload(step, indexer.shape.cached_heads()))?,
        );
        let offsets = Tensor::f_arange(PAGE_TOKENS as i64, (Kind::Int64, self.compute.device))?;
        let rows_of = |pages: &Tensor| {
            pages.f_unsqueeze(2)?.f_mul_scalar(PAGE_TOKENS as i64)?.f_add(&offsets)?.f_flatten(1, 2)
        };
        let lengths = of_attention[2].f_to_kind(Kind::Int64)?.f_unsqueeze(1)?;
        let (sequences, table_width) = of_indexer[0].size2()?;
        let at_once = (GATHERED_AT_ONCE / (table_width * PAGE_TOKENS as i64)).max(1);

        let mut outputs = Vec::new();
        for first in (0..sequences).step_by(at_once as usize) {
            let own = |all: &Tensor| all.f_narrow(0, first, at_once.min(sequences - first));
            let rows = rows_of(&own(&of_indexer[0])?)?;
            let index_keys = {
                let cache = self.weights.cache()?;
                let KvCache { keys, values } = cache.attention(INDEX_CACHE)?;
                let gathered = |half: &Tensor| half.f_index_select(0, &rows.f_view([-1])?);
                Tensor::f_cat(&[gathered(keys)?, gathered(values)?], 1)?.f_unflatten(0, rows.size())?
            };
            let positions = self.select_in_step(
                indexer,
                &own(index_queries)?,
                &index_keys,
                &own(&lengths)?,
                (pack, first),
            )?;
            // Row 0 of the cache stands for a masked key.
            let rows = rows_of(&own(&of_attention[0])?)?
                .f_gather(1, &positions.f_clamp_min(0)?, false)?
                .f_mul(&positions.f_ge(0)?)?;
            outputs.push(self.attend_portably([&own(&query)?, &keys, &values], heads, None, &rows)?);
        }
        Ok(Tensor::f_cat(&outputs, 0)?)
    }
}

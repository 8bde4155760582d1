//! Causal grouped-query attention over a pack, in which a segment attends to its ancestors and itself. This file picks the
//! kernel: FlashAttention, zrl's own on a GPU, the CPU's, or the portable definition.

use super::flash;
use super::kernel_call::takes_cudnn;
use super::portable::{PortableAttention, QUERIES_IN_A_BLOCK, key_rows_upload};
use super::spans::{self, KeySelection};
use crate::error::Result;
use crate::ops::context::exchange::columns_of;
use crate::ops::device::cpu;
use crate::ops::linear::projected::try_map;
use crate::ops::{Compute, Cpu, FastPath, Graph, Heads, OpKind, Value};
use crate::pack::{Pack, PackBound, Upload};
use crate::torch::CudnnShape;

/// Returns the uploads that a layer with these heads needs to attend over a pack. A decoding step has its page tables instead.
pub(crate) fn attention_uploads(compute: Compute, pack: &Pack, heads: Heads) -> Vec<Upload<'_>> {
    let heads = heads.own_share(pack);
    if pack.is_decoding() || heads.cpu_kernel(compute).is_some() {
        Vec::new()
    } else if flash::is_supported(compute, heads) {
        flash::uploads(compute, pack, heads)
    } else if let Some(kernels) = compute.fused(FastPath::TrieAttention)
        && spans::is_supported(compute, heads)
    {
        vec![spans::spans_upload(kernels.triton, pack, heads)]
    } else {
        vec![key_rows_upload(pack)]
    }
}

impl Heads {
    /// Returns the peak bytes that attention needs besides its inputs and their gradients, and how many of
    /// those it keeps for the backward pass.
    pub fn working_bytes(self, compute: Compute, pack: PackBound) -> (usize, usize) {
        if pack.context_ranks > 1 {
            return self.largest_share(pack.context_ranks).working_bytes(compute, pack.whole());
        }
        if flash::is_supported(compute, self) {
            return self.working_bytes_of_flash(compute, pack);
        }
        if spans::is_supported(compute, self) {
            let log_sums = 4 * pack.tokens * self.query as usize;
            return (log_sums, log_sums);
        }
        let [queries, keys] =
            [self.query, self.key_value].map(|heads| pack.tokens * (heads * self.head_dim) as usize);
        // Where all rows share most of their prompt, more keys are gathered than this.
        let gathered = 2 * 2 * keys;
        if self.cpu_kernel(compute).is_some() {
            return (4 * (queries + gathered + 2 * keys), 0);
        }
        let copies = if self.is_plain() { 3 } else { 5 };
        let scores = copies * QUERIES_IN_A_BLOCK * self.query as usize * pack.longest;
        (4 * (4 * queries + 2 * gathered + scores), 0)
    }

    /// Returns the peak bytes of attention to a selection of keys, which only zrl's GPU kernels and the portable definition have.
    pub fn working_bytes_with_selection(self, compute: Compute, pack: PackBound) -> usize {
        self.working_bytes(if spans::is_supported(compute, self) { compute } else { Compute::PORTABLE }, pack)
            .0
    }

    fn working_bytes_of_flash(self, compute: Compute, pack: PackBound) -> (usize, usize) {
        let PackBound { tokens, longest, segments, .. } = pack;
        // Where all rows share most of a short prompt, more keys are copied than the pack has tokens.
        let copied = tokens.min(
            segments.saturating_sub(1) * longest.min(self.window.unwrap_or(compute.longest_copied_prefix())),
        );
        let of_a_call = flash::heads_of_a_call(compute, self, tokens);
        let [query_width, key_width] =
            [of_a_call.query, of_a_call.key_value].map(|heads| (heads * self.head_dim) as usize);

        // A backward kernel sums the queries' gradient in fp32, and gives each query head its own gradient of the keys and values.
        let by_query_head = if self.query > self.key_value { 2 * query_width } else { 0 };
        let mut working = if takes_cudnn(compute, self) {
            4 * (CudnnShape::bound_on(tokens) * query_width
                + CudnnShape::bound_on(tokens + copied) * by_query_head)
        } else {
            // FlashAttention has 128 spare rows for each segment.
            4 * (tokens + 128 * segments) * query_width + 2 * (tokens + copied) * by_query_head
        };
        if of_a_call != self {
            // A group of heads has its own copy of the inputs and the output, and of their gradients.
            working += 2 * 4 * (tokens * query_width + (tokens + copied) * key_width);
        }
        (working, 2 * copied * self.cached_width())
    }

    fn is_plain(self) -> bool {
        self.soft_cap.is_none() && self.sinks.is_none()
    }

    fn cpu_kernel(self, compute: Compute) -> Option<Cpu> {
        compute.cpu().filter(|_| self.is_plain() && !self.sees_whole_images)
    }
}

impl Graph<'_> {
    /// Returns the keys and values that the pack's queries attend to, as `attend` takes them. A prefill also stores them in
    /// the KV cache.
    pub(in crate::ops) fn visible_keys(
        &mut self,
        [key, value]: [&Value; 2],
        heads: Heads,
        pack: &Pack,
    ) -> Result<[Value; 2]> {
        let mut visible = self.keys_of_own_heads([key, value], heads, pack)?;
        let heads = heads.own_share(pack);
        if let Some(prefill) = pack.prefill() {
            visible = self.prefill_cache(0, [key, value], heads, prefill)?;
        }
        if flash::is_supported(self.compute, heads) {
            self.gather_keys(visible.each_ref(), heads, pack)
        } else {
            Ok(visible)
        }
    }

    /// Returns the keys and values of all tokens for the heads that this rank attends with.
    pub(super) fn keys_of_own_heads(
        &mut self,
        inputs: [&Value; 2],
        heads: Heads,
        pack: &Pack,
    ) -> Result<[Value; 2]> {
        let Some(shared) = self.shared_heads(heads.query, heads.key_value, pack)? else {
            return Ok(inputs.map(Value::shallow_clone));
        };
        try_map(inputs, |input| {
            self.tokens_to_heads(
                input,
                shared.exchange(|share| vec![columns_of(&share.groups, heads.head_dim, 0)]),
            )
        })
    }

    /// Runs `attend` on the queries of all tokens for this rank's heads, and returns the results of all heads for its own tokens.
    pub(super) fn with_own_heads(
        &mut self,
        query: &Value,
        heads: Heads,
        pack: &Pack,
        attend: impl FnOnce(&mut Self, &Value, Heads) -> Result<Value>,
    ) -> Result<Value> {
        let Some(shared) = self.shared_heads(heads.query, heads.key_value, pack)? else {
            return attend(self, query, heads);
        };
        let query = self.tokens_to_heads(query, shared.of_heads(heads.head_dim))?;
        let output = attend(self, &query, heads.own_share(pack))?;
        self.heads_to_tokens(&output, shared.of_results(heads.head_dim))
    }

    /// Computes causal attention over keys and values from `rotated_heads`. The query and the output have
    /// the shape `[tokens, heads * head width]`.
    pub fn attend(&mut self, inputs: [&Value; 3], heads: Heads, pack: &Pack) -> Result<Value> {
        if let Some(step) = pack.decode() {
            return self.attend_to_cache(inputs.map(|input| &input.tensor), heads, step);
        }
        let [query, key, value] = inputs;
        self.with_own_heads(query, heads, pack, |graph, query, heads| {
            if flash::is_supported(graph.compute, heads) {
                return graph.attend_with_flash([query, key, value], heads, pack);
            }
            graph.attend_in_place([query, key, value], heads, None, pack)
        })
    }

    /// Attends with the kernels whose keys and values are the rows that `Pack::keys` names.
    pub(in crate::ops) fn attend_in_place(
        &mut self,
        inputs: [&Value; 3],
        heads: Heads,
        selection: Option<KeySelection>,
        pack: &Pack,
    ) -> Result<Value> {
        if let Some(kernels) = self.compute.fused(FastPath::TrieAttention)
            && spans::is_supported(self.compute, heads)
        {
            return self.attend_by_spans(kernels.triton, inputs, heads, selection, pack);
        }

        let saved = inputs.map(|input| input.tensor.shallow_clone());
        if let (Some(cpu), None) = (heads.cpu_kernel(self.compute), &selection) {
            let attention = cpu::CpuAttention::new(cpu, heads, pack);
            let output = attention.forward(&saved)?;
            return Ok(self.record(OpKind::Attention, output, &inputs, move |gradient, _| {
                attention.backward(&saved, gradient)
            }));
        }

        let attention = PortableAttention::new(self.compute, self.weights, heads, selection, pack)?;
        let output = attention.forward(&saved)?;
        Ok(self.record(OpKind::Attention, output, &inputs, move |gradient, weights| {
            attention.backward(&saved, gradient, weights)
        }))
    }
}

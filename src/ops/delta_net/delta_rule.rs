//! The gated delta rule (Yang et al., 2024) over a pack's trie, and Mamba-2's scan (Dao and Gu, 2024).
//!
//! Each head has a state `S` of shape `[key width, value width]`. A token decays it, corrects what it holds for the token's
//! key, and reads it: `S *= exp(g)`, then `S += beta * k (v - k S)`, and the output is `q S`. Mamba-2 lacks the term `k S`.
//!
//! Decoding applies that recurrence. Training and prefills use the chunked form, which is all matmuls. This file picks the kernels.

use tch::{Kind, Tensor};

use super::portable::{self, ChunkedRule, TOKENS_IN_A_CHUNK, chunks_upload};
use super::runs::{TrieRuns, runs_upload};
use crate::error::Result;
use crate::ops::cache::recurrent::{SavedStates, advancing_rows_upload};
use crate::ops::context::exchange::columns_of;
use crate::ops::head_share::HeadShare;
use crate::ops::tape::derived::gradients_of;
use crate::ops::{Compute, DeltaHeads, FastPath, Graph, OpKind, ParamId, TritonKernels, Value};
use crate::pack::{Decode, Pack, PackBound, Upload};

/// Maps the output's gradient to those of the rule's three inputs.
type Backward = Box<dyn FnOnce(&Tensor) -> Result<Vec<Tensor>>>;

/// Returns the upload that a layer with these heads needs for a pack.
pub(crate) fn delta_rule_upload(compute: Compute, pack: &Pack, heads: DeltaHeads) -> Upload<'_> {
    match pack.decode() {
        Some(step) => advancing_rows_upload(pack, step),
        None if heads.takes_chunk_kernels(compute) => runs_upload(pack),
        None => chunks_upload(pack),
    }
}

impl DeltaHeads {
    pub(crate) fn takes_chunk_kernels(self, compute: Compute) -> bool {
        compute.takes(FastPath::ChunkedRule) && TritonKernels::has_chunked_rule(self)
    }

    /// Returns the bytes that the backward pass keeps beside the inputs, and the peak temporary bytes of each pass.
    pub fn working_bytes(self, compute: Compute, pack: PackBound) -> [usize; 3] {
        if pack.context_ranks > 1 {
            // The rule keeps its inputs as they have arrived, beside the rank's own, and every exchange fills two messages.
            let own = self.largest_share(pack.context_ranks);
            let inputs = pack.whole().tokens * own.channels() as usize * compute.kind.elt_size_in_bytes();
            let [kept, forward, backward] = own.working_bytes(compute, pack.whole());
            return [kept + inputs, forward + 2 * inputs, backward + 2 * inputs];
        }
        let PackBound { tokens, longest, segments, .. } = pack;
        let [key, value] = [self.key_head_dim, self.value_head_dim].map(|width| width as usize);
        if self.takes_chunk_kernels(compute) {
            let rows = tokens * self.value as usize;
            // Each segment ends in a partial chunk, and all but one may split another in two.
            let states = 2 * self.state_len() * (tokens / TOKENS_IN_A_CHUNK + 2 * segments - 1).min(tokens);
            let slots = 4 * self.state_len() * (segments - 1);
            let gradients = 2 * tokens * self.channels() as usize + rows * 4 * (value + TOKENS_IN_A_CHUNK);
            let kept = rows * (16 + 2 * TOKENS_IN_A_CHUNK * usize::from(self.erases));
            return [kept, 2 * rows * value + states + slots, gradients + 2 * (states + slots)];
        }
        // The chunk at the end of a segment is padded, and a shared start splits segments further.
        let padding = (segments * longest.min(TOKENS_IN_A_CHUNK)).max(tokens / 4 + TOKENS_IN_A_CHUNK);
        let rows = (tokens + padding) * self.value as usize;
        let forward = 7 * key + 4 * value + 5 * TOKENS_IN_A_CHUNK;
        [0, 4 * rows * forward, 4 * rows * (3 * forward / 2 + key * value / TOKENS_IN_A_CHUNK)]
    }
}

impl Graph<'_> {
    /// Returns the outputs, of shape `[tokens, value heads * value width]`. The inputs are the queries, keys and values side
    /// by side, and then `g` and `beta` in fp32, with a column for each value head. `skip` is Mamba-2's `D`, which adds a
    /// multiple of each head's values to its output.
    pub fn delta_rule(
        &mut self,
        inputs: [&Value; 3],
        heads: DeltaHeads,
        skip: Option<ParamId>,
        pack: &Pack,
    ) -> Result<Value> {
        let Some(shared) = self.shared_heads(heads.value, heads.key, pack)? else {
            return self.delta_rule_of_heads(inputs, heads, 0, skip, pack);
        };
        let of_qkv = shared.exchange(|share| {
            let [queries, keys, values] = heads.starts();
            let mut columns = vec![
                columns_of(&share.groups, heads.key_head_dim, queries),
                columns_of(&share.groups, heads.key_head_dim, keys),
                columns_of(&share.heads, heads.value_head_dim, values),
            ];
            columns.sort_by_key(|range| range.start);
            columns
        });
        let qkv = self.tokens_to_heads(inputs[0], of_qkv)?;
        let log_decay = self.tokens_to_heads(inputs[1], shared.of_heads(1))?;
        let beta = self.tokens_to_heads(inputs[2], shared.of_heads(1))?;
        let own = HeadShare::in_pack(heads.value, heads.key, pack);
        let output = self.delta_rule_of_heads(
            [&qkv, &log_decay, &beta],
            heads.narrowed(&own),
            own.heads.start,
            skip,
            pack,
        )?;
        self.heads_to_tokens(&output, shared.of_results(heads.value_head_dim))
    }

    /// Does what `delta_rule` does, for all of a pack's tokens and the value heads from `first_head` on.
    fn delta_rule_of_heads(
        &mut self,
        inputs: [&Value; 3],
        heads: DeltaHeads,
        first_head: i64,
        skip: Option<ParamId>,
        pack: &Pack,
    ) -> Result<Value> {
        let own = move |of_all_heads: Tensor| of_all_heads.f_narrow(0, first_head, heads.value);
        let tensors = inputs.map(|input| input.tensor.shallow_clone());
        let (output, backward): (_, Backward) = match pack.decode() {
            Some(step) => (self.decode_rule(tensors, heads, pack, step)?, Box::new(|_| Ok(Vec::new()))),
            None => self.chunked_rule(tensors, heads, pack)?,
        };

        let by_head = move |flat: &Tensor| flat.f_unflatten(1, [heads.value, heads.value_head_dim]);
        let values = by_head(&heads.split(&inputs[0].tensor)?[2])?;
        if let Some(skip) = skip {
            let _ =
                by_head(&output)?.f_addcmul_(&values, &own(self.weights.value(skip)?)?.f_unsqueeze(1)?)?;
        }
        Ok(self.record(OpKind::Attention, output, &inputs, move |gradient, weights| {
            let gradients = backward(gradient)?;
            if let Some(skip) = skip {
                let gradient = by_head(gradient)?;
                let _ = by_head(&heads.split(&gradients[0])?[2])?
                    .f_addcmul_(&gradient, &own(weights.value(skip)?)?.f_unsqueeze(1)?)?;
                if let Some(sum) = weights.gradient(skip) {
                    let _ = own(sum)?.f_add_(&gradient.f_mul(&values)?.f_sum_dim_intlist(
                        &[0, 2][..],
                        false,
                        Kind::Float,
                    )?)?;
                }
            }
            Ok(gradients)
        }))
    }

    fn decode_rule(
        &self,
        inputs: [Tensor; 3],
        heads: DeltaHeads,
        pack: &Pack,
        step: &Decode,
    ) -> Result<Tensor> {
        let states = self.weights.cache()?.delta_rule.first_slots(pack.tokens.len())?;
        let advances = self.uploaded_tensor(advancing_rows_upload(pack, step))?;
        match self.compute.fused(FastPath::Recurrence) {
            Some(kernels) => kernels.delta_rule_step(heads, &inputs, &advances, &states),
            None => self.compute.activation(&portable::decode(heads, &inputs, &advances, states)?),
        }
    }

    /// A prefill continues from the cache's states, and stores those in which its sequences end.
    fn chunked_rule(
        &self,
        inputs: [Tensor; 3],
        heads: DeltaHeads,
        pack: &Pack,
    ) -> Result<(Tensor, Backward)> {
        let compute = self.compute;
        let mut saved = SavedStates::default();
        if let Some(prefill) = pack.prefill() {
            saved = self.weights.cache()?.delta_rule.before(compute, prefill)?;
        }
        let tables = self.uploaded(delta_rule_upload(compute, pack, heads))?;

        let (output, states, backward): (_, _, Backward) = match compute.fused(FastPath::ChunkedRule) {
            Some(kernels) if heads.takes_chunk_kernels(compute) => {
                let runs = TrieRuns::new(pack);
                let rule = runs.kernels(kernels.triton, heads, inputs[0].f_contiguous()?, &tables);
                let (output, slots, kept) = rule.forward(&inputs[1], &inputs[2], saved.values.as_ref())?;
                (
                    output,
                    runs.continued_states(&slots)?,
                    Box::new(move |gradient| rule.backward(&kept, gradient)),
                )
            }
            _ => {
                let rule = ChunkedRule::new(compute, heads, pack, tables);
                let (output, states) = rule.run(&inputs, &saved)?;
                let forward = move |inputs: &_| Ok(rule.run(inputs, &SavedStates::default())?.0);
                (
                    output,
                    states,
                    Box::new(move |gradient| Ok(gradients_of(inputs, gradient, forward)?.into())),
                )
            }
        };
        if let Some(prefill) = pack.prefill() {
            self.weights.cache()?.delta_rule.store(compute, prefill, states)?;
        }
        Ok((output, backward))
    }
}

//! Attention in a decoding step: each sequence's one new query reads the keys in its slot of the KV cache, in place.

use tch::Tensor;

use super::flash;
use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::{AttentionIndices, FastPath, Graph, Heads, OpKind, Value};
use crate::torch::FlashAttention;

impl Graph<'_> {
    /// `keys` and `values` have the shape `[sequences, slot length, width]`, and hold the new tokens already.
    pub(in crate::ops) fn attend_to_cache(
        &mut self,
        inputs: [&Tensor; 3],
        heads: Heads,
        indices: AttentionIndices,
    ) -> Result<Value> {
        let sinks = heads.sinks.map(|id| fp32(&self.weights.value(id)?)).transpose()?;
        let output = if let Some(cpu) = self.compute.cpu() {
            cpu.attend_to_cache(inputs, heads, sinks.as_ref(), &indices.pack.positions)?
        } else if self.compute.takes(FastPath::Decoding) && flash::is_supported(self.compute, heads) {
            attend_with_flash(inputs, heads, sinks.as_ref(), indices)?
        } else {
            self.attend_portably(inputs, heads, sinks.as_ref(), indices)?
        };
        Ok(self.record(OpKind::Attention, output, &[], |_, _| Ok(Vec::new())))
    }

    /// The portable definition, which masks the unused rows of each slot.
    fn attend_portably(
        &self,
        [query, keys, values]: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        indices: AttentionIndices,
    ) -> Result<Tensor> {
        let compute = self.compute;
        let (sequences, length, _) = keys.size3()?;
        let longest = length.min(1 + i64::from(indices.pack.positions.iter().copied().max().unwrap_or(0)));
        // One matmul for all heads would have to copy the cache, whose heads are not evenly spaced over the sequences.
        let by_head = |slots: &Tensor| -> Result<_> {
            Ok(compute.operand(&slots.f_narrow(1, 0, longest)?)?.f_split(heads.head_dim, 2)?)
        };
        let queries = compute.operand(query)?.f_mul_scalar(heads.scale)?;
        let queries = queries.f_view([sequences, heads.key_value, -1, heads.head_dim])?.f_unbind(1)?;

        let mut scores = Vec::new();
        for (queries, keys) in queries.iter().zip(by_head(keys)?) {
            scores.push(queries.f_bmm(&keys.f_mt()?)?);
        }
        let mut scores = fp32(&Tensor::f_cat(&scores, 1)?)?;
        if let Some(cap) = heads.soft_cap {
            let _ = scores.f_div_scalar_(cap)?.f_tanh_()?.f_mul_scalar_(cap)?;
        }
        let used = indices.slots(length)?.used.f_view([-1, 1, 1])?;
        let is_unused = Tensor::f_arange(longest, (used.f_kind()?, compute.device))?.f_ge_tensor(&used)?;
        let _ = scores.f_masked_fill_(&is_unused, f64::NEG_INFINITY)?;
        if let Some(sinks) = sinks {
            scores =
                Tensor::f_cat(&[scores, sinks.f_view([1, -1, 1])?.f_expand([sequences, -1, -1], false)?], 2)?;
        }

        let probs = compute.operand(&scores.f_softmax(2, None)?.f_narrow(2, 0, longest)?)?;
        let mut outputs = Vec::new();
        for (probs, values) in probs.f_chunk(heads.key_value, 1)?.iter().zip(by_head(values)?) {
            outputs.push(probs.f_bmm(&values)?);
        }
        compute.activation(&Tensor::f_cat(&outputs, 1)?.f_flatten(1, 2)?)
    }
}

fn attend_with_flash(
    [query, keys, values]: [&Tensor; 3],
    heads: Heads,
    sinks: Option<&Tensor>,
    indices: AttentionIndices,
) -> Result<Tensor> {
    let length = keys.size3()?.1;
    let slots = indices.slots(length)?;
    let by_head = |slots: &Tensor| slots.f_view([-1, heads.key_value, heads.head_dim]);
    let query = query.f_contiguous()?.f_unflatten(1, [-1, heads.head_dim])?;
    let inputs = [query, by_head(keys)?, by_head(values)?, slots.token_starts, slots.starts];
    let mut flash = FlashAttention::decode(inputs, &slots.used, length, heads.scale)?;
    if let Some(sinks) = sinks {
        let _ = flash.add_sinks(sinks)?;
    }
    Ok(flash.output().f_flatten(1, 2)?)
}

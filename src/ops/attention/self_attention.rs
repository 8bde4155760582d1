//! A decoder's self-attention, from the projected queries, keys and values on: head norms, RoPE and attention.

use tch::Tensor;

use super::decoding::new_rows_upload;
use super::flash;
use super::key_layout::gathering_upload;
use crate::error::Result;
use crate::ops::cache::kv::KvCache;
use crate::ops::device::cuda::HeadTransform;
use crate::ops::linear::projected::try_map;
use crate::ops::tape::graph::required;
use crate::ops::{CudaKernels, Graph, Heads, OpKind, Projected, RmsNorm, Rotation, Value, Weights};
use crate::pack::{Decode, Pack};

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;

/// The settings of one layer's self-attention.
pub(crate) struct RotaryAttention {
    pub heads: Heads,
    /// The per-head norms of the query and of the key.
    pub qk_norms: Option<[RmsNorm; 2]>,
    pub rotation: Rotation,
}

impl Graph<'_> {
    /// Returns the attention output before the output projection.
    pub fn rotary_attention(
        &mut self,
        projected: Projected<3>,
        attention: RotaryAttention,
        pack: &Pack,
    ) -> Result<Value> {
        let heads = attention.heads;
        let inputs = self.rotated_heads(projected, attention, pack)?;
        self.attend(inputs.each_ref(), heads, pack)
    }

    /// Returns the inputs of `attend`. Later layers with the same heads may attend to the same keys and values.
    pub fn rotated_heads(
        &mut self,
        projected: Projected<3>,
        attention: RotaryAttention,
        pack: &Pack,
    ) -> Result<[Value; 3]> {
        let heads = attention.heads;
        if let Some(step) = pack.decode() {
            return self.append_to_cache(projected, attention, step);
        }
        if flash::is_supported(self.compute, heads) && pack.prefill().is_none() && pack.split.is_none() {
            return self.prepare_heads(projected, attention, Some(pack));
        }
        let [query, key, value] = self.prepare_heads(projected, attention, None)?;
        let [key, value] = self.visible_keys([&key, &value], heads, pack)?;
        Ok([query, key, value])
    }

    /// Returns the query, key and value after the head norms and RoPE. With `gather_by`, keys and values are gathered as
    /// `KeyLayout` says.
    pub(in crate::ops) fn prepare_heads(
        &mut self,
        projected: Projected<3>,
        attention: RotaryAttention,
        gather_by: Option<&Pack>,
    ) -> Result<[Value; 3]> {
        let heads = attention.heads;
        if let Some(kernels) = attention.rotation.kernels(self.compute, heads.head_dim) {
            let lists = gather_by
                .map(|pack| self.uploaded(gathering_upload(self.compute, pack, heads)))
                .transpose()?;
            let copies = lists.map(|lists| [lists[1].shallow_clone(), lists[2].shallow_clone()]);
            return self.transform_heads(kernels, projected, attention, copies);
        }

        let [mut query, mut key, mut value] = self.separate(projected)?;
        for (which, input) in [&mut query, &mut key].into_iter().enumerate() {
            if let Some(norms) = attention.qk_norms {
                *input = self.rms_norm(input, norms[which])?;
            }
            *input = self.rotate(input, &attention.rotation, heads.head_dim)?;
        }
        if let Some(pack) = gather_by {
            [key, value] = self.gather_keys([&key, &value], heads, pack)?;
        }
        Ok([query, key, value])
    }

    /// Writes a decoding step's keys and values into the KV cache. Returns the query, and all the layer's cached rows of both.
    fn append_to_cache(
        &mut self,
        projected: Projected<3>,
        attention: RotaryAttention,
        step: &Decode,
    ) -> Result<[Value; 3]> {
        let cache = self.weights.cache()?;
        let KvCache { keys, values } = cache.attention(0)?;
        let lists = self.uploaded(new_rows_upload(step, attention.heads))?;
        let copies = [lists[0].shallow_clone(), lists[1].shallow_clone()];
        let cached = [(KEY, keys), (VALUE, values)];

        let query = if let Some(kernels) = attention.rotation.kernels(self.compute, attention.heads.head_dim)
        {
            let inputs = projected.tensors()?;
            for (which, rows) in cached {
                let transform = attention.transform(which, self.weights, Some(&copies))?;
                kernels.rotate_heads_into(rows, &inputs[which], &transform)?;
            }
            kernels.rotate_heads(&inputs[QUERY], &attention.transform(QUERY, self.weights, None)?)?
        } else {
            let prepared = self.prepare_heads(projected, attention, None)?;
            for (which, rows) in cached {
                let _ =
                    rows.shallow_clone().f_index_put_(&[Some(&copies[1])], &prepared[which].tensor, false)?;
            }
            prepared[QUERY].tensor.shallow_clone()
        };
        Ok([query, keys.shallow_clone(), values.shallow_clone()].map(Value::constant))
    }

    /// The kernel that rotates a key writes it straight to each of its `copies`.
    fn transform_heads(
        &mut self,
        kernels: CudaKernels,
        projected: Projected<3>,
        attention: RotaryAttention,
        copies: Option<[Tensor; 2]>,
    ) -> Result<[Value; 3]> {
        let inputs = projected.tensors()?;
        let columns = projected.columns()?;
        let tokens = inputs[QUERY].size2()?.0;
        let outputs = try_map([QUERY, KEY, VALUE], |which| {
            kernels.rotate_heads(&inputs[which], &attention.transform(which, self.weights, copies.as_ref())?)
        })?;

        // Only the backward of a norm needs the inputs.
        let saved = attention.qk_norms.map(|_| inputs);
        Ok(self.record_outputs(
            OpKind::Elementwise,
            outputs,
            &projected.values(),
            move |gradients, weights| {
                let gradients = try_map(gradients, required)?;
                let (of_inputs, of_parts) = columns.empty_gradients(tokens, &gradients[QUERY])?;
                for which in [QUERY, KEY, VALUE] {
                    let transform = attention.transform(which, weights, copies.as_ref())?;
                    let input = saved.as_ref().filter(|_| which != VALUE).map(|inputs| &inputs[which]);
                    kernels.rotate_heads_backward(input, &transform, &gradients[which], &of_parts[which])?;
                }
                Ok(of_inputs)
            },
        ))
    }
}

impl RotaryAttention {
    /// Returns what the kernel does to the query, the key or the value.
    fn transform<'call>(
        &self,
        which: usize,
        weights: &Weights,
        copies: Option<&'call [Tensor; 2]>,
    ) -> Result<HeadTransform<'call>> {
        let norm = self.qk_norms.filter(|_| which != VALUE).map(|norms| norms[which].for_kernels(weights));
        Ok(HeadTransform {
            head_dim: self.heads.head_dim,
            norm: norm.transpose()?,
            angles: (which != VALUE).then(|| self.rotation.of_pairs()).transpose()?,
            copies: copies.filter(|_| which != QUERY),
        })
    }
}

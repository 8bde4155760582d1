//! Attention on a GPU, with FlashAttention or cuDNN.
//!
//! key_layout.rs turns a pack into one causal call, and one more for each long prefix. Their results are merged by their log-sum-exp. A
//! backward kernel rebuilds its probabilities from the log-sum-exp that it is given, so with the merged one each call yields exactly its
//! share of the gradients. Attention sinks are merged in the same way.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::kernel_call::calls_upload;
use super::key_layout::{KeyLayout, gathering_upload};
use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::linear::projected::try_map;
use crate::ops::tape::tiled::narrow;
use crate::ops::{Compute, Graph, Heads, OpKind, Value};
use crate::pack::{Pack, Upload};
use crate::torch::{AttentionKernel, AttentionOutput};

pub(in crate::ops) const WIDEST_HEAD: i64 = 256;
/// Heads are divided into one more group for each time that a pack has this many tiles of tokens.
const TILES_FOR_A_GROUP: usize = 4;

/// Returns whether FlashAttention supports this device, dtype and head size. It has no soft cap.
pub(in crate::ops) fn is_supported(compute: Compute, heads: Heads) -> bool {
    let is_bf16 = compute.matmul_kind == Kind::BFloat16;
    let has_kernel = heads.head_dim % 8 == 0 && heads.head_dim <= WIDEST_HEAD && heads.soft_cap.is_none();
    compute.has_cuda_kernels() && is_bf16 && has_kernel && !heads.sees_whole_images
}

/// Returns the heads that one call takes. A backward kernel's workspace is several times the size of its queries, so a very long pack
/// attends with one group of heads after another.
pub(super) fn heads_of_a_call(compute: Compute, heads: Heads, tokens: usize) -> Heads {
    let most = (tokens / TILES_FOR_A_GROUP / compute.tile_tokens).min(heads.key_value as usize) as i64;
    let groups = (1..=most).rfind(|groups| heads.key_value % groups == 0).unwrap_or(1);
    Heads { query: heads.query / groups, key_value: heads.key_value / groups, ..heads }
}

pub(super) fn uploads(compute: Compute, pack: &Pack, heads: Heads) -> Vec<Upload<'_>> {
    let of_a_call = heads_of_a_call(compute, heads, pack.tokens.len());
    vec![gathering_upload(compute, pack, heads), calls_upload(compute, pack, of_a_call)]
}

/// The finished forward calls for one group of heads.
struct HeadGroup {
    /// Each call's rows of queries and of keys, with its kernel. The first call has all rows.
    calls: Vec<([Range<usize>; 2], AttentionKernel)>,
    /// The merged log-sum-exp, of shape `[heads, tokens]`.
    log_sum_exp: Tensor,
}

impl Graph<'_> {
    /// Copies keys and values to the rows that `attend_with_flash` reads, unless they lie there already.
    pub(super) fn gather_keys(
        &mut self,
        [key, value]: [&Value; 2],
        heads: Heads,
        pack: &Pack,
    ) -> Result<[Value; 2]> {
        if KeyLayout::new(self.compute, pack, heads).is_identity(key.tensor.size2()?.0 as usize) {
            return Ok([key.shallow_clone(), value.shallow_clone()]);
        }
        let rows = self.uploaded_tensor(gathering_upload(self.compute, pack, heads))?;
        Ok([self.select_rows(key, rows.shallow_clone())?, self.select_rows(value, rows)?])
    }

    /// `inputs` are the query, and the keys and values as `gather_keys` lays them out.
    pub(super) fn attend_with_flash(
        &mut self,
        inputs: [&Value; 3],
        heads: Heads,
        pack: &Pack,
    ) -> Result<Value> {
        let by_head = move |flat: &Tensor| flat.f_contiguous()?.f_unflatten(1, [-1, heads.head_dim]);
        let saved = try_map(inputs, |input| Ok(by_head(&input.tensor)?))?;
        let of_a_call = heads_of_a_call(self.compute, heads, pack.tokens.len());
        let count = heads.query / of_a_call.query;
        let layouts = KeyLayout::new(self.compute, pack, heads).calls();
        let lists = self.uploaded(calls_upload(self.compute, pack, of_a_call))?;
        let sinks =
            heads.copy_of_sinks(self.weights)?.map(|sinks| sinks.f_view([count, -1, 1])).transpose()?;

        let mut output = Tensor::new();
        let mut groups = Vec::new();
        for index in 0..count {
            let calls = layouts.iter().zip(lists.chunks(lists.len() / layouts.len()));
            let calls = calls.map(|(call, lists)| {
                ([call.queries.clone(), call.keys.clone()], call.kernel(of_a_call, lists))
            });
            let inputs = try_map(saved.each_ref(), |all| take_group(all, index, count))?;
            let sinks = sinks.as_ref().map(|sinks| sinks.f_select(0, index)).transpose()?;
            let (own_output, group) = HeadGroup::forward(calls.collect(), &inputs, sinks)?;
            put_group(&mut output, own_output, index, count)?;
            groups.push(group);
        }

        Ok(self.record(OpKind::Attention, output.f_flatten(1, 2)?, &inputs, move |gradient, weights| {
            let grad_output = by_head(gradient)?;
            let mut gradients = [(); 3].map(|()| Tensor::new());
            for (index, group) in (0..).zip(groups) {
                let inputs = try_map(saved.each_ref(), |all| take_group(all, index, count))?;
                let [output, grad_output] =
                    try_map([&output, &grad_output], |all| take_group(all, index, count))?;
                if let Some((sinks, sum)) = sinks.as_ref().zip(heads.gradient_of_sinks(weights)?) {
                    let probs = sinks.f_select(0, index)?.f_sub(&group.log_sum_exp)?.f_exp()?;
                    let along = fp32(&grad_output)?.f_mul(&output)?.f_sum_dim_intlist(2, false, None)?;
                    let of_sinks = along.f_mul(&probs.f_tr()?)?.f_sum_dim_intlist(0, false, None)?;
                    let _ = sum.f_view([count, -1])?.f_select(0, index)?.f_sub_(&of_sinks)?;
                }
                for (all, own) in gradients.iter_mut().zip(group.backward(&inputs, &output, &grad_output)?) {
                    put_group(all, own, index, count)?;
                }
            }
            gradients.iter().map(|gradient| Ok(gradient.f_flatten(1, 2)?)).collect()
        }))
    }
}

impl HeadGroup {
    /// Returns the output too. `sinks` has the shape `[heads, 1]`.
    fn forward(
        mut calls: Vec<([Range<usize>; 2], AttentionKernel)>,
        inputs: &[Tensor; 3],
        sinks: Option<Tensor>,
    ) -> Result<(Tensor, Self)> {
        let mut merged = calls[0].1.forward(inputs)?;
        for (rows, kernel) in &mut calls[1..] {
            let of_prefix = kernel.forward(&rows_of_a_call(inputs, rows)?)?;
            merge(&mut query_rows(&merged, &rows[0])?, &of_prefix.log_sum_exp, Some(&of_prefix.output))?;
        }
        if let Some(sinks) = sinks {
            merge(&mut merged, &sinks, None)?;
        }
        Ok((merged.output, Self { calls, log_sum_exp: merged.log_sum_exp }))
    }

    /// Returns the gradients of the query, the keys and the values.
    fn backward(self, inputs: &[Tensor; 3], output: &Tensor, grad_output: &Tensor) -> Result<[Tensor; 3]> {
        let merged = AttentionOutput { output: output.shallow_clone(), log_sum_exp: self.log_sum_exp };
        let gradients = self.calls[0].1.backward(inputs, &merged, grad_output)?;
        for (rows, kernel) in &self.calls[1..] {
            let shares = kernel.backward(
                &rows_of_a_call(inputs, rows)?,
                &query_rows(&merged, &rows[0])?,
                &narrow(grad_output, 0, &rows[0])?,
            )?;
            for (mut sum, share) in rows_of_a_call(&gradients, rows)?.into_iter().zip(shares) {
                let _ = sum.f_add_(&share)?;
            }
        }
        Ok(gradients)
    }
}

/// Makes `result` that of a softmax over further scores, in place. A sink's score has no value, and so no `output`.
fn merge(result: &mut AttentionOutput, log_sum_exp: &Tensor, output: Option<&Tensor>) -> Result<()> {
    let total = result.log_sum_exp.f_logaddexp(log_sum_exp)?;
    let share = |part: &Tensor| part.f_sub(&total)?.f_exp()?.f_tr()?.f_unsqueeze(2);
    let _ = result.output.f_mul_(&share(&result.log_sum_exp)?)?;
    if let Some(output) = output {
        let _ = result.output.f_addcmul_(output, &share(log_sum_exp)?)?;
    }
    Ok(result.log_sum_exp.f_copy_(&total)?)
}

fn query_rows(result: &AttentionOutput, rows: &Range<usize>) -> Result<AttentionOutput> {
    Ok(AttentionOutput {
        output: narrow(&result.output, 0, rows)?,
        log_sum_exp: narrow(&result.log_sum_exp, 1, rows)?,
    })
}

fn rows_of_a_call(
    [query, key, value]: &[Tensor; 3],
    [queries, keys]: &[Range<usize>; 2],
) -> Result<[Tensor; 3]> {
    Ok([narrow(query, 0, queries)?, narrow(key, 0, keys)?, narrow(value, 0, keys)?])
}

/// Returns one of `count` groups of the heads in `[tokens, heads, head_dim]`, as a contiguous tensor.
fn take_group(all: &Tensor, index: i64, count: i64) -> Result<Tensor> {
    Ok(all.f_unflatten(1, [count, -1])?.f_select(1, index)?.f_contiguous()?)
}

/// Undoes `take_group`. The first group allocates `all`.
fn put_group(all: &mut Tensor, group: Tensor, index: i64, count: i64) -> Result<()> {
    if count == 1 {
        *all = group;
        return Ok(());
    }
    let (tokens, heads, head_dim) = group.size3()?;
    if index == 0 {
        *all = Tensor::f_empty([tokens, count * heads, head_dim], (group.f_kind()?, group.device()))?;
    }
    Ok(all.f_narrow(1, index * heads, heads)?.f_copy_(&group)?)
}

//! The portable definition of attention, which also serves a GPU in fp32.
//!
//! Each segment's keys are gathered after its ancestors', and its queries are processed in blocks. A block's scores fit in
//! the processor's cache, leave out the keys that lie wholly in its future, and are recomputed in the backward pass. Memory
//! is therefore linear in the length.

use tch::{Kind, Tensor};

use super::indexer::bit_values;
use super::spans::KeySelection;
use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::linear::embedding::add_rows;
use crate::ops::{Compute, Heads, Weights};
use crate::pack::{Pack, Upload};

pub(in crate::ops) const QUERIES_IN_A_BLOCK: usize = 128;

/// A run of consecutive queries, with the range of gathered keys that they attend to.
#[derive(Clone, Copy)]
struct QueryBlock {
    first_query: i64,
    queries: i64,
    first_key: i64,
    keys: i64,
    /// Within an image that attends to all of itself, the number of keys after the last query. No key is then in the future.
    keys_ahead: Option<i64>,
    /// The number of last keys that the window does not hide.
    spared: i64,
}

/// Attention over one pack in plain libtorch calls.
pub(super) struct PortableAttention {
    compute: Compute,
    heads: Heads,
    blocks: Vec<QueryBlock>,
    /// The pack's tokens in the order in which their keys are gathered.
    key_rows: Tensor,
    /// The causal mask, of shape `[block, 1, block]`. It is minus infinity where the key comes after the query.
    future: Tensor,
    /// The sinks in fp32, of shape `[key heads, 1, group, 1]`.
    sinks: Option<Tensor>,
    /// Heads with a window have no selection.
    selection: Option<KeySelection>,
}

/// The softmax of one block of queries.
struct BlockSoftmax {
    /// The probabilities of the keys, of shape `[key heads, queries * group, keys]`.
    probs: Tensor,
    /// The probability of each query's sink, in fp32.
    of_sinks: Option<Tensor>,
    /// The values of `tanh(score / cap)`, under a soft cap.
    tanh: Option<Tensor>,
}

/// Returns the upload of `Pack::keys`.
pub(super) fn key_rows_upload(pack: &Pack) -> Upload<'_> {
    Upload::of_indices("the keys of each segment", || pack.keys.iter().copied())
}

impl PortableAttention {
    pub fn new(
        compute: Compute,
        weights: &Weights,
        heads: Heads,
        selection: Option<KeySelection>,
        pack: &Pack,
    ) -> Result<Self> {
        let mut blocks = Vec::new();
        for segment in &pack.segments {
            let runs = match heads.sees_whole_images {
                true => pack.runs_of(segment),
                false => vec![(segment.tokens.clone(), false)],
            };
            for (run, is_image) in runs {
                for start in run.clone().step_by(QUERIES_IN_A_BLOCK) {
                    let end = run.end.min(start + QUERIES_IN_A_BLOCK);
                    let up_to_queries = segment.keys.len() - (segment.tokens.end - end);
                    let keys_ahead = is_image.then_some(run.end - end);
                    let keys = up_to_queries + keys_ahead.unwrap_or(0);
                    let spared = if is_image && heads.window_spares_image { run.len() } else { 0 };
                    // Keys before the first query's window are left out.
                    let skipped = heads
                        .window
                        .map_or(0, |window| (up_to_queries - (end - start) + 1).saturating_sub(window))
                        .min(keys - spared);
                    blocks.push(QueryBlock {
                        first_query: start as i64,
                        queries: (end - start) as i64,
                        first_key: (segment.keys.start + skipped) as i64,
                        keys: (keys - skipped) as i64,
                        keys_ahead: keys_ahead.map(|keys| keys as i64),
                        spared: spared as i64,
                    });
                }
            }
        }

        let side = blocks.iter().map(|block| block.queries).max().unwrap_or(0);
        let future = Tensor::f_full([side, side], f64::NEG_INFINITY, (compute.matmul_kind, compute.device))?;
        let key_rows =
            weights.prepared.borrow().get(key_rows_upload(pack), compute.device)?[0].shallow_clone();
        let by_group = |sinks: Tensor| sinks.f_view([heads.key_value, 1, -1, 1]);
        let sinks = heads.copy_of_sinks(weights)?.map(by_group).transpose()?;
        Ok(Self {
            compute,
            heads,
            blocks,
            key_rows,
            future: future.f_triu(1)?.f_unsqueeze(1)?,
            sinks,
            selection,
        })
    }

    pub fn forward(&self, inputs: &[Tensor; 3]) -> Result<Tensor> {
        let [query, key, value] = self.arrange(inputs)?;
        let mut outputs = Vec::new();
        for block in &self.blocks {
            let probs = self.softmax(block, &self.queries_of(block, &query)?, &block.keys_of(&key)?)?.probs;
            outputs.push(probs.f_bmm(&block.keys_of(&value)?)?);
        }
        self.by_token(&Tensor::f_cat(&outputs, 1)?)
    }

    /// Returns the gradients of the query, the key and the value, and accumulates that of the sinks.
    pub fn backward(
        &self,
        inputs: &[Tensor; 3],
        grad_output: &Tensor,
        weights: &Weights,
    ) -> Result<Vec<Tensor>> {
        let compute = self.compute;
        let [query, key, value] = self.arrange(inputs)?;
        let grad_output = self.by_head(grad_output)?;
        let zeros = || Tensor::f_zeros(key.size(), (Kind::Float, compute.device));
        let mut grad_query = Vec::new();
        let grad_key = zeros()?;
        let grad_value = zeros()?;

        for block in &self.blocks {
            let query = self.queries_of(block, &query)?;
            let key = block.keys_of(&key)?;
            let grad_output = self.queries_of(block, &grad_output)?;
            let BlockSoftmax { probs, of_sinks, tanh } = self.softmax(block, &query, &key)?;

            compute.add_matmul(&block.keys_of(&grad_value)?, &probs.f_mt()?, &grad_output)?;
            let grad_probs = grad_output.f_bmm(&block.keys_of(&value)?.f_mt()?)?;
            if let Some((of_sinks, mut sum)) = of_sinks.zip(self.heads.gradient_of_sinks(weights)?) {
                let along = fp32(&grad_probs)?.f_mul(&probs)?.f_sum_dim_intlist(2, true, None)?;
                let by_query = along.f_mul(&of_sinks)?.f_view([self.heads.key_value, block.queries, -1])?;
                let _ = sum.f_sub_(&by_query.f_sum_dim_intlist(1, false, None)?.f_view([-1])?)?;
            }
            let mut grad_scores =
                Tensor::f_internal_softmax_backward_data(&grad_probs, &probs, -1, compute.matmul_kind)?;
            if let Some(mut tanh) = tanh {
                let _ = grad_scores.f_mul_(&tanh.f_square_()?.f_neg_()?.f_add_scalar_(1.0)?)?;
            }
            compute.add_matmul(&block.keys_of(&grad_key)?, &grad_scores.f_mt()?, &query)?;
            grad_query.push(grad_scores.f_bmm(&key)?);
        }

        let grad_query = Tensor::f_cat(&grad_query, 1)?.f_mul_scalar_(self.heads.scale)?;
        let ungather = |gathered: Tensor| {
            let mut sum = Tensor::f_zeros(inputs[1].size(), (Kind::Float, compute.device))?;
            add_rows(&mut sum, &self.key_rows, &gathered.f_transpose(0, 1)?.f_flatten(1, 2)?)?;
            compute.activation(&sum)
        };
        Ok(vec![self.by_token(&grad_query)?, ungather(grad_key)?, ungather(grad_value)?])
    }

    fn softmax(&self, block: &QueryBlock, query: &Tensor, key: &Tensor) -> Result<BlockSoftmax> {
        let mut scores = query.f_bmm(&key.f_mt()?)?;
        let mut tanh = None;
        if let Some(cap) = self.heads.soft_cap {
            scores = tanh.insert(fp32(&scores)?.f_div_scalar_(cap)?.f_tanh_()?).f_mul_scalar(cap)?;
        }
        let by_query = scores.f_view([self.heads.key_value, block.queries, -1, block.keys])?;
        let keys_before = block.keys - block.keys_ahead.unwrap_or(0) - block.queries;
        if block.keys_ahead.is_none() {
            let future = self.future.f_narrow(0, 0, block.queries)?.f_narrow(2, 0, block.queries)?;
            let _ = by_query.f_narrow(3, keys_before, block.queries)?.f_add_(&future)?;
        }

        if let Some(window) = self.heads.window
            && (window as i64) < block.keys
        {
            let options = (self.compute.matmul_kind, self.compute.device);
            let masked = Tensor::f_full([block.queries, block.keys], f64::NEG_INFINITY, options)?;
            let before_window = masked.f_tril(keys_before - window as i64)?;
            if block.spared > 0 {
                let _ = before_window.f_narrow(1, block.keys - block.spared, block.spared)?.f_zero_()?;
            }
            let _ = by_query.shallow_clone().f_add_(&before_window.f_unsqueeze(1)?)?;
        }

        if let Some(KeySelection { bits, step }) = &self.selection {
            let bytes = bits.f_narrow(0, block.first_query, block.queries)?.f_unsqueeze(2)?;
            let is_left_out =
                bytes.f_bitwise_and_tensor(&bit_values(bits)?)?.f_eq(0)?.f_view([block.queries, -1, 1])?;
            let by_key =
                is_left_out.f_expand([-1, -1, *step], false)?.f_flatten(1, 2)?.f_narrow(1, 0, block.keys)?;
            let _ = by_query.shallow_clone().f_masked_fill_(&by_key.f_unsqueeze(1)?, f64::NEG_INFINITY)?;
        }

        let Some(sinks) = &self.sinks else {
            let probs = self.compute.operand(&scores.f_softmax(-1, None)?)?;
            return Ok(BlockSoftmax { probs, of_sinks: None, tanh });
        };
        let sinks = sinks.f_expand([-1, block.queries, -1, -1], false)?.f_flatten(1, 2)?;
        let all = Tensor::f_cat(&[fp32(&scores)?, sinks], 2)?.f_softmax(-1, None)?;
        let probs = self.compute.operand(&all.f_narrow(2, 0, block.keys)?)?.f_contiguous()?;
        Ok(BlockSoftmax { probs, of_sinks: Some(all.f_narrow(2, block.keys, 1)?), tanh })
    }

    /// Returns the scaled queries and the gathered keys and values, each with the key head as its first
    /// dimension.
    fn arrange(&self, [query, key, value]: &[Tensor; 3]) -> Result<[Tensor; 3]> {
        let gather = |input: &Tensor| self.by_head(&input.f_index_select(0, &self.key_rows)?);
        Ok([self.by_head(query)?.f_mul_scalar(self.heads.scale)?, gather(key)?, gather(value)?])
    }

    /// Reshapes `[tokens, key heads * group * width]` to `[key heads, tokens * group, width]`.
    fn by_head(&self, input: &Tensor) -> Result<Tensor> {
        let Heads { key_value, head_dim, .. } = self.heads;
        let input = self.compute.operand(input)?.f_unflatten(1, [key_value, -1])?;
        Ok(input.f_transpose(0, 1)?.f_contiguous()?.f_view([key_value, -1, head_dim])?)
    }

    /// Undoes `by_head` for queries.
    fn by_token(&self, input: &Tensor) -> Result<Tensor> {
        let input = self.compute.activation(input)?;
        let input = input.f_view([self.heads.key_value, -1, self.group() * self.heads.head_dim])?;
        Ok(input.f_transpose(0, 1)?.f_flatten(1, 2)?.f_contiguous()?)
    }

    fn queries_of(&self, block: &QueryBlock, by_head: &Tensor) -> Result<Tensor> {
        Ok(by_head.f_narrow(1, block.first_query * self.group(), block.queries * self.group())?)
    }

    /// Returns the number of query heads that share a key head.
    fn group(&self) -> i64 {
        self.heads.query / self.heads.key_value
    }
}

impl QueryBlock {
    fn keys_of(&self, gathered: &Tensor) -> Result<Tensor> {
        Ok(gathered.f_narrow(1, self.first_key, self.keys)?)
    }
}

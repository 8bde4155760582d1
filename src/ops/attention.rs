//! Causal grouped-query attention over a pack, in which a segment attends to its ancestors and itself.
//!
//! This file picks a kernel and holds the portable definition. There, each segment's keys are gathered after
//! its ancestors', and its queries are processed in blocks. A block's scores fit in the processor's cache,
//! leave out the keys that lie wholly in its future, and are recomputed in the backward pass.

use tch::{Kind, Tensor};

use super::linear::add_rows;
use super::{AttentionIndices, Compute, Graph, Heads, OpKind, Value, cpu, flash};
use crate::error::Result;

const QUERIES_IN_A_BLOCK: usize = 128;

/// A run of consecutive queries, with the range of gathered keys that they attend to.
#[derive(Clone, Copy)]
struct QueryBlock {
    first_query: i64,
    queries: i64,
    first_key: i64,
    keys: i64,
}

/// Attention over one pack in plain libtorch calls.
struct PortableAttention {
    compute: Compute,
    heads: Heads,
    blocks: Vec<QueryBlock>,
    /// The pack's tokens in the order in which their keys are gathered.
    key_rows: Tensor,
    /// The causal mask, of shape `[block, 1, block]`. It is minus infinity where the key comes after the query.
    future: Tensor,
}

impl Heads {
    /// Returns the peak bytes that attention needs besides its inputs and their gradients, and how many of
    /// those it keeps for the backward pass.
    pub fn working_bytes(self, compute: Compute, tokens: usize, longest: usize) -> (usize, usize) {
        let [queries, keys] =
            [self.query, self.key_value].map(|heads| tokens * (heads * self.width) as usize);
        // Where all rows share most of their prompt, more keys are gathered than this.
        let gathered = 2 * 2 * keys;
        match flash::is_supported(compute, self) {
            false if compute.cpu().is_some() => (4 * (queries + gathered + 2 * keys), 0),
            true => {
                (4 * queries + 2 * gathered * (self.query / self.key_value) as usize, 2 * gathered - 4 * keys)
            }
            false => {
                (4 * (4 * queries + 2 * gathered + 3 * QUERIES_IN_A_BLOCK * self.query as usize * longest), 0)
            }
        }
    }
}

impl Graph<'_> {
    /// Computes causal attention, through the KV cache during generation. The inputs and the output have the
    /// shape `[tokens, heads * head width]`.
    pub fn attend(
        &mut self,
        [query, key, value]: [&Value; 3],
        heads: Heads,
        indices: AttentionIndices,
    ) -> Result<Value> {
        let pack = indices.pack;
        let cached = match &self.weights.cache {
            Some(cache) => Some(cache.borrow_mut().extend(&key.tensor, &value.tensor)?.map(Value::constant)),
            None => None,
        };
        let [key, value] = cached.as_ref().map_or([key, value], |cached| cached.each_ref());

        if flash::is_supported(self.compute, heads) {
            let [key, value] = self.gather_keys([key, value], indices)?;
            return self.attend_with_flash([query, &key, &value], heads, indices);
        }

        let saved = [query, key, value].map(|input| input.tensor.shallow_clone());
        if let Some(attention) = self.compute.cpu().map(|cpu| cpu::CpuAttention::new(cpu, heads, pack)) {
            let output = attention.forward(&saved)?;
            return Ok(self.record(OpKind::Attention, output, &[query, key, value], move |gradient, _| {
                attention.backward(&saved, gradient)
            }));
        }

        let attention = PortableAttention::new(self.compute, heads, indices)?;
        let output = attention.forward(&saved)?;
        Ok(self.record(OpKind::Attention, output, &[query, key, value], move |gradient, _| {
            attention.backward(&saved, gradient)
        }))
    }
}

impl PortableAttention {
    fn new(compute: Compute, heads: Heads, indices: AttentionIndices) -> Result<Self> {
        let mut blocks = Vec::new();
        for segment in &indices.pack.segments {
            for start in segment.tokens.clone().step_by(QUERIES_IN_A_BLOCK) {
                let end = segment.tokens.end.min(start + QUERIES_IN_A_BLOCK);
                let keys = segment.keys.len() - (segment.tokens.end - end);
                // Keys before the first query's window are left out.
                let skipped =
                    heads.window.map_or(0, |window| (keys - (end - start) + 1).saturating_sub(window));
                blocks.push(QueryBlock {
                    first_query: start as i64,
                    queries: (end - start) as i64,
                    first_key: (segment.keys.start + skipped) as i64,
                    keys: (keys - skipped) as i64,
                });
            }
        }

        let side = blocks.iter().map(|block| block.queries).max().unwrap_or(0);
        let future = Tensor::f_full([side, side], f64::NEG_INFINITY, (compute.matmul_kind, compute.device))?;
        let key_rows = indices.key_rows()?;
        Ok(Self { compute, heads, blocks, key_rows, future: future.f_triu(1)?.f_unsqueeze(1)? })
    }

    fn forward(&self, inputs: &[Tensor; 3]) -> Result<Tensor> {
        let [query, key, value] = self.arrange(inputs)?;
        let mut outputs = Vec::new();
        for block in &self.blocks {
            let probs = self.probabilities(block, &self.queries_of(block, &query)?, &block.keys_of(&key)?)?;
            outputs.push(probs.f_bmm(&block.keys_of(&value)?)?);
        }
        self.by_token(&Tensor::f_cat(&outputs, 1)?)
    }

    /// Returns the gradients of the query, the key and the value.
    fn backward(&self, inputs: &[Tensor; 3], grad_output: &Tensor) -> Result<Vec<Tensor>> {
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
            let probs = self.probabilities(block, &query, &key)?;

            compute.add_matmul(&block.keys_of(&grad_value)?, &probs.f_mt()?, &grad_output)?;
            let grad_probs = grad_output.f_bmm(&block.keys_of(&value)?.f_mt()?)?;
            let grad_scores =
                Tensor::f_internal_softmax_backward_data(&grad_probs, &probs, -1, compute.matmul_kind)?;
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

    /// Returns the block's attention probabilities, of shape `[key heads, queries * group, keys]`.
    fn probabilities(&self, block: &QueryBlock, query: &Tensor, key: &Tensor) -> Result<Tensor> {
        let scores = query.f_bmm(&key.f_mt()?)?;
        let by_query = scores.f_view([self.heads.key_value, block.queries, -1, block.keys])?;
        let future = self.future.f_narrow(0, 0, block.queries)?.f_narrow(2, 0, block.queries)?;
        let _ = by_query.f_narrow(3, block.keys - block.queries, block.queries)?.f_add_(&future)?;

        if let Some(window) = self.heads.window
            && (window as i64) < block.keys
        {
            let options = (self.compute.matmul_kind, self.compute.device);
            let masked = Tensor::f_full([block.queries, block.keys], f64::NEG_INFINITY, options)?;
            let before_window = masked.f_tril(block.keys - block.queries - window as i64)?;
            let _ = by_query.shallow_clone().f_add_(&before_window.f_unsqueeze(1)?)?;
        }
        Ok(scores.f_softmax(-1, None)?)
    }

    /// Returns the scaled queries and the gathered keys and values, each with the key head as its first
    /// dimension.
    fn arrange(&self, [query, key, value]: &[Tensor; 3]) -> Result<[Tensor; 3]> {
        let gather = |input: &Tensor| self.by_head(&input.f_index_select(0, &self.key_rows)?);
        Ok([self.by_head(query)?.f_mul_scalar(self.heads.scale)?, gather(key)?, gather(value)?])
    }

    /// Reshapes `[tokens, key heads * group * width]` to `[key heads, tokens * group, width]`.
    fn by_head(&self, input: &Tensor) -> Result<Tensor> {
        let Heads { key_value, width, .. } = self.heads;
        let input = self.compute.operand(input)?.f_unflatten(1, [key_value, -1])?;
        Ok(input.f_transpose(0, 1)?.f_contiguous()?.f_view([key_value, -1, width])?)
    }

    /// Undoes `by_head` for queries.
    fn by_token(&self, input: &Tensor) -> Result<Tensor> {
        let input = self.compute.activation(input)?;
        let input = input.f_view([self.heads.key_value, -1, self.group() * self.heads.width])?;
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

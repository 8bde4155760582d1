//! Attention in fp32. A task is one segment under one key head: it packs that head's keys once, and processes
//! the queries that share them in blocks. Scores stay in cache, and those of future keys are never computed.

use std::cmp::Reverse;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::math::{dot, exponentiate};
use super::panels::{LeftOperand, MatmulSize};
use super::{Cpu, SharedOutput, for_kind};
use crate::error::Result;
use crate::ops::Heads;
use crate::pack::{Pack, Segment};
use crate::torch::{Float, floats, floats_mut, for_each, for_each_with_scratch};

/// A row is one query head of one token.
const ROWS_IN_A_BLOCK: usize = 48;

/// Attention over one pack with the CPU kernels.
pub(in crate::ops) struct CpuAttention {
    cpu: Cpu,
    /// The segments are sorted with the costliest first, so that threads finish together.
    segments: Vec<Segment>,
    keys: Vec<u32>,
    key_heads: usize,
    /// The number of query heads that share a key head.
    group: usize,
    width: usize,
    scale: f32,
    window: usize,
}

/// A run of a task's rows, counted from the task's first, with the number of keys that the last row attends to.
struct RowBlock {
    rows: Range<usize>,
    keys: usize,
}

/// The work of one thread at a time, which is one segment under one key head.
#[derive(Clone, Copy)]
struct Task<'pack> {
    attention: &'pack CpuAttention,
    segment: &'pack Segment,
    head: usize,
}

/// The number of floats in each kind of per-thread scratch buffer.
struct ScratchLens {
    /// The length of a buffer for a task's packed keys or values.
    keys: usize,
    /// The length of a buffer for a block's queries, outputs or their gradients.
    rows: usize,
    /// The length of a buffer for a block's scores.
    scores: usize,
}

impl CpuAttention {
    pub fn new(cpu: Cpu, heads: Heads, pack: &Pack) -> Self {
        let mut segments = pack.segments.clone();
        segments.sort_by_key(|segment| {
            Reverse(segment.tokens.len() * (2 * segment.keys.len() - segment.tokens.len()))
        });
        let key_heads = heads.key_value as usize;
        let group = (heads.query / heads.key_value) as usize;
        let width = heads.head_dim as usize;
        Self {
            cpu,
            segments,
            keys: pack.keys.clone(),
            key_heads,
            group,
            width,
            scale: heads.scale as f32,
            window: heads.window.unwrap_or(usize::MAX),
        }
    }

    pub fn forward(&self, inputs: &[Tensor; 3]) -> Result<Tensor> {
        for_kind!(inputs[0].f_kind()?, self.forward_in(inputs))
    }

    /// Returns the gradients of the query, the key and the value.
    pub fn backward(&self, inputs: &[Tensor; 3], grad_output: &Tensor) -> Result<Vec<Tensor>> {
        for_kind!(inputs[0].f_kind()?, self.backward_in(inputs, grad_output))
    }

    fn forward_in<T: Float>(&self, [query, key, value]: &[Tensor; 3]) -> Result<Tensor> {
        let mut result = query.f_empty_like()?;
        let cpu = self.cpu;
        let width = self.width;
        let query = floats::<T>(query)?;
        let key = floats::<T>(key)?;
        let value = floats::<T>(value)?;
        let output = SharedOutput::new(floats_mut::<T>(&mut result)?);
        let ScratchLens { keys: keys_len, rows: rows_len, scores: scores_len } = self.scratch_lens();
        let lens = [keys_len, keys_len, rows_len, scores_len];

        // Each block computes `softmax(query @ key.T) @ value`.
        for_each_with_scratch(self.tasks(), lens.iter().sum(), |task, scratch| {
            let [keys, values, rows, probs] = split_scratch(scratch, lens);
            let count = task.segment.keys.len();
            let stride = task.stride();
            let keys = cpu.pack_columns(keys, width, count, |index| task.key(key, index));
            let values = cpu.pack_rows(values, count, width, |index| task.key(value, index));
            for block in task.blocks() {
                task.gather(&block, query, self.scale, rows);
                cpu.multiply(
                    task.scores_size(&block),
                    LeftOperand::rows(rows, width),
                    keys,
                    probs,
                    stride,
                    false,
                );
                task.softmax(&block, probs);
                cpu.multiply(
                    task.output_size(&block),
                    LeftOperand::rows(probs, stride),
                    values,
                    rows,
                    width,
                    false,
                );
                task.scatter(&block, rows, 1.0, output);
            }
        })?;
        Ok(result)
    }

    fn backward_in<T: Float>(&self, inputs: &[Tensor; 3], grad_output: &Tensor) -> Result<Vec<Tensor>> {
        let mut result = inputs[0].f_empty_like()?;
        let cpu = self.cpu;
        let width = self.width;
        let [query, key, value, grad_output] =
            [floats::<T>(&inputs[0])?, floats(&inputs[1])?, floats(&inputs[2])?, floats(grad_output)?];

        // `gathered` receives the gradients of the keys and then of the values, head by head, in the order in
        // which the segments gather them.
        let mut gathered = Tensor::f_empty(
            [(2 * self.key_heads * self.keys.len() * width) as i64],
            (Kind::Float, Device::Cpu),
        )?;
        let grad_query = SharedOutput::new(floats_mut::<T>(&mut result)?);
        let grad_gathered = SharedOutput::new(floats_mut::<f32>(&mut gathered)?);
        let ScratchLens { keys: keys_len, rows: rows_len, scores: scores_len } = self.scratch_lens();
        let lens = [keys_len, keys_len, keys_len, rows_len, rows_len, rows_len, scores_len, scores_len];
        for_each_with_scratch(self.tasks(), lens.iter().sum(), |task, scratch| {
            let [key_columns, value_columns, key_rows, queries, grad_rows, panels, probs, grad_scores] =
                split_scratch(scratch, lens);
            let count = task.segment.keys.len();
            let stride = task.stride();
            let key_columns = cpu.pack_columns(key_columns, width, count, |index| task.key(key, index));
            let value_columns = cpu.pack_columns(value_columns, width, count, |index| task.key(value, index));
            let key_rows = cpu.pack_rows(key_rows, count, width, |index| task.key(key, index));

            let [grad_key, grad_value] = [0, 1].map(|which| {
                let first = ((which * self.key_heads + task.head) * self.keys.len()
                    + task.segment.keys.start)
                    * width;
                // SAFETY: each segment has a range of `keys` to itself, and each head a part of the buffer.
                unsafe { grad_gathered.part(first, count * width) }
            });
            grad_key.fill(0.0);
            grad_value.fill(0.0);

            for block in task.blocks() {
                // Recompute the probabilities, and backpropagate through the softmax.
                task.gather(&block, query, self.scale, queries);
                task.gather(&block, grad_output, 1.0, grad_rows);
                cpu.multiply(
                    task.scores_size(&block),
                    LeftOperand::rows(queries, width),
                    key_columns,
                    probs,
                    stride,
                    false,
                );
                task.softmax(&block, probs);
                cpu.multiply(
                    task.scores_size(&block),
                    LeftOperand::rows(grad_rows, width),
                    value_columns,
                    grad_scores,
                    stride,
                    false,
                );
                task.softmax_backward(&block, probs, grad_scores);

                // Accumulate the gradients of the values and the keys, and then write that of the queries.
                let size = MatmulSize { rows: block.keys, columns: width, depth: block.rows.len() };
                for (left, right, sum) in
                    [(&*probs, &*grad_rows, &mut *grad_value), (grad_scores, queries, grad_key)]
                {
                    let right = cpu.pack_rows(panels, size.depth, width, |row| &right[row * width..]);
                    cpu.multiply(size, LeftOperand::transposed(left, stride), right, sum, width, true);
                }
                cpu.multiply(
                    task.output_size(&block),
                    LeftOperand::rows(grad_scores, stride),
                    key_rows,
                    grad_rows,
                    width,
                    false,
                );
                task.scatter(&block, grad_rows, self.scale, grad_query);
            }
        })?;

        let [grad_key, grad_value] = self.ungather(floats(&gathered)?, &inputs[1])?;
        Ok(vec![result, grad_key.f_to_kind(T::KIND)?, grad_value.f_to_kind(T::KIND)?])
    }

    /// Sums the gradients that each token's key and value received from all segments that attend to it.
    fn ungather(&self, gathered: &[f32], like: &Tensor) -> Result<[Tensor; 2]> {
        let zeros = || Tensor::f_zeros(like.size(), (Kind::Float, Device::Cpu));
        let mut sums = [zeros()?, zeros()?];
        let width = self.width;
        let [grad_key, grad_value] = sums.each_mut().map(floats_mut::<f32>);
        let halves = [grad_key?, grad_value?].into_iter().zip(gathered.chunks(gathered.len() / 2));
        for_each(halves, |(sum, gathered)| {
            for (head, gathered) in gathered.chunks(self.keys.len() * width).enumerate() {
                for (&token, part) in self.keys.iter().zip(gathered.chunks(width)) {
                    let sum = &mut sum[(token as usize * self.key_heads + head) * width..][..width];
                    for (sum, part) in sum.iter_mut().zip(part) {
                        *sum += part;
                    }
                }
            }
        })?;
        Ok(sums)
    }

    fn tasks(&self) -> impl Iterator<Item = Task<'_>> {
        let task = |index| Task {
            attention: self,
            segment: &self.segments[index / self.key_heads],
            head: index % self.key_heads,
        };
        (0..self.segments.len() * self.key_heads).map(task)
    }

    /// Returns scratch sizes that suffice for the longest segment.
    fn scratch_lens(&self) -> ScratchLens {
        let keys = self.cpu.padded(self.segments.iter().map(|segment| segment.keys.len()).max().unwrap_or(0));
        let width = self.cpu.padded(self.width);
        ScratchLens {
            keys: keys * width,
            rows: ROWS_IN_A_BLOCK * width,
            scores: ROWS_IN_A_BLOCK * (keys + 32),
        }
    }
}

/// Splits a thread's scratch into consecutive buffers of these lengths.
fn split_scratch<const N: usize>(mut scratch: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| scratch.split_off_mut(..len).unwrap_or_default())
}

impl Task<'_> {
    fn blocks(self) -> impl Iterator<Item = RowBlock> {
        let rows = self.segment.tokens.len() * self.attention.group;
        let rows =
            (0..rows).step_by(ROWS_IN_A_BLOCK).map(move |first| first..rows.min(first + ROWS_IN_A_BLOCK));
        rows.map(move |rows| RowBlock { keys: self.visible_keys(rows.end - 1), rows })
    }

    /// Returns how many keys the causal mask leaves to `row`.
    #[inline(always)]
    fn visible_keys(self, row: usize) -> usize {
        self.segment.keys.len() - self.segment.tokens.len() + row / self.attention.group + 1
    }

    /// Returns the stride between rows of scores. An odd number of cache lines keeps a column's elements in
    /// different cache sets.
    fn stride(self) -> usize {
        self.attention.cpu.padded(self.segment.keys.len()) | 16
    }

    /// Returns the size of `query @ key.T`, with the keys padded to whole tiles, since a partial tile costs
    /// more.
    fn scores_size(self, block: &RowBlock) -> MatmulSize {
        MatmulSize {
            rows: block.rows.len(),
            columns: self.attention.cpu.padded(block.keys),
            depth: self.attention.width,
        }
    }

    /// Returns the size of `probs @ value`.
    fn output_size(self, block: &RowBlock) -> MatmulSize {
        MatmulSize { rows: block.rows.len(), columns: self.attention.width, depth: block.keys }
    }

    /// Returns `keys` from the start of the task's `index`th key on. Values have the same layout.
    #[inline(always)]
    fn key<T>(self, keys: &[T], index: usize) -> &[T] {
        let CpuAttention { key_heads, width, .. } = *self.attention;
        &keys[(self.attention.keys[self.segment.keys.start + index] as usize * key_heads + self.head)
            * width..]
    }

    /// Returns the offset of `row` in the query tensor.
    #[inline(always)]
    fn offset_of(self, row: usize) -> usize {
        let CpuAttention { key_heads, group, width, .. } = *self.attention;
        (((self.segment.tokens.start + row / group) * key_heads + self.head) * group + row % group) * width
    }

    /// Copies a block's rows out of a tensor shaped like the queries, as fp32 multiplied by `factor`.
    fn gather<T: Float>(self, block: &RowBlock, queries: &[T], factor: f32, rows: &mut [f32]) {
        self.attention.cpu.vectorized(
            #[inline(always)]
            || {
                for (row, values) in block.rows.clone().zip(rows.chunks_mut(self.attention.width)) {
                    for (value, query) in values.iter_mut().zip(&queries[self.offset_of(row)..]) {
                        *value = factor * query.get();
                    }
                }
            },
        );
    }

    /// Undoes `gather`, and multiplies by `factor`.
    fn scatter<T: Float>(self, block: &RowBlock, rows: &[f32], factor: f32, output: SharedOutput<T>) {
        self.attention.cpu.vectorized(
            #[inline(always)]
            || {
                for (row, values) in block.rows.clone().zip(rows.chunks(self.attention.width)) {
                    // SAFETY: a token lies in one segment and a query head under one key head, so the row is this task's.
                    let target = unsafe { output.part(self.offset_of(row), values.len()) };
                    for (out, value) in target.iter_mut().zip(values) {
                        *out = T::of(factor * value);
                    }
                }
            },
        );
    }

    /// Masks a block's scores, and replaces them with their softmax.
    fn softmax(self, block: &RowBlock, scores: &mut [f32]) {
        self.attention.cpu.vectorized(
            #[inline(always)]
            || {
                for (row, scores) in block.rows.clone().zip(scores.chunks_mut(self.stride())) {
                    // Masking up to a whole vector leaves the loops no slow remainder.
                    let scores = &mut scores[..block.keys.next_multiple_of(16)];
                    scores[self.visible_keys(row)..].fill(f32::NEG_INFINITY);
                    scores[..self.visible_keys(row).saturating_sub(self.attention.window)]
                        .fill(f32::NEG_INFINITY);
                    let inverse_sum = exponentiate(scores).1.recip();
                    for score in scores.iter_mut() {
                        *score *= inverse_sum;
                    }
                }
            },
        );
    }

    /// Turns the gradient of the probabilities into that of the scores, in place.
    fn softmax_backward(self, block: &RowBlock, probs: &[f32], gradient: &mut [f32]) {
        self.attention.cpu.vectorized(
            #[inline(always)]
            || {
                let keys = block.keys.next_multiple_of(16);
                for (gradient, probs) in
                    gradient.chunks_mut(self.stride()).zip(probs.chunks(self.stride())).take(block.rows.len())
                {
                    let mean = dot(&probs[..keys], &gradient[..keys]);
                    for (gradient, prob) in gradient[..keys].iter_mut().zip(probs) {
                        *gradient = prob * (*gradient - mean);
                    }
                }
            },
        );
    }
}

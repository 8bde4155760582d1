//! Attention of one query for each sequence over its slot of the KV cache. Reading the slot takes most of the time, so
//! nothing is packed, and each key is read once for all the query heads that share it.

use std::ops::Range;

use tch::Tensor;

use super::math::{dot, exponentiate};
use super::panels::prefetch;
use super::{Cpu, SharedOutput, for_kind};
use crate::error::Result;
use crate::ops::Heads;
use crate::torch::{Float, floats, floats_mut, for_each_with_scratch};

/// The values of this many tokens are added to a sum before it is stored again.
const TOKENS_AT_ONCE: usize = 4;
/// A row is prefetched this many tokens before it is read.
const TOKENS_AHEAD: usize = 4;

/// The work of one thread at a time: some key heads of one sequence.
struct Task<'cache, T> {
    heads: Heads,
    /// The task's columns in a row of keys or values.
    columns: Range<usize>,
    /// The rows of the sequence's slot that are in use.
    keys: &'cache [T],
    values: &'cache [T],
    /// The sink of each of the task's query heads, if they have any.
    sinks: Option<&'cache [f32]>,
}

impl Cpu {
    /// `positions` has the position of each sequence's new token.
    pub(in crate::ops) fn attend_to_cache(
        self,
        inputs: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        positions: &[u32],
    ) -> Result<Tensor> {
        let sinks = sinks.map(floats::<f32>).transpose()?;
        for_kind!(inputs[0].f_kind()?, self.attend_to_cache_in(inputs, heads, sinks, positions))
    }

    fn attend_to_cache_in<T: Float>(
        self,
        [query, keys, values]: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&[f32]>,
        positions: &[u32],
    ) -> Result<Tensor> {
        let mut result = query.f_empty_like()?;
        let output = SharedOutput::new(floats_mut::<T>(&mut result)?);
        let length = keys.size3()?.1 as usize;
        let [query, keys, values] = [floats::<T>(query)?, floats(keys)?, floats(values)?];
        let width = heads.width as usize;
        let row = heads.key_value as usize * width;
        let group = (heads.query / heads.key_value) as usize;

        // A thread reads whole rows, which lie next to each other, unless that would leave threads idle.
        let task_width = if positions.len() >= 4 * tch::get_num_threads() as usize { row } else { width };
        let parts = row / task_width;
        let used = |sequence: usize| length.min(positions[sequence] as usize + 1);
        let longest = (0..positions.len()).map(used).max().unwrap_or(0);
        let scratch_len =
            (2 * group + TOKENS_AT_ONCE) * task_width + group * task_width / width * (longest + 1);
        for_each_with_scratch(0..positions.len() * parts, scratch_len, |index, scratch| {
            let sequence = index / parts;
            let first = index % parts * task_width;
            let rows = sequence * length * row..(sequence * length + used(sequence)) * row;
            let task = Task {
                heads,
                columns: first..first + task_width,
                keys: &keys[rows.clone()],
                values: &values[rows],
                sinks: sinks.map(|sinks| &sinks[first / width * group..]),
            };
            let offset = (sequence * row + first) * group;
            // SAFETY: each task has its own query heads of one sequence.
            let output = unsafe { output.part(offset, task_width * group) };
            self.vectorized(
                #[inline(always)]
                || task.run(&query[offset..][..task_width * group], output, scratch),
            );
        })?;
        Ok(result)
    }
}

impl<T: Float> Task<'_, T> {
    #[inline(always)]
    fn run(&self, query: &[T], output: &mut [T], scratch: &mut [f32]) {
        let (queries, rest) = scratch.split_at_mut(query.len());
        let (sums, rest) = rest.split_at_mut(query.len());
        let (rows, scores) = rest.split_at_mut(TOKENS_AT_ONCE * self.columns.len());
        // Each query head has a score for each token, and then one for its sink.
        let scores = &mut scores[..query.len() / self.heads.width as usize * (self.tokens() + 1)];

        for (scaled, value) in queries.iter_mut().zip(query) {
            *scaled = self.heads.scale as f32 * value.get();
        }
        self.score(queries, &mut rows[..self.columns.len()], scores);
        self.softmax(scores);
        self.sum_values(scores, rows, sums);
        for (output, &sum) in output.iter_mut().zip(&*sums) {
            *output = T::of(sum);
        }
    }

    #[inline(always)]
    fn score(&self, queries: &[f32], row: &mut [f32], scores: &mut [f32]) {
        let width = self.heads.width as usize;
        let tokens = self.tokens();
        let group = self.group();
        for token in 0..tokens {
            self.read(self.keys, token, row);
            let mut head = 0;
            for key in row.chunks_exact(width) {
                for _ in 0..group {
                    scores[head * (tokens + 1) + token] = dot(&queries[head * width..][..width], key);
                    head += 1;
                }
            }
        }
    }

    #[inline(always)]
    fn softmax(&self, scores: &mut [f32]) {
        let tokens = self.tokens();
        for (head, scores) in scores.chunks_exact_mut(tokens + 1).enumerate() {
            if let Some(cap) = self.heads.soft_cap {
                for score in &mut scores[..tokens] {
                    *score = cap as f32 * (*score / cap as f32).tanh();
                }
            }
            scores[tokens] = self.sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
            let inverse_sum = exponentiate(scores).1.recip();
            for score in scores {
                *score *= inverse_sum;
            }
        }
    }

    #[inline(always)]
    fn sum_values(&self, probs: &[f32], rows: &mut [f32], sums: &mut [f32]) {
        let width = self.heads.width as usize;
        let columns = self.columns.len();
        let tokens = self.tokens();
        let group = self.group();
        sums.fill(0.0);
        for first in (0..tokens).step_by(TOKENS_AT_ONCE) {
            // Past the last token, that token is read again, and gets no weight.
            for (index, row) in rows.chunks_exact_mut(columns).enumerate() {
                self.read(self.values, (first + index).min(tokens - 1), row);
            }
            let mut head = 0;
            for start in (0..columns).step_by(width) {
                let values: [_; TOKENS_AT_ONCE] =
                    std::array::from_fn(|index| &rows[index * columns + start..][..width]);
                for _ in 0..group {
                    let probs = &probs[head * (tokens + 1)..][first..tokens];
                    let probs: [_; TOKENS_AT_ONCE] =
                        std::array::from_fn(|index| probs.get(index).copied().unwrap_or(0.0));
                    for (column, sum) in sums[head * width..][..width].iter_mut().enumerate() {
                        for index in 0..TOKENS_AT_ONCE {
                            *sum = probs[index].mul_add(values[index][column], *sum);
                        }
                    }
                    head += 1;
                }
            }
        }
    }

    /// Copies the task's part of a token's row as fp32.
    #[inline(always)]
    fn read(&self, rows: &[T], token: usize, to: &mut [f32]) {
        let row = self.row_len();
        if let Some(ahead) = rows.get((token + TOKENS_AHEAD) * row..(token + TOKENS_AHEAD + 1) * row) {
            prefetch(&ahead[self.columns.clone()]);
        }
        for (to, value) in to.iter_mut().zip(&rows[token * row..][self.columns.clone()]) {
            *to = value.get();
        }
    }

    #[inline(always)]
    fn row_len(&self) -> usize {
        (self.heads.key_value * self.heads.width) as usize
    }

    #[inline(always)]
    fn tokens(&self) -> usize {
        self.keys.len() / self.row_len()
    }

    /// Returns the number of query heads that share a key head.
    #[inline(always)]
    fn group(&self) -> usize {
        (self.heads.query / self.heads.key_value) as usize
    }
}

//! Attention in fp32. A task is one segment under one key head: it packs that head's keys once, and takes the
//! queries that share them a few at a time. Scores stay in cache, and those in the future are never computed.

use std::cmp::Reverse;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::math::{dot, exponentiate};
use super::panels::{Left, Size};
use super::{Cpu, Shared, for_kind};
use crate::data::{Pack, Segment};
use crate::error::Result;
use crate::ops::Heads;
use crate::torch::{Float, floats, floats_mut, for_each, for_each_with_scratch};

/// A row is one query head of one token.
const ROWS_IN_A_BLOCK: usize = 48;

pub(in crate::ops) struct Attention {
    cpu: Cpu,
    /// The costliest first, so that threads end together.
    segments: Vec<Segment>,
    keys: Vec<u32>,
    key_heads: usize,
    /// Query heads for each key head.
    group: usize,
    width: usize,
    scale: f32,
    window: usize,
}

/// Consecutive rows of a task, counted from its first, and the keys that the last of them sees.
struct Block {
    rows: Range<usize>,
    keys: usize,
}

#[derive(Clone, Copy)]
struct Task<'pack> {
    attention: &'pack Attention,
    segment: &'pack Segment,
    head: usize,
}

impl Attention {
    pub fn new(cpu: Cpu, heads: Heads, pack: &Pack) -> Self {
        let mut segments = pack.segments.clone();
        segments.sort_by_key(|segment| {
            Reverse(segment.tokens.len() * (2 * segment.keys.len() - segment.tokens.len()))
        });
        let (key_heads, group, width) =
            (heads.key_value as usize, (heads.query / heads.key_value) as usize, heads.width as usize);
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

    /// The gradients of query, key and value.
    pub fn backward(&self, inputs: &[Tensor; 3], grad_output: &Tensor) -> Result<Vec<Tensor>> {
        for_kind!(inputs[0].f_kind()?, self.backward_in(inputs, grad_output))
    }

    fn forward_in<T: Float>(&self, [query, key, value]: &[Tensor; 3]) -> Result<Tensor> {
        let (mut result, cpu, width) = (query.f_empty_like()?, self.cpu, self.width);
        let (query, key, value) = (floats::<T>(query)?, floats::<T>(key)?, floats::<T>(value)?);
        let (output, [key_scratch, of_rows, grad_scores]) =
            (Shared::new(floats_mut::<T>(&mut result)?), self.rooms());
        let rooms = [key_scratch, key_scratch, of_rows, grad_scores];
        for_each_with_scratch(self.tasks(), rooms.iter().sum(), |task, scratch| {
            let ([keys, values, rows, weights], count, stride) =
                (divide(scratch, rooms), task.segment.keys.len(), task.stride());
            let keys = cpu.pack_columns(keys, width, count, |index| task.key(key, index));
            let values = cpu.pack_rows(values, count, width, |index| task.key(value, index));
            for block in task.blocks() {
                task.gather(&block, query, self.scale, rows);
                cpu.multiply(task.grad_scores(&block), Left::rows(rows, width), keys, weights, stride, false);
                task.softmax(&block, weights);
                cpu.multiply(task.of_rows(&block), Left::rows(weights, stride), values, rows, width, false);
                task.scatter(&block, rows, 1.0, output);
            }
        })?;
        Ok(result)
    }

    fn backward_in<T: Float>(&self, inputs: &[Tensor; 3], grad_output: &Tensor) -> Result<Vec<Tensor>> {
        let (mut result, cpu, width) = (inputs[0].f_empty_like()?, self.cpu, self.width);
        let [query, key, value, grad_output] =
            [floats::<T>(&inputs[0])?, floats(&inputs[1])?, floats(&inputs[2])?, floats(grad_output)?];
        // The gradients of keys and of values, for each head, in the order in which the segments see them.
        let mut gathered = Tensor::f_empty(
            [(2 * self.key_heads * self.keys.len() * width) as i64],
            (Kind::Float, Device::Cpu),
        )?;
        let (grad_query, of_gathered) =
            (Shared::new(floats_mut::<T>(&mut result)?), Shared::new(floats_mut::<f32>(&mut gathered)?));
        let [key_scratch, of_rows, grad_scores] = self.rooms();
        let rooms =
            [key_scratch, key_scratch, key_scratch, of_rows, of_rows, of_rows, grad_scores, grad_scores];
        for_each_with_scratch(self.tasks(), rooms.iter().sum(), |task, scratch| {
            let [key_columns, value_columns, key_rows, queries, of_rows, room, weights, grad_scores] =
                divide(scratch, rooms);
            let (count, stride) = (task.segment.keys.len(), task.stride());
            let key_columns = cpu.pack_columns(key_columns, width, count, |index| task.key(key, index));
            let value_columns = cpu.pack_columns(value_columns, width, count, |index| task.key(value, index));
            let key_rows = cpu.pack_rows(key_rows, count, width, |index| task.key(key, index));
            let [grad_key, grad_value] = [0, 1].map(|which| {
                let first = ((which * self.key_heads + task.head) * self.keys.len()
                    + task.segment.keys.start)
                    * width;
                // SAFETY: each segment has a range of `keys` to itself, and each head a part of the buffer.
                unsafe { of_gathered.part(first, count * width) }
            });
            grad_key.fill(0.0);
            grad_value.fill(0.0);
            for block in task.blocks() {
                task.gather(&block, query, self.scale, queries);
                task.gather(&block, grad_output, 1.0, of_rows);
                cpu.multiply(
                    task.grad_scores(&block),
                    Left::rows(queries, width),
                    key_columns,
                    weights,
                    stride,
                    false,
                );
                task.softmax(&block, weights);
                cpu.multiply(
                    task.grad_scores(&block),
                    Left::rows(of_rows, width),
                    value_columns,
                    grad_scores,
                    stride,
                    false,
                );
                task.softmax_backward(&block, weights, grad_scores);
                let size = Size { rows: block.keys, columns: width, depth: block.rows.len() };
                for (left, right, sum) in
                    [(&*weights, &*of_rows, &mut *grad_value), (grad_scores, queries, grad_key)]
                {
                    let right = cpu.pack_rows(room, size.depth, width, |row| &right[row * width..]);
                    cpu.multiply(size, Left::transposed(left, stride), right, sum, width, true);
                }
                cpu.multiply(
                    task.of_rows(&block),
                    Left::rows(grad_scores, stride),
                    key_rows,
                    of_rows,
                    width,
                    false,
                );
                task.scatter(&block, of_rows, self.scale, grad_query);
            }
        })?;
        let [grad_key, grad_value] = self.ungather(floats(&gathered)?, &inputs[1])?;
        Ok(vec![result, grad_key.f_to_kind(T::KIND)?, grad_value.f_to_kind(T::KIND)?])
    }

    /// Sums what each token's key and value have had from all segments that see them.
    fn ungather(&self, gathered: &[f32], like: &Tensor) -> Result<[Tensor; 2]> {
        let zeros = || Tensor::f_zeros(like.size(), (Kind::Float, Device::Cpu));
        let (mut sums, width) = ([zeros()?, zeros()?], self.width);
        let [grad_key, grad_value] = sums.each_mut().map(floats_mut::<f32>);
        let halves = [grad_key?, grad_value?].into_iter().zip(gathered.chunks(gathered.len() / 2));
        for_each(halves, |(sum, gathered)| {
            for (head, gathered) in gathered.chunks(self.keys.len() * width).enumerate() {
                for (&token, part) in self.keys.iter().zip(gathered.chunks(width)) {
                    let sum = &mut sum[(token as usize * self.key_heads + head) * width..][..width];
                    sum.iter_mut().zip(part).for_each(|(sum, part)| *sum += part);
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

    /// The scratch for a task's packed keys, for a block's rows, and for its scores.
    fn rooms(&self) -> [usize; 3] {
        let keys = self.cpu.padded(self.segments.iter().map(|segment| segment.keys.len()).max().unwrap_or(0));
        let width = self.cpu.padded(self.width);
        [keys * width, ROWS_IN_A_BLOCK * width, ROWS_IN_A_BLOCK * (keys + 32)]
    }
}

fn divide<const N: usize>(mut scratch: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| scratch.split_off_mut(..len).unwrap_or_default())
}

impl Task<'_> {
    fn blocks(self) -> impl Iterator<Item = Block> {
        let rows = self.segment.tokens.len() * self.attention.group;
        let rows =
            (0..rows).step_by(ROWS_IN_A_BLOCK).map(move |first| first..rows.min(first + ROWS_IN_A_BLOCK));
        rows.map(move |rows| Block { keys: self.seen_by(rows.end - 1), rows })
    }

    #[inline(always)]
    fn seen_by(self, row: usize) -> usize {
        self.segment.keys.len() - self.segment.tokens.len() + row / self.attention.group + 1
    }

    /// Between rows of scores. An odd number of cache lines keeps a column's elements in different sets.
    fn stride(self) -> usize {
        self.attention.cpu.padded(self.segment.keys.len()) | 16
    }

    /// Whole tiles, since a partial one costs more.
    fn grad_scores(self, block: &Block) -> Size {
        Size {
            rows: block.rows.len(),
            columns: self.attention.cpu.padded(block.keys),
            depth: self.attention.width,
        }
    }

    fn of_rows(self, block: &Block) -> Size {
        Size { rows: block.rows.len(), columns: self.attention.width, depth: block.keys }
    }

    #[inline(always)]
    fn key<T>(self, keys: &[T], index: usize) -> &[T] {
        let Attention { key_heads, width, .. } = *self.attention;
        &keys[(self.attention.keys[self.segment.keys.start + index] as usize * key_heads + self.head)
            * width..]
    }

    /// Where a row is in the queries.
    #[inline(always)]
    fn place(self, row: usize) -> usize {
        let Attention { key_heads, group, width, .. } = *self.attention;
        (((self.segment.tokens.start + row / group) * key_heads + self.head) * group + row % group) * width
    }

    fn gather<T: Float>(self, block: &Block, queries: &[T], factor: f32, rows: &mut [f32]) {
        self.attention.cpu.vectorized(
            #[inline(always)]
            || {
                for (row, values) in block.rows.clone().zip(rows.chunks_mut(self.attention.width)) {
                    for (value, query) in values.iter_mut().zip(&queries[self.place(row)..]) {
                        *value = factor * query.get();
                    }
                }
            },
        );
    }

    fn scatter<T: Float>(self, block: &Block, rows: &[f32], factor: f32, output: Shared<T>) {
        self.attention.cpu.vectorized(
            #[inline(always)]
            || {
                for (row, values) in block.rows.clone().zip(rows.chunks(self.attention.width)) {
                    // SAFETY: a token lies in one segment and a query head under one key head, so the row is this task's.
                    let place = unsafe { output.part(self.place(row), values.len()) };
                    for (out, value) in place.iter_mut().zip(values) {
                        *out = T::of(factor * value);
                    }
                }
            },
        );
    }

    fn softmax(self, block: &Block, scores: &mut [f32]) {
        self.attention.cpu.vectorized(
            #[inline(always)]
            || {
                for (row, scores) in block.rows.clone().zip(scores.chunks_mut(self.stride())) {
                    // Masking up to a whole vector leaves the loops no slow remainder.
                    let scores = &mut scores[..block.keys.next_multiple_of(16)];
                    scores[self.seen_by(row)..].fill(f32::NEG_INFINITY);
                    scores[..self.seen_by(row).saturating_sub(self.attention.window)].fill(f32::NEG_INFINITY);
                    let share = exponentiate(scores).1.recip();
                    scores.iter_mut().for_each(
                        #[inline(always)]
                        |score| *score *= share,
                    );
                }
            },
        );
    }

    /// From the gradient of the weights to that of the scores, in place.
    fn softmax_backward(self, block: &Block, weights: &[f32], gradient: &mut [f32]) {
        self.attention.cpu.vectorized(
            #[inline(always)]
            || {
                let keys = block.keys.next_multiple_of(16);
                for (gradient, weights) in gradient
                    .chunks_mut(self.stride())
                    .zip(weights.chunks(self.stride()))
                    .take(block.rows.len())
                {
                    let mean = dot(&weights[..keys], &gradient[..keys]);
                    for (gradient, weight) in gradient[..keys].iter_mut().zip(weights) {
                        *gradient = weight * (*gradient - mean);
                    }
                }
            },
        );
    }
}

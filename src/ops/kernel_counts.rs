//! Counts the kernels that each operation launches on a GPU, and the bytes that they move, for the planner.
//!
//! A stage adds its operations up in a [`KernelCounter`], in the order of its forward pass. The numbers here are read from
//! the simulator's trace, and `scripts/check_kernel_counts.py` holds them to it. An operation without a fused kernel is
//! dozens of libtorch's, each with a temporary, and this is where its real cost shows.

use std::ops::{Add, Mul};

use serde::Serialize;

use super::CudaKernels;
use super::attention::portable::QUERIES_IN_A_BLOCK;
use super::attention::{flash, spans};
use super::delta_net::portable::TOKENS_IN_A_CHUNK;
use super::lm_head::limits::logits_in_a_chunk;
use super::moe::row_groups::can_group;
use super::{Compute, ConvShape, DeltaHeads, FastPath, Heads, LogitBytes};
use crate::pack::PackSize;

/// The fields are fractions, since a plan works with means.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct KernelCount {
    /// The number of all kernels and uploads.
    pub launches: f64,
    /// The bytes that kernels other than matmuls and FlashAttention read and write.
    pub bytes: f64,
}

/// The kernels of one stage over one pack.
#[derive(Clone, Copy)]
pub(crate) struct KernelCounter {
    compute: Compute,
    size: PackSize,
    /// The number of rows that the operations run on.
    rows: f64,
    weights: WeightUse,
    is_decoding: bool,
    /// The linear layers so far, and the launches that joining their LoRA updates would save forward and backward.
    linear_layers: usize,
    saved_by_joining: [f64; 2],
    pub forward: KernelCount,
    pub backward: KernelCount,
}

/// How a stage's own weights are stored, trained and adapted.
#[derive(Clone, Copy, Default)]
pub(crate) struct WeightUse {
    pub are_trained: bool,
    pub are_quantized: bool,
    /// The rank of the stage's LoRA updates, if they have no dropout.
    pub rank_without_dropout: Option<i64>,
}

/// The launches of an operation, and its bytes for each row.
type PerRow = (f64, f64);
const NOTHING: PerRow = (0.0, 0.0);

impl KernelCounter {
    pub fn new(compute: Compute, size: PackSize, rows: f64, weights: WeightUse, is_decoding: bool) -> Self {
        let nothing = KernelCount::default();
        Self {
            compute,
            size,
            rows,
            weights,
            is_decoding,
            linear_layers: 0,
            saved_by_joining: [0.0; 2],
            forward: nothing,
            backward: nothing,
        }
    }

    fn add(&mut self, forward: PerRow, backward: PerRow) {
        let count = |(launches, bytes)| KernelCount { launches, bytes: bytes * self.rows };
        (self.forward, self.backward) = (self.forward + count(forward), self.backward + count(backward));
    }

    /// Returns the bytes of one row of activations with so many elements.
    fn row(&self, elements: i64) -> f64 {
        (elements as usize * self.compute.kind.elt_size_in_bytes()) as f64
    }

    /// Returns `launches` if the stage's weights get gradients, and otherwise 0.
    fn if_trained(&self, launches: f64) -> f64 {
        if self.weights.are_trained { launches } else { 0.0 }
    }

    /// Counts `calls` matmuls with weights. Their bytes grow with the weights, and are counted from those.
    fn matmuls(&mut self, calls: f64) {
        let dequantizing = match (self.weights.are_quantized, self.compute.takes(FastPath::Dequantization)) {
            (false, _) => 0.0,
            (true, true) => 1.0,
            (true, false) => 6.0,
        };
        let gradient = self.if_trained(if self.compute.adds_gradients_in_place() { 1.0 } else { 2.0 });
        self.add((calls * (1.0 + dequantizing), 0.0), (calls * (1.0 + dequantizing + gradient), 0.0));
    }

    /// Counts `layers` linear layers on one input, which are one matmul if they can be joined.
    pub fn linear(&mut self, layers: usize, inputs: i64) {
        self.linear_layers += layers;
        if self.compute.uses_fp8 && !self.is_decoding {
            self.fp8_casts(inputs);
        }
        if self.compute.takes(FastPath::Matmuls) {
            if self.weights.rank_without_dropout.is_some_and(|rank| CudaKernels::joins_lora(layers, rank)) {
                self.saved_by_joining[0] += 2.0 * layers as f64 - 3.0;
                self.saved_by_joining[1] += 4.0 * layers as f64 - 5.0;
            }
            return self.matmuls(1.0);
        }
        self.matmuls(layers as f64);
        let additions = layers as f64 - 1.0;
        self.add(NOTHING, (additions, 3.0 * additions * self.row(inputs)));
    }

    /// Counts the casts of a linear layer's operands, without the bytes of its weight. Its output is taken to be as wide as its
    /// input. In a dense layer, three of four inputs and half of the gradients are cast by the kernels that compute them.
    fn fp8_casts(&mut self, inputs: i64) {
        let elements = inputs as f64;
        if self.compute.fuses_fp8_casts() {
            self.add((1.25, 3.0 * elements), (2.5, 4.5 * elements));
        } else {
            self.add((16.0, 31.0 * elements), (17.0, 47.0 * elements));
        }
    }

    /// Counts the stage's LoRA updates, after all its linear layers. They are taken to be joined only if every layer has one.
    pub fn lora_updates(&mut self, updates: usize) {
        let scalings = if self.compute.takes(FastPath::Matmuls) { 0.0 } else { 1.0 };
        let [forward, backward] =
            if updates >= self.linear_layers { self.saved_by_joining } else { [0.0; 2] };
        let updates = updates as f64;
        self.add(((2.0 + scalings) * updates - forward, 0.0), ((4.0 + scalings) * updates - backward, 0.0));
    }

    /// Counts the lookup of an embedding, with the one upload of a pass and the RoPE angles that the first stage prepares.
    pub fn embedding(&mut self, hidden: i64) {
        let hidden = hidden as f64;
        self.add((13.0, 10.0 * hidden), (self.if_trained(4.0), self.if_trained(28.0 * hidden)));
    }

    /// Counts one addition to the residual stream, with the norm that follows it.
    pub fn residual_and_norm(&mut self, hidden: i64) {
        let (stream, row) = (4.0 * hidden as f64, self.row(hidden));
        if self.compute.takes(FastPath::Norm) {
            self.add((1.0, 1.5 * (stream + row)), (1.0 + self.if_trained(2.0), 3.0 * stream + 2.0 * row));
        } else {
            self.add((3.5, 4.0 * stream + 1.5 * row), (5.5 + self.if_trained(1.0), 9.5 * stream + 1.5 * row));
        }
    }

    /// Counts an addition to the residual stream that no norm follows.
    pub fn residual(&mut self, hidden: i64) {
        let (stream, row) = (4.0 * hidden as f64, self.row(hidden));
        self.add((1.0, 2.0 * stream + row), (1.0, stream + row));
    }

    /// Counts an RMSNorm of activations.
    pub fn norm(&mut self, width: i64) {
        let row = self.row(width);
        if self.compute.takes(FastPath::Norm) {
            self.add((1.0, 2.0 * row), (1.0 + self.if_trained(2.0), 3.3 * row));
        } else {
            self.add((4.0, 20.0 * width as f64), (6.0, 32.0 * width as f64));
        }
    }

    /// Counts the copies that give `parts` of a matrix rows of their own, and the one that joins their gradients.
    pub fn split(&mut self, parts: usize, width: i64) {
        self.add((parts as f64, 2.0 * self.row(width)), (1.0, 2.0 * self.row(width)));
    }

    /// Counts the joining of the gradients of views that `separate_as_views` has made.
    pub fn views(&mut self, width: i64) {
        self.add(NOTHING, (1.0, 2.0 * self.row(width)));
    }

    /// Counts SwiGLU or GeGLU. The backward pass computes the product again.
    pub fn gate(&mut self, width: i64) {
        let row = self.row(width);
        if self.compute.takes(FastPath::Gate) {
            self.add((1.0, 3.0 * row), (2.0, 8.0 * row));
        } else {
            self.add((2.0, 5.0 * row), (6.0, 16.0 * row));
        }
    }

    /// Counts a product of two activations, whose backward autograd derives.
    pub fn product(&mut self, width: i64) {
        self.add((1.0, 3.0 * self.row(width)), (7.0, 15.0 * self.row(width)));
    }

    /// Counts a product with a sigmoid, whose backward autograd derives.
    pub fn sigmoid_gate(&mut self, width: i64) {
        self.add((2.0, 5.0 * self.row(width)), (9.0, 20.0 * self.row(width)));
    }

    /// Counts gpt-oss's clamped activation, with the biases before it.
    pub fn clamped_gate(&mut self, width: i64) {
        let row = self.row(width);
        if self.compute.takes(FastPath::Routing) {
            return self
                .add((1.0, 3.0 * row), (1.0 + self.if_trained(1.0), (5.0 + self.if_trained(2.0)) * row));
        }
        self.expert_biases(2 * width);
        self.add((7.0, 16.0 * self.row(width)), (27.0, 57.0 * self.row(width)));
    }

    /// Counts RoPE, with the norms of the heads if there are any.
    pub fn rotary(&mut self, heads: Heads, has_norms: bool) {
        let [queries, keys] = [heads.query, heads.key_value].map(|count| count * heads.head_dim);
        let (of_queries, of_keys, angles) = (self.row(queries), self.row(keys), 4.0 * heads.head_dim as f64);
        if self.compute.takes(FastPath::Rotary) {
            let both = (3.0, 2.0 * of_queries + 4.5 * of_keys + angles);
            self.add(both, both);
            if has_norms {
                self.add(NOTHING, (self.if_trained(4.0), of_queries + of_keys));
            }
            return;
        }
        let rotating = 5.0 * (of_queries + of_keys) + 5.0 * angles;
        self.add((10.0, rotating + 5.0 * of_keys), (18.0, rotating + 30.0 * of_keys));
        if has_norms {
            self.norm(queries);
            self.norm(keys);
        }
    }

    pub fn attention(&mut self, heads: Heads) {
        let queries = self.row(heads.query * heads.head_dim);
        if self.is_decoding && self.compute.takes_paged_attention(heads) {
            return self.add((2.0, 0.0), NOTHING);
        }
        if !self.is_decoding && spans::takes_trie_attention(self.compute, heads) {
            return self.add((1.0, 0.0), (2.0, 0.0));
        }
        if self.is_decoding || !flash::is_supported(self.compute, heads) {
            return self.portable_attention(heads);
        }
        self.add((1.0, 0.0), (1.0, 0.0));
        if heads.sinks.is_some() {
            self.add((6.0, 2.0 * queries), (self.if_trained(8.0), self.if_trained(10.0 * queries)));
        }
    }

    /// Counts attention in blocks of queries, whose scores pass through memory several times.
    pub fn portable_attention(&mut self, heads: Heads) {
        let PackSize { tokens, attended, segments, .. } = self.size;
        let block = QUERIES_IN_A_BLOCK as f64;
        let blocks = if self.is_decoding { 1.0 } else { tokens / block + segments / 2.0 };
        let keys_seen = (attended / tokens.max(1.0) + block / 2.0)
            .min(heads.window.map_or(f64::MAX, |window| window as f64 + block));
        let scores = keys_seen * heads.query as f64;
        let element = self.row(1);

        // The backward pass computes the softmax again.
        let mut softmax = (3.0 * blocks, (2.0 * scores + 1.5 * block * heads.query as f64) * element);
        if heads.soft_cap.is_some() {
            softmax = (softmax.0 + 5.0 * blocks, softmax.1 + 40.0 * scores);
            self.add(NOTHING, (4.0 * blocks, 32.0 * scores));
        }
        if heads.sinks.is_some() {
            softmax = (softmax.0 + 4.0 * blocks, softmax.1 + 24.0 * scores);
        }
        if heads.window.is_some_and(|window| (window as f64) < self.size.longest) {
            softmax = (softmax.0 + 3.0 * blocks, softmax.1 + 2.0 * element * scores);
        }
        self.add(softmax, softmax);

        let [queries, keys] = [heads.query, heads.key_value].map(|count| self.row(count * heads.head_dim));
        // Each block adds to the fp32 gradients of all keys and values that it sees.
        let sums = 20.0 * (heads.key_value * heads.head_dim) as f64 * keys_seen / block;
        self.add(
            (6.0 + blocks, 4.0 * queries + 5.0 * keys),
            (13.0 + 7.0 * blocks, 6.0 * queries + 32.0 * keys + 3.0 * element * scores + sums),
        );
    }

    /// Counts the router's choice of `top_k` of `experts`, and the moves of rows to their experts and back.
    pub fn routing(&mut self, experts: i64, top_k: i64, hidden: i64) {
        let (row, routed) = (self.row(hidden), self.row(top_k * hidden));
        let logits = 16.0 * experts as f64;
        if self.compute.takes(FastPath::Routing) {
            self.add((7.0, 2.0 * (row + routed) + 1.5 * logits), (6.0, 6.0 * row + 3.0 * routed + logits));
        } else {
            self.add((16.0, 13.0 * routed + 2.0 * logits), (36.0, 42.0 * routed + 4.0 * logits));
        }
    }

    /// Counts the choice of a router that picks groups of experts first, which has no kernel.
    pub fn grouped_choice(&mut self, experts: i64) {
        self.add((16.0, 60.0 * experts as f64), (24.0, 80.0 * experts as f64));
    }

    /// Counts the matmul of each of `experts` with its rows, for weights of this `shape`.
    pub fn expert_linear(&mut self, experts: i64, top_k: i64, shape: [i64; 2]) {
        if can_group(self.compute, experts as usize, &shape) {
            self.matmuls(1.0);
            // libtorch's grouped matmul first launches a kernel that prepares its groups. Its gradient passes through a temporary.
            if self.compute.takes(FastPath::GroupedMatmul) {
                self.add((1.0, 0.0), (1.0, 0.0));
            }
            if !self.compute.takes(FastPath::ExpertMatmuls) {
                self.add(NOTHING, (self.if_trained(2.0), 0.0));
                self.backward.bytes +=
                    self.if_trained((8.0 + self.row(1)) * (experts * shape[0] * shape[1]) as f64);
            }
        } else {
            let share_without_rows = (1.0 - top_k as f64 / experts as f64).powf(self.rows);
            self.matmuls(experts as f64 * (1.0 - share_without_rows));
        }
    }

    /// Counts the addition of each expert's bias to `width` elements of each token's routed rows.
    pub fn expert_biases(&mut self, width: i64) {
        if self.compute.takes(FastPath::Routing) {
            return self
                .add((1.0, 2.0 * self.row(width)), (self.if_trained(1.0), self.if_trained(self.row(width))));
        }
        self.add((5.0, 4.0 * self.row(width)), (self.if_trained(2.0), self.if_trained(10.0 * width as f64)));
    }

    /// Counts a causal convolution. Without the kernels, it gathers and adds a copy of its input for each tap.
    pub fn short_conv(&mut self, shape: ConvShape) {
        let ConvShape { channels, taps, .. } = shape;
        if shape.takes_kernels(self.compute) {
            let state = if self.is_decoding { (8 * shape.history() * channels) as f64 } else { 0.0 };
            let row = self.row(channels);
            return self.add((1.0, 2.0 * row + state), (2.0 + self.if_trained(2.0), 5.5 * row));
        }
        let (channels, earlier_taps) = (channels as f64, taps as f64 - 1.0);
        let forward = (9.0 + 2.0 * earlier_taps, (34.0 + 20.0 * earlier_taps) * channels);
        self.add(forward, forward);
        self.add(NOTHING, (15.0 + 8.0 * earlier_taps, (58.0 + 60.0 * earlier_taps) * channels));
    }

    /// Counts the gated delta rule with its gates. Its chunks run level by level, and the backward pass repeats the forward.
    pub fn delta_rule(&mut self, heads: DeltaHeads) {
        let [_, keys, values] = heads.widths().map(|width| width as f64);
        if self.is_decoding {
            let (launches, passes) =
                if self.compute.takes(FastPath::Recurrence) { (2.0, 8.0) } else { (45.0, 24.0) };
            return self.add((launches, passes * heads.state_len() as f64), NOTHING);
        }
        let PackSize { tokens, segments, longest, .. } = self.size;
        let chunk = longest.clamp(1.0, TOKENS_IN_A_CHUNK as f64);
        // The last chunk of each segment is half padding, and a sequence passes through about two segments.
        let padding = 1.0 + segments * chunk / 2.0 / tokens.max(1.0);
        let levels = longest / chunk + 1.0;
        if heads.takes_chunk_kernels(self.compute) {
            let [keys, values] = [keys, values].map(|width| 2.0 * width);
            let states = 2.0 * padding * heads.state_len() as f64 / chunk;
            let squares = (2 * heads.value as usize * TOKENS_IN_A_CHUNK) as f64;
            // The states take a launch for each depth of the trie, of which a pair has two.
            let depths = segments.clamp(1.0, 2.0);
            return self.add(
                (3.0 + depths, 5.0 * keys + 4.0 * values + 2.0 * (states + squares)),
                (
                    4.0 + 2.0 * depths + self.if_trained(4.0),
                    11.0 * keys + 15.0 * values + 6.0 * (states + squares),
                ),
            );
        }
        let channels = 2.0 * keys + values;
        let repeated_keys = (heads.value * heads.key_head_dim) as f64;
        let scores = heads.value as f64 * chunk;
        let states = heads.state_len() as f64 / chunk;

        let forward = 10.0 * channels
            + 68.0 * keys
            + 56.0 * values
            + 32.0 * repeated_keys
            + 114.0 * scores
            + 12.0 * states;
        let backward = 16.0 * channels
            + 196.0 * keys
            + 74.0 * values
            + 96.0 * repeated_keys
            + 237.0 * scores
            + 56.0 * states;
        let forward = (80.0 + 7.0 * levels, padding * forward);
        self.add(forward, forward);
        self.add(NOTHING, (140.0 + 19.0 * levels, padding * backward));
    }

    /// Counts DeltaNet's norm of each head, with its gate.
    pub fn gated_norm(&mut self, width: i64) {
        if self.compute.takes(FastPath::Recurrence) {
            return self
                .add((1.0, 3.0 * self.row(width)), (1.0 + self.if_trained(2.0), 5.3 * self.row(width)));
        }
        self.norm(width);
        self.gate(width);
    }

    /// Counts the LM head, which works through the vocabulary in chunks, and the loss after it.
    pub fn lm_head(&mut self, hidden: i64, vocabulary: i64, has_soft_cap: bool) {
        let (vocabulary, caps_apart) =
            (vocabulary as f64, has_soft_cap && !self.compute.takes(FastPath::Head));
        let chunks =
            (self.rows.max(hidden as f64) * vocabulary / logits_in_a_chunk(self.compute) as f64).ceil();
        self.matmuls(chunks);
        let recomputed = if caps_apart { 1.0 } else { LogitBytes::recomputed_share(self.rows * vocabulary) };
        self.add((17.0, 0.0), (40.0 + recomputed * chunks, 10.0 * hidden as f64));
        if self.compute.takes(FastPath::Head) {
            self.add((chunks, 4.0 * vocabulary), (chunks, (4.0 + self.row(1)) * vocabulary));
        } else {
            let exponentials = 16.0 * recomputed * vocabulary;
            self.add((10.0 * chunks, 28.0 * vocabulary), (10.0 * chunks, 22.0 * vocabulary + exponentials));
        }
        if caps_apart {
            self.add((3.0 * chunks, 24.0 * vocabulary), (7.0 * chunks, 56.0 * vocabulary));
        }
    }
}

impl Add for KernelCount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { launches: self.launches + other.launches, bytes: self.bytes + other.bytes }
    }
}

impl Mul<f64> for KernelCount {
    type Output = Self;

    fn mul(self, times: f64) -> Self {
        Self { launches: self.launches * times, bytes: self.bytes * times }
    }
}

//! The time that a stage's kernels take: its FLOPs at the matmul rate, its bytes at the memory's, and its launches.

use tch::Kind;

use super::{Cost, Seconds, Speeds};
use crate::engine::shards::layout::UnitLayout;
use crate::engine::{ModelOutline, Scenario};
use crate::model::StageMatmuls;
use crate::ops::{
    Compute, FastPath, KernelCount, KernelCounter, LogitBytes, takes_cudnn, takes_trie_attention,
};
use crate::pack::PackSize;

/// Between matmuls, a CPU's forward moves this many elements for each that a matmul gives, and a backward twice as many.
const TRAFFIC_ON_CPU: f64 = 3.0;
/// The bytes that dequantising one NF4 weight moves.
const FUSED_NF4_BYTES: f64 = 2.6;
const UNFUSED_NF4_BYTES: f64 = 24.0;
/// On a CPU the table lookups are slower than the memory, and take as long as this many bytes would.
const NF4_BYTES_ON_CPU: f64 = 45.0;
/// A weight's fp32 gradient is read and written.
const GRADIENT_BYTES: f64 = 8.0;
/// The chunked form of the delta rule and its recomputation take this many times its plain FLOPs.
const RECURRENCE_OVERHEAD: f64 = 2.5;
/// This is the lowest of the published speedups of cuDNN over FlashAttention 2 on Hopper.
const SPEEDUP_OF_CUDNN: f64 = 1.7;
/// zrl's attention kernels have small tiles and two more matmuls, and are assumed to take this many times FlashAttention's time.
const SLOWDOWN_OF_TRIE_ATTENTION: f64 = 2.0;
/// Tensor cores are twice as fast in FP8. With scales by row, a matmul is assumed to keep this much of that.
const SPEEDUP_OF_FP8: f64 = 1.7;
/// The bytes that casting one weight to FP8 moves. The backward pass first reads the weight for its columns' scales.
const FUSED_FP8_BYTES: [f64; 2] = [3.0, 5.0];
const UNFUSED_FP8_BYTES: [f64; 2] = [31.0, 35.0];
/// A GPU needs this long from the end of one kernel until the next is running at its full rate.
const SECONDS_BETWEEN_KERNELS: f64 = 2e-6;
/// A CPU rank's overhead in one stage's forward, beside its arithmetic.
const STAGE_SECONDS_ON_CPU: f64 = 250e-6;

/// Times the stages of one model.
#[derive(Clone, Copy)]
pub(super) struct KernelTimer<'model> {
    model: &'model ModelOutline,
    compute: Compute,
    pub speeds: Speeds,
    /// The bytes that adding to one weight's gradient moves.
    gradient_bytes: f64,
}

/// The way in which a stage runs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Forward,
    Backward,
    /// A forward pass over one new token of each sequence.
    Decoding,
}

impl<'model> KernelTimer<'model> {
    pub fn new(model: &'model ModelOutline, scenario: Scenario, speeds: Speeds) -> Self {
        let adds_in_bf16 =
            |unit: &UnitLayout| unit.gradient_kind() != Kind::Float && !scenario.needs_gradient_buffer(unit);
        let gradient_bytes =
            if model.units.iter().any(adds_in_bf16) { GRADIENT_BYTES / 2.0 } else { GRADIENT_BYTES };
        Self { model, compute: scenario.compute, speeds, gradient_bytes }
    }

    pub fn stage(&self, index: usize, size: PackSize, direction: Direction) -> Cost {
        let Self { compute, speeds, .. } = *self;
        let stage = &self.model.matmuls.0[index];
        let (flops, times, gradient_bytes) = match direction {
            Direction::Backward => {
                (stage.backward_flops(size), 2.0, self.gradient_bytes * stage.stored.trained)
            }
            _ => (stage.forward_flops(size), 1.0, 0.0),
        };
        // In the backward pass, only the input's gradient is an FP8 matmul.
        let fp8_flops = 2.0 * stage.rows(size) * self.fp8_weights(stage, direction);
        let matmuls =
            (flops - fp8_flops + fp8_flops / SPEEDUP_OF_FP8) / speeds.matmul_flops(compute.matmul_kind);
        let attention = times * stage.attention_flops(size) / self.attention_rate(stage);
        let mut seconds = Seconds { matmuls, attention, ..Seconds::default() };

        if !compute.device.is_cuda() {
            // A CPU's kernels widen bf16, and gain nothing from its size. LoRA's thin matmuls stay far below a CPU's rate,
            // and take about as long as further passes over their operands.
            let activations =
                times * TRAFFIC_ON_CPU * 4.0 * stage.rows(size) * (stage.outputs + stage.adapted_widths);
            let weights = 4.0 * stage.stored.all + NF4_BYTES_ON_CPU * stage.stored.quantized;
            seconds.memory_traffic =
                (weights + gradient_bytes + activations) / speeds.memory_bytes + times * STAGE_SECONDS_ON_CPU;
            return Cost { seconds, ..Cost::default() };
        }

        let kernels = self.count(index, size, direction);
        // A GPU reads weights while it multiplies.
        let weights =
            compute.kind.elt_size_in_bytes() as f64 * stage.stored.all - matmuls * speeds.memory_bytes;
        seconds.memory_traffic = (weights.max(0.0) + gradient_bytes + kernels.bytes) / speeds.memory_bytes;
        seconds.launches = if direction == Direction::Decoding && self.replays_decoding() {
            kernels.launches * SECONDS_BETWEEN_KERNELS
        } else {
            self.time_of_launches(kernels.launches, seconds.total())
        };
        Cost { seconds, kernels, ..Cost::default() }
    }

    /// Returns the number of the stage's weights that multiply in FP8.
    fn fp8_weights(&self, stage: &StageMatmuls, direction: Direction) -> f64 {
        if self.compute.uses_fp8 && direction != Direction::Decoding { stage.dense_weights } else { 0.0 }
    }

    /// Returns whether decoding steps are CUDA graphs. Experts that are divided among ranks or lack a grouped matmul need the host in each layer.
    fn replays_decoding(&self) -> bool {
        let has_experts = self.model.spec.experts().is_some();
        let need_host = self.model.arrangement.expert_ranks > 1 || !self.compute.groups_experts();
        self.compute.takes(FastPath::Graphs) && !(has_experts && need_host)
    }

    /// Returns the time that a GPU loses to so many `launches`, whose kernels work for `busy` seconds. The host issues
    /// kernels ahead of their time, so it delays them only if it is the slower of the two.
    pub fn time_of_launches(&self, launches: f64, busy: f64) -> f64 {
        (launches * SECONDS_BETWEEN_KERNELS).max(launches / self.speeds.launches - busy)
    }

    /// Returns the time in which the head's backward computes those logits again that its forward did not keep.
    pub fn recompute_logits(&self, head: &StageMatmuls, size: PackSize, context_ranks: usize) -> f64 {
        let forward = head.forward_flops(size) / self.speeds.matmul_flops(self.compute.matmul_kind);
        LogitBytes::recomputed_share(context_ranks as f64 * head.rows(size) * head.outputs) * forward
    }

    fn count(&self, index: usize, size: PackSize, direction: Direction) -> KernelCount {
        let compute = self.compute;
        let stage = &self.model.matmuls.0[index];
        let is_decoding = direction == Direction::Decoding;
        let mut counter =
            KernelCounter::new(compute, size, stage.rows_of_kernels(size), stage.weight_use, is_decoding);
        self.model.spec.stages[index].0.count_kernels(&mut counter);
        counter.lora_updates(stage.lora_updates);

        let mut count = if direction == Direction::Backward { counter.backward } else { counter.forward };
        count.bytes += stage.stored.quantized
            * if compute.takes(FastPath::Dequantization) { FUSED_NF4_BYTES } else { UNFUSED_NF4_BYTES };
        let cast_bytes = if compute.takes(FastPath::Fp8Casts) { FUSED_FP8_BYTES } else { UNFUSED_FP8_BYTES };
        count.bytes +=
            self.fp8_weights(stage, direction) * cast_bytes[usize::from(direction == Direction::Backward)];
        if direction == Direction::Backward && !compute.adds_gradients_in_place() {
            count.bytes += (4.0 + GRADIENT_BYTES) * stage.stored.trained;
        }
        count
    }

    fn attention_rate(&self, stage: &StageMatmuls) -> f64 {
        if !self.compute.device.is_cuda() {
            self.speeds.attention_flops
        } else if let Some(heads) = stage.work.recurrence {
            let rate = if heads.takes_chunk_kernels(self.compute) {
                self.speeds.attention_flops
            } else {
                self.speeds.fp32_flops
            };
            rate / RECURRENCE_OVERHEAD
        } else if self.compute.matmul_kind == Kind::Float {
            // FlashAttention needs bf16.
            self.speeds.fp32_flops / 4.0
        } else if stage.work.attention.is_some_and(|heads| takes_cudnn(self.compute, heads)) {
            SPEEDUP_OF_CUDNN * self.speeds.attention_flops
        } else if stage.work.attention.is_some_and(|heads| takes_trie_attention(self.compute, heads)) {
            self.speeds.attention_flops / SLOWDOWN_OF_TRIE_ATTENTION
        } else {
            self.speeds.attention_flops
        }
    }
}

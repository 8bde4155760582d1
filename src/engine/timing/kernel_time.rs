//! The time that a stage's kernels take: its FLOPs at the matmul rate, plus its bytes at the memory's.

use tch::Kind;

use super::{Seconds, Speeds};
use crate::data::PackSize;
use crate::model::StageMatmuls;
use crate::ops::{Compute, FastPath, LogitBytes};

/// Between matmuls, a forward moves this many elements for each that a matmul gives, and a backward twice as many. On
/// the simulated GPU that adds up to the count of `make bench-sim`.
const FUSED_TRAFFIC: f64 = 2.5;
const UNFUSED_TRAFFIC: f64 = 6.3;
const TRAFFIC_ON_CPU: f64 = 3.0;
/// The bytes that dequantising one NF4 weight moves.
const FUSED_NF4_BYTES: f64 = 2.6;
const UNFUSED_NF4_BYTES: f64 = 24.0;
/// On a CPU the table lookups are slower than the memory, and take as long as this many bytes would.
const NF4_BYTES_ON_CPU: f64 = 45.0;
/// A weight's fp32 gradient is read and written.
const GRADIENT_BYTES: f64 = 8.0;

#[derive(Clone, Copy)]
pub(super) struct KernelTimer {
    pub compute: Compute,
    pub speeds: Speeds,
}

impl KernelTimer {
    pub fn forward(&self, stage: &StageMatmuls, size: PackSize) -> Seconds {
        self.time(stage, size, stage.forward_flops(size), 1.0, 0.0)
    }

    pub fn backward(&self, stage: &StageMatmuls, size: PackSize) -> Seconds {
        self.time(stage, size, stage.backward_flops(size), 2.0, GRADIENT_BYTES * stage.stored.trained)
    }

    /// Returns the time in which the head's backward computes those logits again that its forward did not keep.
    pub fn recompute_logits(&self, head: &StageMatmuls, size: PackSize) -> f64 {
        LogitBytes::recomputed_share(head.rows(size) * head.outputs) * self.forward(head, size).matmuls
    }

    /// `times` is the work of attention and of the other kernels, as a multiple of a forward's.
    fn time(
        &self,
        stage: &StageMatmuls,
        size: PackSize,
        flops: f64,
        times: f64,
        gradient_bytes: f64,
    ) -> Seconds {
        let Self { compute, speeds } = self;
        let on_gpu = compute.device.is_cuda();
        // A CPU's kernels widen bf16, and gain nothing from its size.
        let element = if on_gpu { compute.kind.elt_size_in_bytes() as f64 } else { 4.0 };
        let traffic = match on_gpu {
            true if compute.takes(FastPath::Matmuls) => FUSED_TRAFFIC,
            true => UNFUSED_TRAFFIC,
            false => TRAFFIC_ON_CPU,
        };
        let of_nf4 = match on_gpu {
            true if compute.takes(FastPath::Nf4) => FUSED_NF4_BYTES,
            true => UNFUSED_NF4_BYTES,
            false => NF4_BYTES_ON_CPU,
        };
        let matmuls = flops / speeds.matmul_flops(compute.matmul_kind);
        // A GPU reads weights while it multiplies, and a CPU packs them first.
        let hidden_bytes = if on_gpu { matmuls * speeds.memory_bytes } else { 0.0 };
        let weight_bytes =
            (element * stage.stored.all - hidden_bytes).max(0.0) + of_nf4 * stage.stored.quantized;
        // LoRA's thin matmuls stay far below a CPU's rate, and take about as long as further passes over their operands.
        let elements = stage.outputs + if on_gpu { 0.0 } else { stage.adapted_widths };
        let activation_bytes = times * traffic * element * stage.rows(size) * elements;

        // Flash attention needs bf16.
        let has_flash = !on_gpu || compute.matmul_kind != Kind::Float;
        let attention_rate = if has_flash { speeds.attention_flops } else { speeds.fp32_flops / 4.0 };
        let mut seconds = Seconds {
            matmuls,
            attention: times * stage.attention_flops(size) / attention_rate,
            memory_traffic: (weight_bytes + gradient_bytes + activation_bytes) / speeds.memory_bytes,
            ..Seconds::default()
        };
        // The host issues a GPU's kernels ahead of their time, so it delays only a stage that is shorter than its own work.
        let issuing = times * speeds.stage_seconds;
        seconds.memory_traffic += if on_gpu { (issuing - seconds.total()).max(0.0) } else { issuing };
        seconds
    }
}

//! All that a count of memory depends on, beside the model.

use super::MemoryBytes;
use crate::ops::Compute;
use crate::recipe::{Offload, ReduceDtype};

#[derive(Clone, Copy)]
pub(crate) struct Scenario {
    pub compute: Compute,
    pub ranks: usize,
    /// The number of tokens in the largest pack.
    pub tokens: usize,
    /// The number of tokens in that pack's longest sequence.
    pub longest: usize,
    pub recompute: bool,
    pub offload_activations: Offload,
    pub reduce_dtype: ReduceDtype,
    /// The size of generation, if the trained model samples in each step.
    pub generation: Option<GenerationSize>,
}

/// The sequences that one rank generates at once.
#[derive(Clone, Copy)]
pub(crate) struct GenerationSize {
    pub sequences: usize,
    /// The number of tokens in all of them, with their prompts.
    pub tokens: usize,
}

impl Scenario {
    pub(super) fn on_gpu(&self) -> bool {
        self.compute.device.is_cuda()
    }

    /// Returns the bytes that this many elements of a gradient have as they cross between ranks.
    pub(super) fn reduced_bytes(&self, elements: usize) -> usize {
        elements * if self.reduce_dtype == ReduceDtype::Bf16 { 2 } else { 4 }
    }

    /// Returns `bytes` as an amount of the memory that `offload` stands for.
    pub(super) fn bytes_at(&self, offload: Offload, bytes: usize) -> MemoryBytes {
        let bytes = bytes as u64;
        match offload {
            Offload::None if self.on_gpu() => MemoryBytes { device_bytes: bytes, ..Default::default() },
            Offload::None | Offload::Cpu => MemoryBytes { host_bytes: bytes, ..Default::default() },
            Offload::Disk => MemoryBytes { disk_bytes: bytes, ..Default::default() },
        }
    }

    /// Returns the memory that a checkpointed stage's inputs take while they wait for the backward pass.
    pub(super) fn checkpointed_bytes(&self, bytes: usize) -> MemoryBytes {
        // libtorch pins memory in powers of two, and keeps a set for each size that packs have had.
        let is_pinned = self.offload_activations == Offload::Cpu && self.on_gpu();
        self.bytes_at(self.offload_activations, if is_pinned { 2 * bytes.next_power_of_two() } else { bytes })
    }

    /// Returns whether data that is kept at `offload` must be copied before it can be computed with.
    pub(super) fn needs_copy(&self, offload: Offload) -> bool {
        offload == Offload::Disk || (offload == Offload::Cpu && self.on_gpu())
    }
}

//! The time and the traffic of some work.

use serde::Serialize;

use crate::ops::KernelCount;

#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub seconds: Seconds,
    pub traffic: TransferBytes,
    /// Only a GPU's kernels are counted.
    pub kernels: KernelCount,
}

/// Seconds, by what the compute stream does or waits for. A transfer that overlaps with compute takes none.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Seconds {
    pub matmuls: f64,
    pub attention: f64,
    /// The kernels that memory bandwidth bounds.
    pub memory_traffic: f64,
    /// The gaps between a GPU's kernels, and its waits for the host to launch them.
    pub launches: f64,
    pub recomputation: f64,
    pub collectives: f64,
    pub offloading: f64,
    pub update: f64,
    pub sampling: f64,
    /// The embedding of images, which only a step of the first epoch needs.
    pub vision_tower: f64,
}

/// The bytes that reach one rank from the others, and that it copies to or from where they are offloaded.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct TransferBytes {
    pub gathered_bytes: u64,
    pub reduced_bytes: u64,
    /// The activations and their gradients that come by all-to-all, if routing is even.
    pub exchanged_bytes: u64,
    pub host_bytes: u64,
    pub disk_bytes: u64,
}

impl Cost {
    pub fn add(&mut self, other: Self, times: u64) {
        for ((_, own), (_, theirs)) in self.seconds.parts_mut().into_iter().zip(other.seconds.parts()) {
            *own += times as f64 * theirs;
        }
        self.kernels = self.kernels + other.kernels * times as f64;
        let TransferBytes { gathered_bytes, reduced_bytes, exchanged_bytes, host_bytes, disk_bytes } =
            &mut self.traffic;
        for (own, theirs) in [
            (gathered_bytes, other.traffic.gathered_bytes),
            (reduced_bytes, other.traffic.reduced_bytes),
            (exchanged_bytes, other.traffic.exchanged_bytes),
            (host_bytes, other.traffic.host_bytes),
            (disk_bytes, other.traffic.disk_bytes),
        ] {
            *own = own.saturating_add(theirs.saturating_mul(times));
        }
    }
}

impl Seconds {
    pub fn total(&self) -> f64 {
        self.parts().iter().map(|(_, seconds)| seconds).sum()
    }

    /// Returns each part with its name, as a sentence would have it.
    pub fn parts(mut self) -> [(&'static str, f64); 10] {
        self.parts_mut().map(|(name, seconds)| (name, *seconds))
    }

    fn parts_mut(&mut self) -> [(&'static str, &mut f64); 10] {
        let Self {
            matmuls,
            attention,
            memory_traffic,
            launches,
            recomputation,
            collectives,
            offloading,
            update,
            sampling,
            vision_tower,
        } = self;
        [
            ("matmuls", matmuls),
            ("attention", attention),
            ("memory traffic", memory_traffic),
            ("launches", launches),
            ("recomputation", recomputation),
            ("collectives", collectives),
            ("offloading", offloading),
            ("the update", update),
            ("sampling", sampling),
            ("the vision tower", vision_tower),
        ]
    }
}

//! A run's placement, with its peak memory and an estimate of its time.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use super::Machine;
use super::parallelism::Parallelism;
use crate::engine::{MemoryBytes, ModelPlan, Placement, Seconds, TransferBytes, usable_bytes};
use crate::ops::KernelCount;
use crate::recipe::{ModelRole, Offload, Precision};

/// The memory, the traffic and the time of one rank. It is the output of `zrl plan --json`.
#[derive(Clone, Serialize)]
pub(crate) struct Plan {
    pub fits: bool,
    pub peak_device_bytes: u64,
    pub peak_host_bytes: u64,
    pub peak_disk_bytes: u64,
    /// The host memory of a save in the background. A save can do without it, so it is no part of the peak or of `fits`.
    pub snapshot_host_bytes: u64,
    pub machine: Machine,
    pub precision: Precision,
    #[serde(flatten)]
    pub choice: Choice,
    /// Whether any layer uses gradient checkpointing.
    pub recompute: bool,
    pub recomputed_layers: usize,
    pub layers: usize,
    /// The most tokens in a pack of a training step. A rank that has few rows stays below `micro_tokens`.
    pub pack_tokens: usize,
    /// The most tokens in one sequence.
    pub longest_sequence: usize,
    /// The number of passes that each model makes in a typical step.
    pub passes: u64,
    /// The number of ranks for which a step has no example.
    pub idle_ranks: usize,
    #[serde(serialize_with = "serialize_models")]
    pub models: BTreeMap<ModelRole, ModelPlan>,
    /// The allowance for the runtime and for fragmentation.
    pub runtime: MemoryBytes,
    /// The process that runs vision towers, if the rows have images.
    pub vision_tower: MemoryBytes,
    pub traffic: TransferBytes,
    /// The kernels of a typical step, which are counted only for a GPU.
    pub kernels: Option<KernelCount>,
    #[serde(flatten)]
    pub estimate: Estimate,
    /// Lists of arguments that would each make the run fit, the cheapest first.
    pub changes: Vec<String>,
    /// A change of results that would make the run much faster, if there is one. Only `zrl plan` fills this in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
    /// The memory of the passes that run while sampling is ahead of them, which the KV cache must leave free.
    #[serde(skip)]
    pub bytes_beside_sampling: u64,
}

/// The settings that the search varies. None of them changes a result beyond rounding.
#[derive(Clone, Serialize)]
pub(crate) struct Choice {
    pub micro_tokens: usize,
    #[serde(flatten)]
    pub parallelism: Parallelism,
    /// The frozen model that scores all rows before the policy is loaded, and is then freed.
    pub scored_first: Option<ModelRole>,
    pub offload_activations: Offload,
    /// The stages before this one use gradient checkpointing.
    #[serde(skip)]
    pub recompute_before: usize,
    #[serde(skip)]
    pub placements: BTreeMap<ModelRole, Placement>,
}

/// The time of a typical step, and what follows from it.
#[derive(Clone, Serialize)]
pub(crate) struct Estimate {
    pub seconds_per_step: f64,
    pub tokens_per_second: f64,
    pub mfu: Option<f64>,
    /// The time of all steps, without loading, evaluations and saves.
    pub run_seconds: Option<f64>,
    /// The largest part of `seconds`.
    pub limited_by: &'static str,
    pub seconds: Seconds,
}

/// A kind of memory of which a rank has too little.
pub(crate) struct Shortage {
    pub kind: &'static str,
    pub needed: u64,
    pub available: u64,
}

impl Plan {
    pub fn placement(&self, role: ModelRole) -> &Placement {
        &self.choice.placements[&role]
    }

    /// Returns whether the run fits, and on a GPU with the margin that automatic choices keep.
    pub fn leaves_spare(&self) -> bool {
        let has_margin = |free| self.peak_device_bytes <= usable_bytes(free, true);
        self.fits && self.machine.device_bytes.is_none_or(has_margin)
    }

    pub fn has_room_for_snapshot(&self) -> bool {
        self.machine.host_bytes.is_none_or(|bytes| self.peak_host_bytes + self.snapshot_host_bytes <= bytes)
    }

    /// Returns the peak of tensors alone, on the GPU or on the host, without the allowance in `runtime`.
    pub fn tensor_bytes(&self, on_gpu: bool) -> u64 {
        if on_gpu {
            self.peak_device_bytes - self.runtime.device_bytes - self.vision_tower.device_bytes
        } else {
            self.peak_host_bytes - self.runtime.host_bytes - self.vision_tower.host_bytes
        }
    }

    pub fn shortage(&self) -> Option<Shortage> {
        self.shortages().next()
    }

    /// Returns how many times over the plan needs the memory that it lacks most, or 0 if it fits.
    pub(super) fn overuse(&self) -> f64 {
        self.shortages()
            .map(|shortage| shortage.needed as f64 / shortage.available as f64)
            .fold(0.0, f64::max)
    }

    fn shortages(&self) -> impl Iterator<Item = Shortage> {
        let Machine { device_bytes, host_bytes, disk_bytes, .. } = self.machine;
        let kinds = [
            ("GPU memory", self.peak_device_bytes, device_bytes),
            ("host memory", self.peak_host_bytes, host_bytes),
            ("disk for offloading", self.peak_disk_bytes, disk_bytes),
        ];
        kinds.into_iter().filter_map(|(kind, needed, available)| {
            let available = available.filter(|&available| needed > available)?;
            Some(Shortage { kind, needed, available })
        })
    }
}

/// Scripts may read `models.reference` without checking for the key, so it is null where a run has no reference.
fn serialize_models<S: Serializer>(
    models: &BTreeMap<ModelRole, ModelPlan>,
    out: S,
) -> Result<S::Ok, S::Error> {
    let mut listed: BTreeMap<_, _> = models.iter().map(|(role, plan)| (*role, Some(plan))).collect();
    listed.entry(ModelRole::REFERENCE).or_default();
    listed.serialize(out)
}

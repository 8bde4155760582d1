//! What one rank will hold and move for one model, from the layout and the schedule that the engine itself uses.

mod walk;

use std::ops::Add;

use serde::Serialize;
use tch::Kind;

use walk::Walk;

use super::Placement;
use super::layout::{Setting, UnitLayout};
use super::unit::MemoryKind;
use crate::model::ModelSpec;
use crate::ops::Compute;
use crate::recipe::Offload;

/// Bytes, by where they are.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct MemoryBytes {
    pub device_bytes: u64,
    pub host_bytes: u64,
    pub disk_bytes: u64,
}

/// All that a plan depends on beside the models.
#[derive(Clone, Copy)]
pub(crate) struct Scenario {
    pub compute: Compute,
    pub ranks: usize,
    /// In the largest pack, and in its longest sequence.
    pub tokens: usize,
    pub longest: usize,
    pub recompute: bool,
    pub offload_activations: Offload,
    /// Set if the trained model writes answers in each step.
    pub rollout: Option<RolloutSize>,
}

/// The answers that one rank writes at once.
#[derive(Clone, Copy)]
pub(crate) struct RolloutSize {
    pub completions: usize,
    /// In them and in their prompts.
    pub tokens: usize,
}

#[derive(Clone, Default, Serialize)]
pub(crate) struct ModelPlan {
    pub parameters: usize,
    pub trained_parameters: usize,
    pub persistent_parameters: usize,
    pub shares_base: bool,
    pub shards: MemoryBytes,
    pub persistent: MemoryBytes,
    pub gradients: MemoryBytes,
    pub optimizer: MemoryBytes,
    /// At the fullest moment of its passes.
    #[serde(flatten)]
    pub transient: TransientMemory,
    /// While it writes answers: all of it gathered, the cache of keys and values, and the logits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<TransientMemory>,
    #[serde(skip)]
    pub in_a_pass: TransferBytes,
    /// What is moved once in a step, however many passes that has.
    #[serde(skip)]
    pub in_a_step: TransferBytes,
}

/// What is held only while a pass, an update or an export lasts.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct TransientMemory {
    pub slots: MemoryBytes,
    pub activations: MemoryBytes,
    pub head: MemoryBytes,
}

/// Bytes that reach one rank from the others, and that go to or from where they are offloaded.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct TransferBytes {
    pub gathered_bytes: u64,
    pub reduced_bytes: u64,
    pub host_bytes: u64,
    pub disk_bytes: u64,
}

impl Scenario {
    fn at(&self, place: Offload, bytes: usize) -> MemoryBytes {
        let (bytes, none) = (bytes as u64, MemoryBytes::default());
        match place {
            Offload::None if self.compute.device.is_cuda() => MemoryBytes { device_bytes: bytes, ..none },
            Offload::None | Offload::Cpu => MemoryBytes { host_bytes: bytes, ..none },
            Offload::Disk => MemoryBytes { disk_bytes: bytes, ..none },
        }
    }

    /// libtorch pins memory in powers of two, and keeps a set for each size that packs have had.
    fn stashed(&self, bytes: usize) -> MemoryBytes {
        let is_pinned = self.offload_activations == Offload::Cpu && self.compute.device.is_cuda();
        self.at(self.offload_activations, if is_pinned { 2 * bytes.next_power_of_two() } else { bytes })
    }

    /// Whether what is kept there must be copied to be used.
    fn is_away(&self, place: Offload) -> bool {
        place == Offload::Disk || (place == Offload::Cpu && self.compute.device.is_cuda())
    }
}

impl ModelPlan {
    /// `exports` is the type of the weights that it will write, if it is trained.
    pub fn new(
        spec: &ModelSpec,
        placement: &Placement,
        exports: Option<Kind>,
        shares_base: bool,
        scenario: Scenario,
    ) -> Self {
        let setting = Setting {
            placement,
            trains: exports.is_some(),
            kind: scenario.compute.kind,
            rank: 0,
            ranks: scenario.ranks,
        };
        let units = UnitLayout::of_model(spec, |_| true, setting);
        let count = |has: fn(&UnitLayout) -> bool| {
            units
                .iter()
                .filter(|unit| has(unit))
                .flat_map(|unit| &unit.params)
                .map(|(_, place)| place.len())
                .sum()
        };
        let held = |wanted: MemoryKind| {
            let own = units
                .iter()
                .filter(|unit| !shares_base || unit.class.of_adapter)
                .flat_map(UnitLayout::memory);
            own.filter(|held| held.0 == wanted)
                .fold(MemoryBytes::default(), |sum, (_, place, bytes)| sum + scenario.at(place, bytes))
        };
        let mut walk = Walk::new(spec, &units, scenario);
        let first_trained = spec.unfrozen().map(|param| param.stage).min().filter(|_| exports.is_some());
        walk.pass(first_trained);
        let in_a_pass = std::mem::take(&mut walk.moved);
        exports.into_iter().for_each(|kind| walk.update_and_export(kind));
        Self {
            parameters: spec.parameters(),
            trained_parameters: count(|unit| unit.class.trained),
            persistent_parameters: count(|unit| unit.persistent),
            shares_base,
            shards: held(MemoryKind::Shard),
            persistent: held(MemoryKind::PersistentCopy),
            gradients: held(MemoryKind::Gradient),
            optimizer: held(MemoryKind::Optimizer),
            transient: walk.fullest,
            rollout: scenario.rollout.filter(|_| exports.is_some()).map(|rollout| walk.roll_out(rollout)),
            in_a_pass,
            in_a_step: walk.moved,
        }
    }

    pub fn resident(&self) -> MemoryBytes {
        self.shards + self.persistent + self.gradients + self.optimizer
    }
}

impl TransientMemory {
    pub fn total(&self) -> MemoryBytes {
        self.slots + self.activations + self.head
    }

    /// The one that takes more of the memory that computes, with the most that either has offloaded.
    pub fn fuller(self, other: Self, compute: Compute) -> Self {
        let is_cuda = compute.device.is_cuda();
        let size = |transient: &Self| {
            if is_cuda { transient.total().device_bytes } else { transient.total().host_bytes }
        };
        let mut fuller = if size(&other) > size(&self) { other } else { self };
        fuller.activations.disk_bytes = self.activations.disk_bytes.max(other.activations.disk_bytes);
        if is_cuda {
            fuller.activations.host_bytes = self.activations.host_bytes.max(other.activations.host_bytes);
        }
        fuller
    }
}

impl Add for MemoryBytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            device_bytes: self.device_bytes + other.device_bytes,
            host_bytes: self.host_bytes + other.host_bytes,
            disk_bytes: self.disk_bytes + other.disk_bytes,
        }
    }
}

impl TransferBytes {
    pub fn add(&mut self, other: Self, times: u64) {
        self.gathered_bytes += times * other.gathered_bytes;
        self.reduced_bytes += times * other.reduced_bytes;
        self.host_bytes += times * other.host_bytes;
        self.disk_bytes += times * other.disk_bytes;
    }
}

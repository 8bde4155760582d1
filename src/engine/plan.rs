//! What one rank will hold and move for one model, from the layout and the schedule that the engine itself uses.

use std::collections::BTreeSet;
use std::ops::Add;

use serde::Serialize;
use tch::Kind;

use super::Placement;
use super::layout::{Layout, Setting, WINDOW, units_of_stages};
use super::pass::{Keep, backward_schedule, forward_schedule};
use super::unit::Holding;
use crate::model::{Blueprint, Footprint};
use crate::ops::Compute;
use crate::recipe::Offload;

/// Bytes, by where they are.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Amounts {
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
}

#[derive(Clone, Default, Serialize)]
pub(crate) struct ModelPlan {
    pub parameters: usize,
    pub trained_parameters: usize,
    pub persistent_parameters: usize,
    pub shares_base: bool,
    pub shards: Amounts,
    pub persistent: Amounts,
    pub gradients: Amounts,
    pub optimizer: Amounts,
    /// At the fullest moment of its passes.
    #[serde(flatten)]
    pub passing: Passing,
    #[serde(skip)]
    pub in_a_pass: Moved,
    /// What is moved once in a step, however many passes that has.
    #[serde(skip)]
    pub in_a_step: Moved,
}

/// What is held only while a pass, an update or an export lasts.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Passing {
    pub slots: Amounts,
    pub activations: Amounts,
    pub head: Amounts,
}

/// Bytes that reach one rank from the others, and that go to or from where they are offloaded.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Moved {
    pub gathered_bytes: u64,
    pub reduced_bytes: u64,
    pub host_bytes: u64,
    pub disk_bytes: u64,
}

impl Scenario {
    fn at(&self, place: Offload, bytes: usize) -> Amounts {
        let (bytes, none) = (bytes as u64, Amounts::default());
        match place {
            Offload::None if self.compute.device.is_cuda() => Amounts { device_bytes: bytes, ..none },
            Offload::None | Offload::Cpu => Amounts { host_bytes: bytes, ..none },
            Offload::Disk => Amounts { disk_bytes: bytes, ..none },
        }
    }

    /// libtorch pins memory in powers of two, and keeps a set for each size that packs have had.
    fn stashed(&self, bytes: usize) -> Amounts {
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
        blueprint: &Blueprint,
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
        let units = Layout::of_model(blueprint, |_| true, setting);
        let count = |has: fn(&Layout) -> bool| {
            units
                .iter()
                .filter(|unit| has(unit))
                .flat_map(|unit| &unit.params)
                .map(|(_, place)| place.len())
                .sum()
        };
        let held = |wanted: Holding| {
            let own =
                units.iter().filter(|unit| !shares_base || unit.class.of_adapter).flat_map(Layout::holdings);
            own.filter(|held| held.0 == wanted)
                .fold(Amounts::default(), |sum, (_, place, bytes)| sum + scenario.at(place, bytes))
        };
        let mut walk = Walk::new(blueprint, &units, scenario);
        let first_trained = blueprint.unfrozen().map(|param| param.stage).min().filter(|_| exports.is_some());
        walk.pass(first_trained);
        let in_a_pass = std::mem::take(&mut walk.moved);
        exports.into_iter().for_each(|kind| walk.update_and_export(kind));
        Self {
            parameters: blueprint.parameters(),
            trained_parameters: count(|unit| unit.class.trained),
            persistent_parameters: count(|unit| unit.persistent),
            shares_base,
            shards: held(Holding::Shard),
            persistent: held(Holding::PersistentCopy),
            gradients: held(Holding::Gradient),
            optimizer: held(Holding::Optimizer),
            passing: walk.fullest,
            in_a_pass,
            in_a_step: walk.moved,
        }
    }

    pub fn resting(&self) -> Amounts {
        self.shards + self.persistent + self.gradients + self.optimizer
    }
}

/// Goes through a pass as `Traffic` does, counting bytes where that moves them.
struct Walk<'model> {
    blueprint: &'model Blueprint,
    units: &'model [Layout],
    stage_units: Vec<Vec<usize>>,
    scenario: Scenario,
    gathered: BTreeSet<usize>,
    fullest: Passing,
    moved: Moved,
}

impl<'model> Walk<'model> {
    fn new(blueprint: &'model Blueprint, units: &'model [Layout], scenario: Scenario) -> Self {
        let (gathered, fullest, moved) = Default::default();
        Self {
            blueprint,
            units,
            stage_units: units_of_stages(blueprint, units.iter()),
            scenario,
            gathered,
            fullest,
            moved,
        }
    }

    fn pass(&mut self, first_trained: Option<usize>) {
        let Scenario { compute, tokens, longest, recompute, offload_activations, .. } = self.scenario;
        let (blueprint, stages) = (self.blueprint, self.blueprint.stages.len());
        let footprints: Vec<_> =
            blueprint.stages.iter().map(|(stage, _)| stage.footprint(compute, tokens, longest)).collect();
        let keep = |stage| {
            first_trained.map_or(Keep::Nothing, |first| Keep::in_training(blueprint, stage, first, recompute))
        };
        let mut kept = vec![Amounts::default()];
        for (stage, footprint) in footprints.iter().enumerate() {
            let slots = self.gather(forward_schedule(stages, stage));
            let own = if keep(stage) == Keep::Tape {
                footprint.kept + footprint.forward
            } else {
                footprint.inputs + footprint.forward
            };
            self.note(stage, slots, kept[stage], own + self.scratch(stage, false));
            kept.push(
                kept[stage]
                    + match keep(stage) {
                        Keep::Nothing => Amounts::default(),
                        Keep::Tape => self.scenario.at(Offload::None, footprint.kept),
                        Keep::Inputs => self.scenario.stashed(footprint.inputs),
                    },
            );
            self.count_offloaded(
                offload_activations,
                if keep(stage) == Keep::Inputs { 2 * footprint.inputs } else { 0 },
            );
        }
        let Some(first) = first_trained else { return };
        let mut outgoing = 0;
        for stage in (first..stages).rev() {
            let slots = self.gather(backward_schedule(blueprint, first, stage));
            let (summing, reducing) = self.gradients(stage);
            let Footprint { kept: own, backward, .. } = footprints[stage];
            self.note(
                stage,
                slots + summing + outgoing,
                kept[stage],
                own + backward + self.scratch(stage, true),
            );
            self.note(stage, slots + reducing, kept[stage], 0);
            outgoing = reducing;
        }
    }

    /// The bytes of the slots while the first of these stages runs.
    fn gather(&mut self, schedule: [Option<usize>; 3]) -> usize {
        let [now, next, later] =
            schedule.map(|stage| stage.map(|stage| self.stage_units[stage].clone()).unwrap_or_default());
        let wanted: BTreeSet<_> =
            now.into_iter().chain(next).filter(|&unit| !self.units[unit].persistent).collect();
        let (mut bytes, units) = (0, self.units);
        for (index, unit) in wanted.iter().map(|&index| (index, &units[index])) {
            let (whole, shard, is_away) =
                (unit.bytes(unit.len), unit.bytes(unit.shard_len()), self.scenario.is_away(unit.offload));
            bytes += if is_away || !unit.is_whole() { whole } else { 0 };
            if !self.gathered.contains(&index) {
                self.moved.gathered_bytes += (whole - shard) as u64;
                self.count_offloaded(unit.offload, shard);
                bytes +=
                    if unit.is_whole() { 0 } else { self.gloo_copy(whole) + if is_away { shard } else { 0 } };
            }
        }
        let fetched = later.iter().filter(|unit| !wanted.contains(unit)).map(|&unit| &units[unit]);
        bytes += fetched
            .filter(|unit| self.scenario.is_away(unit.offload))
            .map(|unit| unit.bytes(unit.shard_len()))
            .sum::<usize>();
        self.gathered = wanted;
        bytes
    }

    /// The bytes of the stage's gradients while they are summed, and while they are reduced.
    fn gradients(&mut self, stage: usize) -> (usize, usize) {
        let (mut summing, mut reducing, units) = (0, 0, self.units);
        let is_buffered =
            |unit: &&Layout| unit.class.trained && (!unit.is_whole() || self.scenario.is_away(unit.offload));
        let buffered: Vec<_> =
            self.stage_units[stage].iter().map(|&unit| &units[unit]).filter(is_buffered).collect();
        for unit in buffered {
            let (whole, shard) = (4 * unit.len, 4 * unit.shard_len());
            summing += whole;
            // The small parameters' gradient is reduced once, and is counted at the last stage that adds to it.
            if unit.class.stage.is_some()
                || unit.params.iter().all(|(id, _)| self.blueprint.params[id.0].stage >= stage)
            {
                let reduced = if unit.is_whole() { 0 } else { shard + self.gloo_copy(whole) };
                reducing += whole + reduced + if self.scenario.is_away(unit.offload) { shard } else { 0 };
                self.moved.reduced_bytes += (whole - shard) as u64;
                self.count_offloaded(unit.offload, 2 * shard);
            }
        }
        (summing, reducing)
    }

    fn update_and_export(&mut self, kind: Kind) {
        let units = self.units;
        for unit in units.iter().filter(|unit| unit.class.trained) {
            let (shard, of_optimizer) = (unit.shard_len(), unit.holdings()[3].2);
            match unit.optimizer_offload {
                Offload::None => self.count_offloaded(unit.offload, 4 * shard + unit.bytes(shard)),
                _ => self.count_offloaded(
                    Offload::Cpu,
                    if unit.offload == Offload::None { 4 * shard + unit.bytes(shard) } else { 0 },
                ),
            }
            if unit.optimizer_offload == Offload::Disk {
                self.count_offloaded(Offload::Disk, 2 * of_optimizer);
                self.note(0, 16 * shard.min(WINDOW), Amounts::default(), 0);
            }
            if unit.replicated {
                self.moved.reduced_bytes +=
                    (8 * unit.len * (self.scenario.ranks - 1) / self.scenario.ranks) as u64;
            } else if unit.persistent {
                self.moved.gathered_bytes += unit.bytes(unit.len - shard) as u64;
            }
        }
        for unit in units.iter().filter(|unit| unit.class.of_adapter == self.blueprint.has_adapter()) {
            let whole = unit.len * kind.elt_size_in_bytes();
            let gathered = if unit.is_whole() { 0 } else { whole + self.gloo_copy(whole) };
            self.note(0, unit.shard_len() * kind.elt_size_in_bytes() + gathered, Amounts::default(), 0);
        }
    }

    /// What the stage's largest product needs beside its operands.
    fn scratch(&self, stage: usize, is_backward: bool) -> usize {
        let params = self.blueprint.stages[stage].1.iter().map(|id| &self.blueprint.params[id.0]);
        let matrices = params.filter(|param| param.is_matrix_of_a_block());
        matrices
            .map(|param| {
                self.scenario.compute.scratch_bytes(
                    param.len(),
                    param.quantized,
                    is_backward && !param.frozen,
                )
            })
            .max()
            .unwrap_or(0)
    }

    /// Gloo works on a copy of what it gathers or reduces.
    fn gloo_copy(&self, bytes: usize) -> usize {
        if self.scenario.compute.device.is_cuda() { 0 } else { bytes }
    }

    fn count_offloaded(&mut self, place: Offload, bytes: usize) {
        match place {
            Offload::Disk => self.moved.disk_bytes += bytes as u64,
            _ if self.scenario.is_away(place) => self.moved.host_bytes += bytes as u64,
            _ => {}
        }
    }

    fn note(&mut self, stage: usize, slots: usize, kept: Amounts, own: usize) {
        let here = |bytes| self.scenario.at(Offload::None, bytes);
        let (of_head, of_others) = if stage + 1 == self.blueprint.stages.len() { (own, 0) } else { (0, own) };
        self.fullest = self.fullest.fuller(
            Passing { slots: here(slots), activations: kept + here(of_others), head: here(of_head) },
            self.scenario.compute,
        );
    }
}

impl Passing {
    pub fn total(&self) -> Amounts {
        self.slots + self.activations + self.head
    }

    /// The one that takes more of the memory that computes, with the most that either has offloaded.
    pub fn fuller(self, other: Self, compute: Compute) -> Self {
        let is_cuda = compute.device.is_cuda();
        let size =
            |passing: &Self| if is_cuda { passing.total().device_bytes } else { passing.total().host_bytes };
        let mut fuller = if size(&other) > size(&self) { other } else { self };
        fuller.activations.disk_bytes = self.activations.disk_bytes.max(other.activations.disk_bytes);
        if is_cuda {
            fuller.activations.host_bytes = self.activations.host_bytes.max(other.activations.host_bytes);
        }
        fuller
    }
}

impl Add for Amounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            device_bytes: self.device_bytes + other.device_bytes,
            host_bytes: self.host_bytes + other.host_bytes,
            disk_bytes: self.disk_bytes + other.disk_bytes,
        }
    }
}

impl Moved {
    pub fn add(&mut self, other: Self, times: u64) {
        self.gathered_bytes += times * other.gathered_bytes;
        self.reduced_bytes += times * other.reduced_bytes;
        self.host_bytes += times * other.host_bytes;
        self.disk_bytes += times * other.disk_bytes;
    }
}

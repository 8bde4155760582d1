//! Goes through a pass as `CommScheduler` does, counting bytes where that moves them.

use std::collections::BTreeSet;

use tch::Kind;

use super::{MemoryBytes, RolloutSize, Scenario, TransferBytes, TransientMemory};
use crate::engine::layout::{UnitLayout, WINDOW, units_of_stages};
use crate::engine::pass::{Keep, backward_schedule, forward_schedule};
use crate::model::{Footprint, ModelSpec};
use crate::recipe::Offload;

pub(super) struct Walk<'model> {
    spec: &'model ModelSpec,
    units: &'model [UnitLayout],
    stage_units: Vec<Vec<usize>>,
    scenario: Scenario,
    gathered: BTreeSet<usize>,
    pub fullest: TransientMemory,
    pub moved: TransferBytes,
}

impl<'model> Walk<'model> {
    pub fn new(spec: &'model ModelSpec, units: &'model [UnitLayout], scenario: Scenario) -> Self {
        let (gathered, fullest, moved) = Default::default();
        Self {
            spec,
            units,
            stage_units: units_of_stages(spec, units.iter()),
            scenario,
            gathered,
            fullest,
            moved,
        }
    }

    pub fn pass(&mut self, first_trained: Option<usize>) {
        let Scenario { compute, tokens, longest, recompute, offload_activations, .. } = self.scenario;
        let (spec, stages) = (self.spec, self.spec.stages.len());
        let footprints: Vec<_> =
            spec.stages.iter().map(|(stage, _)| stage.footprint(compute, tokens, longest)).collect();
        let keep = |stage| {
            first_trained.map_or(Keep::Nothing, |first| Keep::in_training(spec, stage, first, recompute))
        };
        let mut kept = vec![MemoryBytes::default()];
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
                        Keep::Nothing => MemoryBytes::default(),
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
            let slots = self.gather(backward_schedule(spec, first, stage));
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
        let is_buffered = |unit: &&UnitLayout| {
            unit.class.trained && (!unit.is_whole() || self.scenario.is_away(unit.offload))
        };
        let buffered: Vec<_> =
            self.stage_units[stage].iter().map(|&unit| &units[unit]).filter(is_buffered).collect();
        for unit in buffered {
            let (whole, shard) = (4 * unit.len, 4 * unit.shard_len());
            summing += whole;
            // The small parameters' gradient is reduced once, and is counted at the last stage that adds to it.
            if unit.class.stage.is_some()
                || unit.params.iter().all(|(id, _)| self.spec.params[id.0].stage >= stage)
            {
                let reduced = if unit.is_whole() { 0 } else { shard + self.gloo_copy(whole) };
                reducing += whole + reduced + if self.scenario.is_away(unit.offload) { shard } else { 0 };
                self.moved.reduced_bytes += (whole - shard) as u64;
                self.count_offloaded(unit.offload, 2 * shard);
            }
        }
        (summing, reducing)
    }

    pub fn roll_out(&mut self, RolloutSize { completions, tokens }: RolloutSize) -> TransientMemory {
        let (spec, scenario, mut gathered, mut copied) = (self.spec, self.scenario, 0, 0);
        for unit in self.units.iter().filter(|unit| !unit.persistent) {
            let (whole, shard) = (unit.bytes(unit.len), unit.bytes(unit.shard_len()));
            gathered += if scenario.is_away(unit.offload) || !unit.is_whole() { whole } else { 0 };
            copied = copied.max(if unit.is_whole() { 0 } else { self.gloo_copy(whole) });
            self.moved.gathered_bytes += (whole - shard) as u64;
            self.count_offloaded(unit.offload, shard);
        }
        let reading = spec.stages[1].0.footprint(scenario.compute, scenario.tokens, scenario.longest).forward;
        let cache = tokens * spec.cached_width * scenario.compute.kind.elt_size_in_bytes();
        // The logits, and two arrays of their size from which tokens are picked.
        let head = 3 * 4 * completions * spec.vocabulary;
        let [slots, activations, head] =
            [gathered + copied, cache + reading, head].map(|bytes| scenario.at(Offload::None, bytes));
        TransientMemory { slots, activations, head }
    }

    pub fn update_and_export(&mut self, kind: Kind) {
        let units = self.units;
        for unit in units.iter().filter(|unit| unit.class.trained) {
            let (shard, of_optimizer) = (unit.shard_len(), unit.memory()[3].2);
            match unit.optimizer_offload {
                Offload::None => self.count_offloaded(unit.offload, 4 * shard + unit.bytes(shard)),
                _ => self.count_offloaded(
                    Offload::Cpu,
                    if unit.offload == Offload::None { 4 * shard + unit.bytes(shard) } else { 0 },
                ),
            }
            if unit.optimizer_offload == Offload::Disk {
                self.count_offloaded(Offload::Disk, 2 * of_optimizer);
                self.note(0, 16 * shard.min(WINDOW), MemoryBytes::default(), 0);
            }
            if unit.replicated {
                self.moved.reduced_bytes +=
                    (8 * unit.len * (self.scenario.ranks - 1) / self.scenario.ranks) as u64;
            } else if unit.persistent {
                self.moved.gathered_bytes += unit.bytes(unit.len - shard) as u64;
            }
        }
        for unit in units.iter().filter(|unit| unit.class.of_adapter == self.spec.has_adapter()) {
            let whole = unit.len * kind.elt_size_in_bytes();
            let gathered = if unit.is_whole() { 0 } else { whole + self.gloo_copy(whole) };
            self.note(0, unit.shard_len() * kind.elt_size_in_bytes() + gathered, MemoryBytes::default(), 0);
        }
    }

    /// What the stage's largest product needs beside its operands.
    fn scratch(&self, stage: usize, is_backward: bool) -> usize {
        let params = self.spec.stages[stage].1.iter().map(|id| &self.spec.params[id.0]);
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

    fn note(&mut self, stage: usize, slots: usize, kept: MemoryBytes, own: usize) {
        let here = |bytes| self.scenario.at(Offload::None, bytes);
        let (of_head, of_others) = if stage + 1 == self.spec.stages.len() { (own, 0) } else { (0, own) };
        self.fullest = self.fullest.fuller(
            TransientMemory { slots: here(slots), activations: kept + here(of_others), head: here(of_head) },
            self.scenario.compute,
        );
    }
}

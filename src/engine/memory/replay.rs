//! Replays the schedule of a pass, and counts bytes where the engine would allocate and move them.

use std::collections::BTreeMap;

use tch::Kind;

use super::{GenerationSize, MemoryBytes, Scenario, TransferBytes, TransientMemory};
use crate::engine::layout::{UnitLayout, WINDOW, units_of_stages};
use crate::engine::schedule::{Event, Keep, PassKind, Transfer, schedule};
use crate::engine::unit::MemoryKind;
use crate::model::{Footprint, ModelSpec, Param, ParamRole};
use crate::ops::FastPath;
use crate::recipe::Offload;

const FP32_BYTES: usize = 4;

pub(super) struct Replay<'model> {
    spec: &'model ModelSpec,
    units: &'model [&'model UnitLayout],
    scenario: Scenario,
    /// The bytes of each live buffer, by its unit's index and its purpose.
    slots: BTreeMap<(usize, Slot), usize>,
    /// For each stage whose backward is still to come, the activations that it and all earlier stages keep.
    kept: Vec<MemoryBytes>,
    pub peak: TransientMemory,
    pub transfers: TransferBytes,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Slot {
    /// The device's copy of an offloaded shard.
    AllGatherInput,
    Weights,
    Gradient,
}

impl<'model> Replay<'model> {
    pub fn new(spec: &'model ModelSpec, units: &'model [&'model UnitLayout], scenario: Scenario) -> Self {
        Self {
            spec,
            units,
            scenario,
            slots: BTreeMap::new(),
            kept: Vec::new(),
            peak: TransientMemory::default(),
            transfers: TransferBytes::default(),
        }
    }

    pub fn pass(&mut self, kind: PassKind) {
        for event in schedule(self.spec, self.units, &units_of_stages(self.spec, self.units), kind) {
            match event {
                Event::Transfer(transfer) => self.transfer(transfer),
                Event::Forward(stage) => self.forward(
                    stage,
                    kind.keep(self.spec, stage, if self.scenario.recompute { usize::MAX } else { 0 }),
                ),
                Event::Loss => {}
                Event::Backward(stage) => self.backward(stage),
            }
        }
        self.slots.clear();
        self.kept.clear();
    }

    fn transfer(&mut self, transfer: Transfer) {
        match transfer {
            Transfer::Prefetch(index) => {
                self.slots.insert((index, Slot::AllGatherInput), self.fetched_bytes(self.units[index]));
            }
            Transfer::AllGather(index) => self.all_gather(index),
            Transfer::WaitForAllGather(index) => drop(self.slots.remove(&(index, Slot::AllGatherInput))),
            Transfer::Free(index) => drop(self.slots.remove(&(index, Slot::Weights))),
            Transfer::AllocateGradient(index) if self.needs_own_buffer(self.units[index]) => {
                self.slots.insert((index, Slot::Gradient), FP32_BYTES * self.units[index].len);
            }
            Transfer::AllocateGradient(_) | Transfer::AllReduce(_) | Transfer::WaitForAllReduce(_) => {}
            Transfer::ReduceScatter(index) => self.reduce_scatter(index),
            Transfer::WaitForReduceScatter(index) => drop(self.slots.remove(&(index, Slot::Gradient))),
        }
        self.note_peak(0, 0);
    }

    fn all_gather(&mut self, index: usize) {
        let unit = self.units[index];
        // A persistent unit's copy is resident memory, and is gathered once in a step.
        if unit.persistent {
            return;
        }
        let whole = unit.bytes(unit.len);
        let shard = unit.bytes(unit.shard_len());
        // With a single shard, the fetched copy is the gathered unit.
        let input = if unit.is_whole() { 0 } else { self.fetched_bytes(unit) };
        self.slots.insert((index, Slot::AllGatherInput), input);
        self.slots.insert((index, Slot::Weights), if self.needs_own_buffer(unit) { whole } else { 0 });
        self.transfers.gathered_bytes += (whole - shard) as u64;
        self.count_offloaded(unit.offload, shard);
    }

    fn reduce_scatter(&mut self, index: usize) {
        let unit = self.units[index];
        if !self.needs_own_buffer(unit) {
            return;
        }
        let whole = FP32_BYTES * unit.len;
        let shard = FP32_BYTES * unit.shard_len();
        let [sent, received] = [unit.len, unit.shard_len()].map(|len| self.scenario.reduced_bytes(len));
        let rounded_copy = if sent < whole { sent } else { 0 };
        // On a CPU, every other rank's part arrives before any is added.
        let arriving = if self.scenario.on_gpu() { received } else { sent - received };
        let result = if unit.is_whole() { 0 } else { rounded_copy + arriving };
        let accumulated = if self.scenario.needs_copy(unit.offload) { shard } else { 0 };
        self.slots.insert((index, Slot::Gradient), whole + result + accumulated);
        self.transfers.reduced_bytes += (sent - received) as u64;
        self.count_offloaded(unit.offload, 2 * shard);
    }

    fn forward(&mut self, stage: usize, keep: Keep) {
        let Footprint { inputs, kept, forward, .. } = self.footprint(stage);
        let held = if keep == Keep::Tape { kept } else { inputs };
        self.note_stage_peak(stage, held + forward + self.matmul_scratch(stage, false));
        let left_behind = match keep {
            Keep::Nothing => MemoryBytes::default(),
            Keep::Tape => self.scenario.bytes_at(Offload::None, kept),
            Keep::Inputs => {
                self.count_offloaded(self.scenario.offload_activations, 2 * inputs);
                self.scenario.checkpointed_bytes(inputs)
            }
        };
        self.kept.push(self.kept_activations() + left_behind);
    }

    fn backward(&mut self, stage: usize) {
        self.kept.pop();
        let Footprint { kept, backward, table_gradient, .. } = self.footprint(stage);
        let mut params = self.spec.stages[stage].1.iter().map(|id| &self.spec.params[id.0]);
        let trains_table = params.any(|param| param.role == ParamRole::Table && !param.frozen);
        let backward = backward + if trains_table { table_gradient } else { 0 };
        self.note_stage_peak(stage, kept + backward + self.matmul_scratch(stage, true));
    }

    /// Counts the gathering of the whole model, and returns the memory that generation then holds.
    pub fn generate(&mut self, size: GenerationSize) -> TransientMemory {
        for event in
            schedule(self.spec, self.units, &units_of_stages(self.spec, self.units), PassKind::GatherAll)
        {
            if let Event::Transfer(transfer) = event {
                self.transfer(transfer);
            }
        }
        let kv_cache = size.tokens * self.spec.cached_width * self.scenario.compute.kind.elt_size_in_bytes();
        let prefill = self.footprint(1).forward;
        // Sampling holds the logits, and two more arrays of their size.
        let logits = 3 * FP32_BYTES * size.sequences * self.spec.vocabulary;
        TransientMemory {
            slots: self.peak.slots,
            activations: self.scenario.bytes_at(Offload::None, kv_cache + prefill),
            head: self.scenario.bytes_at(Offload::None, logits),
        }
    }

    /// Counts the optimizer's update, and the all-gather of persistent units that follows from it.
    pub fn update(&mut self) {
        for &unit in self.units.iter().filter(|unit| unit.class.trained) {
            let shard_len = unit.shard_len();
            // The gradient goes to where the optimizer is, and the new weights come back.
            let round_trip = FP32_BYTES * shard_len + unit.bytes(shard_len);
            if unit.optimizer_offload == Offload::None {
                self.count_offloaded(unit.offload, round_trip);
            } else if unit.offload == Offload::None {
                self.count_offloaded(Offload::Cpu, round_trip);
            }
            if unit.optimizer_offload == Offload::Disk {
                self.count_offloaded(Offload::Disk, 2 * unit.memory(MemoryKind::Optimizer).1);
                // The update reads one window each of the weights, the gradient and both moments.
                self.note_buffer_peak(4 * FP32_BYTES * shard_len.min(WINDOW));
            }

            self.transfers.reduced_bytes +=
                (2 * self.scenario.reduced_bytes(shard_len) * (unit.replicas - 1) / unit.replicas) as u64;
            if unit.persistent {
                self.transfers.gathered_bytes += unit.bytes(unit.len - shard_len) as u64;
            }
        }
    }

    /// Counts the export, which converts and all-gathers one unit at a time.
    pub fn export(&mut self, kind: Kind) {
        for unit in self.units.iter().filter(|unit| unit.class.is_adapter == self.spec.has_adapter()) {
            let whole = unit.len * kind.elt_size_in_bytes();
            let gathered = if unit.is_whole() { 0 } else { whole };
            self.note_buffer_peak(unit.shard_len() * kind.elt_size_in_bytes() + gathered);
        }
    }

    fn footprint(&self, stage: usize) -> Footprint {
        let Scenario { compute, tokens, longest, .. } = self.scenario;
        self.spec.stages[stage].0.footprint(compute, tokens, longest)
    }

    /// Returns the bytes that the stage's largest matmul needs beside its operands.
    fn matmul_scratch(&self, stage: usize, is_backward: bool) -> usize {
        let params = || self.spec.stages[stage].1.iter().map(|id| &self.spec.params[id.0]);
        let compute = self.scenario.compute;
        let scratch =
            |param: &Param| compute.scratch_bytes(param.len(), param.quantized, is_backward && !param.frozen);
        let of_one = params().filter(|param| param.is_matrix_of_a_block()).map(scratch).max().unwrap_or(0);
        // The largest joined matmul is that of gate and up, which are two thirds of an expert.
        let of_joined = if compute.takes(FastPath::Matmuls) { 2 * of_one } else { of_one };
        let has_temporary = |param: &&Param| {
            param.role == ParamRole::Expert && (param.quantized || (is_backward && !param.frozen))
        };
        let of_experts =
            params().filter(has_temporary).map(Param::len).sum::<usize>() * compute.kind.elt_size_in_bytes();
        if compute.takes(FastPath::GroupedMatmul) { of_joined.max(of_experts * 2 / 3) } else { of_joined }
    }

    /// Returns whether the whole unit needs a buffer on the device, because the rank's own data cannot serve as one.
    fn needs_own_buffer(&self, unit: &UnitLayout) -> bool {
        !unit.is_whole() || self.scenario.needs_copy(unit.offload)
    }

    fn fetched_bytes(&self, unit: &UnitLayout) -> usize {
        if self.scenario.needs_copy(unit.offload) { unit.bytes(unit.shard_len()) } else { 0 }
    }

    fn count_offloaded(&mut self, offload: Offload, bytes: usize) {
        if offload == Offload::Disk {
            self.transfers.disk_bytes += bytes as u64;
        } else if self.scenario.needs_copy(offload) {
            self.transfers.host_bytes += bytes as u64;
        }
    }

    fn kept_activations(&self) -> MemoryBytes {
        self.kept.last().copied().unwrap_or_default()
    }

    fn note_stage_peak(&mut self, stage: usize, bytes: usize) {
        if stage + 1 == self.spec.stages.len() { self.note_peak(0, bytes) } else { self.note_peak(bytes, 0) }
    }

    /// Notes the present moment, at which a running stage holds these bytes beside the slots and the kept activations.
    fn note_peak(&mut self, block_bytes: usize, head_bytes: usize) {
        let on_device = |bytes| self.scenario.bytes_at(Offload::None, bytes);
        let now = TransientMemory {
            slots: on_device(self.slots.values().sum()),
            activations: self.kept_activations() + on_device(block_bytes),
            head: on_device(head_bytes),
        };
        self.peak = self.peak.larger(now, self.scenario.on_gpu());
    }

    /// Notes a moment between passes at which only a buffer of this size is held.
    fn note_buffer_peak(&mut self, bytes: usize) {
        let slots = self.scenario.bytes_at(Offload::None, bytes);
        self.peak = self.peak.larger(TransientMemory { slots, ..Default::default() }, self.scenario.on_gpu());
    }
}

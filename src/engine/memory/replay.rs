//! Replays the schedule of a pass, and counts bytes where the engine would allocate them.

use std::collections::BTreeMap;

use tch::Kind;

use super::{MemoryBytes, ModelOutline, Scenario, TransientMemory};
use crate::engine::schedule::{Event, Keep, PassKind, Transfer};
use crate::engine::shards::layout::{UnitLayout, WINDOW};
use crate::model::{Footprint, GenerationSize};
use crate::pack::PackBound;
use crate::recipe::Offload;

const FP32_BYTES: usize = 4;

pub(super) struct Replay<'model> {
    model: &'model ModelOutline,
    scenario: Scenario,
    /// The bytes of each live buffer, by its unit's index and its purpose.
    slots: BTreeMap<(usize, Slot), usize>,
    /// An entry for each stage whose backward is still to come.
    kept: Vec<Kept>,
    pub peak: TransientMemory,
}

/// The memory that a stage's forward has left for its backward.
#[derive(Clone, Copy)]
struct Kept {
    keep: Keep,
    /// The activations that the stage and all earlier ones keep.
    total: MemoryBytes,
    /// The bytes of offloaded inputs. They are on the device while the next stage runs, on their way out or back.
    in_flight: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Slot {
    /// The device's copy of an offloaded shard.
    AllGatherInput,
    Weights,
    Gradient,
    /// The copies that an all-reduce works on.
    AllReduce,
}

impl<'model> Replay<'model> {
    pub fn new(model: &'model ModelOutline, scenario: Scenario) -> Self {
        Self { model, scenario, slots: BTreeMap::new(), kept: Vec::new(), peak: TransientMemory::default() }
    }

    pub fn pass(&mut self, kind: PassKind, pack: PackBound) {
        for event in self.model.schedule(kind) {
            match event {
                Event::Transfer(transfer) => self.transfer(transfer),
                Event::Forward(stage) => self.forward(
                    stage,
                    pack,
                    kind.keep(&self.model.spec, stage, self.scenario.recompute_before),
                ),
                Event::Loss => {}
                Event::Backward(stage) => self.backward(stage, pack),
            }
        }
        self.slots.clear();
        self.kept.clear();
    }

    fn transfer(&mut self, transfer: Transfer) {
        let units = &self.model.units;
        match transfer {
            Transfer::Prefetch(index) => {
                self.hold(index, Slot::AllGatherInput, self.fetched_bytes(&units[index]))
            }
            Transfer::AllGather(index) => self.all_gather(index),
            Transfer::WaitForAllGather(index) => self.hold(index, Slot::AllGatherInput, 0),
            Transfer::Free(index) => self.hold(index, Slot::Weights, 0),
            Transfer::AllocateGradient(index) => {
                self.hold(index, Slot::Gradient, self.gradient_bytes(&units[index]))
            }
            Transfer::ReduceScatter(index) => self.reduce_scatter(index),
            Transfer::WaitForReduceScatter(index) => self.hold(index, Slot::Gradient, 0),
            Transfer::AllReduce(index) => {
                let unit = &units[index];
                let copies = self.fetched_gradient_bytes(unit) + self.rounded_copy_bytes(unit.shard_len());
                self.hold(index, Slot::AllReduce, copies);
            }
            Transfer::WaitForAllReduce(index) => self.hold(index, Slot::AllReduce, 0),
        }
    }

    /// Sets the size of a buffer, which 0 frees.
    fn hold(&mut self, unit: usize, slot: Slot, bytes: usize) {
        if bytes == 0 {
            self.slots.remove(&(unit, slot));
        } else {
            self.slots.insert((unit, slot), bytes);
            self.note_peak(0, 0);
        }
    }

    fn all_gather(&mut self, index: usize) {
        let unit = &self.model.units[index];
        // A persistent unit's copy is resident memory.
        if unit.persistent || !self.scenario.needs_own_buffer(unit) {
            return;
        }
        // With a single shard, the fetched copy is the gathered unit.
        self.hold(index, Slot::AllGatherInput, if unit.is_whole() { 0 } else { self.fetched_bytes(unit) });
        self.hold(index, Slot::Weights, unit.bytes(unit.len));
    }

    fn reduce_scatter(&mut self, index: usize) {
        let unit = &self.model.units[index];
        let mut bytes = self.gradient_bytes(unit) + self.fetched_gradient_bytes(unit);
        if !unit.is_whole() {
            // On a CPU, every other rank's part arrives before any is added.
            let parts = if self.scenario.on_gpu() { 1 } else { unit.grid.shards - 1 };
            bytes +=
                self.rounded_copy_bytes(unit.len) + parts * self.scenario.reduced_bytes(unit.shard_len());
        }
        self.hold(index, Slot::Gradient, bytes);
    }

    fn forward(&mut self, stage: usize, pack: PackBound, keep: Keep) {
        let Footprint { inputs, kept, forward, .. } = self.footprint(stage, pack, keep);
        let held = if keep == Keep::Tape { kept } else { inputs };
        self.note_stage_peak(stage, held + forward + self.model.stages[stage].forward_scratch);
        let left_behind = match keep {
            Keep::Nothing => MemoryBytes::default(),
            Keep::Tape => self.scenario.bytes_at(Offload::None, kept),
            Keep::Inputs => self.scenario.checkpointed_bytes(inputs),
        };
        let is_offloaded =
            keep == Keep::Inputs && self.scenario.needs_copy(self.scenario.offload_activations);
        let in_flight = if is_offloaded { inputs } else { 0 };
        self.kept.push(Kept { keep, total: self.kept_activations() + left_behind, in_flight });
    }

    fn backward(&mut self, stage: usize, pack: PackBound) {
        let keep = self.kept.pop().map_or(Keep::Tape, |kept| kept.keep);
        let Footprint { kept, backward, vocab_matrix_gradient, .. } = self.footprint(stage, pack, keep);
        let facts = &self.model.stages[stage];
        let backward = backward + if facts.trains_vocab_matrix { vocab_matrix_gradient } else { 0 };
        self.note_stage_peak(stage, kept + backward + facts.backward_scratch);
    }

    /// Counts the gathering of the whole model, and returns the memory that generation then holds beside its KV cache.
    pub fn generate(&mut self, size: GenerationSize) -> TransientMemory {
        for event in self.model.schedule(PassKind::GatherAll) {
            if let Event::Transfer(transfer) = event {
                self.transfer(transfer);
            }
        }
        let spec = &self.model.spec;
        // No prefill is shared among ranks, and one with divided experts is not split into tiles.
        let pack = self.scenario.held_out_pack.unwrap_or(self.scenario.pack);
        let pack = PackBound { tokens: pack.tokens.max(pack.longest), context_ranks: 1, ..pack };
        let prefill = if self.model.arrangement.expert_ranks > 1 {
            let untiled = self.footprint(spec.layers[spec.layers.len() - 1], pack, Keep::Tape);
            untiled.kept + untiled.forward
        } else {
            self.footprint(spec.layers[0], pack, Keep::Nothing).forward
        };
        // Sampling holds the logits and three more arrays of their size. A GPU's sort for top-p needs about six more.
        let arrays = if self.scenario.on_gpu() { 10 } else { 4 };
        let logits = arrays * FP32_BYTES * size.sequences * spec.vocabulary;
        TransientMemory {
            slots: self.peak.slots,
            activations: self.scenario.bytes_at(Offload::None, prefill),
            head: self.scenario.bytes_at(Offload::None, logits),
            kv_cache: MemoryBytes::default(),
        }
    }

    /// Counts the update's pipeline, which holds three windows of whatever is offloaded.
    pub fn update(&mut self) {
        for unit in self.model.units.iter().filter(|unit| unit.class.trained) {
            let on_host = self.scenario.on_gpu() && unit.is_updated_on_host();
            let fetched =
                |offload, arrays| if self.scenario.needs_copy(offload) && !on_host { arrays } else { 0 };
            let arrays = fetched(unit.optimizer_offload, 3) + fetched(unit.offload, 2);
            self.note_buffer_peak(3 * arrays * FP32_BYTES * unit.shard_len().min(WINDOW));
        }
    }

    /// Counts the export, which converts and all-gathers one unit at a time.
    pub fn export(&mut self, kind: Kind) {
        let has_adapter = self.model.spec.has_adapter();
        for unit in self.model.units.iter().filter(|unit| unit.class.is_adapter == has_adapter) {
            let gathered = if unit.is_whole() { 0 } else { unit.len };
            let of_another_owner = if unit.class.is_divided { unit.len } else { 0 };
            self.note_buffer_peak(
                (unit.shard_len() + gathered + of_another_owner) * kind.elt_size_in_bytes(),
            );
        }
    }

    fn footprint(&self, stage: usize, pack: PackBound, keep: Keep) -> Footprint {
        let (stage, compute) = (&self.model.spec.stages[stage].0, self.scenario.compute);
        let pack = PackBound { expert_ranks: self.model.arrangement.expert_ranks, ..pack };
        if keep != Keep::Tape && pack.tokens > compute.tile_tokens {
            stage.tiled_footprint(compute, pack)
        } else {
            stage.footprint(compute, pack)
        }
    }

    /// Returns the bytes of the buffer that a unit's gradient accumulates in, unless that is resident memory.
    fn gradient_bytes(&self, unit: &UnitLayout) -> usize {
        if self.scenario.needs_gradient_buffer(unit) && !unit.defers_reduction {
            FP32_BYTES * unit.len
        } else {
            0
        }
    }

    fn fetched_bytes(&self, unit: &UnitLayout) -> usize {
        if self.scenario.needs_copy(unit.offload) { unit.bytes(unit.shard_len()) } else { 0 }
    }

    fn fetched_gradient_bytes(&self, unit: &UnitLayout) -> usize {
        if self.scenario.needs_copy(unit.offload) { unit.gradient_bytes() } else { 0 }
    }

    /// Returns the bytes of a gradient's copy in bf16, if it crosses between ranks in that type.
    fn rounded_copy_bytes(&self, elements: usize) -> usize {
        Some(self.scenario.reduced_bytes(elements))
            .filter(|&bytes| bytes < FP32_BYTES * elements)
            .unwrap_or(0)
    }

    fn kept_activations(&self) -> MemoryBytes {
        self.kept.last().map(|kept| kept.total).unwrap_or_default()
    }

    fn note_stage_peak(&mut self, stage: usize, bytes: usize) {
        let in_flight = self.kept.last().map_or(0, |kept| kept.in_flight);
        if stage + 1 == self.model.stages.len() {
            self.note_peak(in_flight, bytes)
        } else {
            self.note_peak(in_flight + bytes, 0)
        }
    }

    /// Notes the present moment, at which a running stage holds these bytes beside the slots and the kept activations.
    fn note_peak(&mut self, block_bytes: usize, head_bytes: usize) {
        let on_device = |bytes| self.scenario.bytes_at(Offload::None, bytes);
        let now = TransientMemory {
            slots: on_device(self.slots.values().sum()),
            activations: self.kept_activations() + on_device(block_bytes),
            head: on_device(head_bytes),
            kv_cache: MemoryBytes::default(),
        };
        self.peak = self.peak.larger(now, self.scenario.on_gpu());
    }

    /// Notes a moment between passes at which only a buffer of this size is held.
    fn note_buffer_peak(&mut self, bytes: usize) {
        let slots = self.scenario.bytes_at(Offload::None, bytes);
        self.peak = self.peak.larger(TransientMemory { slots, ..Default::default() }, self.scenario.on_gpu());
    }
}

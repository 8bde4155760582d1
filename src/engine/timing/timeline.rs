//! Replays the schedule of a step against a clock.
//!
//! On a GPU each link works through its own queue beside the compute stream, which loses time only where the schedule
//! makes it wait. On a CPU the same cores do everything, so nothing overlaps.

use std::collections::BTreeMap;

use super::exchanges::ExchangeTimer;
use super::kernel_time::{Direction, KernelTimer};
use super::{Cost, Seconds, Speeds};
use crate::engine::schedule::{Event, Keep, PassKind, Transfer};
use crate::engine::shards::layout::UnitLayout;
use crate::engine::{ModelOutline, Scenario};
use crate::ops::{Heads, KernelCount};
use crate::pack::{PackBound, PackSize};
use crate::recipe::Offload;

/// A collective's kernels take this share of its time from the compute beside it.
const COLLECTIVE_INTERFERENCE: f64 = 0.1;
/// The update reads a gradient for the norm, reads and writes four fp32 arrays, and writes the rounded weights.
const UPDATE_BYTES: f64 = 38.0;
/// With the compact state, the norm reads 2 bytes, and the update reads and writes 8.125.
const COMPACT_UPDATE_BYTES: f64 = 18.25;

/// The sampling that one rank does in a step.
#[derive(Clone, Copy)]
pub(crate) struct Decoding {
    pub prompts: PackSize,
    /// The size of one decoding step, with a token for each sequence of a batch.
    pub step: PackSize,
    /// The number of decoding steps, over all batches.
    pub steps: u64,
}

/// One model's work in a step. Its methods are called in the order of the work, and each returns the cost of its own.
pub(crate) struct Timeline<'model> {
    model: &'model ModelOutline,
    scenario: Scenario,
    kernels: KernelTimer<'model>,
    exchanges: ExchangeTimer,
    /// For each unit, whether its persistent copy is up to date.
    is_gathered: Vec<bool>,
    /// For each unit, whether an unreduced gradient is left from an earlier pass.
    has_gradient: Vec<bool>,
    /// The cost of the current pass so far. The total of its seconds is the compute stream's clock.
    cost: Cost,
    /// The time at which each link's queue will be empty.
    busy_until: BTreeMap<Link, f64>,
    /// The time at which each unit's latest transfer on each link ends.
    ends: BTreeMap<(Link, usize), f64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Link {
    Shards,
    Replicas,
    Upload,
    Download,
}

impl<'model> Timeline<'model> {
    /// Begins any step but the first, which also has to gather the persistent units that are frozen.
    pub fn new(
        model: &'model ModelOutline,
        scenario: Scenario,
        speeds: Speeds,
        ranks_per_machine: usize,
    ) -> Self {
        Self {
            model,
            scenario,
            kernels: KernelTimer::new(model, scenario, speeds),
            exchanges: ExchangeTimer {
                compute: scenario.compute,
                speeds,
                ranks_per_machine,
                expert_ranks: model.arrangement.expert_ranks,
            },
            is_gathered: model.units.iter().map(|unit| unit.persistent && !unit.class.trained).collect(),
            has_gradient: vec![false; model.units.len()],
            cost: Cost::default(),
            busy_until: BTreeMap::new(),
            ends: BTreeMap::new(),
        }
    }

    /// Times `passes` passes without gradients.
    pub fn score(&mut self, passes: u64, size: PackSize) -> Cost {
        self.repeat(PassKind::Forward, passes, size)
    }

    /// Times `passes` passes with gradients, and the update.
    pub fn train(&mut self, passes: u64, size: PackSize) -> Cost {
        let mut cost = self.repeat(self.model.training_pass(false), passes.saturating_sub(1), size);
        cost.add(self.pass(self.model.training_pass(true), size), 1);
        cost.add(self.update(), 1);
        cost
    }

    /// Times the gathering of the whole model, the prefill and the decoding, with a KV cache of this size.
    pub fn sample(&mut self, Decoding { prompts, step, steps }: Decoding, kv_cache_bytes: u64) -> Cost {
        // Each step reads the keys and values that it attends to once, in place.
        let attended = |heads: &Heads| {
            step.attended.min(heads.window.map_or(f64::MAX, |window| window as f64 * step.tokens))
        };
        let cached: f64 = self
            .model
            .spec
            .cached_layers
            .iter()
            .map(|layer| attended(&layer.heads) * layer.heads.cached_width() as f64)
            .sum();
        let cached_bytes = cached * self.scenario.compute.kind.elt_size_in_bytes() as f64;
        // Where the cache holds only a part of the batch, that part takes turns with the rest.
        let turns = (cached_bytes / kv_cache_bytes.max(1) as f64).clamp(1.0, step.tokens.max(1.0));

        let mut cost = self.pass(PassKind::GatherAll, prompts);
        let mut forward = Cost::default();
        for stage in 0..self.model.matmuls.0.len() {
            forward.add(self.stage(stage, step * turns.recip(), 1, Direction::Decoding), 1);
        }
        cost.add(forward, (steps as f64 * turns) as u64);
        let sampling = cost.seconds.total() + steps as f64 * cached_bytes / self.kernels.speeds.memory_bytes;
        cost.seconds = Seconds { sampling, ..Seconds::default() };
        cost
    }

    /// Only the first of equal passes differs from the others.
    fn repeat(&mut self, kind: PassKind, passes: u64, size: PackSize) -> Cost {
        let mut cost = Cost::default();
        for times in [passes.min(1), passes.saturating_sub(1)].into_iter().filter(|&times| times > 0) {
            cost.add(self.pass(kind, size), times);
        }
        cost
    }

    /// Times a stage's kernels and its all-to-alls, on one of `context_ranks` ranks that has `size` of a pack.
    fn stage(&self, index: usize, size: PackSize, context_ranks: usize, direction: Direction) -> Cost {
        let stage = &self.model.matmuls.0[index];
        let mut cost = self.kernels.stage(index, size, direction);
        cost.add(self.exchanges.of_heads(stage, size, context_ranks, cost.seconds.attention), 1);
        cost.add(self.exchanges.of_experts(stage, size, direction), 1);
        cost
    }

    fn pass(&mut self, kind: PassKind, size: PackSize) -> Cost {
        let context_ranks = if let PassKind::GatherAll = kind { 1 } else { self.scenario.pack.context_ranks };
        let size = size.shared_by(context_ranks);
        let model = self.model;
        let is_recomputed = |stage, before| kind.keep(&model.spec, stage, before) == Keep::Inputs;
        for event in model.schedule(kind) {
            let (stage, mut cost) = match event {
                Event::Transfer(transfer) => {
                    self.transfer(transfer);
                    continue;
                }
                Event::Loss => continue,
                Event::Forward(stage) => (stage, self.stage(stage, size, context_ranks, Direction::Forward)),
                Event::Backward(stage) => {
                    (stage, self.stage(stage, size, context_ranks, Direction::Backward))
                }
            };
            if event == Event::Backward(model.matmuls.0.len() - 1) {
                cost.seconds.recomputation =
                    self.kernels.recompute_logits(&model.matmuls.0[stage], size, context_ranks);
            }
            if is_recomputed(stage, self.scenario.recompute_before) {
                if event == Event::Backward(stage) {
                    let again = self.stage(stage, size, context_ranks, Direction::Forward);
                    cost.seconds.recomputation = again.seconds.total();
                    cost.kernels = cost.kernels + again.kernels;
                    cost.traffic.exchanged_bytes += again.traffic.exchanged_bytes;
                }
                cost.seconds.offloading = self.move_inputs(stage, size, cost.seconds.total());
            }
            self.cost.add(cost, 1);
        }
        self.drain(Link::Download);
        self.busy_until.clear();
        self.ends.clear();
        std::mem::take(&mut self.cost)
    }

    /// Counts one copy of a checkpointed stage's inputs, and returns the part of its time that `compute` does not hide.
    fn move_inputs(&mut self, stage: usize, size: PackSize, compute: f64) -> f64 {
        let tokens = size.tokens.round() as usize;
        let bytes = self.model.spec.stages[stage]
            .0
            .footprint(self.scenario.compute, PackBound::of_one_sequence(tokens))
            .inputs;
        let seconds = self.count_copy(self.scenario.offload_activations, bytes);
        if self.scenario.on_gpu() { (seconds - compute).max(0.0) } else { seconds }
    }

    fn transfer(&mut self, transfer: Transfer) {
        let units = &self.model.units;
        match transfer {
            Transfer::Prefetch(index) => {
                self.copy(Link::Upload, index, units[index].bytes(units[index].shard_len()))
            }
            Transfer::AllGather(index) => self.all_gather(index),
            Transfer::WaitForAllGather(index) => self.wait(Link::Shards, index),
            Transfer::Free(_) => {}
            Transfer::AllocateGradient(index) => {
                let unit = &units[index];
                if self.scenario.needs_gradient_buffer(unit) && !self.has_gradient[index] {
                    self.move_memory(4 * unit.len);
                }
                self.has_gradient[index] = unit.defers_reduction;
            }
            Transfer::ReduceScatter(index) => {
                let unit = &units[index];
                let bytes = self.scenario.reduced_bytes(unit.len - unit.shard_len());
                self.cost.traffic.reduced_bytes += bytes as u64;
                self.collective(Link::Shards, index, bytes);
                self.copy(Link::Upload, index, unit.gradient_bytes());
                self.has_gradient[index] = false;
            }
            Transfer::WaitForReduceScatter(index) => {
                let unit = &units[index];
                if self.scenario.needs_gradient_buffer(unit) {
                    let additions = if self.scenario.on_gpu() { 1 } else { unit.grid.shards };
                    self.move_memory(additions * (4 * unit.shard_len() + 2 * unit.gradient_bytes()));
                }
                self.store_gradient(Link::Shards, index);
            }
            Transfer::AllReduce(index) => {
                let unit = &units[index];
                self.copy(Link::Upload, index, unit.gradient_bytes());
                self.wait(Link::Upload, index);
                let bytes = 2 * self.scenario.reduced_bytes(unit.shard_len()) * (unit.grid.replicas - 1)
                    / unit.grid.replicas;
                self.cost.traffic.reduced_bytes += bytes as u64;
                self.collective(Link::Replicas, index, bytes);
            }
            Transfer::WaitForAllReduce(index) => self.store_gradient(Link::Replicas, index),
        }
    }

    fn all_gather(&mut self, index: usize) {
        let unit = &self.model.units[index];
        if std::mem::replace(&mut self.is_gathered[index], unit.persistent) {
            return;
        }
        if !self.ends.contains_key(&(Link::Upload, index)) {
            self.transfer(Transfer::Prefetch(index));
        }
        self.wait(Link::Upload, index);
        let bytes = unit.bytes(unit.len - unit.shard_len());
        self.cost.traffic.gathered_bytes += bytes as u64;
        self.collective(Link::Shards, index, bytes);
    }

    /// Waits for a gradient's collective on `link`, and starts to copy the result to where the gradient is kept.
    fn store_gradient(&mut self, link: Link, index: usize) {
        self.wait(Link::Upload, index);
        self.wait(link, index);
        self.drain(Link::Download);
        self.copy(Link::Download, index, self.model.units[index].gradient_bytes());
    }

    fn update(&mut self) -> Cost {
        let speeds = self.kernels.speeds;
        for (index, unit) in self.model.units.iter().enumerate().filter(|(_, unit)| unit.class.trained) {
            self.is_gathered[index] = false;
            let on_host = self.scenario.on_gpu() && unit.is_updated_on_host();
            let memory_rate = if on_host { speeds.host_memory_bytes } else { speeds.memory_bytes };
            let bytes =
                if unit.is_compact { COMPACT_UPDATE_BYTES } else { UPDATE_BYTES } * unit.shard_len() as f64;
            let mut kernels = bytes / memory_rate;
            if self.scenario.on_gpu() && !on_host {
                // One launch takes the gradient's norm, and one updates each parameter that lies in the shard.
                let launches = 1.0 + (unit.params().len() as f64 / unit.grid.shards as f64).ceil();
                self.cost.kernels = self.cost.kernels + KernelCount { launches, bytes };
                kernels += self.kernels.time_of_launches(launches, kernels);
            }
            let copies = self.copy_for_update(unit, on_host);
            self.cost.seconds.update += kernels;
            self.cost.seconds.offloading +=
                if self.scenario.on_gpu() { (copies - kernels).max(0.0) } else { copies };
        }
        std::mem::take(&mut self.cost)
    }

    /// Counts what the update of a unit fetches and stores, and returns the time of those copies.
    fn copy_for_update(&mut self, unit: &UnitLayout, on_host: bool) -> f64 {
        let gradient = unit.gradient_bytes();
        let shard = unit.bytes(unit.shard_len());
        let shard_fetched = if unit.has_master() && !unit.is_compact { 0 } else { shard };
        // A gradient on disk is also read for the norm, and overwritten with zeros.
        let mut disk_bytes = if unit.offload == Offload::Disk { 2 * gradient } else { 0 };
        let mut uploaded = 0;
        let mut downloaded = 0;
        for (offload, fetched, stored) in [
            (unit.optimizer_offload, unit.optimizer_bytes(), unit.optimizer_bytes()),
            (unit.offload, gradient + shard_fetched, shard),
        ] {
            if offload == Offload::Disk {
                disk_bytes += fetched + stored;
            }
            if offload != Offload::None && self.scenario.on_gpu() && !on_host {
                uploaded += fetched;
                downloaded += stored;
            }
        }
        self.cost.traffic.host_bytes += (uploaded + downloaded) as u64;
        self.cost.traffic.disk_bytes += disk_bytes as u64;
        let speeds = self.kernels.speeds;
        uploaded.max(downloaded) as f64 / speeds.host_copy_bytes + disk_bytes as f64 / speeds.disk_bytes
    }

    /// Starts a collective that brings this many bytes to each rank.
    fn collective(&mut self, link: Link, index: usize, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let grid = self.model.units[index].grid;
        let speeds = self.kernels.speeds;
        let (members, stride) = match link {
            Link::Replicas => (grid.replicas, grid.owners * grid.shards),
            _ => (grid.shards, grid.owners),
        };
        let on_this_machine = self.exchanges.ranks_per_machine.div_ceil(stride);
        // A ring enters each machine once, and so can use the network adapters of all its members there.
        let network = if members > on_this_machine {
            speeds.between_machines_bytes * on_this_machine as f64
        } else {
            f64::INFINITY
        };
        let seconds =
            members as f64 * speeds.hop_seconds + bytes as f64 / speeds.within_machine_bytes.min(network);
        self.start(link, index, seconds);
        if self.scenario.on_gpu() {
            self.cost.seconds.collectives += COLLECTIVE_INTERFERENCE * seconds;
        }
    }

    /// Starts to copy bytes of a unit to or from where it is offloaded, if it is.
    fn copy(&mut self, link: Link, index: usize, bytes: usize) {
        let offload = self.model.units[index].offload;
        if self.scenario.needs_copy(offload) {
            let seconds = self.count_copy(offload, bytes);
            self.start(link, index, seconds);
        }
    }

    /// Counts a copy between the device and `offload`, and returns its time.
    fn count_copy(&mut self, offload: Offload, bytes: usize) -> f64 {
        let mut seconds = 0.0;
        if offload == Offload::Disk {
            self.cost.traffic.disk_bytes += bytes as u64;
            seconds += bytes as f64 / self.kernels.speeds.disk_bytes;
        }
        if offload != Offload::None && self.scenario.on_gpu() {
            self.cost.traffic.host_bytes += bytes as u64;
            seconds += bytes as f64 / self.kernels.speeds.host_copy_bytes;
        }
        seconds
    }

    fn move_memory(&mut self, bytes: usize) {
        self.cost.seconds.memory_traffic += bytes as f64 / self.kernels.speeds.memory_bytes;
        if self.scenario.on_gpu() {
            self.cost.kernels = self.cost.kernels + KernelCount { launches: 1.0, bytes: bytes as f64 };
        }
    }

    fn start(&mut self, link: Link, index: usize, seconds: f64) {
        let now = self.cost.seconds.total();
        let end = self.busy_until.get(&link).map_or(now, |busy| busy.max(now)) + seconds;
        self.busy_until.insert(link, end);
        self.ends.insert((link, index), end);
        if !self.scenario.on_gpu() {
            self.drain(link);
        }
    }

    fn wait(&mut self, link: Link, index: usize) {
        if let Some(end) = self.ends.remove(&(link, index)) {
            self.wait_until(link, end);
        }
    }

    fn drain(&mut self, link: Link) {
        if let Some(&end) = self.busy_until.get(&link) {
            self.wait_until(link, end);
        }
    }

    fn wait_until(&mut self, link: Link, end: f64) {
        let seconds = &mut self.cost.seconds;
        let waited = (end - seconds.total()).max(0.0);
        match link {
            Link::Shards | Link::Replicas => seconds.collectives += waited,
            Link::Upload | Link::Download => seconds.offloading += waited,
        }
    }
}

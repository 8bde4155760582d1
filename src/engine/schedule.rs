//! The one schedule of ZeRO-3: the order in which a pass prefetches, all-gathers, computes, reduce-scatters and frees.
//!
//! The engine performs these events, and the memory plan counts them. An offloaded shard is prefetched two stages
//! ahead, a unit is all-gathered one stage ahead, and a gradient is reduce-scattered while the next stage's backward
//! runs. The order depends on the model and never on the data, so all ranks issue the same collectives.

use std::collections::BTreeSet;

use super::shards::layout::UnitLayout;
use crate::model::ModelSpec;

#[derive(Clone, Copy)]
pub(super) enum PassKind {
    /// A forward pass without gradients.
    Forward,
    /// A forward pass, and a backward pass that ends at the first stage with a trained parameter. If it
    /// `ends_step`, it also makes the reductions that happen once in a step.
    ForwardBackward { first_trained: usize, ends_step: bool },
    /// A forward pass that frees no unit, so that generation can go on without collectives.
    GatherAll,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Event {
    Transfer(Transfer),
    /// Runs the forward of this stage.
    Forward(usize),
    /// Computes the loss, and its gradient with respect to the head's outputs.
    Loss,
    /// Runs the backward of this stage, after recomputing its activations if they were not kept.
    Backward(usize),
}

/// A step in the life of one unit, which is given by its index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Transfer {
    /// Starts to copy this rank's shard to the device, if the shard is offloaded. What FSDP calls prefetching is the
    /// next event, which is issued one stage early.
    Prefetch(usize),
    /// Starts the all-gather of the unit's weights. FSDP calls this `unshard`.
    AllGather(usize),
    WaitForAllGather(usize),
    /// Frees the gathered weights. FSDP calls this `reshard`.
    Free(usize),
    /// Provides the fp32 buffer that the whole unit's gradient accumulates in.
    AllocateGradient(usize),
    /// Starts the reduce-scatter of that buffer.
    ReduceScatter(usize),
    /// Waits for the reduce-scatter, and adds its result to this rank's gradient shard.
    WaitForReduceScatter(usize),
    /// Starts the sum of this rank's gradient shard over its replicas.
    AllReduce(usize),
    WaitForAllReduce(usize),
}

/// What a stage's forward leaves for its backward.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    Nothing,
    /// The tape of activations is kept.
    Tape,
    /// Only the inputs are kept, which is gradient checkpointing.
    Inputs,
}

impl PassKind {
    /// The stages before `recompute_before` use gradient checkpointing. By the time that those are recomputed, the
    /// later ones have freed their activations.
    pub fn keep(self, spec: &ModelSpec, stage: usize, recompute_before: usize) -> Keep {
        let Self::ForwardBackward { first_trained, .. } = self else { return Keep::Nothing };
        // The last stage's backward follows at once, and recomputing needs the stage's weights.
        let is_last = stage + 1 == spec.stages.len();
        if stage < first_trained {
            Keep::Nothing
        } else if stage < recompute_before && !is_last && spec.stages[stage].0.backward_reads_weights() {
            Keep::Inputs
        } else {
            Keep::Tape
        }
    }
}

/// Returns the events of one pass, in order. `stage_units` lists the units that each stage reads.
pub(super) fn schedule(
    spec: &ModelSpec,
    units: &[&UnitLayout],
    stage_units: &[Vec<usize>],
    kind: PassKind,
) -> Vec<Event> {
    let mut builder = ScheduleBuilder {
        units,
        stage_units,
        frees_units: !matches!(kind, PassKind::GatherAll),
        ..Default::default()
    };
    let stages = spec.stages.len();
    for stage in 0..stages {
        builder.gather(|ahead| Some(stage + ahead).filter(|&other| other < stages));
        builder.events.push(Event::Forward(stage));
    }

    if let PassKind::ForwardBackward { first_trained, ends_step } = kind {
        builder.events.push(Event::Loss);
        let mut readers_left = vec![0; units.len()];
        for &unit in stage_units[first_trained..].iter().flatten() {
            readers_left[unit] += 1;
        }
        let reads_weights =
            |&other: &usize| other >= first_trained && spec.stages[other].0.backward_reads_weights();
        for stage in (first_trained..stages).rev() {
            builder.gather(|ahead| stage.checked_sub(ahead).filter(reads_weights));
            builder.allocate_gradients(stage);
            builder.events.push(Event::Backward(stage));
            for &unit in &stage_units[stage] {
                readers_left[unit] -= 1;
                builder.reduce_if_due(unit, readers_left[unit] == 0, ends_step);
            }
        }
        builder.wait_for_reductions();
    }
    builder.events
}

/// Returns the reductions that a step still owes if none of its passes was known to be the last.
pub(super) fn final_reductions(units: &[&UnitLayout]) -> Vec<Transfer> {
    let mut builder = ScheduleBuilder { units, ..Default::default() };
    for (index, unit) in units.iter().enumerate().filter(|(_, unit)| unit.class.trained) {
        builder.complete.insert(index);
        if unit.defers_reduction {
            builder.push(Transfer::AllocateGradient(index));
            builder.reduce_scatter(index);
        } else {
            builder.all_reduce(index);
        }
    }
    builder.wait_for_reductions();
    let transfer = |event| if let Event::Transfer(transfer) = event { Some(transfer) } else { None };
    builder.events.into_iter().filter_map(transfer).collect()
}

/// The state of each unit at the point that the schedule has reached.
#[derive(Default)]
struct ScheduleBuilder<'model> {
    units: &'model [&'model UnitLayout],
    stage_units: &'model [Vec<usize>],
    frees_units: bool,
    prefetched: BTreeSet<usize>,
    all_gathering: BTreeSet<usize>,
    gathered: BTreeSet<usize>,
    /// The gathered units that are freed once no stage is about to read them.
    to_be_freed: BTreeSet<usize>,
    accumulating: BTreeSet<usize>,
    /// At most one reduce-scatter is in flight, which bounds the memory of whole gradients.
    reducing: Option<usize>,
    /// The units whose gradient no later pass or stage of the step adds to.
    complete: BTreeSet<usize>,
    all_reducing: Option<usize>,
    events: Vec<Event>,
}

impl ScheduleBuilder<'_> {
    /// Makes the current stage's weights ready. `stage_ahead(n)` is the stage that needs weights `n` stages from now.
    fn gather(&mut self, stage_ahead: impl Fn(usize) -> Option<usize>) {
        let stage_units = self.stage_units;
        let [current, next, after_next] =
            [0, 1, 2].map(|ahead| stage_ahead(ahead).map_or(&[][..], |stage| &stage_units[stage]));

        let is_unneeded = |unit: &usize| !current.contains(unit) && !next.contains(unit);
        for unit in self.to_be_freed.extract_if(.., is_unneeded) {
            self.gathered.remove(&unit);
            self.events.push(Event::Transfer(Transfer::Free(unit)));
        }
        // The next stage's all-gather overlaps with the current stage's compute.
        for &unit in current.iter().chain(next) {
            if !self.gathered.contains(&unit) && self.all_gathering.insert(unit) {
                self.prefetched.remove(&unit);
                self.push(Transfer::AllGather(unit));
            }
        }
        for &unit in after_next {
            let is_requested = self.gathered.contains(&unit) || self.all_gathering.contains(&unit);
            if !is_requested && self.prefetched.insert(unit) {
                self.push(Transfer::Prefetch(unit));
            }
        }
        for &unit in current {
            if self.all_gathering.remove(&unit) {
                self.gathered.insert(unit);
                if self.frees_units && !self.units[unit].persistent {
                    self.to_be_freed.insert(unit);
                }
                self.push(Transfer::WaitForAllGather(unit));
            }
        }
    }

    fn allocate_gradients(&mut self, stage: usize) {
        for &unit in &self.stage_units[stage] {
            if self.units[unit].class.trained && self.accumulating.insert(unit) {
                self.push(Transfer::AllocateGradient(unit));
            }
        }
    }

    /// Follows the backward of a stage that reads `unit`.
    fn reduce_if_due(&mut self, unit: usize, is_last_reader: bool, ends_step: bool) {
        let layout = self.units[unit];
        let is_complete = is_last_reader && ends_step;
        // A tied table is reduced after each of its readers, which frees its buffer in between. Small parameters wait.
        let is_due = if layout.defers_reduction {
            is_complete
        } else {
            is_last_reader || layout.class.stage.is_some()
        };
        if is_due && self.accumulating.remove(&unit) {
            // An earlier reduction of the same unit must not be taken for its last.
            self.wait_for_reduce_scatter();
            if is_complete {
                self.complete.insert(unit);
            }
            self.reduce_scatter(unit);
        }
    }

    fn reduce_scatter(&mut self, unit: usize) {
        self.wait_for_reduce_scatter();
        self.reducing = Some(unit);
        self.push(Transfer::ReduceScatter(unit));
    }

    fn wait_for_reduce_scatter(&mut self) {
        if let Some(unit) = self.reducing.take() {
            self.push(Transfer::WaitForReduceScatter(unit));
            if self.complete.contains(&unit) {
                self.all_reduce(unit);
            }
        }
    }

    fn all_reduce(&mut self, unit: usize) {
        if self.units[unit].grid.replicas > 1 {
            self.wait_for_all_reduce();
            self.all_reducing = Some(unit);
            self.push(Transfer::AllReduce(unit));
        }
    }

    fn wait_for_all_reduce(&mut self) {
        if let Some(unit) = self.all_reducing.take() {
            self.push(Transfer::WaitForAllReduce(unit));
        }
    }

    fn wait_for_reductions(&mut self) {
        self.wait_for_reduce_scatter();
        self.wait_for_all_reduce();
    }

    fn push(&mut self, transfer: Transfer) {
        self.events.push(Event::Transfer(transfer));
    }
}

#[cfg(test)]
mod tests {
    use tch::Kind;

    use super::*;
    use crate::engine::shards::layout::{LayoutOptions, units_of_stages};
    use crate::engine::{Arrangement, Placement};
    use crate::model::ModelSource;
    use crate::testing::fixture;

    const TWO_SHARDS: Arrangement = Arrangement { shard_ranks: 2, expert_ranks: 1 };

    #[test]
    fn transfers_overlap_with_compute_and_every_gradient_is_reduced_once() {
        let spec = ModelSource::open(fixture("untied").to_str().unwrap()).unwrap().spec;
        let placement = &Placement { persist_below: 0, ..Placement::default() };
        let options = LayoutOptions {
            placement,
            trains: true,
            kind: Kind::Float,
            rank: 0,
            ranks: 2,
            arrangement: TWO_SHARDS,
        };
        let units = UnitLayout::of_model(&spec, |_| true, options);
        assert_eq!(units.len(), spec.stages.len());
        let units: Vec<_> = units.iter().collect();

        let events = schedule(
            &spec,
            &units,
            &units_of_stages(&spec, &units),
            PassKind::ForwardBackward { first_trained: 0, ends_step: true },
        );
        let position = |event| events.iter().position(|&other| other == event).unwrap();
        let transfer = |transfer| position(Event::Transfer(transfer));
        for unit in 1..units.len() {
            assert!(transfer(Transfer::AllGather(unit)) < position(Event::Forward(unit - 1)));
            assert!(position(Event::Forward(unit - 1)) < transfer(Transfer::WaitForAllGather(unit)));
            assert!(transfer(Transfer::ReduceScatter(unit)) < position(Event::Backward(unit - 1)));
            assert!(position(Event::Backward(unit - 1)) < transfer(Transfer::WaitForReduceScatter(unit)));
        }

        let mut in_memory = 0;
        let mut reduced = Vec::new();
        for event in events {
            match event {
                Event::Transfer(Transfer::AllGather(_)) => in_memory += 1,
                Event::Transfer(Transfer::Free(_)) => in_memory -= 1,
                Event::Transfer(Transfer::WaitForReduceScatter(unit)) => reduced.push(unit),
                _ => {}
            }
            assert!(in_memory <= 2);
        }
        assert!(reduced.into_iter().eq((0..units.len()).rev()));
    }

    #[test]
    fn a_step_ends_with_one_all_reduce_of_each_unit_and_one_reduce_scatter_of_each_deferred_one() {
        let spec = ModelSource::open(fixture("tied").to_str().unwrap()).unwrap().spec;
        for gradient_budget in [0, u64::MAX] {
            let placement = &Placement { persist_below: 100, gradient_budget, ..Placement::default() };
            let options = LayoutOptions {
                placement,
                trains: true,
                kind: Kind::Float,
                rank: 0,
                ranks: 4,
                arrangement: TWO_SHARDS,
            };
            let units = UnitLayout::of_model(&spec, |_| true, options);
            let units: Vec<_> = units.iter().collect();
            let [early, last] = [false, true].map(|ends_step| {
                let kind = PassKind::ForwardBackward { first_trained: 0, ends_step };
                schedule(&spec, &units, &units_of_stages(&spec, &units), kind)
            });
            let count = |events: &[Event], transfer| {
                events.iter().filter(|&&event| event == Event::Transfer(transfer)).count()
            };
            let latest =
                |transfer| last.iter().rposition(|&event| event == Event::Transfer(transfer)).unwrap();
            for unit in 0..units.len() {
                assert_eq!([&early, &last].map(|events| count(events, Transfer::AllReduce(unit))), [0, 1]);
                assert!(latest(Transfer::WaitForReduceScatter(unit)) < latest(Transfer::AllReduce(unit)));
                // Unit 0 is the tied table.
                let usual = if unit == 0 { 2 } else { 1 };
                let expected = if gradient_budget == 0 { [usual; 2] } else { [0, 1] };
                assert_eq!(
                    [&early, &last].map(|events| count(events, Transfer::ReduceScatter(unit))),
                    expected
                );
            }
        }
    }
}

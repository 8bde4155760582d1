//! One model's part of a plan.

use serde::Serialize;
use tch::Kind;

use super::replay::Replay;
use super::{MemoryBytes, Scenario, TransferBytes, TransientMemory};
use crate::engine::Placement;
use crate::engine::layout::{LayoutOptions, UnitLayout};
use crate::engine::schedule::PassKind;
use crate::engine::unit::MemoryKind;
use crate::model::ModelSpec;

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
    /// The transient memory at the peak of the model's passes, its update and its export.
    #[serde(flatten)]
    pub transient: TransientMemory,
    /// The transient memory of generation: the whole model gathered, the KV cache, and the logits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<TransientMemory>,
    #[serde(skip)]
    pub transfers_per_pass: TransferBytes,
    /// The transfers that happen once in a step, however many passes that has.
    #[serde(skip)]
    pub transfers_per_step: TransferBytes,
}

impl ModelPlan {
    /// A model is trained if it has an `export_kind`, which is the type of the weights that it will write.
    pub fn new(
        spec: &ModelSpec,
        placement: &Placement,
        export_kind: Option<Kind>,
        shares_base: bool,
        scenario: Scenario,
    ) -> Self {
        let trains = export_kind.is_some();
        let ranks = scenario.ranks;
        let shards = placement.shards(ranks, Some(ranks)).unwrap_or(ranks);
        let options =
            LayoutOptions { placement, trains, kind: scenario.compute.kind, rank: 0, ranks, shards };
        let layouts = UnitLayout::of_model(spec, |_| true, options);
        let units: Vec<_> = layouts.iter().collect();
        let parameters_in = |is_counted: fn(&UnitLayout) -> bool| {
            let params = units.iter().filter(|unit| is_counted(unit)).flat_map(|unit| &unit.params);
            params.map(|(_, elements)| elements.len()).sum()
        };
        let resident = |kind: MemoryKind| {
            let own_units = units.iter().filter(|unit| !shares_base || unit.class.is_adapter);
            own_units.fold(MemoryBytes::default(), |sum, unit| {
                let (offload, bytes) = unit.memory(kind);
                sum + scenario.bytes_at(offload, bytes)
            })
        };

        let mut replay = Replay::new(spec, &units, scenario);
        let first_trained = spec.unfrozen().map(|param| param.stage).min().filter(|_| trains);
        replay.pass(first_trained.map_or(PassKind::Forward, |first_trained| PassKind::ForwardBackward {
            first_trained,
            ends_step: true,
        }));
        let transfers_per_pass = std::mem::take(&mut replay.transfers);
        if let Some(kind) = export_kind {
            replay.update();
            replay.export(kind);
        }
        let mut transfers_per_step = replay.transfers;
        let mut rollout = None;
        if let Some(size) = scenario.generation.filter(|_| trains) {
            let mut generation = Replay::new(spec, &units, scenario);
            rollout = Some(generation.generate(size));
            transfers_per_step.add(generation.transfers, 1);
        }

        Self {
            parameters: spec.parameters(),
            trained_parameters: parameters_in(|unit| unit.class.trained),
            persistent_parameters: parameters_in(|unit| unit.persistent),
            shares_base,
            shards: resident(MemoryKind::Shard),
            persistent: resident(MemoryKind::PersistentCopy),
            gradients: resident(MemoryKind::Gradient),
            optimizer: resident(MemoryKind::Optimizer),
            transient: replay.peak,
            rollout,
            transfers_per_pass,
            transfers_per_step,
        }
    }

    /// Returns the memory that the model holds between passes.
    pub fn resident(&self) -> MemoryBytes {
        self.shards + self.persistent + self.gradients + self.optimizer
    }
}

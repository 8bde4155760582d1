//! One model's part of a plan.

use serde::Serialize;

use super::replay::Replay;
use super::{MemoryBytes, ModelOutline, Scenario, TransientMemory};
use crate::engine::Arrangement;
use crate::engine::schedule::PassKind;
use crate::engine::shards::layout::UnitLayout;
use crate::engine::shards::unit::MemoryKind;

#[derive(Clone, Serialize)]
pub(crate) struct ModelPlan {
    pub parameters: usize,
    pub trained_parameters: usize,
    pub persistent_parameters: usize,
    /// The parameters whose gradient is reduce-scattered only once in a step.
    pub unreduced_parameters: usize,
    #[serde(flatten)]
    pub arrangement: Arrangement,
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
}

impl ModelPlan {
    /// If the model `shares_base` with another, only its adapter's units are its own.
    pub fn new(model: &ModelOutline, shares_base: bool, scenario: Scenario) -> Self {
        let parameters_in = |is_counted: fn(&UnitLayout) -> bool| {
            let units = model.units.iter().zip(&model.unit_parameters);
            units
                .filter(|(unit, _)| is_counted(unit) && !unit.class.is_buffer)
                .map(|(_, parameters)| parameters)
                .sum()
        };
        let resident = |kind: MemoryKind| {
            let own_units = model.units.iter().filter(|unit| !shares_base || unit.class.is_adapter);
            own_units.fold(MemoryBytes::default(), |sum, unit| {
                let (offload, bytes) = unit.memory(kind);
                sum + scenario.bytes_at(offload, bytes)
            })
        };

        let mut replay = Replay::new(model, scenario);
        replay.pass(model.training_pass(true), scenario.pack);
        if let Some(pack) = scenario.held_out_pack {
            replay.pass(PassKind::Forward, pack);
        }
        if let Some(kind) = model.export_kind {
            replay.update();
            replay.export(kind);
        }
        let generation = scenario.generation.filter(|_| model.first_trained.is_some());

        Self {
            parameters: parameters_in(|_| true),
            trained_parameters: parameters_in(|unit| unit.class.trained),
            persistent_parameters: parameters_in(|unit| unit.persistent),
            unreduced_parameters: parameters_in(|unit| unit.defers_reduction),
            arrangement: model.arrangement,
            shares_base,
            shards: resident(MemoryKind::Shard),
            persistent: resident(MemoryKind::PersistentCopy),
            gradients: resident(MemoryKind::Gradient) + resident(MemoryKind::UnreducedGradient),
            optimizer: resident(MemoryKind::Optimizer),
            transient: replay.peak,
            rollout: generation.map(|size| Replay::new(model, scenario).generate(size)),
        }
    }

    /// Returns the memory that the model holds between passes.
    pub fn resident(&self) -> MemoryBytes {
        self.shards + self.persistent + self.gradients + self.optimizer
    }
}

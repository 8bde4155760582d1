//! A model as the engine would lay it out, with no tensors. Plans of memory and of time both start from it.
//!
//! All that takes a walk over the parameters is done once here, so that a search can try many placements quickly.

use std::rc::Rc;

use tch::Kind;

use crate::engine::schedule::{Event, PassKind, schedule};
use crate::engine::shards::layout::{LayoutOptions, UnitLayout, units_of_stages};
use crate::engine::{Arrangement, Model, Placement};
use crate::model::{ModelMatmuls, ModelSpec, Param, ParamRole};
use crate::ops::{Compute, FastPath, ParamId};

pub(crate) struct ModelOutline {
    pub spec: Rc<ModelSpec>,
    pub arrangement: Arrangement,
    pub matmuls: ModelMatmuls,
    /// The stage at which the backward pass ends, if the model is trained.
    pub first_trained: Option<usize>,
    pub(in crate::engine) units: Vec<UnitLayout>,
    /// The number of elements in each unit's parameters.
    pub(super) unit_parameters: Vec<usize>,
    pub(super) stages: Vec<StageFacts>,
    /// The type of the weights that a trained model exports.
    pub(super) export_kind: Option<Kind>,
    stage_units: Vec<Vec<usize>>,
}

/// What a stage's memory depends on, beside its `Footprint`.
pub(super) struct StageFacts {
    /// The bytes that the largest matmul of the forward needs beside its operands.
    pub forward_scratch: usize,
    pub backward_scratch: usize,
    pub trains_vocab_matrix: bool,
}

impl ModelOutline {
    /// Lays out rank 0's share. A model is trained if it has an `export_kind`.
    pub fn new(
        spec: &Rc<ModelSpec>,
        placement: &Placement,
        export_kind: Option<Kind>,
        compute: Compute,
        ranks: usize,
        arrangement: Arrangement,
    ) -> Self {
        let options = LayoutOptions {
            placement,
            trains: export_kind.is_some(),
            kind: compute.kind,
            rank: 0,
            ranks,
            arrangement,
        };
        Self {
            export_kind,
            ..Self::of_units(spec, UnitLayout::of_model(spec, |_| true, options), compute, arrangement)
        }
    }

    pub(super) fn of_loaded(model: &Model, compute: Compute) -> Self {
        Self::of_units(
            &model.spec,
            model.layouts().into_iter().cloned().collect(),
            compute,
            model.arrangement,
        )
    }

    fn of_units(
        spec: &Rc<ModelSpec>,
        units: Vec<UnitLayout>,
        compute: Compute,
        arrangement: Arrangement,
    ) -> Self {
        let trained = units.iter().filter(|unit| unit.class.trained).flat_map(UnitLayout::all_params);
        let parameters = |unit: &UnitLayout| unit.all_params().map(|(_, elements)| elements.len()).sum();
        Self {
            spec: spec.clone(),
            arrangement,
            matmuls: spec.matmuls_of_a_rank(arrangement.expert_ranks),
            first_trained: trained.map(|(id, _)| spec.params[id.0].stage).min(),
            unit_parameters: units.iter().map(parameters).collect(),
            stages: spec
                .stages
                .iter()
                .map(|(_, params)| StageFacts::new(spec, params, compute, arrangement.expert_ranks))
                .collect(),
            export_kind: None,
            stage_units: units_of_stages(spec, &units.iter().collect::<Vec<_>>()),
            units,
        }
    }

    /// Takes the budgets and the offloading of `placement`, whose sharding must be what it was.
    pub fn place(&mut self, placement: &Placement) {
        UnitLayout::place(&mut self.units, placement);
    }

    pub(in crate::engine) fn schedule(&self, kind: PassKind) -> Vec<Event> {
        schedule(&self.spec, &self.units.iter().collect::<Vec<_>>(), &self.stage_units, kind)
    }

    /// Returns the kind of this model's passes in a training step.
    pub(in crate::engine) fn training_pass(&self, ends_step: bool) -> PassKind {
        self.first_trained
            .map_or(PassKind::Forward, |first_trained| PassKind::ForwardBackward { first_trained, ends_step })
    }

    /// Returns the `persist_budget` that keeps the whole model gathered.
    pub fn weight_bytes(&self) -> u64 {
        let gathered = self.units.iter().filter(|unit| !(unit.class.is_divided && unit.is_whole()));
        gathered.map(|unit| unit.bytes(unit.len) as u64).sum()
    }

    pub fn optimizer_bytes(&self) -> u64 {
        self.units.iter().map(|unit| unit.optimizer_bytes() as u64).sum()
    }

    /// Returns the largest `gradient_budget` that saves a reduce-scatter in a step of so many passes. In a single pass,
    /// only a tied table is reduced more than once.
    pub fn deferrable_bytes(&self, passes: u64) -> u64 {
        let is_tied = |index: usize| {
            self.units[index].class.stage.is_some()
                && self.stage_units.iter().filter(|read| read.contains(&index)).count() > 1
        };
        let trained =
            self.units.iter().enumerate().filter(|(_, unit)| unit.class.trained && !unit.is_whole());
        trained
            .take_while(|&(index, _)| passes > 1 || is_tied(index))
            .map(|(_, unit)| 4 * unit.len as u64)
            .sum()
    }
}

impl StageFacts {
    fn new(spec: &ModelSpec, params: &[ParamId], compute: Compute, expert_ranks: usize) -> Self {
        let params: Vec<_> = params
            .iter()
            .map(|id| &spec.params[id.0])
            .filter(|param| param.owner(expert_ranks) == 0)
            .collect();
        Self {
            forward_scratch: matmul_scratch(&params, compute, false),
            backward_scratch: matmul_scratch(&params, compute, true),
            trains_vocab_matrix: params
                .iter()
                .any(|param| param.role == ParamRole::VocabMatrix && !param.frozen),
        }
    }
}

fn matmul_scratch(params: &[&Param], compute: Compute, is_backward: bool) -> usize {
    let params = || params.iter().copied();
    let scratch = |param: &Param| {
        compute.scratch_bytes(param.len(), param.quantized.is_some(), is_backward && !param.frozen)
    };
    let of_one = params().filter(|param| param.is_matrix_of_a_block()).map(scratch).max().unwrap_or(0);
    // The largest joined matmul is that of gate and up, which are two thirds of an expert.
    let of_joined = if compute.takes(FastPath::Matmuls) { 2 * of_one } else { of_one };
    let has_temporary = |param: &&Param| {
        param.role == ParamRole::Expert
            && (param.quantized.is_some()
                || (is_backward && !param.frozen && !compute.takes(FastPath::ExpertMatmuls)))
    };
    let of_experts =
        params().filter(has_temporary).map(Param::len).sum::<usize>() * compute.kind.elt_size_in_bytes();
    if compute.groups_experts() { of_joined.max(of_experts * 2 / 3) } else { of_joined }
}

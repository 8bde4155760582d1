//! One rank's share of one model.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::Serialize;
use tch::Tensor;

use super::buffer::BufferAllocator;
use super::layout::{LayoutOptions, UnitLayout, units_of_stages};
use super::unit::{TrainingState, Unit};
use crate::engine::decoder::Decoder;
use crate::engine::{Arrangement, Placement};
use crate::error::{Error, Result, bad_input};
use crate::model::{HfAssets, ModelSource, ModelSpec, Param, WeightFiles};
use crate::ops::{Compute, TeacherHead};
use crate::reporter::Silent;
use crate::torch::memory;

/// A model's shards, its persistent set and, if it is trained, its optimizer state. Dropping it frees them all.
///
/// A model is not `Clone`, so no copy of it can exist without its shards.
pub struct Model {
    pub(crate) source: ModelSource,
    pub(crate) spec: Rc<ModelSpec>,
    pub(crate) assets: HfAssets,
    /// The base's files, if an export copies tensors from them. They stay open, in case they are moved during the run.
    pub(in crate::engine) carried_from: Option<WeightFiles>,
    /// The seed of the dropout masks. Without one, no dropout is applied.
    pub(crate) dropout_seed: Option<u64>,
    /// The teacher's head for the next pass, if that pass's pack asks for a divergence.
    pub(crate) teacher: Option<Rc<TeacherHead>>,
    /// The time spent in this model's passes and updates. It is unknown on a GPU, which runs behind the host.
    pub(crate) busy: Option<Duration>,
    pub(crate) arrangement: Arrangement,
    pub(in crate::engine) units: Vec<Rc<Unit>>,
    /// Number of leading units shared with the base model.
    shared_units: usize,
    /// For each stage, the indices of the units that it reads.
    pub(in crate::engine) stage_units: Vec<Vec<usize>>,
    pub(in crate::engine) updates: u64,
    /// The result of `non_finite_params` before any training.
    pub(in crate::engine) non_finite_when_loaded: BTreeSet<usize>,
    /// The sum of this rank's losses since the last update. It stays on the device, so that the host need not wait.
    pub(in crate::engine) loss_sum: Option<Tensor>,
    /// Whether a pass has made the reductions that end a step, so that only the update may follow.
    pub(in crate::engine) is_reduced: bool,
    pub(in crate::engine) counters: GatherCounters,
    pub(in crate::engine) decoder: Rc<RefCell<Decoder>>,
    /// This field is last, so that it is dropped after the tensors.
    owner: Owner,
}

/// The all-gathers that one model's passes have made on this rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct GatherCounters {
    /// The number of units that were all-gathered.
    pub gathers: u64,
    /// The bytes of those units that came from other ranks.
    pub gathered_bytes: u64,
    /// The number of all-gathers that a persistent copy saved.
    pub persistent_hits: u64,
}

/// A model to add to an engine.
#[derive(Clone, Copy)]
pub(crate) struct LoadRequest<'model> {
    pub source: &'model ModelSource,
    pub placement: &'model Placement,
    pub trains: bool,
    /// A loaded model with the same frozen base, whose units the new model is to share.
    pub base: Option<&'model Model>,
}

/// The facts about an engine that loading a model depends on.
pub(in crate::engine) struct LoadContext<'engine> {
    pub compute: Compute,
    pub rank: usize,
    pub ranks: usize,
    pub arrangement: Arrangement,
    pub offload_dir: &'engine Path,
    pub held_bytes: &'engine Rc<Cell<usize>>,
}

impl Model {
    /// Returns the reason why decoding has given up CUDA graphs, the first time that this is called after it has.
    pub(crate) fn take_decoding_warning(&self) -> Option<String> {
        self.decoder.borrow_mut().warning.take()
    }

    /// Allocates the model's units, and lets `fill` give each new one its values.
    pub(in crate::engine) fn new(
        context: &LoadContext,
        request: LoadRequest,
        fill: impl Fn(&Unit) -> Result<()>,
    ) -> Result<Self> {
        let LoadRequest { source, placement, trains, base } = request;
        let LoadContext { compute, rank, ranks, arrangement, offload_dir, held_bytes } = *context;
        let spec = source.spec.clone();
        let mut units = base.map(|base| base.base_units(held_bytes)).transpose()?.unwrap_or_default();
        let shared_units = units.len();

        source.open_ngram_tables()?;

        // All units are allocated before any is filled, so that a lack of memory shows at once.
        let options = LayoutOptions { placement, trains, kind: compute.kind, rank, ranks, arrangement };
        let allocator = BufferAllocator::new(compute.device, offload_dir);
        for layout in UnitLayout::of_model(&spec, |param| base.is_none() || param.is_adapter(), options) {
            units.push(Rc::new(Unit::allocate(layout, &allocator, compute.device, held_bytes)?));
        }
        for unit in &units[shared_units..] {
            fill(unit)?;
        }

        let assets = match base {
            Some(base) => base.assets.clone().describing(source),
            None => HfAssets::read(source, &Silent)?,
        };
        let layouts: Vec<_> = units.iter().map(|unit| &unit.layout).collect();
        Ok(Self {
            source: source.clone(),
            stage_units: units_of_stages(&spec, &layouts),
            carried_from: if spec.has_adapter() { None } else { source.carried_from()? },
            spec,
            assets,
            dropout_seed: None,
            teacher: None,
            busy: (!compute.device.is_cuda()).then_some(Duration::ZERO),
            arrangement,
            units,
            shared_units,
            updates: 0,
            non_finite_when_loaded: BTreeSet::new(),
            loss_sum: None,
            is_reduced: false,
            counters: GatherCounters::default(),
            decoder: Rc::default(),
            owner: Owner(held_bytes.clone()),
        })
    }

    fn base_units(&self, held_bytes: &Rc<Cell<usize>>) -> Result<Vec<Rc<Unit>>> {
        let units: Vec<_> = self.units.iter().filter(|unit| !unit.layout.class.is_adapter).cloned().collect();
        if !self.is_counted_in(held_bytes) || units.iter().any(|unit| unit.training.is_some()) {
            return Err(Error::Failure("only a frozen base in the same engine can be shared".into()));
        }
        Ok(units)
    }

    /// Returns whether each rank owns only some of the experts, so that no rank can run the model alone.
    pub(crate) fn divides_experts(&self) -> bool {
        self.arrangement.expert_ranks > 1
    }

    pub(in crate::engine) fn layouts(&self) -> Vec<&UnitLayout> {
        self.units.iter().map(|unit| &unit.layout).collect()
    }

    pub(in crate::engine) fn trained_units(&self) -> impl Iterator<Item = (&Unit, &TrainingState)> {
        self.units.iter().filter_map(|unit| Some((&**unit, unit.training.as_ref()?)))
    }

    /// Returns the names of the parameters that stay gathered.
    pub(crate) fn persistent_set(&self) -> Vec<&str> {
        self.persistent_params().map(|param| param.name.as_str()).collect()
    }

    pub(crate) fn persistent_params(&self) -> impl Iterator<Item = &Param> {
        let persistent = self.units.iter().filter(|unit| unit.layout.persistent);
        persistent.flat_map(|unit| unit.layout.all_params()).map(|(id, _)| &self.spec.params[id.0])
    }

    pub(crate) fn counters(&self) -> GatherCounters {
        self.counters
    }

    /// Returns the device bytes that the model holds between passes, without any base that it shares.
    pub(crate) fn held_bytes(&self) -> usize {
        self.units[self.shared_units..].iter().map(|unit| unit.held_bytes()).sum()
    }

    pub(crate) fn was_busy_since(&mut self, began: Instant) {
        self.busy = self.busy.map(|busy| busy + began.elapsed());
    }

    /// Returns the number of optimizer updates that were applied.
    pub(crate) fn updates(&self) -> u64 {
        self.updates
    }

    pub(in crate::engine) fn add_loss(&mut self, loss: Tensor) -> Result<()> {
        self.loss_sum = Some(match self.loss_sum.take() {
            Some(sum) => sum.f_add(&loss)?,
            None => loss,
        });
        Ok(())
    }

    /// Returns whether the model belongs to the engine that has this counter of bytes.
    pub(in crate::engine) fn is_counted_in(&self, held_bytes: &Rc<Cell<usize>>) -> bool {
        Rc::ptr_eq(&self.owner.0, held_bytes)
    }

    /// Returns the stage at which the backward pass ends, or an error for a frozen model.
    pub(in crate::engine) fn first_trained_stage(&self) -> Result<usize> {
        let trained = self.trained_units().flat_map(|(unit, _)| unit.layout.all_params());
        match trained.map(|(id, _)| self.spec.params[id.0].stage).min() {
            Some(stage) => Ok(stage),
            None => bad_input!("this model is frozen; add it with `add_trainable` to train it"),
        }
    }
}

/// Marks a model as one engine's. When it is dropped, the memory that the model has freed returns to the system.
struct Owner(Rc<Cell<usize>>);

impl Drop for Owner {
    fn drop(&mut self) {
        memory::trim();
    }
}

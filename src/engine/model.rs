//! One rank's share of one model.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::Serialize;
use tch::Tensor;

use super::buffer::BufferAllocator;
use super::layout::{Setting, UnitLayout, units_of_stages};
use super::unit::Unit;
use super::{Engine, Placement};
use crate::error::{Error, Result, bad_input};
use crate::model::{HfAssets, ModelSource, ModelSpec, Param};
use crate::reporter::Silent;
use crate::torch::memory;

/// A model's shards, its persistent set and, if it is trained, its optimizer state. Dropping it frees them all.
///
/// It is not `Clone`, so no copy of it can exist without its shards.
pub struct Model {
    pub(crate) spec: Rc<ModelSpec>,
    pub(crate) assets: HfAssets,
    /// Dropout is applied, with masks from this seed, while there is one.
    pub(crate) dropout_seed: Option<u64>,
    /// The time of its passes and updates. A GPU runs behind the host, so there it is not known.
    pub(crate) busy: Option<Duration>,
    pub(super) units: Vec<Rc<Unit>>,
    /// So many of the first are another model's.
    shared: usize,
    /// The units that each stage reads.
    pub(super) stage_units: Vec<Vec<usize>>,
    pub(super) updates: u64,
    /// The sum of this rank's losses since the last update. It stays on the device until then.
    pub(super) losses: Option<Tensor>,
    pub(super) counters: Counters,
    /// Last, so that it drops after the tensors.
    owner: Owner,
}

/// What one model's passes have moved to this rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct Counters {
    /// Units gathered.
    pub gathers: u64,
    /// Bytes of them that came from other ranks.
    pub gathered_bytes: u64,
    /// Gathers that a persistent copy saved.
    pub persistent_hits: u64,
}

/// A model to add to an engine.
#[derive(Clone, Copy)]
pub(crate) struct LoadRequest<'model> {
    pub source: &'model ModelSource,
    pub placement: &'model Placement,
    pub trains: bool,
    /// A model with the same frozen base, whose units this one is to share.
    pub base: Option<&'model Model>,
}

impl Model {
    /// `fill` gives each new unit its values.
    pub(super) fn new(
        engine: &Engine,
        request: LoadRequest,
        fill: impl Fn(&Unit) -> Result<()>,
    ) -> Result<Self> {
        let LoadRequest { source, placement, trains, base } = request;
        let (spec, device) = (source.spec.clone(), engine.compute.device);
        let mut units = base.map(|base| base.base_units(engine)).transpose()?.unwrap_or_default();
        let setting = Setting {
            placement,
            trains,
            kind: engine.compute.kind,
            rank: engine.group.rank,
            ranks: engine.group.size,
        };
        let layouts = UnitLayout::of_model(&spec, |param| base.is_none() || param.is_adapter(), setting);
        // All are allocated before any is filled, so that a lack of room shows at once.
        let (allocator, shared) = (BufferAllocator::new(device, &engine.offload_dir), units.len());
        for layout in layouts {
            units.push(Rc::new(Unit::allocate(layout, &allocator, device, &engine.held)?));
        }
        units[shared..].iter().try_for_each(|unit| fill(unit))?;
        let assets = match base {
            Some(base) => base.assets.clone().describing(source),
            None => HfAssets::read(source, &Silent)?,
        };
        Ok(Self {
            stage_units: units_of_stages(&spec, units.iter().map(|unit| &unit.layout)),
            spec,
            assets,
            dropout_seed: None,
            busy: (!device.is_cuda()).then_some(Duration::ZERO),
            units,
            shared,
            updates: 0,
            losses: None,
            counters: Counters::default(),
            owner: Owner(engine.held.clone()),
        })
    }

    fn base_units(&self, engine: &Engine) -> Result<Vec<Rc<Unit>>> {
        let units: Vec<_> = self.units.iter().filter(|unit| !unit.layout.class.of_adapter).cloned().collect();
        match self.belongs_to(engine) && units.iter().all(|unit| unit.training.is_none()) {
            true => Ok(units),
            false => Err(Error::Failure("only a frozen base in the same engine can be shared".into())),
        }
    }

    /// The names of the parameters that stay gathered.
    pub(crate) fn persistent_set(&self) -> Vec<&str> {
        self.persistent_params().map(|param| param.name.as_str()).collect()
    }

    /// Its transfers so far.
    pub(crate) fn counters(&self) -> Counters {
        self.counters
    }

    pub(crate) fn persistent_params(&self) -> impl Iterator<Item = &Param> {
        let persistent = self.units.iter().filter(|unit| unit.layout.persistent);
        persistent.flat_map(|unit| &unit.layout.params).map(|(id, _)| &self.spec.params[id.0])
    }

    /// On the device, between passes.
    pub(crate) fn held_bytes(&self) -> usize {
        self.units[self.shared..].iter().map(|unit| unit.held_bytes()).sum()
    }

    pub(crate) fn was_busy_since(&mut self, began: Instant) {
        self.busy = self.busy.map(|busy| busy + began.elapsed());
    }

    /// What it holds more while all of it is gathered.
    pub(crate) fn bytes_to_gather(&self, engine: &Engine) -> u64 {
        let away = self
            .units
            .iter()
            .filter(|unit| !unit.layout.is_whole() || unit.shard.on(engine.compute.device).is_none());
        away.map(|unit| unit.layout.bytes(unit.layout.len) as u64).sum()
    }

    pub(crate) fn updates(&self) -> u64 {
        self.updates
    }

    pub(super) fn belongs_to(&self, engine: &Engine) -> bool {
        Rc::ptr_eq(&self.owner.0, &engine.held)
    }

    /// The backward pass ends there.
    pub(super) fn first_trained_stage(&self) -> Result<usize> {
        let trained =
            self.units.iter().filter(|unit| unit.training.is_some()).flat_map(|unit| &unit.layout.params);
        match trained.map(|(id, _)| self.spec.params[id.0].stage).min() {
            Some(stage) => Ok(stage),
            None => bad_input!("this model is frozen; add it with `add_trainable` to train it"),
        }
    }
}

/// Marks a model as one engine's, and returns the memory that it has freed to the system.
struct Owner(Rc<Cell<usize>>);

impl Drop for Owner {
    fn drop(&mut self) {
        memory::trim();
    }
}

//! Performs the transfers of one pass: ZeRO-3's prefetch, all-gather and reductions. `schedule` gives their order.

use std::collections::BTreeMap;

use tch::{Kind, Tensor};

use super::schedule::Transfer;
use super::shards::buffer::{Fetch, Store};
use super::shards::unit::TrainingState;
use super::{Engine, Model};
use crate::distributed::Collective;
use crate::error::{Error, Result};
use crate::ops::{Compute, ParamId, Stored, Weights};

/// The transfers of one pass that are in flight, and the buffers that they fill. Each map is keyed by a unit's index.
pub(super) struct CommScheduler<'pass> {
    engine: &'pass Engine,
    compute: Compute,
    pub model: &'pass mut Model,
    prefetches: BTreeMap<usize, Fetch>,
    all_gathers: BTreeMap<usize, Collective<'pass>>,
    /// The whole weights of the units that are gathered.
    gathered: BTreeMap<usize, Tensor>,
    /// The whole gradients that the backward pass is accumulating in.
    gradients: BTreeMap<usize, Tensor>,
    reduce_scatters: BTreeMap<usize, ReduceScatterState<'pass>>,
    /// Each all-reduce, with the gradient shard that its result replaces.
    all_reduces: BTreeMap<usize, (Collective<'pass>, Tensor)>,
    /// The gradient shard that is being copied back to the host, with its unit.
    offloading: Option<(usize, Store)>,
}

struct ReduceScatterState<'pass> {
    collective: Collective<'pass>,
    /// The gradient shard of the step's earlier passes, which the result is added to.
    accumulated: Fetch,
}

impl<'pass> CommScheduler<'pass> {
    pub fn new(engine: &'pass Engine, model: &'pass mut Model) -> Self {
        Self {
            engine,
            compute: engine.compute,
            model,
            prefetches: BTreeMap::new(),
            all_gathers: BTreeMap::new(),
            gathered: BTreeMap::new(),
            gradients: BTreeMap::new(),
            reduce_scatters: BTreeMap::new(),
            all_reduces: BTreeMap::new(),
            offloading: None,
        }
    }

    pub fn perform(&mut self, transfer: Transfer) -> Result<()> {
        match transfer {
            Transfer::Prefetch(unit) => self.prefetch(unit),
            Transfer::AllGather(unit) => self.all_gather(unit),
            Transfer::WaitForAllGather(unit) => self.wait_for_all_gather(unit),
            Transfer::Free(unit) => {
                self.gathered.remove(&unit);
                Ok(())
            }
            Transfer::AllocateGradient(unit) => self.allocate_gradient(unit),
            Transfer::ReduceScatter(unit) => self.reduce_scatter(unit),
            Transfer::WaitForReduceScatter(unit) => self.wait_for_reduce_scatter(unit),
            Transfer::AllReduce(unit) => self.all_reduce(unit),
            Transfer::WaitForAllReduce(unit) => self.wait_for_all_reduce(unit),
        }
    }

    /// The copy runs on its own stream, or on a thread for a file, so it overlaps with the next two stages' compute.
    fn prefetch(&mut self, index: usize) -> Result<()> {
        self.prefetches.insert(index, self.model.units[index].shard.fetch(self.compute.device)?);
        Ok(())
    }

    fn all_gather(&mut self, index: usize) -> Result<()> {
        let Model { units, counters, .. } = &mut *self.model;
        let unit = &units[index];
        let prefetch = self.prefetches.remove(&index);
        if let Some(whole) = &*unit.persistent_copy.borrow() {
            counters.persistent_hits += 1;
            self.gathered.insert(index, whole.shallow_clone());
            return Ok(());
        }

        let layout = &unit.layout;
        let shard = prefetch.map_or_else(|| unit.shard.fetch(self.compute.device), Ok)?.wait()?;
        if layout.is_whole() && self.engine.group.size > 1 {
            counters.persistent_hits += u64::from(layout.persistent);
            self.gathered.insert(index, shard);
        } else {
            counters.gathers += 1;
            counters.gathered_bytes += layout.bytes(layout.len - layout.shard_len()) as u64;
            self.all_gathers.insert(index, self.engine.shard_group(layout).all_gather(&shard)?);
        }
        Ok(())
    }

    /// On a GPU it is the compute stream that waits, and not the host.
    fn wait_for_all_gather(&mut self, index: usize) -> Result<()> {
        let Some(collective) = self.all_gathers.remove(&index) else { return Ok(()) };
        let whole = collective.wait()?;
        let unit = &self.model.units[index];
        if unit.layout.persistent {
            unit.persistent_copy.replace(Some(whole.shallow_clone()));
        }
        self.gathered.insert(index, whole);
        Ok(())
    }

    fn allocate_gradient(&mut self, index: usize) -> Result<()> {
        let unit = &self.model.units[index];
        let unreduced = unit.training.as_ref().and_then(|training| training.unreduced.take());
        let buffer = match unreduced.or_else(|| self.unsharded_gradient(index)) {
            Some(gradient) => gradient,
            None => Tensor::f_zeros([unit.layout.len as i64], (Kind::Float, self.compute.device))?,
        };
        self.gradients.insert(index, buffer);
        Ok(())
    }

    /// Returns the unit's own gradient if the backward pass can accumulate in it.
    fn unsharded_gradient(&self, index: usize) -> Option<Tensor> {
        let unit = &self.model.units[index];
        let is_usable = unit.layout.accumulates_in_place(self.compute);
        let gradient = unit.training.as_ref().filter(|_| is_usable)?.gradient.on(self.compute.device);
        gradient.map(Tensor::shallow_clone)
    }

    /// The collective overlaps with the backward of the next stage.
    fn reduce_scatter(&mut self, index: usize) -> Result<()> {
        let unit = self.model.units[index].clone();
        let Some((whole, training)) = self.gradients.remove(&index).zip(unit.training.as_ref()) else {
            return Ok(());
        };
        if self.unsharded_gradient(index).is_some() {
            return Ok(());
        }

        let group = self.engine.shard_group(&unit.layout);
        let collective = if unit.layout.is_whole() {
            group.completed(&whole)
        } else {
            group.reduce_scatter(&whole.f_to_kind(self.engine.reduce_kind())?)?
        };
        let accumulated = self.fetch_gradient(index, training)?;
        self.reduce_scatters.insert(index, ReduceScatterState { collective, accumulated });
        Ok(())
    }

    fn wait_for_reduce_scatter(&mut self, index: usize) -> Result<()> {
        let unit = self.model.units[index].clone();
        let Some((state, training)) = self.reduce_scatters.remove(&index).zip(unit.training.as_ref()) else {
            return Ok(());
        };
        let total = state.accumulated.wait()?.f_add_(&state.collective.wait()?)?;
        self.store_gradient(index, training, &total)
    }

    /// The collective overlaps with the backward of the next stage.
    fn all_reduce(&mut self, index: usize) -> Result<()> {
        let unit = self.model.units[index].clone();
        let Some(training) = &unit.training else { return Ok(()) };
        let own = self.fetch_gradient(index, training)?.wait()?;
        let group = self.engine.replica_group(&unit.layout);
        self.all_reduces.insert(index, (group.all_reduce(&own.f_to_kind(self.engine.reduce_kind())?)?, own));
        Ok(())
    }

    fn wait_for_all_reduce(&mut self, index: usize) -> Result<()> {
        let unit = self.model.units[index].clone();
        let Some(((collective, mut own), training)) =
            self.all_reduces.remove(&index).zip(unit.training.as_ref())
        else {
            return Ok(());
        };
        let sum = collective.wait()?;
        if sum.f_kind()? != own.f_kind()? {
            own.f_copy_(&sum)?;
        }
        self.store_gradient(index, training, &own)
    }

    fn fetch_gradient(&mut self, index: usize, training: &TrainingState) -> Result<Fetch> {
        // An earlier result of the same unit may still be on its way to the host.
        if self.offloading.as_ref().is_some_and(|(offloaded, _)| *offloaded == index) {
            self.wait_for_offload()?;
        }
        training.gradient.fetch(self.compute.device)
    }

    fn store_gradient(&mut self, index: usize, training: &TrainingState, shard: &Tensor) -> Result<()> {
        self.wait_for_offload()?;
        self.offloading = Some((index, training.gradient.store(shard)?));
        Ok(())
    }

    fn wait_for_offload(&mut self) -> Result<()> {
        if let Some((_, store)) = self.offloading.take() {
            store.wait()?;
        }
        Ok(())
    }

    /// Ends the pass. Afterwards none of its transfers is in flight.
    pub fn finish(mut self) -> Result<()> {
        self.wait_for_offload()?;
        for (index, gradient) in self.gradients {
            if let Some(training) = &self.model.units[index].training {
                training.unreduced.replace(Some(gradient));
            }
        }
        let in_flight = self.all_gathers.len()
            + self.prefetches.len()
            + self.reduce_scatters.len()
            + self.all_reduces.len();
        if in_flight > 0 {
            return Err(Error::Failure("a pass ended with a transfer in flight".into()));
        }
        Ok(())
    }

    /// Returns views of a stage's parameters, and of their gradients, in the units that are gathered or accumulating.
    pub fn weights(&self, stage: usize) -> Result<Weights> {
        let spec = &self.model.spec;
        let mut weights = Weights {
            lora: spec.lora.clone(),
            token_rows: spec.token_rows.clone(),
            expert_group: self.engine.expert_group(self.model),
            ..Weights::default()
        };
        for (id, flat) in self.flat_views(stage, &self.gathered)? {
            let param = &spec.params[id.0];
            let stored = if let Some(format) = param.quantized {
                Stored::Quantized { format, blocks: flat, shape: param.shape.clone(), compute: self.compute }
            } else {
                Stored::Dense(flat.f_view(param.shape.as_slice())?)
            };
            weights.values.insert(spec.read_as(id), stored);
        }
        for (id, flat) in self.flat_views(stage, &self.gradients)? {
            weights.gradients.insert(spec.read_as(id), flat.f_view(spec.params[id.0].shape.as_slice())?);
        }
        Ok(weights)
    }

    /// Returns each of the stage's parameters as a flat view of its unit's buffer, if `buffers` has that unit.
    fn flat_views(&self, stage: usize, buffers: &BTreeMap<usize, Tensor>) -> Result<Vec<(ParamId, Tensor)>> {
        let Model { units, stage_units, spec, .. } = &*self.model;
        let mut views = Vec::new();
        for index in &stage_units[stage] {
            let Some(buffer) = buffers.get(index) else { continue };
            let layout = &units[*index].layout;
            for (id, elements) in layout.params().iter().filter(|(id, _)| spec.stages[stage].1.contains(id)) {
                let start = layout.stored_len(elements.start) as i64;
                views.push((*id, buffer.f_narrow(0, start, layout.stored_len(elements.len()) as i64)?));
            }
        }
        Ok(views)
    }
}

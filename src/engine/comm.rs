//! Performs the transfers of one pass: ZeRO-3's prefetch, all-gather and reduce-scatter. `schedule` gives their order.

use std::collections::BTreeMap;

use tch::{Kind, Tensor};

use super::buffer::Fetch;
use super::schedule::Transfer;
use super::{Engine, Model};
use crate::distributed::Collective;
use crate::error::{Error, Result};
use crate::ops::{Compute, ParamId, Stored, Weights};
use crate::torch::AsyncCopy;

/// The transfers of one pass that are in flight, and the buffers that they fill. Each map is keyed by a unit's index.
pub(super) struct CommScheduler<'pass> {
    engine: &'pass Engine,
    compute: Compute,
    pub model: &'pass mut Model,
    prefetches: BTreeMap<usize, Fetch>,
    all_gathers: BTreeMap<usize, Collective<'pass>>,
    /// The whole weights of the units that are gathered.
    gathered: BTreeMap<usize, Tensor>,
    /// The whole fp32 gradients that the backward pass is accumulating in.
    gradients: BTreeMap<usize, Tensor>,
    reduce_scatters: BTreeMap<usize, ReduceScatterState<'pass>>,
    /// The gradient shard that is being copied back to the host, with its unit.
    offloading: Option<(usize, AsyncCopy)>,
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
        if layout.is_whole() {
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
        let len = self.model.units[index].layout.len as i64;
        let buffer = match self.unsharded_gradient(index) {
            Some(gradient) => gradient,
            None => Tensor::f_zeros([len], (Kind::Float, self.compute.device))?,
        };
        self.gradients.insert(index, buffer);
        Ok(())
    }

    /// Returns the unit's own gradient if all of it is on the device. The backward pass then accumulates in place, and
    /// a replicated model's gradient is all-reduced only at the update.
    fn unsharded_gradient(&self, index: usize) -> Option<Tensor> {
        let unit = &self.model.units[index];
        let gradient =
            unit.training.as_ref().filter(|_| unit.layout.is_whole())?.gradient.on(self.compute.device);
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

        // A tied unit is reduced twice in a pass, and its first result may still be on its way to the host.
        if self.offloading.as_ref().is_some_and(|(offloaded, _)| *offloaded == index) {
            self.wait_for_offload()?;
        }
        let group = self.engine.shard_group(&unit.layout);
        let collective = if unit.layout.is_whole() {
            group.completed(&whole)
        } else {
            group.reduce_scatter(&whole.f_to_kind(self.engine.reduce_kind())?)?
        };
        let accumulated = training.gradient.fetch(self.compute.device)?;
        self.reduce_scatters.insert(index, ReduceScatterState { collective, accumulated });
        Ok(())
    }

    fn wait_for_reduce_scatter(&mut self, index: usize) -> Result<()> {
        let unit = self.model.units[index].clone();
        let Some((state, training)) = self.reduce_scatters.remove(&index).zip(unit.training.as_ref()) else {
            return Ok(());
        };
        let total = state.accumulated.wait()?.f_add_(&state.collective.wait()?)?;
        self.wait_for_offload()?;
        self.offloading = training.gradient.store(&total)?.map(|copy| (index, copy));
        Ok(())
    }

    fn wait_for_offload(&mut self) -> Result<()> {
        if let Some((_, copy)) = self.offloading.take() {
            let _ = copy.wait()?;
        }
        Ok(())
    }

    /// Ends the pass. Afterwards none of its transfers is in flight.
    pub fn finish(mut self) -> Result<()> {
        self.wait_for_offload()?;
        if !self.all_gathers.is_empty() || !self.prefetches.is_empty() || !self.reduce_scatters.is_empty() {
            return Err(Error::Failure("a pass ended with a transfer in flight".into()));
        }
        Ok(())
    }

    /// Returns views of a stage's parameters, and of their gradients, in the units that are gathered or accumulating.
    pub fn weights(&self, stage: usize) -> Result<Weights> {
        let spec = &self.model.spec;
        let mut weights =
            Weights { lora: spec.lora.clone(), token_rows: spec.token_rows.clone(), ..Weights::default() };
        for (id, flat) in self.flat_views(stage, &self.gathered)? {
            let param = &spec.params[id.0];
            let stored = if param.quantized {
                Stored::Nf4 { blocks: flat, shape: param.shape.clone(), compute: self.compute }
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
            for (id, elements) in layout.params.iter().filter(|(id, _)| spec.stages[stage].1.contains(id)) {
                let start = layout.stored_len(elements.start) as i64;
                views.push((*id, buffer.f_narrow(0, start, layout.stored_len(elements.len()) as i64)?));
            }
        }
        Ok(views)
    }
}

//! The transfers of one pass. An offloaded shard is fetched two stages ahead, a unit is gathered one stage ahead,
//! and gradients go out one stage behind.
//!
//! Which collectives run, and in what order, depends on the model and its updates, and never on the data.

use std::collections::BTreeMap;
use std::ops::Range;

use tch::{Kind, Tensor};

use super::Model;
use super::buffer::Fetch;
use super::layout::UnitLayout;
use crate::distributed::{Collective, ProcessGroup};
use crate::error::{Error, Result};
use crate::ops::{Compute, ParamId, Stored, Weights};
use crate::torch::AsyncCopy;

pub(super) struct CommScheduler<'pass> {
    group: &'pass ProcessGroup,
    compute: Compute,
    pub model: &'pass mut Model,
    keeps_all: bool,
    fetching: BTreeMap<usize, Fetch>,
    incoming: BTreeMap<usize, Collective<'pass>>,
    /// The slots: gathered units that the current stage or the next reads.
    gathered: BTreeMap<usize, Tensor>,
    /// Whole units' gradients that are being summed.
    summing: BTreeMap<usize, Tensor>,
    /// The one that is being reduced, with the sum of earlier passes that it will be added to.
    outgoing: Option<(usize, Collective<'pass>, Fetch)>,
    /// The one that is on its way back to the host.
    storing: Option<(usize, AsyncCopy)>,
}

impl<'pass> CommScheduler<'pass> {
    pub fn new(group: &'pass ProcessGroup, compute: Compute, model: &'pass mut Model) -> Self {
        let (fetching, gathered, incoming, summing) = Default::default();
        Self {
            group,
            compute,
            model,
            keeps_all: false,
            fetching,
            gathered,
            incoming,
            summing,
            outgoing: None,
            storing: None,
        }
    }

    /// It releases no unit, and so gathers none twice.
    pub fn keeping_all(self) -> Self {
        Self { keeps_all: true, ..self }
    }

    /// The weights of the first of these stages, while those of the other two set off. Others are released.
    pub fn weights(&mut self, stages: [Option<usize>; 3]) -> Result<Weights> {
        let [now, next, later] =
            stages.map(|stage| stage.map(|stage| self.model.stage_units[stage].clone()).unwrap_or_default());
        let units = &self.model.units;
        self.gathered.retain(|unit, _| {
            self.keeps_all || now.contains(unit) || next.contains(unit) || units[*unit].layout.persistent
        });
        now.iter().chain(&next).try_for_each(|&unit| self.request(unit))?;
        for unit in later {
            if !self.is_requested(unit) && self.model.units[unit].shard.on(self.compute.device).is_none() {
                self.fetching.insert(unit, self.model.units[unit].shard.fetch(self.compute.device)?);
            }
        }
        for &unit in &now {
            if let Some(transfer) = self.incoming.remove(&unit) {
                let (whole, state) = (transfer.wait()?, &self.model.units[unit]);
                if state.layout.persistent {
                    state.copy.replace(Some(whole.shallow_clone()));
                }
                self.gathered.insert(unit, whole);
            }
        }
        let mut weights = Weights { lora: self.model.spec.lora.clone(), ..Weights::default() };
        for (id, layout, flat) in self.places(stages[0], &self.gathered)? {
            let shape = self.model.spec.params[id.0].shape.clone();
            let stored = match layout.class.quantized {
                true => Stored::Nf4 { blocks: flat, shape, kind: self.compute.kind },
                false => Stored::Dense(flat.f_view(shape.as_slice())?),
            };
            weights.values.insert(id, stored);
        }
        Ok(weights)
    }

    fn is_requested(&self, unit: usize) -> bool {
        self.gathered.contains_key(&unit) || self.incoming.contains_key(&unit)
    }

    fn request(&mut self, index: usize) -> Result<()> {
        if self.is_requested(index) {
            return Ok(());
        }
        let Model { units, counters, .. } = &mut *self.model;
        let (unit, layout) = (&units[index], &units[index].layout);
        if let Some(whole) = &*unit.copy.borrow() {
            counters.persistent_hits += 1;
            self.gathered.insert(index, whole.shallow_clone());
            return Ok(());
        }
        let shard =
            self.fetching.remove(&index).map_or_else(|| unit.shard.fetch(self.compute.device), Ok)?.wait()?;
        if layout.replicated {
            counters.persistent_hits += u64::from(layout.persistent);
            self.gathered.insert(index, shard);
        } else {
            counters.gathers += 1;
            counters.gathered_bytes += layout.bytes(layout.len - layout.shard_len()) as u64;
            self.incoming.insert(index, self.group.all_gather(&shard)?);
        }
        Ok(())
    }

    /// Gives `weights` the buffers that the stage's gradients add into.
    pub fn open_gradients(&mut self, stage: usize, weights: &mut Weights) -> Result<()> {
        for &index in &self.model.stage_units[stage] {
            let unit = &self.model.units[index];
            if unit.training.is_some() && !self.summing.contains_key(&index) {
                let zeros = || Tensor::f_zeros([unit.layout.len as i64], (Kind::Float, self.compute.device));
                self.summing.insert(index, self.whole_gradient(index).map_or_else(zeros, Ok)?);
            }
        }
        for (id, _, flat) in self.places(Some(stage), &self.summing)? {
            weights.gradients.insert(id, flat.f_view(self.model.spec.params[id.0].shape.as_slice())?);
        }
        Ok(())
    }

    /// One that is here in full is summed in place. A replica's meets the others' at the update.
    fn whole_gradient(&self, unit: usize) -> Option<Tensor> {
        let unit = Some(&self.model.units[unit]).filter(|unit| unit.layout.is_whole())?;
        unit.training.as_ref()?.gradient.on(self.compute.device).map(Tensor::shallow_clone)
    }

    /// Sends off a stage's gradients. Those of small parameters, which every stage adds to, wait for `finish`.
    pub fn close_gradients(&mut self) -> Result<()> {
        let units = &self.model.units;
        let done: Vec<_> =
            self.summing.extract_if(.., |unit, _| units[*unit].layout.class.stage.is_some()).collect();
        done.into_iter().try_for_each(|(unit, sum)| self.reduce(unit, &sum))
    }

    fn reduce(&mut self, index: usize, sum: &Tensor) -> Result<()> {
        self.land_outgoing()?;
        let unit = self.model.units[index].clone();
        if let Some(training) = unit.training.as_ref().filter(|_| self.whole_gradient(index).is_none()) {
            // A tied unit may be the very one that is still being stored.
            self.storing.take_if(|(stored, _)| *stored == index).map(|(_, copy)| copy.wait()).transpose()?;
            let transfer = if unit.layout.is_whole() {
                self.group.completed(sum)
            } else {
                self.group.reduce_scatter(sum)?
            };
            self.outgoing = Some((index, transfer, training.gradient.fetch(self.compute.device)?));
        }
        Ok(())
    }

    fn land_outgoing(&mut self) -> Result<()> {
        if let Some((unit, transfer, earlier)) = self.outgoing.take()
            && let Some(training) = &self.model.units[unit].training
        {
            let total = earlier.wait()?.f_add_(&transfer.wait()?)?;
            self.storing.take().map(|(_, copy)| copy.wait()).transpose()?;
            self.storing = training.gradient.store(&total)?.map(|copy| (unit, copy));
        }
        Ok(())
    }

    /// After this, no transfer of the pass is under way.
    pub fn finish(mut self) -> Result<()> {
        while let Some((unit, sum)) = self.summing.pop_first() {
            self.reduce(unit, &sum)?;
        }
        self.land_outgoing()?;
        self.storing.map(|(_, copy)| copy.wait()).transpose()?;
        match self.incoming.is_empty() && self.fetching.is_empty() {
            true => Ok(()),
            false => Err(Error::Failure("a pass ended before a stage that it had fetched".into())),
        }
    }

    /// The stage's parameters, as flat views of those of its units that are in `buffers`.
    fn places(
        &self,
        stage: Option<usize>,
        buffers: &BTreeMap<usize, Tensor>,
    ) -> Result<Vec<(ParamId, &UnitLayout, Tensor)>> {
        let (Model { units, stage_units, spec, .. }, Some(stage)) = (&*self.model, stage) else {
            return Ok(Vec::new());
        };
        let mut places = Vec::new();
        for (layout, buffer) in
            stage_units[stage].iter().filter_map(|unit| Some((&units[*unit].layout, buffers.get(unit)?)))
        {
            for (id, Range { start, end }) in
                layout.params.iter().filter(|(id, _)| spec.stages[stage].1.contains(id))
            {
                let flat =
                    buffer.f_narrow(0, layout.stored(*start) as i64, layout.stored(end - start) as i64)?;
                places.push((*id, layout, flat));
            }
        }
        Ok(places)
    }
}

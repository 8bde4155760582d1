//! The transfers of one pass: units come in one stage ahead, and gradients go out one unit behind.
//!
//! Which collectives run, and in what order, depends on the model and its version, and never on the data.

use std::collections::{BTreeMap, HashMap};

use tch::{Kind, Tensor};

use super::Model;
use crate::error::{Error, Result};
use crate::ops::{ParamId, Weights};
use crate::torch::{Group, Transfer};

pub(super) struct Traffic<'pass> {
    group: &'pass Group,
    pub model: &'pass mut Model,
    /// The slots: gathered units that the current stage reads, and those on their way for the next.
    gathered: BTreeMap<usize, Tensor>,
    incoming: BTreeMap<usize, Transfer<'pass>>,
    /// Whole units' gradients that are being summed, and the one that is being reduced.
    summing: BTreeMap<usize, Tensor>,
    outgoing: Option<(usize, Transfer<'pass>)>,
}

impl<'pass> Traffic<'pass> {
    pub fn new(group: &'pass Group, model: &'pass mut Model) -> Self {
        let (gathered, incoming, summing) = Default::default();
        Self { group, model, gathered, incoming, summing, outgoing: None }
    }

    /// The weights of `stage`, while those of `next` set off. Others are released.
    pub fn weights(&mut self, stage: Option<usize>, next: Option<usize>) -> Result<Weights> {
        let units_of = |stage: Option<usize>| stage.map(|stage| self.model.layout.stage_units[stage].clone());
        let (now, next) = (units_of(stage).unwrap_or_default(), units_of(next).unwrap_or_default());
        let layout = &self.model.layout;
        self.gathered
            .retain(|unit, _| now.contains(unit) || next.contains(unit) || layout.units[*unit].persistent);
        for &unit in now.iter().chain(&next) {
            self.request(unit)?;
        }
        for &unit in &now {
            if let Some(transfer) = self.incoming.remove(&unit) {
                let whole = transfer.wait()?;
                if self.model.layout.units[unit].persistent {
                    self.model.units[unit].copy = Some((self.model.version, whole.shallow_clone()));
                }
                self.gathered.insert(unit, whole);
            }
        }
        let values = stage.map(|stage| self.views(stage, &self.gathered)).transpose()?;
        Ok(Weights { values: values.unwrap_or_default(), ..Weights::default() })
    }

    fn request(&mut self, unit: usize) -> Result<()> {
        if self.gathered.contains_key(&unit) || self.incoming.contains_key(&unit) {
            return Ok(());
        }
        let Model { layout, units, version, counters, .. } = &mut *self.model;
        let state = &mut units[unit];
        state.copy.take_if(|(copied, _)| copied != version);
        let at_hand =
            if layout.replicated { Some(&state.shard) } else { state.copy.as_ref().map(|(_, copy)| copy) };
        if let Some(whole) = at_hand {
            counters.persistent_hits += 1;
            self.gathered.insert(unit, whole.shallow_clone());
        } else {
            let elements = layout.units[unit].len - layout.shard_len(unit);
            counters.gathers += 1;
            counters.gathered_bytes += (elements * state.shard.f_kind()?.elt_size_in_bytes()) as u64;
            self.incoming.insert(unit, self.group.all_gather(&state.shard)?);
        }
        Ok(())
    }

    /// Gives `weights` the buffers that the stage's gradients add into.
    pub fn open_gradients(&mut self, stage: usize, weights: &mut Weights) -> Result<()> {
        let Model { layout, units, .. } = &*self.model;
        for &unit in &layout.stage_units[stage] {
            if let (Some(training), false) = (&units[unit].training, self.summing.contains_key(&unit)) {
                let sum = match layout.is_whole() {
                    true => training.gradient.shallow_clone(),
                    false => Tensor::f_zeros(
                        [layout.units[unit].len as i64],
                        (Kind::Float, training.gradient.device()),
                    )?,
                };
                self.summing.insert(unit, sum);
            }
        }
        weights.gradients = self.views(stage, &self.summing)?;
        Ok(())
    }

    /// Sends off a stage's gradients. The small unit's, which every stage adds to, wait for `finish`.
    pub fn close_gradients(&mut self) -> Result<()> {
        let small_unit = self.model.layout.small_unit;
        let done: Vec<_> = self.summing.extract_if(.., |unit, _| Some(*unit) != small_unit).collect();
        done.into_iter().try_for_each(|(unit, sum)| self.reduce(unit, &sum))
    }

    fn reduce(&mut self, unit: usize, sum: &Tensor) -> Result<()> {
        self.land_outgoing()?;
        // A whole gradient has been summed in place. A replica's meets the others' at the update.
        if !self.model.layout.is_whole() {
            self.outgoing = Some((unit, self.group.reduce_scatter(sum)?));
        }
        Ok(())
    }

    fn land_outgoing(&mut self) -> Result<()> {
        if let Some((unit, transfer)) = self.outgoing.take()
            && let Some(training) = &mut self.model.units[unit].training
        {
            let _ = training.gradient.f_add_(&transfer.wait()?)?;
        }
        Ok(())
    }

    /// After this, no transfer of the pass is under way.
    pub fn finish(mut self) -> Result<()> {
        while let Some((unit, sum)) = self.summing.pop_first() {
            self.reduce(unit, &sum)?;
        }
        self.land_outgoing()?;
        match self.incoming.is_empty() {
            true => Ok(()),
            false => Err(Error::Failure("a pass ended before a stage that it had fetched".into())),
        }
    }

    /// The stage's parameters, as views of those of its units that are in `buffers`.
    fn views(&self, stage: usize, buffers: &BTreeMap<usize, Tensor>) -> Result<HashMap<ParamId, Tensor>> {
        let Model { layout, blueprint, .. } = &*self.model;
        let units = layout.stage_units[stage]
            .iter()
            .filter_map(|unit| Some((&layout.units[*unit], buffers.get(unit)?)));
        let params =
            units.flat_map(|(unit, buffer)| unit.params.iter().map(move |(id, place)| (id, place, buffer)));
        params
            .filter(|(id, ..)| blueprint.stages[stage].1.contains(id))
            .map(|(id, place, buffer)| {
                let flat = buffer.f_narrow(0, place.start as i64, place.len() as i64)?;
                Ok((*id, flat.f_view(blueprint.params[id.0].shape.as_slice())?))
            })
            .collect()
    }
}

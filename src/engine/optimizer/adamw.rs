//! Fused AdamW on this rank's shards, a window at a time.
//!
//! Offloaded state streams through the GPU in a pipeline: while one window is updated, the next is uploaded and the
//! previous one downloaded. The host updates a unit itself only if it has the gradient too.

use std::ops::Range;

use tch::{Device, Tensor};

use crate::engine::Model;
use crate::engine::shards::buffer::{Buffer, Fetch, Store};
use crate::engine::shards::layout::windows;
use crate::engine::shards::unit::{TrainingState, Unit};
use crate::error::Result;
use crate::model::Param;
use crate::ops::Compute;
use crate::recipe::{Offload, OptimizerSettings, ParamGroup};
use crate::torch::{AdamStep, AdamWTensors, synchronize};

/// The settings of one update.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// The decay rates of the two moments.
    pub betas: [f64; 2],
    /// The term that is added to the denominator.
    pub epsilon: f64,
    /// The weight decay, which applies to matrices and never to norms or biases.
    pub weight_decay: f64,
    /// The largest gradient norm, or 0 for no clipping.
    pub clip: f64,
    /// Parameter groups with rates of their own. The first group that matches a parameter applies.
    pub(crate) groups: Vec<ParamGroup>,
}

impl AdamW {
    /// Makes settings with this learning rate, and with TRL's defaults for all else.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.0, clip: 1.0, groups: Vec::new() }
    }

    /// Makes the settings of a recipe's `[optimizer]`, with this learning rate and no schedule.
    pub(crate) fn of(settings: &OptimizerSettings, lr: f64) -> Self {
        let OptimizerSettings { betas, epsilon, weight_decay, clip, .. } = *settings;
        Self { lr, betas, epsilon, weight_decay, clip, groups: settings.groups.clone() }
    }

    /// Returns a parameter's learning rate and weight decay.
    fn rates_of(&self, param: &Param) -> (f64, f64) {
        let group = self.groups.iter().find(|group| group.params.matches(&param.name));
        let usual_decay = if param.decays() { self.weight_decay } else { 0.0 };
        (
            group.and_then(|group| group.lr).unwrap_or(self.lr),
            group.and_then(|group| group.weight_decay).unwrap_or(usual_decay),
        )
    }
}

/// A range of one unit's shard, whose values are on their way to the device that updates them.
struct FetchedWindow<'model> {
    unit: &'model Unit,
    training: &'model TrainingState,
    range: Range<usize>,
    weights: Fetch,
    gradient: Fetch,
    first_moment: Fetch,
    second_moment: Fetch,
}

/// Applies and clears the gradients, whose norm over all ranks is `norm`.
pub(in crate::engine) fn update(compute: Compute, model: &Model, adamw: &AdamW, norm: f64) -> Result<()> {
    let mut fetches = model.trained_units().flat_map(|(unit, training)| {
        let device = updating_device(unit, compute);
        windows(unit.layout.shard_len()).map(move |range| FetchedWindow::new(unit, training, range, device))
    });
    let mut next = fetches.next().transpose()?;
    let mut stores = Vec::new();
    while let Some(current) = next {
        next = fetches.next().transpose()?;
        for store in std::mem::replace(&mut stores, current.update(compute, model, adamw, norm)?) {
            store.wait()?;
        }
    }
    for store in stores {
        store.wait()?;
    }

    // From here on the host may touch the pinned buffers, as a save does.
    let is_offloaded =
        |unit: &Unit| [unit.layout.offload, unit.layout.optimizer_offload] != [Offload::None; 2];
    if model.trained_units().any(|(unit, _)| is_offloaded(unit)) {
        synchronize(compute.device)?;
    }
    for (unit, training) in model.trained_units() {
        unit.persistent_copy.take();
        // The kernel zeroes the gradient that it is given, which was only a copy if the gradient lies elsewhere.
        if training.gradient.on(updating_device(unit, compute)).is_none() {
            training.gradient.clear()?;
        }
    }
    Ok(())
}

fn updating_device(unit: &Unit, compute: Compute) -> Device {
    if unit.layout.is_updated_on_host() { Device::Cpu } else { compute.device }
}

impl<'model> FetchedWindow<'model> {
    fn new(
        unit: &'model Unit,
        training: &'model TrainingState,
        range: Range<usize>,
        device: Device,
    ) -> Result<Self> {
        let fetch = |buffer: &Buffer| buffer.part(range.clone())?.fetch(device);
        Ok(Self {
            weights: fetch(unit.master_weights())?,
            gradient: fetch(&training.gradient)?,
            first_moment: fetch(&training.first_moment)?,
            second_moment: fetch(&training.second_moment)?,
            unit,
            training,
            range,
        })
    }

    /// Updates the window, and starts to store the results.
    fn update(self, compute: Compute, model: &Model, adamw: &AdamW, norm: f64) -> Result<Vec<Store>> {
        let Self { unit, training, range, .. } = self;
        let weights = self.weights.wait()?;
        let gradient = self.gradient.wait()?;
        let first_moment = self.first_moment.wait()?;
        let second_moment = self.second_moment.wait()?;
        let rounds_in_place = unit.layout.has_master() && unit.shard.on(weights.device()).is_some();

        // Pieces with the same rates are updated by one fused kernel.
        let mut groups: Vec<(_, Vec<AdamWTensors>)> = Vec::new();
        for piece in unit.layout.pieces_in(range.clone()) {
            let start = (piece.in_shard.start - range.start) as i64;
            let part = |values: &Tensor| values.f_narrow(0, start, piece.in_shard.len() as i64);
            let tensors = AdamWTensors {
                weights: part(&weights)?,
                gradient: part(&gradient)?,
                first_moment: part(&first_moment)?,
                second_moment: part(&second_moment)?,
                rounded: rounds_in_place.then(|| unit.shard.read(piece.in_shard.clone())).transpose()?,
            };
            let rates = adamw.rates_of(&model.spec.params[piece.param.0]);
            match groups.iter_mut().find(|(known, _)| *known == rates) {
                Some((_, members)) => members.push(tensors),
                None => groups.push((rates, vec![tensors])),
            }
        }
        let AdamW { betas, epsilon, clip, .. } = *adamw;
        // The formula is that of `torch.nn.utils.clip_grad_norm_`.
        let gradient_divisor = if clip > 0.0 { ((norm + 1e-6) / clip).max(1.0) } else { 1.0 };
        for ((lr, weight_decay), members) in groups {
            let step = AdamStep { step: model.updates, lr, betas, epsilon, weight_decay, gradient_divisor };
            compute.adamw(members, &step)?;
        }

        let store = |buffer: &Buffer, values: &Tensor| buffer.part(range.clone())?.store(values);
        let mut stores = vec![
            store(unit.master_weights(), &weights)?,
            store(&training.first_moment, &first_moment)?,
            store(&training.second_moment, &second_moment)?,
        ];
        if unit.layout.has_master() && !rounds_in_place {
            stores.push(store(&unit.shard, &weights.f_to_kind(unit.layout.kind)?)?);
        }
        Ok(stores)
    }
}

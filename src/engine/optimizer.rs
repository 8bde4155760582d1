//! The optimizer's update: the global gradient norm, clipping, and fused AdamW on this rank's shards.

use std::time::Instant;

use tch::{Kind, Tensor};

use super::buffer::Buffer;
use super::layout::windows;
use super::unit::{TrainingState, Unit};
use super::{Engine, Model};
use crate::error::{Error, Result};
use crate::model::Param;
use crate::ops::{Compute, OpKind};
use crate::recipe::ParamGroup;
use crate::torch::{AdamStep, AdamWTensors, catch_out_of_memory, synchronize};

/// fp32 sums of squares lose digits over more elements than this.
const ELEMENTS_IN_A_SUM: i64 = 1 << 20;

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

impl Engine {
    /// Applies and clears the gradients of the passes since the last step, and returns their norm before clipping.
    ///
    /// If a gradient or a loss was not finite on any rank, no rank updates anything, and the norm is not finite.
    pub fn step(&mut self, model: &mut Model, adamw: &AdamW) -> Result<f64> {
        self.require_usable(model)?;
        model.first_trained_stage()?;
        self.world.enter("the optimizer's update");
        catch_out_of_memory(|| self.clip_and_update(model, adamw))
    }

    fn clip_and_update(&self, model: &mut Model, adamw: &AdamW) -> Result<f64> {
        self.profile.ended(OpKind::Waiting);
        let began = Instant::now();
        let norm = self.gradient_norm(model)?;
        model.updates += u64::from(norm.is_finite());
        model.loss_sum = None;
        for (unit, training) in trained(model) {
            if norm.is_finite() {
                update(self.compute, model, unit, training, adamw, norm)?;
                unit.persistent_copy.take();
            } else {
                training.gradient.clear()?;
            }
        }
        self.profile.ended(OpKind::Optimizer);
        model.was_busy_since(began);
        Ok(norm)
    }

    /// Collective. All-reduces the gradients of replicated units, and returns the norm over all ranks. The norm is NaN if
    /// any rank's loss was not finite.
    fn gradient_norm(&self, model: &Model) -> Result<f64> {
        let device = self.compute.device;
        for (_, TrainingState { gradient, .. }) in trained(model).filter(|(unit, _)| unit.layout.replicated) {
            let sum = self.group.all_reduce(&gradient.fetch(device)?.wait()?)?.wait()?;
            if let Some(copy) = gradient.store(&sum)? {
                let _ = copy.wait()?;
            }
        }
        synchronize(device)?;

        // Tensors can be stacked only on one device, so offloaded gradients are summed apart.
        let mut on_device = Vec::new();
        let mut offloaded = Vec::new();
        for (_, TrainingState { gradient, .. }) in
            trained(model).filter(|(unit, _)| !unit.layout.replicated || self.group.rank == 0)
        {
            let squares = if gradient.home() == device { &mut on_device } else { &mut offloaded };
            for window in windows(gradient.len()) {
                for part in gradient.read(window)?.f_split(ELEMENTS_IN_A_SUM, 0)? {
                    squares.push(part.f_dot(&part)?);
                }
            }
        }
        let mut own = 0.0;
        for squares in [on_device, offloaded].iter().filter(|squares| !squares.is_empty()) {
            own += f64::try_from(Tensor::f_stack(squares, 0)?.f_sum(Kind::Double)?)?;
        }
        let losses = model.loss_sum.as_ref().map_or(Ok(0.0), f64::try_from)?;
        Ok(self.group.sum(&[if losses.is_finite() { own } else { f64::NAN }])?[0].sqrt())
    }
}

fn trained(model: &Model) -> impl Iterator<Item = (&Unit, &TrainingState)> {
    model.units.iter().filter_map(|unit| Some((&**unit, unit.training.as_ref()?)))
}

/// Updates one unit on the device that has its moments. Whatever lies elsewhere is copied there a window at a time.
fn update(
    compute: Compute,
    model: &Model,
    unit: &Unit,
    training: &TrainingState,
    adamw: &AdamW,
    norm: f64,
) -> Result<()> {
    let AdamW { betas, epsilon, clip, .. } = *adamw;
    // The formula is that of `torch.nn.utils.clip_grad_norm_`.
    let gradient_divisor = if clip > 0.0 { ((norm + 1e-6) / clip).max(1.0) } else { 1.0 };
    let home = training.first_moment.home();
    let rounds_in_place = unit.layout.has_master() && unit.shard.on(home).is_some();

    for window in windows(unit.layout.shard_len()) {
        let read = |buffer: &Buffer| Ok::<_, Error>(buffer.read(window.clone())?.f_to_device(home)?);
        let weights = read(unit.master_weights())?;
        let gradient = read(&training.gradient)?;
        let first_moment = read(&training.first_moment)?;
        let second_moment = read(&training.second_moment)?;

        // Pieces with the same rates are updated by one fused kernel.
        let mut groups: Vec<(_, Vec<AdamWTensors>)> = Vec::new();
        for piece in unit.layout.pieces_in(window.clone()) {
            let start = (piece.in_shard.start - window.start) as i64;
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
        for ((lr, weight_decay), members) in groups {
            let step = AdamStep { step: model.updates, lr, betas, epsilon, weight_decay, gradient_divisor };
            compute.adamw(members, &step)?;
        }

        unit.master_weights().write(window.start, &weights)?;
        training.first_moment.write(window.start, &first_moment)?;
        training.second_moment.write(window.start, &second_moment)?;
        if unit.layout.has_master() && !rounds_in_place {
            // The weights are rounded first, so that half as many bytes cross to the device.
            unit.shard.write(window.start, &weights.f_to_kind(unit.layout.kind)?)?;
        }
    }

    // The kernel zeroes the gradient that it is given, which was only a copy if the gradient lies elsewhere.
    if training.gradient.on(home).is_none() {
        training.gradient.clear()?;
    }
    Ok(())
}

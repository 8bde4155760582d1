//! The optimizer's update: the global gradient norm, clipping, and fused AdamW on this rank's shards.

use std::time::Instant;

use tch::{Kind, Tensor};

use super::buffer::Buffer;
use super::comm::CommScheduler;
use super::layout::windows;
use super::schedule::final_reductions;
use super::unit::{TrainingState, Unit};
use super::{Engine, Model};
use crate::error::{Error, Result};
use crate::model::Param;
use crate::ops::{Compute, OpKind};
use crate::recipe::ParamGroup;
use crate::torch::{AdamStep, AdamWTensors, catch_out_of_memory, synchronize, upload};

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

/// The sums over all ranks that one update has made.
pub(crate) struct StepTotals {
    /// The gradient's norm before clipping. It is not finite if the update was skipped.
    pub grad_norm: f64,
    /// The FLOPs of all passes that `Engine::flops` has counted.
    pub flops: f64,
    pub metrics: Vec<f64>,
}

impl Engine {
    /// Applies and clears the gradients of the passes since the last step, and returns their norm before clipping.
    ///
    /// If a gradient or a loss was not finite on any rank, no rank updates anything, and the norm is not finite.
    pub fn step(&mut self, model: &mut Model, adamw: &AdamW) -> Result<f64> {
        let nothing = Tensor::f_zeros([0], (Kind::Double, self.compute.device))?;
        Ok(self.step_and_sum(model, adamw, &nothing)?.grad_norm)
    }

    /// Does what `step` does, and sums the flat fp64 `metrics` over the ranks in the same wait for the device.
    pub(crate) fn step_and_sum(
        &mut self,
        model: &mut Model,
        adamw: &AdamW,
        metrics: &Tensor,
    ) -> Result<StepTotals> {
        self.require_usable(model)?;
        model.first_trained_stage()?;
        self.world.enter("the optimizer's update");
        if !std::mem::take(&mut model.is_reduced) {
            self.interrupted = true;
            catch_out_of_memory(|| self.finish_reductions(model))?;
            self.interrupted = false;
        }
        catch_out_of_memory(|| self.clip_and_update(model, adamw, metrics))
    }

    fn clip_and_update(&self, model: &mut Model, adamw: &AdamW, metrics: &Tensor) -> Result<StepTotals> {
        self.profile.ended(OpKind::Waiting);
        let began = Instant::now();
        let totals = self.sum_over_ranks(model, metrics)?;
        let norm = totals.grad_norm;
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
        Ok(totals)
    }

    /// Collective. Makes the reductions that a step's last pass would have overlapped with its backward.
    fn finish_reductions(&self, model: &mut Model) -> Result<()> {
        let transfers = final_reductions(&model.layouts());
        let mut comm = CommScheduler::new(self, model);
        for transfer in transfers {
            comm.perform(transfer)?;
        }
        comm.finish()
    }

    /// Collective. Unless gradients are offloaded, this is the step's only wait for the device.
    fn sum_over_ranks(&self, model: &Model, metrics: &Tensor) -> Result<StepTotals> {
        let device = self.compute.device;
        let counted = || trained(model).filter(|(unit, _)| unit.layout.own_replica == 0);
        if counted().any(|(_, training)| training.gradient.home() != device) {
            synchronize(device)?;
        }
        let mut squares = vec![Tensor::f_zeros([1], (Kind::Float, device))?];
        let mut offloaded_squares = 0.0;
        for (_, TrainingState { gradient, .. }) in counted() {
            if let Some(gradient) = gradient.on(device) {
                squares.push(self.compute.sums_of_squares(gradient)?);
                continue;
            }
            for window in windows(gradient.len()) {
                offloaded_squares += f64::try_from(
                    self.compute.sums_of_squares(&gradient.read(window)?)?.f_sum(Kind::Double)?,
                )?;
            }
        }
        // Zero times a loss that is not finite is NaN, and so then is the norm.
        if let Some(loss) = &model.loss_sum {
            squares.push(loss.f_mul_scalar(0.0)?.f_to_kind(Kind::Float)?.f_view([1])?);
        }

        let squares = Tensor::f_cat(&squares, 0)?.f_sum_dim_intlist(0, true, Kind::Double)?;
        let from_host = upload(&[offloaded_squares, self.flops.take()], device)?;
        let mut sums = self.group.sum_tensor(&Tensor::f_cat(&[&squares, &from_host, metrics], 0)?)?;
        let metrics = sums.split_off(3);
        Ok(StepTotals { grad_norm: (sums[0] + sums[1]).sqrt(), flops: sums[2], metrics })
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

//! The end of a step: the last reductions and the global gradient norm, which decides on clipping and on the update.

use std::time::Instant;

use tch::{Kind, Tensor};

use super::adamw::update;
use crate::engine::comm::CommScheduler;
use crate::engine::schedule::final_reductions;
use crate::engine::shards::layout::windows;
use crate::engine::shards::unit::TrainingState;
use crate::engine::{AdamW, Engine, Model};
use crate::error::Result;
use crate::ops::OpKind;
use crate::torch::{catch_out_of_memory, synchronize, upload};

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
        if norm.is_finite() {
            update(self.compute, model, adamw, norm)?;
        } else {
            for (_, training) in model.trained_units() {
                training.gradient.clear()?;
            }
        }
        self.profile.ended(OpKind::Optimizer);
        model.was_busy_since(began);
        Ok(totals)
    }

    /// Collective. Makes the reductions that a step's last pass would have overlapped with its backward.
    pub(in crate::engine) fn finish_reductions(&self, model: &mut Model) -> Result<()> {
        let transfers = final_reductions(&model.layouts());
        let mut comm = CommScheduler::new(self, model);
        for transfer in transfers {
            comm.perform(transfer)?;
        }
        comm.finish()
    }

    /// Collective. Unless something is offloaded, this is the step's only wait for the device.
    fn sum_over_ranks(&self, model: &Model, metrics: &Tensor) -> Result<StepTotals> {
        let device = self.compute.device;
        let counted = || model.trained_units().filter(|(unit, _)| unit.layout.own_replica() == 0);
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

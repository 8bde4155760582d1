//! The engine's check of itself: its kernels, its update, its copies and its collectives.

use tch::{Device, Kind, Tensor};

use super::Engine;
use super::buffer::BufferAllocator;
use super::connections::check_collectives;
use crate::error::{Error, Result};
use crate::ops::check::{CheckResult, Scope, check_kernels, relative_error};
use crate::ops::random;
use crate::recipe::Offload;
use crate::torch::{AdamStep, AdamWTensors, synchronize};

const ELEMENTS: usize = 100_008;

impl Engine {
    /// Collective. Returns the worst result of any rank for each check.
    pub(crate) fn check_itself(&self, scope: Scope) -> Result<Vec<CheckResult>> {
        self.world.enter("the check of the device");
        let mut own = check_kernels(self.compute, scope);
        if matches!(scope, Scope::StartUp | Scope::Thorough) {
            own.push(CheckResult::new("AdamW", self.check_update(), 1e-5));
            let must_pin = matches!(scope, Scope::Thorough);
            own.push(CheckResult::new("copies to and from the host", self.check_copies(must_pin), 0.0));
        }
        if matches!(scope, Scope::Thorough) && self.group.size > 1 {
            // The other ranks may still be checking their kernels, which takes longer than a collective may wait.
            self.world.agree(Ok(()))?;
            own.extend(check_collectives(&self.group)?);
        }
        // A full device is no fault of its kernels.
        let mut failures = own.iter().filter_map(|result| result.failure.as_ref());
        let out_of_memory = failures.find(|error| matches!(error, Error::OutOfMemory(_))).cloned();
        let all = self.world.all_gather_object(out_of_memory.map_or(Ok(own.clone()), Err))?;
        let badness = |result: &&CheckResult| result.error.unwrap_or(f64::INFINITY);
        let worst = |index| {
            all.iter()
                .filter_map(|results| results.get(index))
                .max_by(|one, other| badness(one).total_cmp(&badness(other)))
        };
        Ok((0..own.len()).filter_map(worst).cloned().collect())
    }

    /// Returns the error of the gradient's norm and of the fused AdamW kernel against their formulas.
    fn check_update(&self) -> Result<f64> {
        let draw = |key| random::normal(key, 0..ELEMENTS, 1.0);
        let [weights, gradient, first, second] = [draw(0)?, draw(1)?, draw(2)?, draw(3)?.f_abs()?];
        let adam = AdamStep {
            step: 3,
            lr: 0.1,
            betas: [0.8, 0.9],
            epsilon: 1e-2,
            weight_decay: 0.5,
            gradient_divisor: 2.0,
        };
        let copy = |values: &Tensor| values.f_mul_scalar(1.0)?.f_to_device(self.compute.device);
        let [new_weights, new_gradient, new_first, new_second] =
            [copy(&weights)?, copy(&gradient)?, copy(&first)?, copy(&second)?];
        let rounded = new_gradient.f_to_kind(Kind::BFloat16)?;
        let piece = AdamWTensors {
            weights: new_weights.shallow_clone(),
            gradient: new_gradient.shallow_clone(),
            first_moment: new_first.shallow_clone(),
            second_moment: new_second.shallow_clone(),
            rounded: Some(rounded.shallow_clone()),
        };
        let squares = self.compute.sums_of_squares(&new_gradient)?.f_sum(None)?;
        let error_of_squares = relative_error(&squares, &gradient.f_square()?.f_sum(None)?)?;
        self.compute.adamw(vec![piece], &adam)?;
        if !rounded.f_equal(&new_weights.f_to_kind(Kind::BFloat16)?)? {
            return Err(Error::Failure("the weights are rounded wrongly".into()));
        }

        let gradient = gradient.f_div_scalar(adam.gradient_divisor)?;
        let first = first.f_lerp(&gradient, 1.0 - adam.betas[0])?;
        let second = second.f_lerp(&gradient.f_square()?, 1.0 - adam.betas[1])?;
        let [first_bias, second_bias] = adam.betas.map(|beta| 1.0 - beta.powi(adam.step as i32));
        let change = first.f_div(&second.f_div_scalar(second_bias)?.f_sqrt()?.f_add_scalar(adam.epsilon)?)?;
        let weights = weights
            .f_mul_scalar(1.0 - adam.lr * adam.weight_decay)?
            .f_sub(&change.f_mul_scalar(adam.lr / first_bias)?)?;
        Ok(error_of_squares
            + relative_error(&new_weights, &weights)?
            + relative_error(&new_gradient, &gradient.f_zeros_like()?)?
            + relative_error(&new_first, &first)?
            + relative_error(&new_second, &second)?)
    }

    /// Sends a buffer to the device and back several times with no wait on the host, as an offloaded gradient goes.
    fn check_copies(&self, must_pin: bool) -> Result<f64> {
        let device = self.compute.device;
        let elements = 40 * ELEMENTS;
        let rounds = 5;
        let buffer = match BufferAllocator::new(device, &self.offload_dir).zeros(
            elements,
            Kind::Float,
            Offload::Cpu,
            true,
        ) {
            // Only a run that offloads needs pinned memory, and such a run meets the same error as it loads.
            Err(_) if !must_pin => return Ok(0.0),
            buffer => buffer?,
        };
        for _ in 0..rounds {
            buffer.store(&buffer.fetch(device)?.wait()?.f_add_scalar(1.0)?)?.wait()?;
        }
        synchronize(device)?;
        relative_error(&buffer.read(0..elements)?, &Tensor::f_full([1], rounds, (Kind::Float, Device::Cpu))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libtorchs_update_and_the_tuned_one_both_give_the_formula() {
        let options = crate::EngineOptions { device: crate::DeviceChoice::Cpu, ..Default::default() };
        let mut engine = Engine::new(&crate::World::alone(), &options).unwrap();
        for compute in [engine.compute, crate::ops::Compute::PORTABLE] {
            engine.compute = compute;
            assert!(engine.check_update().unwrap() < 1e-5);
        }
    }
}

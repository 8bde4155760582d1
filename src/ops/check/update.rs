//! The check of the optimizer's kernels.

use tch::{Kind, Tensor};

use super::relative_error;
use crate::error::{Error, Result};
use crate::ops::{Compute, random};
use crate::torch::{AdamStep, AdamWTensors};

const ELEMENTS: usize = 100_008;

/// Returns the error of the gradient's norm and of the fused AdamW kernel against their formulas.
pub(super) fn error_of_update(compute: Compute) -> Result<f64> {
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
    let copy = |values: &Tensor| values.f_mul_scalar(1.0)?.f_to_device(compute.device);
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
    let squares = compute.sums_of_squares(&new_gradient)?.f_sum(None)?;
    let error_of_squares = relative_error(&squares, &gradient.f_square()?.f_sum(None)?)?;
    compute.adamw(vec![piece], &adam)?;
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

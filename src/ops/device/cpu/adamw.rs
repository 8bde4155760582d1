//! AdamW in a single sweep over memory, since memory bandwidth bounds its speed.

use half::bf16;

use super::Cpu;
use crate::error::Result;
use crate::torch::{AdamStep, AdamWTensors, Float, floats_mut, for_each};

/// A run is short enough that its weights are still in the L1 cache when they are rounded to bf16.
const ELEMENTS_IN_A_RUN: usize = 1 << 10;
const ELEMENTS_IN_A_TASK: usize = 1 << 16;

impl Cpu {
    pub(in crate::ops) fn adamw(self, pieces: &mut [AdamWTensors], adam: &AdamStep) -> Result<()> {
        let mut tasks = Vec::new();
        for AdamWTensors { weights, gradient, first_moment, second_moment, rounded } in pieces {
            let [weights, gradient, exp_avg, exp_avg_sq] = [weights, gradient, first_moment, second_moment]
                .map(|tensor| floats_mut::<f32>(tensor).map(|all| all.chunks_mut(ELEMENTS_IN_A_TASK)));
            let mut rounded = rounded
                .as_mut()
                .map(floats_mut::<bf16>)
                .transpose()?
                .unwrap_or_default()
                .chunks_mut(ELEMENTS_IN_A_TASK);
            tasks.extend(
                weights?
                    .zip(gradient?)
                    .zip(exp_avg?.zip(exp_avg_sq?))
                    .map(|state| (state, rounded.next().unwrap_or_default())),
            );
        }

        let [bias_correction1, bias_correction2] = adam.betas.map(|beta| 1.0 - beta.powf(adam.step as f64));
        let [one_minus_beta1, one_minus_beta2] = adam.betas.map(|beta| (1.0 - beta) as f32);
        let decay = (1.0 - adam.lr * adam.weight_decay) as f32;
        let step_size = (adam.lr / bias_correction1) as f32;
        let clip = adam.gradient_divisor.recip() as f32;
        let unbias = bias_correction2.sqrt().recip() as f32;
        let epsilon = adam.epsilon as f32;

        for_each(tasks.into_iter(), move |(((weights, gradient), (exp_avg, exp_avg_sq)), rounded)| {
            self.vectorized(
                #[inline(always)]
                move || {
                    for start in (0..weights.len()).step_by(ELEMENTS_IN_A_RUN) {
                        let run = start..weights.len().min(start + ELEMENTS_IN_A_RUN);
                        let moments = exp_avg[run.clone()].iter_mut().zip(&mut exp_avg_sq[run.clone()]);
                        for ((weight, gradient), (exp_avg, exp_avg_sq)) in
                            weights[run.clone()].iter_mut().zip(&mut gradient[run.clone()]).zip(moments)
                        {
                            let clipped = clip * std::mem::take(gradient);
                            *exp_avg = one_minus_beta1.mul_add(clipped - *exp_avg, *exp_avg);
                            *exp_avg_sq =
                                one_minus_beta2.mul_add(clipped * clipped - *exp_avg_sq, *exp_avg_sq);
                            *weight = *weight * decay
                                - step_size * *exp_avg / exp_avg_sq.sqrt().mul_add(unbias, epsilon);
                        }
                        for (rounded, &weight) in
                            rounded.get_mut(run.clone()).unwrap_or_default().iter_mut().zip(&weights[run])
                        {
                            *rounded = bf16::of(weight);
                        }
                    }
                },
            )
        })
    }
}

//! The whole update in one sweep over memory, which is what bounds its speed.

use half::bf16;

use super::Cpu;
use crate::error::Result;
use crate::ops::AdamWTensors;
use crate::torch::{AdamStep, Float, floats_mut, for_each};

/// The weights are still in the first cache when they are rounded.
const ELEMENTS_IN_A_RUN: usize = 1 << 10;
const ELEMENTS_IN_A_TASK: usize = 1 << 16;

impl Cpu {
    pub(in crate::ops) fn adamw(self, pieces: &mut [AdamWTensors], adam: &AdamStep) -> Result<()> {
        let mut tasks = Vec::new();
        for AdamWTensors { state, rounded } in pieces {
            let [weights, gradient, first, second] = state
                .each_mut()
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
                    .zip(first?.zip(second?))
                    .map(|state| (state, rounded.next().unwrap_or_default())),
            );
        }
        let [first_bias, second_bias] = adam.betas.map(|beta| 1.0 - beta.powf(adam.step as f64));
        let [first_share, second_share] = adam.betas.map(|beta| (1.0 - beta) as f32);
        let (kept, rate) = ((1.0 - adam.lr * adam.weight_decay) as f32, (adam.lr / first_bias) as f32);
        let (clip, unbias, epsilon) =
            (adam.gradient_divisor.recip() as f32, second_bias.sqrt().recip() as f32, adam.epsilon as f32);
        for_each(tasks.into_iter(), move |(((weights, gradient), (first, second)), rounded)| {
            self.vectorized(
                #[inline(always)]
                move || {
                    for start in (0..weights.len()).step_by(ELEMENTS_IN_A_RUN) {
                        let run = start..weights.len().min(start + ELEMENTS_IN_A_RUN);
                        let moments = first[run.clone()].iter_mut().zip(&mut second[run.clone()]);
                        for ((weight, gradient), (first, second)) in
                            weights[run.clone()].iter_mut().zip(&mut gradient[run.clone()]).zip(moments)
                        {
                            let clipped = clip * std::mem::take(gradient);
                            *first = first_share.mul_add(clipped - *first, *first);
                            *second = second_share.mul_add(clipped * clipped - *second, *second);
                            *weight = *weight * kept - rate * *first / second.sqrt().mul_add(unbias, epsilon);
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

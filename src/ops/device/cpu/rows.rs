//! Row-wise kernels for RMSNorm, RoPE, SwiGLU and the head's softmax. Each makes one sweep over memory.

use tch::{Device, Kind, Tensor};

use super::math::{dot, exponentiate, sigmoid};
use super::{Cpu, for_kind};
use crate::error::Result;
use crate::torch::{Float, floats, floats_mut, for_each, for_each_with_scratch};

/// A task of this many elements is enough work to be worth giving to a thread.
const ELEMENTS_IN_A_TASK: usize = 1 << 15;

fn empty(shape: &[i64], kind: Kind) -> Result<Tensor> {
    Ok(Tensor::f_empty(shape, (kind, Device::Cpu))?)
}

/// Returns the matrix's row width, and the number of elements in a task of whole rows.
fn row_and_task_len(matrix: &Tensor) -> Result<(usize, usize)> {
    let width = matrix.size2()?.1 as usize;
    Ok((width, ELEMENTS_IN_A_TASK.next_multiple_of(width)))
}

#[inline(always)]
fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (dot(row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

impl Cpu {
    /// Computes RMSNorm, and returns it in the dtype `kind`. `input` and `gain` must be fp32.
    pub(in crate::ops) fn rms_norm(
        self,
        input: &Tensor,
        gain: &Tensor,
        epsilon: f64,
        kind: Kind,
    ) -> Result<Tensor> {
        for_kind!(kind, self.rms_norm_in(input, floats(gain)?, epsilon as f32))
    }

    fn rms_norm_in<T: Float>(self, input: &Tensor, gain: &[f32], epsilon: f32) -> Result<Tensor> {
        let mut output = empty(&input.size(), T::KIND)?;
        let (width, task) = row_and_task_len(input)?;
        for_each(
            floats_mut::<T>(&mut output)?.chunks_mut(task).zip(floats::<f32>(input)?.chunks(task)),
            |(output, input)| {
                self.vectorized(
                    #[inline(always)]
                    || {
                        for (output, input) in output.chunks_mut(width).zip(input.chunks(width)) {
                            let scale = inverse_rms(input, epsilon);
                            for ((output, input), gain) in output.iter_mut().zip(input).zip(gain) {
                                *output = T::of(input * scale * gain);
                            }
                        }
                    },
                )
            },
        )?;
        Ok(output)
    }

    /// Returns the gradients of the input and of the gain.
    pub(in crate::ops) fn rms_norm_backward(
        self,
        grad_output: &Tensor,
        input: &Tensor,
        gain: &Tensor,
        epsilon: f64,
    ) -> Result<[Tensor; 2]> {
        for_kind!(
            grad_output.f_kind()?,
            self.rms_norm_backward_in(grad_output, input, floats(gain)?, epsilon as f32)
        )
    }

    fn rms_norm_backward_in<T: Float>(
        self,
        grad_output: &Tensor,
        input: &Tensor,
        gain: &[f32],
        epsilon: f32,
    ) -> Result<[Tensor; 2]> {
        let mut grad_input = empty(&input.size(), Kind::Float)?;
        let (width, task) = row_and_task_len(input)?;
        let mut grad_gain = empty(&[input.numel().div_ceil(task) as i64, width as i64], Kind::Float)?;
        let outputs = floats_mut::<f32>(&mut grad_input)?
            .chunks_mut(task)
            .zip(floats_mut::<f32>(&mut grad_gain)?.chunks_mut(width));
        let inputs = floats::<T>(grad_output)?.chunks(task).zip(floats::<f32>(input)?.chunks(task));
        for_each_with_scratch(
            outputs.zip(inputs),
            width,
            |((grad_input, grad_gain), (grad_output, input)), scratch| {
                self.vectorized(
                    #[inline(always)]
                    || {
                        let grad_normed = &mut scratch[..width];
                        let gain = &gain[..width];
                        let grad_gain = &mut grad_gain[..width];
                        grad_gain.fill(0.0);
                        for ((grad_input, grad_output), input) in grad_input
                            .chunks_mut(width)
                            .zip(grad_output.chunks(width))
                            .zip(input.chunks(width))
                        {
                            let scale = inverse_rms(input, epsilon);
                            let grad_output = &grad_output[..width];
                            let input = &input[..width];
                            for index in 0..width {
                                grad_gain[index] += grad_output[index].get() * input[index] * scale;
                                grad_normed[index] = grad_output[index].get() * gain[index];
                            }
                            let along = dot(grad_normed, input) * scale * scale / width as f32;
                            for ((grad_input, grad_normed), input) in
                                grad_input.iter_mut().zip(&*grad_normed).zip(input)
                            {
                                *grad_input = scale * (grad_normed - input * along);
                            }
                        }
                    },
                )
            },
        )?;
        Ok([grad_input, grad_gain.f_sum_dim_intlist(0, false, Kind::Float)?])
    }

    /// Applies RoPE, given the cosines and the sines. A `direction` of -1 applies the inverse rotation.
    pub(in crate::ops) fn rotate(
        self,
        input: &Tensor,
        angles: [&Tensor; 2],
        head_dim: usize,
        direction: f32,
    ) -> Result<Tensor> {
        for_kind!(input.f_kind()?, self.rotate_in(input, angles, head_dim, direction))
    }

    fn rotate_in<T: Float>(
        self,
        input: &Tensor,
        [cos, sin]: [&Tensor; 2],
        head_dim: usize,
        direction: f32,
    ) -> Result<Tensor> {
        let mut output = empty(&input.size(), T::KIND)?;
        let (width, task) = row_and_task_len(input)?;
        let rotary_dim = cos.size3()?.2 as usize;
        let angles = floats::<T>(cos)?
            .chunks(task / width * rotary_dim)
            .zip(floats::<T>(sin)?.chunks(task / width * rotary_dim));
        for_each(
            floats_mut::<T>(&mut output)?.chunks_mut(task).zip(floats::<T>(input)?.chunks(task)).zip(angles),
            |((output, input), (cos, sin))| {
                self.vectorized(
                    #[inline(always)]
                    || {
                        let half = rotary_dim / 2;
                        for (token, (output, input)) in
                            output.chunks_mut(width).zip(input.chunks(width)).enumerate()
                        {
                            let cos = &cos[token * rotary_dim..][..half];
                            let sin = &sin[token * rotary_dim + half..][..half];
                            for (output, input) in output.chunks_mut(head_dim).zip(input.chunks(head_dim)) {
                                if rotary_dim < head_dim {
                                    output[rotary_dim..].copy_from_slice(&input[rotary_dim..]);
                                }
                                let (low, high) = output.split_at_mut(half);
                                let high = &mut high[..half];
                                let first = &input[..half];
                                let second = &input[half..][..half];
                                for index in 0..half {
                                    let cos = cos[index].get();
                                    let sin = direction * sin[index].get();
                                    low[index] = T::of(first[index].get() * cos - second[index].get() * sin);
                                    high[index] = T::of(second[index].get() * cos + first[index].get() * sin);
                                }
                            }
                        }
                    },
                )
            },
        )?;
        Ok(output)
    }

    /// Computes `silu(gate) * up`.
    pub(in crate::ops) fn swiglu(self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        for_kind!(gate.f_kind()?, self.swiglu_in(gate, up))
    }

    fn swiglu_in<T: Float>(self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        let mut output = empty(&gate.size(), T::KIND)?;
        let task = ELEMENTS_IN_A_TASK;
        let inputs = floats::<T>(gate)?.chunks(task).zip(floats::<T>(up)?.chunks(task));
        for_each(floats_mut::<T>(&mut output)?.chunks_mut(task).zip(inputs), |(output, (gate, up))| {
            self.vectorized(
                #[inline(always)]
                || {
                    for ((output, gate), up) in output.iter_mut().zip(gate).zip(up) {
                        *output = T::of(gate.get() * sigmoid(gate.get()) * up.get());
                    }
                },
            )
        })?;
        Ok(output)
    }

    /// Returns the gradients of `gate` and `up`.
    pub(in crate::ops) fn swiglu_backward(
        self,
        grad_output: &Tensor,
        gate: &Tensor,
        up: &Tensor,
    ) -> Result<Vec<Tensor>> {
        for_kind!(gate.f_kind()?, self.swiglu_backward_in(grad_output, gate, up))
    }

    fn swiglu_backward_in<T: Float>(
        self,
        grad_output: &Tensor,
        gate: &Tensor,
        up: &Tensor,
    ) -> Result<Vec<Tensor>> {
        let mut grad_gate = empty(&gate.size(), T::KIND)?;
        let mut grad_up = empty(&gate.size(), T::KIND)?;
        let task = ELEMENTS_IN_A_TASK;
        let outputs = floats_mut::<T>(&mut grad_gate)?
            .chunks_mut(task)
            .zip(floats_mut::<T>(&mut grad_up)?.chunks_mut(task));
        let inputs = floats::<T>(grad_output)?
            .chunks(task)
            .zip(floats::<T>(gate)?.chunks(task))
            .zip(floats::<T>(up)?.chunks(task));
        for_each(outputs.zip(inputs), |((grad_gate, grad_up), ((grad_output, gate), up))| {
            self.vectorized(
                #[inline(always)]
                || {
                    for (((grad_gate, grad_up), (grad_output, gate)), up) in
                        grad_gate.iter_mut().zip(grad_up).zip(grad_output.iter().zip(gate)).zip(up)
                    {
                        let grad_output = grad_output.get();
                        let gate = gate.get();
                        let sigmoid_gate = sigmoid(gate);
                        *grad_gate = T::of(
                            grad_output * up.get() * sigmoid_gate * (1.0 + gate * (1.0 - sigmoid_gate)),
                        );
                        *grad_up = T::of(grad_output * gate * sigmoid_gate);
                    }
                },
            )
        })?;
        Ok(vec![grad_gate, grad_up])
    }

    /// Replaces fp32 logits with `exp(logit - largest)`. Returns each row's largest logit and its sum, both as
    /// columns.
    pub(in crate::ops) fn exponentiate(self, logits: &mut Tensor) -> Result<[Tensor; 2]> {
        let mut stats = empty(&[logits.size2()?.0, 2], Kind::Float)?;
        let (width, task) = row_and_task_len(logits)?;
        let tasks = floats_mut::<f32>(logits)?
            .chunks_mut(task)
            .zip(floats_mut::<f32>(&mut stats)?.chunks_mut(2 * task / width));
        for_each(tasks, |(logits, stats)| {
            self.vectorized(
                #[inline(always)]
                || {
                    for (row, stats) in logits.chunks_mut(width).zip(stats.chunks_mut(2)) {
                        (stats[0], stats[1]) = exponentiate(row);
                    }
                },
            )
        })?;
        Ok([stats.f_narrow(1, 0, 1)?, stats.f_narrow(1, 1, 1)?])
    }
}

//! Launches the optimizer's kernels.

use tch::{Kind, Tensor};

use super::{CudaKernels, THREADS, VECTOR, div_ceil};
use crate::error::Result;
use crate::torch::Argument::Float;
use crate::torch::{AdamStep, AdamWTensors, Grid};

/// A thread sums this many vectors, which is few enough for fp32 to keep its digits.
const VECTORS_IN_A_SUM: i64 = 16;

impl CudaKernels {
    /// Returns partial sums of the squares of the flat `values`.
    pub(crate) fn sums_of_squares(&self, values: &Tensor) -> Result<Tensor> {
        let blocks = div_ceil(values.size1()?, VECTORS_IN_A_SUM * THREADS * VECTOR);
        let sums = self.empty(&[blocks], Kind::Float)?;
        let grid = Grid { blocks: [blocks, 1], threads: THREADS };
        // SAFETY: `sums` has an element for each block.
        unsafe { self.launch("sum_squares", grid, &[self.floats(values)?, self.floats(&sums)?]) }?;
        Ok(sums)
    }

    pub(crate) fn adamw(&self, piece: &AdamWTensors, adam: &AdamStep) -> Result<()> {
        let [first_correction, second_correction] = adam.betas.map(|beta| 1.0 - beta.powf(adam.step as f64));
        let tensors = [
            self.floats(&piece.weights)?,
            self.floats(&piece.gradient)?,
            self.floats(&piece.first_moment)?,
            self.floats(&piece.second_moment)?,
            self.matrix(&piece.rounded, Kind::BFloat16)?,
        ];
        let scalars = [
            adam.gradient_divisor.recip(),
            adam.lr * adam.weight_decay,
            1.0 - adam.betas[0],
            1.0 - adam.betas[1],
            adam.lr / first_correction,
            second_correction.sqrt().recip(),
            adam.epsilon,
        ];
        let arguments = [&tensors[..], &scalars.map(|scalar| Float(scalar as f32))].concat();
        let grid = Grid { blocks: [div_ceil(piece.weights.size1()?, THREADS * VECTOR), 1], threads: THREADS };
        // SAFETY: the kernel stays within the one row of each tensor.
        unsafe { self.launch("adamw", grid, &arguments) }
    }
}

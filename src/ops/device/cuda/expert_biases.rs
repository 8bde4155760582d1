//! Launches the biases and the clamped activation of gpt-oss's experts. `ends` is the second result of `sort_by_expert`.

use tch::Tensor;

use super::{CudaKernels, THREADS, row_lanes, tiles};
use crate::error::Result;
use crate::torch::Argument::Float;

impl CudaKernels {
    /// Adds to each sorted row its expert's row of `biases`, in place.
    pub(crate) fn add_expert_biases(&self, rows: &Tensor, biases: &Tensor, ends: &Tensor) -> Result<()> {
        let (count, width) = rows.size2()?;
        let arguments = [self.activations(biases)?, self.ints(ends)?, self.activations(rows)?];
        // SAFETY: `biases` has a row for each expert.
        unsafe { self.launch("add_expert_biases", tiles(count, width), &arguments) }
    }

    /// Adds each expert's sorted rows to its row of `sums`.
    pub(crate) fn sum_by_expert(&self, rows: &Tensor, ends: &Tensor, sums: &Tensor) -> Result<()> {
        let (experts, width) = sums.size2()?;
        let arguments = [self.activations(rows)?, self.ints(ends)?, self.floats(sums)?];
        // SAFETY: no end is past the last row.
        unsafe { self.launch("sum_by_expert", row_lanes(experts, width, THREADS), &arguments) }
    }

    /// Returns the activation of `gate_up` with its biases. With a `grad_output`, it returns the gradient of `gate_up` instead.
    pub(crate) fn clamped_gate(
        &self,
        [gate_up, biases, ends]: [&Tensor; 3],
        [alpha, limit]: [f64; 2],
        grad_output: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (rows, width) = gate_up.size2()?;
        let mut arguments = vec![
            self.activations(gate_up)?,
            self.activations(biases)?,
            self.ints(ends)?,
            Float(alpha as f32),
            Float(limit as f32),
        ];
        arguments.extend(grad_output.map(|gradient| self.activations(gradient)).transpose()?);
        let (kernel, columns) = if grad_output.is_some() {
            ("clamped_gate_backward", width)
        } else {
            ("clamped_gate", width / 2)
        };
        let result = self.empty(&[rows, columns], self.kind)?;
        arguments.push(self.activations(&result)?);
        // SAFETY: `biases` has a row for each expert, and every other matrix has one for each block.
        unsafe { self.launch(kernel, tiles(rows, width / 2), &arguments) }?;
        Ok(result)
    }
}

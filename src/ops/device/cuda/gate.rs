//! Launches the gate of an MLP. `function` is the number of an `Activation`.

use tch::Tensor;

use super::{CudaKernels, tiles};
use crate::error::Result;
use crate::torch::Argument::Int;

impl CudaKernels {
    pub(crate) fn gate(&self, [gate, up]: &[Tensor; 2], function: i32) -> Result<Tensor> {
        let (rows, columns) = gate.size2()?;
        let output = self.empty(&[rows, columns], self.kind)?;
        let arguments =
            [self.activations(gate)?, self.activations(up)?, Int(function), self.activations(&output)?];
        // SAFETY: all matrices have one shape.
        unsafe { self.launch("gate", tiles(rows, columns), &arguments) }?;
        Ok(output)
    }

    /// Fills the gradients of the gate and of up.
    pub(crate) fn gate_backward(
        &self,
        [gate, up]: &[Tensor; 2],
        function: i32,
        grad_output: &Tensor,
        [grad_gate, grad_up]: &[Tensor; 2],
    ) -> Result<()> {
        let (rows, columns) = gate.size2()?;
        let arguments = [
            self.activations(gate)?,
            self.activations(up)?,
            Int(function),
            self.activations(grad_output)?,
            self.activations(grad_gate)?,
            self.activations(grad_up)?,
        ];
        // SAFETY: all matrices have one shape.
        unsafe { self.launch("gate_backward", tiles(rows, columns), &arguments) }
    }
}

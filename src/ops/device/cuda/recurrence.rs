//! Launches the gates, the gated norm and the decoding step of DeltaNet and Mamba-2.

use tch::{Kind, Tensor};

use super::{CudaKernels, NormWeight, THREADS, VECTOR, WARP, add_parts, div_ceil, row_lanes};
use crate::error::Result;
use crate::ops::DeltaHeads;
use crate::torch::Argument::{Float, Int};
use crate::torch::{Argument, Grid};

/// A thread of the gates takes so many tokens, and a group of lanes in the norm's backward so many heads.
const ROWS_IN_A_BLOCK: i64 = 16;
const THREADS_OF_A_STEP: i64 = 128;

/// The inputs of the gates. Without `beta_logits`, beta is the time step.
pub(crate) struct GateInputs<'call> {
    pub step_logits: &'call Tensor,
    pub beta_logits: Option<&'call Tensor>,
    pub step_biases: Tensor,
    pub log_rates: Tensor,
    pub step_limits: [f64; 2],
}

impl CudaKernels {
    /// A head of the gated norm must fit into one warp.
    pub(crate) const WIDEST_GATED_NORM: i64 = WARP * VECTOR;

    /// Returns the logs of the decays and the betas, in fp32.
    pub(crate) fn decay_gates(&self, inputs: &GateInputs) -> Result<[Tensor; 2]> {
        let empty = || self.empty(&inputs.step_logits.size(), Kind::Float);
        let gates = [empty()?, empty()?];
        // SAFETY: the outputs have the shape of the logits.
        unsafe {
            self.launch_gates("decay_gates", inputs, &[self.floats(&gates[0])?, self.floats(&gates[1])?])
        }?;
        Ok(gates)
    }

    /// Returns the gradient of each tensor of logits, and adds to those of the biases and of the rates.
    pub(crate) fn decay_gates_backward(
        &self,
        inputs: &GateInputs,
        [grad_log_decays, grad_betas]: &[Tensor; 2],
        [grad_biases, grad_rates]: [Option<Tensor>; 2],
    ) -> Result<Vec<Tensor>> {
        let (tokens, heads) = inputs.step_logits.size2()?;
        let of_step = self.empty(&[tokens, heads], self.kind)?;
        let of_beta = inputs.beta_logits.map(|_| of_step.f_empty_like()).transpose()?;
        let parts = |gradient: &Option<Tensor>| {
            gradient
                .as_ref()
                .map(|_| self.empty(&[div_ceil(tokens, ROWS_IN_A_BLOCK), heads], Kind::Float))
                .transpose()
        };
        let (of_biases, of_rates) = (parts(&grad_biases)?, parts(&grad_rates)?);
        let others = [
            self.floats(grad_log_decays)?,
            self.floats(grad_betas)?,
            self.activations(&of_step)?,
            self.activations(&of_beta)?,
            self.floats(&of_biases)?,
            self.floats(&of_rates)?,
        ];
        // SAFETY: the gradients have the shape of the logits, and the parts have a row for each block.
        unsafe { self.launch_gates("decay_gates_backward", inputs, &others) }?;
        add_parts(grad_biases.as_ref(), of_biases)?;
        add_parts(grad_rates.as_ref(), of_rates)?;
        Ok([of_step].into_iter().chain(of_beta).collect())
    }

    /// # Safety
    /// `others` are the kernel's further arguments, with a column for each head.
    unsafe fn launch_gates(&self, kernel: &str, inputs: &GateInputs, others: &[Argument]) -> Result<()> {
        let (tokens, heads) = inputs.step_logits.size2()?;
        let shared = [
            self.activations(inputs.step_logits)?,
            self.activations(inputs.beta_logits)?,
            self.activations(&inputs.step_biases)?,
            self.activations(&inputs.log_rates)?,
            Float(inputs.step_limits[0] as f32),
            Float(inputs.step_limits[1] as f32),
        ];
        let grid = Grid { blocks: [div_ceil(tokens, ROWS_IN_A_BLOCK), div_ceil(heads, WARP)], threads: WARP };
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.launch(kernel, grid, &[&shared, others].concat()) }
    }

    /// Returns `rms_norm(input) * activation(gate)` for each head. `function` is the number of the activation.
    pub(crate) fn gated_norm(
        &self,
        inputs: &[Tensor; 2],
        norm: &NormWeight,
        function: i32,
    ) -> Result<Tensor> {
        let output = self.empty(&inputs[0].size(), self.kind)?;
        let (shared, groups) = self.gated_norm_arguments(inputs, norm, function)?;
        let grid = Grid {
            blocks: [div_ceil(output.numel() as i64 / norm.weight.size1()?, groups), 1],
            threads: THREADS,
        };
        // SAFETY: all matrices have one shape, and the kernel skips heads past the last.
        unsafe { self.launch("gated_norm", grid, &[&shared[..], &[self.activations(&output)?]].concat()) }?;
        Ok(output)
    }

    /// Returns the gradients of the input and of the gate, and adds to that of the weight.
    pub(crate) fn gated_norm_backward(
        &self,
        inputs: &[Tensor; 2],
        norm: &NormWeight,
        function: i32,
        grad_output: &Tensor,
    ) -> Result<Vec<Tensor>> {
        let width = norm.weight.size1()?;
        let (shared, groups) = self.gated_norm_arguments(inputs, norm, function)?;
        let blocks = div_ceil(grad_output.numel() as i64 / width, groups * ROWS_IN_A_BLOCK);
        let gradients =
            vec![self.empty(&grad_output.size(), self.kind)?, self.empty(&grad_output.size(), self.kind)?];
        let parts =
            norm.gradient.as_ref().map(|_| self.empty(&[blocks * groups, width], Kind::Float)).transpose()?;
        let others = [
            self.activations(grad_output)?,
            self.activations(&gradients[0])?,
            self.activations(&gradients[1])?,
            self.floats(&parts)?,
        ];
        let grid = Grid { blocks: [blocks, 1], threads: THREADS };
        // SAFETY: the shapes are those of the forward pass, and `parts` has a row for each group of lanes.
        unsafe { self.launch("gated_norm_backward", grid, &[&shared[..], &others].concat()) }?;
        add_parts(norm.gradient.as_ref(), parts)?;
        Ok(gradients)
    }

    /// Returns the arguments that both directions share, and the number of heads that a block takes at once.
    fn gated_norm_arguments(
        &self,
        [input, gate]: &[Tensor; 2],
        norm: &NormWeight,
        function: i32,
    ) -> Result<([Argument; 6], i64)> {
        let lanes = (div_ceil(norm.weight.size1()?, VECTOR) as u64).next_power_of_two() as i64;
        let arguments = [
            self.activations(input)?,
            self.activations(gate)?,
            self.activations(&norm.weight)?,
            Float(norm.epsilon),
            Int(function),
            Int(lanes as i32),
        ];
        Ok((arguments, THREADS / lanes))
    }

    /// Applies the rule to one token of each sequence, and updates the `states` of those that `advance`.
    pub(crate) fn delta_rule_step(
        &self,
        heads: DeltaHeads,
        [projected, log_decays, betas]: &[Tensor; 3],
        advances: &Tensor,
        states: &Tensor,
    ) -> Result<Tensor> {
        let [query, key, value] = heads.split(projected)?;
        let output = self.empty(&value.size(), self.kind)?;
        let arguments = [
            self.activations(&query)?,
            self.activations(&key)?,
            self.activations(&value)?,
            self.floats(log_decays)?,
            self.floats(betas)?,
            self.matrix(advances, Kind::Bool)?,
            Int(heads.erases.into()),
            self.activations(&output)?,
            self.floats(&states.f_view([-1, heads.value_head_dim])?)?,
        ];
        let grid = row_lanes(betas.numel() as i64, heads.value_head_dim, THREADS_OF_A_STEP);
        // SAFETY: every tensor has a row or a state for each sequence.
        unsafe { self.launch("delta_rule_step", grid, &arguments) }?;
        Ok(output)
    }
}

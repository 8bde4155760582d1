//! Launches the kernels around the matmuls of a mixture of experts. `rows` is always the first result of
//! `sort_by_expert`.

use tch::{Kind, Tensor};

use super::{CudaKernels, THREADS, WARP, tiles};
use crate::error::{Result, bad_input};
use crate::torch::Argument::Int;
use crate::torch::Grid;

impl CudaKernels {
    /// Each of a token's choices needs a lane of one warp.
    pub(crate) const MOST_CHOSEN_EXPERTS: i64 = WARP;

    /// Returns the softmax of the fp32 `logits`, each token's chosen experts, and their weights.
    pub(crate) fn route(&self, logits: &Tensor, top_k: i64, normalizes: bool) -> Result<[Tensor; 3]> {
        let (tokens, count) = logits.size2()?;
        if top_k > count {
            bad_input!("a token cannot choose {top_k} of {count} experts");
        }
        let probabilities = self.empty(&[tokens, count], Kind::Float)?;
        let experts = self.empty(&[tokens, top_k], Kind::Int64)?;
        let weights = self.empty(&[tokens, top_k], Kind::Float)?;
        let arguments = [
            self.floats(logits)?,
            Int(normalizes.into()),
            self.floats(&probabilities)?,
            self.matrix(&experts, Kind::Int64)?,
            self.floats(&weights)?,
        ];
        // SAFETY: every matrix has a row for each block, and each choice finds an expert.
        unsafe { self.launch("route", Grid { blocks: [tokens, 1], threads: WARP }, &arguments) }?;
        Ok([probabilities, experts, weights])
    }

    /// Returns the gradient of the logits, given those of the probabilities and of the weights.
    pub(crate) fn route_backward(
        &self,
        [probabilities, experts]: &[Tensor; 2],
        normalizes: bool,
        [grad_probabilities, grad_weights]: &[Option<Tensor>; 2],
    ) -> Result<Tensor> {
        let grad_logits = probabilities.f_empty_like()?;
        let arguments = [
            self.floats(probabilities)?,
            self.matrix(experts, Kind::Int64)?,
            Int(normalizes.into()),
            self.floats(grad_probabilities)?,
            self.floats(grad_weights)?,
            self.floats(&grad_logits)?,
        ];
        // SAFETY: the shapes and the experts are those of `route`.
        unsafe {
            self.launch("route_backward", Grid { blocks: [experts.size2()?.0, 1], threads: WARP }, &arguments)
        }?;
        Ok(grad_logits)
    }

    /// Returns the sorted row of each choice, and the row after the last of each of `count` experts.
    pub(crate) fn sort_by_expert(&self, experts: &Tensor, count: i64) -> Result<[Tensor; 2]> {
        let choices = experts.f_view([-1])?;
        let rows = self.empty(&choices.size(), Kind::Int)?;
        let ends = self.empty(&[count], Kind::Int)?;
        let arguments = [self.matrix(&choices, Kind::Int64)?, self.ints(&rows)?, self.ints(&ends)?];
        // SAFETY: `rows` has an element for each choice, and `ends` for each block.
        unsafe { self.launch("sort_by_expert", Grid { blocks: [count, 1], threads: THREADS }, &arguments) }?;
        Ok([rows.f_view_as(experts)?, ends])
    }

    /// Copies each token to its sorted rows, times its `weights` if those are given.
    pub(crate) fn scatter_to_experts(
        &self,
        by_token: &Tensor,
        rows: &Tensor,
        weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        self.permute("scatter_to_experts", by_token, rows, weights, rows.numel() as i64)
    }

    /// Sums each token's sorted rows, times its `weights` if those are given.
    pub(crate) fn sum_over_experts(
        &self,
        sorted: &Tensor,
        rows: &Tensor,
        weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        self.permute("sum_over_experts", sorted, rows, weights, rows.size2()?.0)
    }

    fn permute(
        &self,
        kernel: &str,
        input: &Tensor,
        rows: &Tensor,
        weights: Option<&Tensor>,
        output_rows: i64,
    ) -> Result<Tensor> {
        let width = input.size2()?.1;
        let output = self.empty(&[output_rows, width], self.kind)?;
        let arguments =
            [self.activations(input)?, self.ints(rows)?, self.floats(weights)?, self.activations(&output)?];
        // SAFETY: `rows` has a row for each token, and is a permutation of the sorted rows.
        unsafe { self.launch(kernel, tiles(rows.size2()?.0, width), &arguments) }?;
        Ok(output)
    }

    /// Returns the gradient of the weights of `sum_over_experts`.
    pub(crate) fn expert_weight_gradients(
        &self,
        sorted: &Tensor,
        rows: &Tensor,
        grad_output: &Tensor,
    ) -> Result<Tensor> {
        let (tokens, top_k) = rows.size2()?;
        let gradients = self.empty(&[tokens, top_k], Kind::Float)?;
        let arguments = [
            self.activations(sorted)?,
            self.ints(rows)?,
            self.activations(grad_output)?,
            self.floats(&gradients)?,
        ];
        // SAFETY: the shapes are those of `sum_over_experts`.
        unsafe {
            self.launch(
                "expert_weight_gradients",
                Grid { blocks: [tokens, top_k], threads: WARP },
                &arguments,
            )
        }?;
        Ok(gradients)
    }
}

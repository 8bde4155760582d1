//! Launches the short causal convolution.

use tch::{Kind, Tensor};

use super::{CudaKernels, add_parts, div_ceil, tiles};
use crate::error::Result;
use crate::torch::Argument::Int;
use crate::torch::{Argument, Grid};

/// A thread loads its filters once for so many tokens, and a block stores one share of their gradient.
const TOKENS_IN_A_BLOCK: i64 = 32;

/// A convolution's weights, of shape `[channels, taps]`, with the number of its activation.
pub(crate) struct Filter {
    pub weights: Tensor,
    pub biases: Option<Tensor>,
    pub function: i32,
}

impl CudaKernels {
    pub(crate) const MOST_TAPS: i64 = 4;

    /// `earlier` has the rows that each token reads, of which those past the input's last are rows of `saved`.
    pub(crate) fn short_conv(
        &self,
        input: &Tensor,
        filter: &Filter,
        earlier: &Tensor,
        saved: Option<&Tensor>,
    ) -> Result<Tensor> {
        let output = self.empty(&input.size(), self.kind)?;
        let others = [self.matrix(earlier, Kind::Int64)?, self.floats(saved)?, self.activations(&output)?];
        // SAFETY: `earlier` has a column for each token, and names rows of the input or of `saved`.
        unsafe {
            self.launch(
                "short_conv",
                token_blocks(input)?,
                &[&self.filter_arguments(input, filter)?[..], &others].concat(),
            )
        }?;
        Ok(output)
    }

    /// Returns the input's gradient, and adds to those of the weights and the biases. `starts` and `readers` invert `earlier`.
    pub(crate) fn short_conv_backward(
        &self,
        input: &Tensor,
        filter: &Filter,
        [earlier, starts, readers]: [&Tensor; 3],
        grad_output: &Tensor,
        [grad_weights, grad_biases]: [Option<Tensor>; 2],
    ) -> Result<Tensor> {
        let grid = token_blocks(input)?;
        let (blocks, (channels, taps)) = (grid.blocks[0], filter.weights.size2()?);
        let parts = |gradient: &Option<Tensor>, rows| {
            gradient.as_ref().map(|_| self.empty(&[rows, channels], Kind::Float)).transpose()
        };
        let (of_weights, of_biases) = (parts(&grad_weights, blocks * taps)?, parts(&grad_biases, blocks)?);
        let grad_sums = self.empty(&input.size(), self.kind)?;
        let others = [
            self.matrix(earlier, Kind::Int64)?,
            self.activations(grad_output)?,
            self.activations(&grad_sums)?,
            self.floats(&of_weights)?,
            self.floats(&of_biases)?,
        ];
        // SAFETY: the shapes are those of the forward pass, and the parts have rows for each block.
        unsafe {
            self.launch(
                "short_conv_backward",
                grid,
                &[&self.filter_arguments(input, filter)?[..], &others].concat(),
            )
        }?;
        let by_tap = grad_weights.map(|sums| sums.f_view([channels, taps])?.f_tr()).transpose()?;
        add_parts(by_tap.as_ref(), of_weights)?;
        add_parts(grad_biases.as_ref(), of_biases)?;

        let grad_input = grad_sums.f_empty_like()?;
        let arguments = [
            self.activations(&grad_sums)?,
            self.activations(&filter.weights)?,
            self.ints(starts)?,
            self.ints(readers)?,
            self.activations(&grad_input)?,
        ];
        // SAFETY: `starts` has an entry for each token and one more, and `readers` names tokens.
        unsafe { self.launch("short_conv_input_gradient", grid, &arguments) }?;
        Ok(grad_input)
    }

    /// Convolves one token of each sequence, and shifts it into `latest`, of shape `[sequences, history, channels]`.
    pub(crate) fn short_conv_step(
        &self,
        input: &Tensor,
        filter: &Filter,
        advances: &Tensor,
        latest: &Tensor,
    ) -> Result<Tensor> {
        let (sequences, channels) = input.size2()?;
        let output = self.empty(&[sequences, channels], self.kind)?;
        let others = [
            self.matrix(advances, Kind::Bool)?,
            self.activations(&output)?,
            self.floats(&latest.f_view([-1, channels])?)?,
        ];
        let arguments = [&self.filter_arguments(input, filter)?[..], &others].concat();
        // SAFETY: every tensor has its rows for each sequence, and the history is a multiple of the earlier taps.
        unsafe { self.launch("short_conv_step", tiles(sequences, channels), &arguments) }?;
        Ok(output)
    }

    fn filter_arguments(&self, input: &Tensor, filter: &Filter) -> Result<[Argument; 4]> {
        Ok([
            self.activations(input)?,
            self.activations(&filter.weights)?,
            self.activations(&filter.biases)?,
            Int(filter.function),
        ])
    }
}

fn token_blocks(input: &Tensor) -> Result<Grid> {
    let (tokens, channels) = input.size2()?;
    Ok(tiles(div_ceil(tokens, TOKENS_IN_A_BLOCK), channels))
}

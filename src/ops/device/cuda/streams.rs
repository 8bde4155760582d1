//! Launches the two sides of a hyper-connection.

use tch::{Kind, Tensor};

use super::{CudaKernels, row_blocks, tiles};
use crate::error::Result;

impl CudaKernels {
    /// Returns the mean of the gated streams, each of which has `width` columns.
    pub(crate) fn mix_streams(&self, [streams, logits]: &[Tensor; 2], width: i64) -> Result<Tensor> {
        let tokens = streams.size2()?.0;
        let output = self.empty(&[tokens, width], self.kind)?;
        let arguments = [self.activations(streams)?, self.activations(logits)?, self.activations(&output)?];
        // SAFETY: both inputs have one shape, whose rows are a multiple of the output's.
        unsafe { self.launch("mix_streams", tiles(tokens, width), &arguments) }?;
        Ok(output)
    }

    pub(crate) fn mix_streams_backward(
        &self,
        [streams, logits]: &[Tensor; 2],
        grad_output: &Tensor,
    ) -> Result<Vec<Tensor>> {
        let (tokens, width) = grad_output.size2()?;
        let gradients =
            vec![self.empty(&streams.size(), self.kind)?, self.empty(&streams.size(), self.kind)?];
        let matrices = [streams, logits, grad_output, &gradients[0], &gradients[1]];
        let arguments =
            matrices.into_iter().map(|matrix| self.activations(matrix)).collect::<Result<Vec<_>>>()?;
        // SAFETY: the shapes are those of the forward pass.
        unsafe { self.launch("mix_streams_backward", tiles(tokens, width), &arguments) }?;
        Ok(gradients)
    }

    /// Returns the fp32 `streams` after each has got its multiple of the update.
    pub(crate) fn inject_into_streams(
        &self,
        streams: &Tensor,
        [update, logits]: &[Tensor; 2],
    ) -> Result<Tensor> {
        let (tokens, width) = update.size2()?;
        let output = self.empty(&streams.size(), Kind::Float)?;
        let arguments = [
            self.floats(streams)?,
            self.activations(update)?,
            self.activations(logits)?,
            self.floats(&output)?,
        ];
        // SAFETY: there is a stream of the update's width for each logit.
        unsafe { self.launch("inject_into_streams", tiles(tokens, width), &arguments) }?;
        Ok(output)
    }

    /// Returns the gradients of the update and of the logits.
    pub(crate) fn inject_into_streams_backward(
        &self,
        [update, logits]: &[Tensor; 2],
        grad_output: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let (tokens, width) = update.size2()?;
        let gradients = [self.empty(&update.size(), self.kind)?, self.empty(&logits.size(), self.kind)?];
        let arguments = [
            self.floats(grad_output)?,
            self.activations(update)?,
            self.activations(logits)?,
            self.activations(&gradients[0])?,
            self.activations(&gradients[1])?,
        ];
        // SAFETY: the shapes are those of the forward pass.
        unsafe { self.launch("inject_into_streams_backward", row_blocks(tokens, width), &arguments) }?;
        Ok(gradients)
    }
}

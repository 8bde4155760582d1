//! Launches RMSNorm, with the residual addition before it.

use tch::{Kind, Tensor};

use super::{CudaKernels, VECTOR, add_parts, div_ceil, threads_for};
use crate::error::Result;
use crate::ops::LatestCast;
use crate::torch::Argument::Float;
use crate::torch::{Argument, Grid};

/// Each block stores a row of the weight's gradient, so with fewer rows than this those would add much traffic.
const ROWS_IN_A_BLOCK: i64 = 8;

/// The terms whose sum is normalised: one in fp32, and one in the activations' dtype.
#[derive(Clone, Copy)]
pub(crate) struct NormInput<'tensor> {
    pub stream: Option<&'tensor Tensor>,
    pub update: Option<&'tensor Tensor>,
}

/// A norm's weight and settings.
pub(crate) struct NormWeight {
    /// The rows of the input take turns with those of a matrix, and an empty weight is zero.
    pub weight: Tensor,
    /// The buffer that the weight's gradient is added to, if it is trained.
    pub gradient: Option<Tensor>,
    pub offset: f32,
    pub epsilon: f32,
}

impl<'tensor> NormInput<'tensor> {
    /// Makes the input that consists of one tensor, in either dtype.
    pub fn of(input: &'tensor Tensor) -> Result<Self> {
        let is_fp32 = input.f_kind()? == Kind::Float;
        Ok(Self { stream: is_fp32.then_some(input), update: (!is_fp32).then_some(input) })
    }
}

impl CudaKernels {
    /// A block has at most 1,024 threads, and holds a whole row.
    pub(crate) const WIDEST_NORM: i64 = 1024 * VECTOR;

    /// Returns the sum if there are two terms, and its normalised form. The kernel casts that to FP8 if there is a place to
    /// `offer_cast_to`.
    pub(crate) fn rms_norm(
        &self,
        input: NormInput,
        norm: &NormWeight,
        offer_cast_to: Option<&LatestCast>,
    ) -> Result<(Option<Tensor>, Tensor)> {
        let (rows, width) = input.stream.or(input.update).map_or(Ok((0, 0)), Tensor::size2)?;
        let shape = [rows, width];
        let sum = input.stream.and(input.update).map(|_| self.empty(&shape, Kind::Float)).transpose()?;
        let output = self.empty(&shape, self.kind)?;
        let outputs = [self.floats(&sum)?, self.activations(&output)?];
        let cast = self.empty_cast(&output, offer_cast_to.is_some())?;
        let casting = self.cast_arguments(Some(&output).zip(cast.as_ref()))?;
        let arguments = [&self.norm_arguments(input, norm)?[..], &outputs, &casting].concat();
        // SAFETY: every matrix has a row for each block.
        unsafe {
            self.launch("rms_norm", Grid { blocks: [rows, 1], threads: threads_for(shape[1]) }, &arguments)
        }?;
        if let Some(latest) = offer_cast_to {
            latest.offer(&output, cast);
        }
        Ok((sum, output))
    }

    /// Accumulates the weight's gradient. Returns the gradient of `input` plus `grad_sum` in the dtype of `input`, and
    /// then in the activations' dtype if an fp32 input `had_update`. The latter is cast as in `rms_norm`.
    pub(crate) fn rms_norm_backward(
        &self,
        input: &Tensor,
        norm: &NormWeight,
        grad_output: &Tensor,
        grad_sum: Option<&Tensor>,
        had_update: bool,
        offer_cast_to: Option<&LatestCast>,
    ) -> Result<Vec<Tensor>> {
        let (rows, width) = input.size2()?;
        let input = NormInput::of(input)?;
        let empty_if =
            |is_wanted: bool, rows, kind| is_wanted.then(|| self.empty(&[rows, width], kind)).transpose();
        // All rows of a block must have the same row of the weight.
        let groups = (norm.weight.numel() as i64 / width).max(1);
        let grid = Grid {
            blocks: [div_ceil(rows, ROWS_IN_A_BLOCK * groups) * groups, 1],
            threads: threads_for(width),
        };
        let grad_stream = empty_if(input.stream.is_some(), rows, Kind::Float)?;
        let grad_update = empty_if(input.update.is_some() || had_update, rows, self.kind)?;
        let parts = empty_if(norm.gradient.is_some(), grid.blocks[0], Kind::Float)?;

        let gradients = [
            self.activations(grad_output)?,
            self.floats(grad_sum)?,
            self.floats(&grad_stream)?,
            self.activations(&grad_update)?,
            self.floats(&parts)?,
        ];
        let cast = grad_update
            .as_ref()
            .map_or(Ok(None), |gradient| self.empty_cast(gradient, offer_cast_to.is_some()))?;
        let casting = self.cast_arguments(grad_update.as_ref().zip(cast.as_ref()))?;
        let arguments = [&self.norm_arguments(input, norm)?[..], &gradients, &casting].concat();
        // SAFETY: `parts` has a row for each block, and every other matrix has the rows of `grad_output`.
        unsafe { self.launch("rms_norm_backward", grid, &arguments) }?;
        add_parts(norm.gradient.as_ref(), parts)?;
        if let Some((latest, gradient)) = offer_cast_to.zip(grad_update.as_ref()) {
            latest.offer(gradient, cast);
        }
        Ok(grad_stream.into_iter().chain(grad_update).collect())
    }

    fn norm_arguments(&self, input: NormInput, norm: &NormWeight) -> Result<[Argument; 5]> {
        let weight = self.activations(&norm.weight)?;
        Ok([
            self.floats(input.stream)?,
            self.activations(input.update)?,
            weight,
            Float(norm.offset),
            Float(norm.epsilon),
        ])
    }
}

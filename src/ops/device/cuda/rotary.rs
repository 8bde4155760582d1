//! Launches the kernels that normalise, rotate and gather attention's heads.

use tch::{Kind, Tensor};

use super::{CudaKernels, NormWeight, THREADS, VECTOR, WARP, add_parts, div_ceil};
use crate::error::Result;
use crate::torch::Argument::{Float, Int};
use crate::torch::{Argument, Grid};

/// Each group of lanes stores a row of a norm's gradient, so with fewer heads than this those would add much traffic.
const HEADS_IN_A_GROUP: i64 = 16;

/// The steps that are applied to each head, in this order. Any of them may be left out.
pub(crate) struct HeadTransform<'call> {
    pub head_dim: i64,
    pub norm: Option<NormWeight>,
    /// The cosines and sines, each of shape `[tokens, rotated pairs]`.
    pub angles: Option<[Tensor; 2]>,
    /// The two inverting lists of `gathering_upload`, which give each token's rows in the output.
    pub copies: Option<&'call [Tensor; 2]>,
}

impl HeadTransform<'_> {
    /// Returns the number of threads that share a head. Each takes two vectors.
    fn lanes(&self) -> Result<i64> {
        let pairs = self.angles.as_ref().map_or(Ok((0, 0)), |[cos, _]| cos.size2())?.1;
        Ok((lanes_for(self.head_dim, pairs) as u64).next_power_of_two() as i64)
    }
}

fn lanes_for(head_dim: i64, rotated_pairs: i64) -> i64 {
    div_ceil(rotated_pairs, VECTOR) + div_ceil(head_dim - 2 * rotated_pairs, 2 * VECTOR)
}

impl CudaKernels {
    /// Returns whether a head fits into one warp, as the kernels need.
    pub(crate) fn can_rotate(head_dim: i64, rotated_pairs: i64) -> bool {
        lanes_for(head_dim, rotated_pairs) <= WARP
    }

    pub(crate) fn rotate_heads(&self, input: &Tensor, transform: &HeadTransform) -> Result<Tensor> {
        let (tokens, columns) = input.size2()?;
        let rows = transform.copies.map_or(Ok(tokens), |[_, copies]| copies.size1())?;
        let output = self.empty(&[rows, columns], self.kind)?;
        self.rotate_heads_into(&output, input, transform)?;
        Ok(output)
    }

    /// Writes each token to its `copies` in `output`, and leaves any other row as it is.
    pub(crate) fn rotate_heads_into(
        &self,
        output: &Tensor,
        input: &Tensor,
        transform: &HeadTransform,
    ) -> Result<()> {
        let blocks = div_ceil(input.numel() as i64 / transform.head_dim, THREADS / transform.lanes()?);
        let arguments =
            [&self.head_arguments(Some(input), transform)?[..], &[self.activations(output)?]].concat();
        // SAFETY: the kernel skips heads past the last, and the copies are distinct rows of the output.
        unsafe { self.launch("rotate_heads", Grid { blocks: [blocks, 1], threads: THREADS }, &arguments) }
    }

    /// Fills `grad_input`, and accumulates the gradient of the norm's weight. Only a norm needs `input`.
    pub(crate) fn rotate_heads_backward(
        &self,
        input: Option<&Tensor>,
        transform: &HeadTransform,
        grad_output: &Tensor,
        grad_input: &Tensor,
    ) -> Result<()> {
        let gradient = transform.norm.as_ref().and_then(|norm| norm.gradient.as_ref());
        let groups = THREADS / transform.lanes()?;
        let heads_in_a_block = if gradient.is_some() { HEADS_IN_A_GROUP * groups } else { groups };
        let blocks = div_ceil(grad_input.numel() as i64 / transform.head_dim, heads_in_a_block);
        let parts =
            gradient.map(|_| self.empty(&[blocks * groups, transform.head_dim], Kind::Float)).transpose()?;

        let gradients = [self.activations(grad_output)?, self.activations(grad_input)?, self.floats(&parts)?];
        let arguments = [&self.head_arguments(input, transform)?[..], &gradients].concat();
        // SAFETY: the shapes are those of the forward pass, and `parts` has a row for each group of lanes.
        unsafe {
            self.launch("rotate_heads_backward", Grid { blocks: [blocks, 1], threads: THREADS }, &arguments)
        }?;
        add_parts(gradient, parts)
    }

    fn head_arguments(&self, input: Option<&Tensor>, transform: &HeadTransform) -> Result<[Argument; 10]> {
        let HeadTransform { head_dim, norm, angles, copies } = transform;
        let norm = norm.as_ref();
        Ok([
            self.activations(input)?,
            self.activations(angles.as_ref().map(|[cos, _]| cos))?,
            self.activations(angles.as_ref().map(|[_, sin]| sin))?,
            self.activations(norm.map(|norm| &norm.weight))?,
            Float(norm.map_or(0.0, |norm| norm.offset)),
            Float(norm.map_or(0.0, |norm| norm.epsilon)),
            self.ints(copies.map(|[starts, _]| starts))?,
            self.ints(copies.map(|[_, copies]| copies))?,
            Int(*head_dim as i32),
            Int(transform.lanes()? as i32),
        ])
    }
}

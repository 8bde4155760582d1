//! Rotary position embedding (RoPE). It rotates the leading elements of each head, and pairs them as
//! transformers' `rotate_half` does.

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::device::cuda::HeadTransform;
use crate::ops::tape::tiled::narrow;
use crate::ops::{Compute, CudaKernels, FastPath, Graph, OpKind, Value};
use crate::pack::{Pack, Upload, index_tensor};

/// The frequencies of a rotary embedding, after any RoPE scaling.
#[derive(Clone, PartialEq)]
pub(crate) struct Rope {
    /// The inverse frequency of each rotated pair of elements.
    pub frequencies: Vec<f32>,
    /// LongRoPE's length threshold, and the frequencies for longer sequences. A pack gives those sequences the
    /// root 1.
    pub long: Option<(usize, Vec<f32>)>,
    /// The factor by which rotated elements are also multiplied (`attention_factor` in transformers).
    pub amplitude: f32,
    /// Under M-RoPE, the axis whose position each pair is rotated by: 0 for time, 1 for height and 2 for width. It is otherwise
    /// empty. In text all axes have the same position.
    pub axes: Vec<u32>,
}

/// The cosines and sines of a pack's tokens, each of shape `[tokens, 1, rotated width]`.
pub(crate) struct Rotation {
    pub cos: Tensor,
    /// The first half of the sines is negated, which is the sign of `rotate_half`.
    pub sin: Tensor,
}

impl Rope {
    pub fn plain(frequencies: Vec<f32>) -> Self {
        Self { frequencies, long: None, amplitude: 1.0, axes: Vec::new() }
    }

    /// Returns the upload of each token's position and of the frequencies. LongRoPE has two rows of those, and a third
    /// tensor with each token's row.
    pub fn upload<'pass>(&'pass self, pack: &'pass Pack) -> Upload<'pass> {
        let all = || self.frequencies.iter().chain(self.long.iter().flat_map(|(_, long)| long)).copied();
        Upload::new("RoPE's frequencies", all().map(f32::to_bits).collect::<Vec<_>>(), move || {
            let own = |of_all_tokens: Tensor| narrow(&of_all_tokens, 0, &pack.own_tokens());
            let positions = own(self.positions(pack)?)?.f_to_kind(Kind::Float)?;
            let frequencies = Tensor::f_from_slice(&all().collect::<Vec<_>>())?;
            if self.long.is_none() {
                return Ok(vec![positions, frequencies]);
            }
            let roots =
                pack.segments.iter().flat_map(|segment| segment.tokens.clone().map(|_| segment.root as u32));
            Ok(vec![positions, frequencies.f_view([2, -1])?, own(index_tensor(roots)?)?])
        })
    }

    pub(super) fn has_axes_in(&self, pack: &Pack) -> bool {
        !self.axes.is_empty() && pack.has_images()
    }

    /// Returns one position for each token, or for each of its pairs if they can differ.
    fn positions(&self, pack: &Pack) -> Result<Tensor> {
        if !self.has_axes_in(pack) {
            return index_tensor(pack.positions.iter().copied());
        }
        let own = pack.segments.iter().enumerate().flat_map(|(index, segment)| {
            pack.positions_on_axes(index).skip(pack.positions[segment.tokens.start] as usize)
        });
        // A decoding step has only text, and its uploads must keep their shapes for a CUDA graph.
        if pack.is_decoding() {
            return index_tensor(own.map(|[position, ..]| position));
        }
        let axes = index_tensor(self.axes.iter().copied())?;
        Ok(index_tensor(own.flatten())?.f_view([-1, 3])?.f_index_select(1, &axes)?)
    }
}

impl Rotation {
    pub fn new(graph: &Graph, pack: &Pack, rope: &Rope) -> Result<Self> {
        let lists = graph.uploaded(rope.upload(pack))?;
        let frequencies = match lists.get(2) {
            Some(roots) => lists[1].f_index_select(0, roots)?,
            None => lists[1].shallow_clone(),
        };
        Self::at(graph.compute, &lists[0], &frequencies, rope.amplitude)
    }

    /// `frequencies` are those of all tokens, or have a row for each. `positions` may have a column for each frequency.
    pub(super) fn at(
        compute: Compute,
        positions: &Tensor,
        frequencies: &Tensor,
        amplitude: f32,
    ) -> Result<Self> {
        let by_pair = if positions.dim() == 1 { &positions.f_unsqueeze(1)? } else { positions };
        let angles = by_pair.f_mul(frequencies)?.f_unsqueeze(1)?;
        let scaled = |mut values: Tensor| compute.activation(&values.f_mul_scalar_(f64::from(amplitude))?);
        let cos = scaled(angles.f_cos()?)?;
        let sin = scaled(angles.f_sin()?)?;
        Ok(Self { cos: Tensor::f_cat(&[&cos, &cos], 2)?, sin: Tensor::f_cat(&[&sin.f_neg()?, &sin], 2)? })
    }

    /// Returns views of the cosines and sines, with the shape `[tokens, rotated pairs]`.
    pub(super) fn of_pairs(&self) -> Result<[Tensor; 2]> {
        let pairs = self.cos.size3()?.2 / 2;
        let second_half = |values: &Tensor| values.f_select(1, 0)?.f_narrow(1, pairs, pairs);
        Ok([second_half(&self.cos)?, second_half(&self.sin)?])
    }

    /// Returns the CUDA kernels, if they are in use and take heads of this size.
    pub(super) fn kernels(&self, compute: Compute, head_dim: i64) -> Option<CudaKernels> {
        compute.fused(FastPath::Rotary).filter(|_| CudaKernels::can_rotate(head_dim, self.cos.size()[2] / 2))
    }

    /// Rotates each head of `input`. A `direction` of -1 applies the inverse rotation, for the backward pass.
    fn apply(&self, compute: Compute, input: &Tensor, head_dim: i64, direction: f32) -> Result<Tensor> {
        if let Some(cpu) = compute.cpu() {
            return cpu.rotate(input, [&self.cos, &self.sin], head_dim as usize, direction);
        }
        if let Some(kernels) = self.kernels(compute, head_dim) {
            let transform =
                HeadTransform { head_dim, norm: None, angles: Some(self.of_pairs()?), copies: None };
            if direction > 0.0 {
                return kernels.rotate_heads(input, &transform);
            }
            let output = Tensor::f_empty(input.size(), (compute.kind, compute.device))?;
            kernels.rotate_heads_backward(None, &transform, input, &output)?;
            return Ok(output);
        }

        let sin = if direction < 0.0 { self.sin.f_neg()? } else { self.sin.shallow_clone() };
        let (tokens, _, width) = self.cos.size3()?;
        let heads = input.f_view([tokens, -1, head_dim])?;
        let output = heads.f_mul(&self.cos.f_pad([0, head_dim - width], "constant", 1.0)?)?;
        let half = |tensor: &Tensor, which: i64| tensor.f_narrow(2, which * width / 2, width / 2);
        for which in [0, 1] {
            let _ = half(&output, which)?.f_addcmul_(&half(&heads, 1 - which)?, &half(&sin, which)?)?;
        }
        Ok(output.f_view([tokens, -1])?)
    }
}

impl Graph<'_> {
    /// Applies RoPE to every head of a `[tokens, heads * head width]` input.
    pub fn rotate(&mut self, input: &Value, rotation: &Rotation, head_dim: i64) -> Result<Value> {
        let compute = self.compute;
        let saved = Rotation { cos: rotation.cos.shallow_clone(), sin: rotation.sin.shallow_clone() };
        let output = saved.apply(compute, &input.tensor, head_dim, 1.0)?;
        Ok(self.record(OpKind::Elementwise, output, &[input], move |gradient, _| {
            Ok(vec![saved.apply(compute, gradient, head_dim, -1.0)?])
        }))
    }
}

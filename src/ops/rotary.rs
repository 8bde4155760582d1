//! Rotary position embedding. It turns the first elements of a head, each with the one half of them away.

use tch::{Kind, Tensor};

use super::{Compute, Graph, OpKind, Value};
use crate::data::Pack;
use crate::error::Result;
use crate::torch::upload;

#[derive(Clone)]
pub(crate) struct Rope {
    /// One for each pair of elements.
    pub frequencies: Vec<f32>,
    /// Others for sequences of more than so many tokens, which a pack gives the root 1.
    pub long: Option<(usize, Vec<f32>)>,
    /// What is rotated is also multiplied by this.
    pub amplitude: f32,
}

/// The angles of a pack's tokens, each `[tokens, 1, rotated width]`.
pub(crate) struct Rotation {
    pub cos: Tensor,
    /// Negated in its first half.
    pub sin: Tensor,
}

impl Rope {
    pub fn plain(frequencies: Vec<f32>) -> Self {
        Self { frequencies, long: None, amplitude: 1.0 }
    }
}

impl Rotation {
    pub fn new(compute: Compute, pack: &Pack, rope: &Rope) -> Result<Self> {
        let mut frequencies = upload(&rope.frequencies, compute.device)?;
        if let Some((_, long)) = &rope.long {
            let roots =
                pack.segments.iter().flat_map(|segment| segment.tokens.clone().map(|_| segment.root as u32));
            frequencies = Tensor::f_stack(&[frequencies, upload(long, compute.device)?], 0)?
                .f_index_select(0, &compute.indices(roots)?)?;
        }
        let positions = compute.indices(pack.positions.iter().copied())?.f_to_kind(Kind::Float)?;
        let angles = positions.f_unsqueeze(1)?.f_mul(&frequencies)?.f_unsqueeze(1)?;
        let scaled = |mut wave: Tensor| compute.activation(&wave.f_mul_scalar_(f64::from(rope.amplitude))?);
        let (cos, sin) = (scaled(angles.f_cos()?)?, scaled(angles.f_sin()?)?);
        Ok(Self { cos: Tensor::f_cat(&[&cos, &cos], 2)?, sin: Tensor::f_cat(&[&sin.f_neg()?, &sin], 2)? })
    }

    /// With a `direction` of -1 it rotates back.
    fn apply(&self, compute: Compute, input: &Tensor, head_width: i64, direction: f32) -> Result<Tensor> {
        if let Some(cpu) = compute.cpu() {
            return cpu.rotate(input, [&self.cos, &self.sin], head_width as usize, direction);
        }
        let sin = if direction < 0.0 { self.sin.f_neg()? } else { self.sin.shallow_clone() };
        let (tokens, _, width) = self.cos.size3()?;
        let heads = input.f_view([tokens, -1, head_width])?;
        let output = heads.f_mul(&self.cos.f_pad([0, head_width - width], "constant", 1.0)?)?;
        let half = |tensor: &Tensor, which: i64| tensor.f_narrow(2, which * width / 2, width / 2);
        for which in [0, 1] {
            let _ = half(&output, which)?.f_addcmul_(&half(&heads, 1 - which)?, &half(&sin, which)?)?;
        }
        Ok(output.f_view([tokens, -1])?)
    }
}

impl Graph<'_> {
    /// Rotates every head of `[tokens, heads * head width]`.
    pub fn rotate(&mut self, input: &Value, rotation: &Rotation, head_width: i64) -> Result<Value> {
        let (compute, own) =
            (self.compute, Rotation { cos: rotation.cos.shallow_clone(), sin: rotation.sin.shallow_clone() });
        let output = own.apply(compute, &input.tensor, head_width, 1.0)?;
        Ok(self.record(OpKind::Elementwise, output, &[input], move |gradient, _| {
            Ok(vec![own.apply(compute, gradient, head_width, -1.0)?])
        }))
    }
}

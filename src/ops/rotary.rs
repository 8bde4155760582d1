//! Rotary position embedding, which pairs each element of a head with the one half a head away.

use tch::{Kind, Tensor};

use super::{Compute, Graph, Value, Work};
use crate::error::Result;
use crate::torch::upload;

/// The angles of a pack's tokens, each `[tokens, 1, head width]`.
pub(crate) struct Rotation {
    pub cos: Tensor,
    /// Negated in its first half.
    pub sin: Tensor,
}

impl Rotation {
    pub fn new(compute: Compute, positions: &[u32], frequencies: &[f32]) -> Result<Self> {
        let positions = compute.indices(positions.iter().copied())?.f_to_kind(Kind::Float)?;
        let frequencies = upload(frequencies, compute.device)?;
        let angles = positions.f_outer(&frequencies)?.f_unsqueeze(1)?;
        let (cos, sin) = (compute.activation(&angles.f_cos()?)?, compute.activation(&angles.f_sin()?)?);
        Ok(Self { cos: Tensor::f_cat(&[&cos, &cos], 2)?, sin: Tensor::f_cat(&[&sin.f_neg()?, &sin], 2)? })
    }

    /// With a `direction` of -1 it rotates back.
    fn apply(&self, compute: Compute, input: &Tensor, direction: f32) -> Result<Tensor> {
        if let Some(cpu) = compute.cpu() {
            return cpu.rotate(input, &self.cos, &self.sin, direction);
        }
        let sin = if direction < 0.0 { self.sin.f_neg()? } else { self.sin.shallow_clone() };
        let (tokens, _, width) = self.cos.size3()?;
        let heads = input.f_view([tokens, -1, width])?;
        let output = heads.f_mul(&self.cos)?;
        let half = |tensor: &Tensor, which: i64| tensor.f_narrow(2, which * width / 2, width / 2);
        for which in [0, 1] {
            let _ = half(&output, which)?.f_addcmul_(&half(&heads, 1 - which)?, &half(&sin, which)?)?;
        }
        Ok(output.f_view([tokens, -1])?)
    }
}

impl Graph<'_> {
    /// Rotates every head of `[tokens, heads * head width]`.
    pub fn rotate(&mut self, input: &Value, rotation: &Rotation) -> Result<Value> {
        let (compute, own) =
            (self.compute, Rotation { cos: rotation.cos.shallow_clone(), sin: rotation.sin.shallow_clone() });
        Ok(self.record(
            Work::Elementwise,
            rotation.apply(compute, &input.tensor, 1.0)?,
            &[input],
            move |gradient, _| Ok(vec![own.apply(compute, gradient, -1.0)?]),
        ))
    }
}

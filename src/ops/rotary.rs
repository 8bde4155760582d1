//! Rotary position embedding, which pairs each element of a head with the one half a head away.

use tch::{Kind, Tensor};

use super::{Compute, Graph, Value};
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

    fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let (tokens, _, width) = self.cos.size3()?;
        let heads = input.f_view([tokens, -1, width])?;
        let output = heads.f_mul(&self.cos)?;
        let half = |tensor: &Tensor, which: i64| tensor.f_narrow(2, which * width / 2, width / 2);
        for which in [0, 1] {
            let _ = half(&output, which)?.f_addcmul_(&half(&heads, 1 - which)?, &half(&self.sin, which)?)?;
        }
        Ok(output.f_view([tokens, -1])?)
    }
}

impl Graph<'_> {
    /// Rotates every head of `[tokens, heads * head width]`.
    pub fn rotate(&mut self, input: &Value, rotation: &Rotation) -> Result<Value> {
        let (cos, sin) = (rotation.cos.shallow_clone(), rotation.sin.shallow_clone());
        Ok(self.record(rotation.apply(&input.tensor)?, &[input], move |gradient, _| {
            Ok(vec![Rotation { cos, sin: sin.f_neg()? }.apply(gradient)?])
        }))
    }
}

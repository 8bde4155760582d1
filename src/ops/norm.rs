//! Root-mean-square normalisation.

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::{Graph, ParamId, Value};
use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) struct RmsNorm {
    pub weight: ParamId,
    pub epsilon: f64,
}

impl Graph<'_> {
    /// From the fp32 residual stream, `[tokens, width]`, to an activation.
    pub fn rms_norm(&mut self, input: &Value, RmsNorm { weight, epsilon }: RmsNorm) -> Result<Value> {
        let saved = input.tensor.shallow_clone();
        let scale = row_mean(&saved.f_mul(&saved)?)?.f_add_scalar_(epsilon)?.f_rsqrt_()?;
        let output = saved.f_mul(&scale)?.f_mul_(&fp32(&self.weights.value(weight)?)?)?;
        Ok(self.record(self.compute.activation(&output)?, &[input], move |gradient, weights| {
            let (gradient, gain) = (fp32(gradient)?, fp32(&weights.value(weight)?)?);
            let normed = saved.f_mul(&scale)?;
            let of_gain = gradient.f_mul(&normed)?;
            if let Some(mut sum) = weights.gradient(weight) {
                let _ = sum.f_add_(&of_gain.f_sum_dim_intlist(0, false, Kind::Float)?)?;
            }
            // Scaling a row changes nothing, so the part of the gradient along the row is taken out.
            let along = of_gain.f_mv(&gain)?.f_div_scalar_(-(gain.numel() as f64))?.f_unsqueeze(1)?;
            Ok(vec![gradient.f_mul(&gain)?.f_addcmul_(&normed, &along)?.f_mul_(&scale)?])
        }))
    }
}

fn row_mean(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_mean_dim(-1, true, Kind::Float)?)
}

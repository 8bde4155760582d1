//! Root-mean-square normalisation.

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::{Compute, Graph, ParamId, Value, Work};
use crate::error::Result;
use crate::torch::rms_norm_backward;

#[derive(Clone, Copy)]
pub(crate) struct RmsNorm {
    pub weight: ParamId,
    pub epsilon: f64,
}

impl Graph<'_> {
    /// From the fp32 residual stream, `[tokens, width]`, to an activation.
    pub fn rms_norm(&mut self, input: &Value, RmsNorm { weight, epsilon }: RmsNorm) -> Result<Value> {
        let (compute, saved) = (self.compute, input.tensor.shallow_clone());
        let gain = fp32(&self.weights.value(weight)?)?;
        let (output, scale) = match compute.cpu() {
            // That kernel finds the scales again as it goes back.
            Some(cpu) => (cpu.rms_norm(&saved, &gain, epsilon, compute.kind)?, Tensor::new()),
            None => forward(compute, &saved, &gain, epsilon)?,
        };
        Ok(self.record(
            Work::Elementwise,
            compute.activation(&output)?,
            &[input],
            move |gradient, weights| {
                let gain = fp32(&weights.value(weight)?)?;
                let [of_input, of_gain] = match compute.cpu() {
                    Some(cpu) => cpu.rms_norm_backward(gradient, &saved, &gain, epsilon)?,
                    None => backward(compute, gradient, &saved, &scale, &gain)?,
                };
                if let Some(mut sum) = weights.gradient(weight) {
                    let _ = sum.f_add_(&of_gain)?;
                }
                Ok(vec![of_input])
            },
        ))
    }
}

/// The output, and the factor by which each row was scaled.
fn forward(compute: Compute, input: &Tensor, gain: &Tensor, epsilon: f64) -> Result<(Tensor, Tensor)> {
    if compute.fuses_on_gpu() {
        return Ok(input.f_internal_fused_rms_norm(gain.size(), Some(gain), epsilon)?);
    }
    let scale = row_mean(&input.f_mul(input)?)?.f_add_scalar_(epsilon)?.f_rsqrt_()?;
    Ok((input.f_mul(&scale)?.f_mul_(gain)?, scale))
}

/// The gradients of the input and the gain.
fn backward(
    compute: Compute,
    of_output: &Tensor,
    input: &Tensor,
    scale: &Tensor,
    gain: &Tensor,
) -> Result<[Tensor; 2]> {
    let of_output = fp32(of_output)?;
    if compute.fuses_on_gpu() {
        return rms_norm_backward(&of_output.f_contiguous()?, input, scale, gain);
    }
    let normed = input.f_mul(scale)?;
    let of_gain = of_output.f_mul(&normed)?;
    // Scaling a row changes nothing, so the part of the gradient along the row is taken out.
    let along = of_gain.f_mv(gain)?.f_div_scalar_(-(gain.numel() as f64))?.f_unsqueeze(1)?;
    Ok([
        of_output.f_mul(gain)?.f_addcmul_(&normed, &along)?.f_mul_(scale)?,
        of_gain.f_sum_dim_intlist(0, false, Kind::Float)?,
    ])
}

fn row_mean(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_mean_dim(-1, true, Kind::Float)?)
}

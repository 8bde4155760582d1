//! RMSNorm.

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::{Compute, Graph, OpKind, ParamId, Value, Weights};
use crate::error::Result;
use crate::torch::rms_norm_backward;

/// The parameter and settings of one RMSNorm layer.
#[derive(Clone, Copy)]
pub(crate) struct RmsNorm {
    pub weight: ParamId,
    pub epsilon: f64,
    /// A constant that is added to the weight. Gemma uses 1, and other families 0.
    pub offset: f64,
}

impl RmsNorm {
    /// Returns `weight + offset` in fp32.
    fn gain(self, weights: &Weights) -> Result<Tensor> {
        let weight = fp32(&weights.value(self.weight)?)?;
        Ok(if self.offset == 0.0 { weight } else { weight.f_add_scalar(self.offset)? })
    }
}

impl Graph<'_> {
    /// Normalises `input`, and returns it in the activations' dtype. A row that is wider than the weight is
    /// normalised in groups of the weight's width, which gives a norm for each attention head.
    pub fn rms_norm(&mut self, input: &Value, norm: RmsNorm) -> Result<Value> {
        let compute = self.compute;
        let saved = input.tensor.shallow_clone();
        let gain = norm.gain(self.weights)?;
        let as_groups = |values: &Tensor, gain: &Tensor| values.f_reshape([-1, gain.numel() as i64]);
        let groups = fp32(&as_groups(&saved, &gain)?)?;
        let (output, scale) = match compute.cpu() {
            // The CPU kernel recomputes the scales in its backward pass, so none are saved.
            Some(cpu) => (cpu.rms_norm(&groups, &gain, norm.epsilon, compute.kind)?, Tensor::new()),
            None => forward(compute, &groups, &gain, norm.epsilon)?,
        };
        let output = compute.activation(&output)?.f_view_as(&saved)?;

        Ok(self.record(OpKind::Elementwise, output, &[input], move |gradient, weights| {
            let gain = norm.gain(weights)?;
            let gradient = as_groups(gradient, &gain)?;
            let groups = fp32(&as_groups(&saved, &gain)?)?;
            let [grad_input, grad_gain] = match compute.cpu() {
                Some(cpu) => cpu.rms_norm_backward(&gradient, &groups, &gain, norm.epsilon)?,
                None => backward(compute, &gradient, &groups, &scale, &gain)?,
            };
            if let Some(mut sum) = weights.gradient(norm.weight) {
                let _ = sum.f_add_(&grad_gain)?;
            }
            Ok(vec![grad_input.f_to_kind(saved.f_kind()?)?.f_view_as(&saved)?])
        }))
    }
}

/// Returns the output, and the factor by which each row was scaled.
fn forward(compute: Compute, input: &Tensor, gain: &Tensor, epsilon: f64) -> Result<(Tensor, Tensor)> {
    if compute.has_cuda_kernels() {
        return Ok(input.f_internal_fused_rms_norm(gain.size(), Some(gain), epsilon)?);
    }
    let scale = row_mean(&input.f_mul(input)?)?.f_add_scalar_(epsilon)?.f_rsqrt_()?;
    Ok((input.f_mul(&scale)?.f_mul_(gain)?, scale))
}

/// Returns the gradients of the input and of the gain.
fn backward(
    compute: Compute,
    grad_output: &Tensor,
    input: &Tensor,
    scale: &Tensor,
    gain: &Tensor,
) -> Result<[Tensor; 2]> {
    let grad_output = fp32(grad_output)?;
    if compute.has_cuda_kernels() {
        return rms_norm_backward(&grad_output.f_contiguous()?, input, scale, gain);
    }

    let normed = input.f_mul(scale)?;
    let grad_gain = grad_output.f_mul(&normed)?;
    // Scaling a row does not change the output, so the gradient's component along the row is removed.
    let along = grad_gain.f_mv(gain)?.f_div_scalar_(-(gain.numel() as f64))?.f_unsqueeze(1)?;
    Ok([
        grad_output.f_mul(gain)?.f_addcmul_(&normed, &along)?.f_mul_(scale)?,
        grad_gain.f_sum_dim_intlist(0, false, Kind::Float)?,
    ])
}

fn row_mean(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_mean_dim(-1, true, Kind::Float)?)
}

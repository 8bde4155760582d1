//! RMSNorm, alone and with the residual addition before it.

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::device::cuda::{NormInput, NormWeight};
use crate::ops::tape::graph::required;
use crate::ops::{Compute, CudaKernels, FastPath, Graph, OpKind, ParamId, TiledInputs, Value, Weights};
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

    /// Returns the norm in the form that the CUDA kernels take.
    pub(in crate::ops) fn for_kernels(self, weights: &Weights) -> Result<NormWeight> {
        Ok(NormWeight {
            weight: weights.value(self.weight)?,
            gradient: weights.gradient(self.weight),
            offset: self.offset as f32,
            epsilon: self.epsilon as f32,
        })
    }
}

impl Graph<'_> {
    /// Normalises `input`, and returns it in the activations' dtype. A row that is wider than the weight is
    /// normalised in groups of the weight's width, which gives a norm for each attention head.
    pub fn rms_norm(&mut self, input: &Value, norm: RmsNorm) -> Result<Value> {
        let compute = self.compute;
        let width = self.weights.shape(norm.weight)?[0];
        if let Some(kernels) = self.norm_kernels(width) {
            return self.fused_rms_norm(kernels, input, width, move |weights| norm.for_kernels(weights));
        }
        // Unlike the kernels, libtorch's operators make several fp32 copies of their input.
        if compute.cpu().is_none() && self.should_tile(input) {
            let inputs =
                TiledInputs { rows: vec![input.shallow_clone()], sums: Vec::new(), ends_stage: false };
            return Ok(self
                .tiled(inputs, move |graph, tile| Ok(vec![graph.rms_norm(&tile[0], norm)?]))?
                .remove(0));
        }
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

    /// Normalises each group of `width` elements as `rms_norm` does, with no learned weight.
    pub fn weightless_rms_norm(&mut self, input: &Value, width: i64, epsilon: f64) -> Result<Value> {
        let compute = self.compute;
        if let Some(kernels) = self.norm_kernels(width) {
            return self.fused_rms_norm(kernels, input, width, move |_| {
                let weight = Tensor::f_empty([0], (compute.kind, compute.device))?;
                Ok(NormWeight { weight, gradient: None, offset: 1.0, epsilon: epsilon as f32 })
            });
        }
        self.derived([input], move |[input]| compute.activation(&normalize_groups(input, width, epsilon)?))
    }

    /// Normalises each group of `width` elements by itself, and then applies a weight that is as wide as a whole row.
    pub fn grouped_rms_norm(&mut self, input: &Value, norm: RmsNorm, width: i64) -> Result<Value> {
        let compute = self.compute;
        if let Some(kernels) = self.norm_kernels(width) {
            return self.fused_rms_norm(kernels, input, width, move |weights| {
                let whole = norm.for_kernels(weights)?;
                Ok(NormWeight { weight: whole.weight.f_view([-1, width])?, ..whole })
            });
        }
        let weight = self.parameter(norm.weight)?;
        self.derived([input, &weight], move |[input, weight]| {
            compute.activation(
                &normalize_groups(input, width, norm.epsilon)?.f_mul(&weight.f_add_scalar(norm.offset)?)?,
            )
        })
    }

    /// Adds `update`, if there is one, to the fp32 residual stream. Returns the new stream, and its normalised form.
    ///
    /// Later operations should read the returned stream, even without an update. A fused backward then adds up its two
    /// gradients on the way.
    pub fn add_and_norm(
        &mut self,
        stream: &Value,
        update: Option<&Value>,
        norm: RmsNorm,
    ) -> Result<[Value; 2]> {
        let Some(kernels) = self.norm_kernels(stream.tensor.size2()?.1) else {
            let sum =
                update.map_or(Ok(stream.shallow_clone()), |update| self.add_residual(stream, update))?;
            let normed = self.rms_norm(&sum, norm)?;
            return Ok([sum, normed]);
        };

        let input = NormInput { stream: Some(&stream.tensor), update: update.map(|update| &update.tensor) };
        let casts = self.compute.fuses_fp8_casts();
        let (sum, normed) = kernels.rms_norm(
            input,
            &norm.for_kernels(self.weights)?,
            casts.then_some(&self.weights.latest_cast),
        )?;
        let sum = sum.unwrap_or_else(|| stream.tensor.shallow_clone());
        let saved = sum.shallow_clone();
        let has_update = update.is_some();
        let inputs: Vec<_> = [stream].into_iter().chain(update).collect();
        Ok(self.record_outputs(
            OpKind::Elementwise,
            [sum, normed],
            &inputs,
            move |[grad_sum, grad_normed], weights| {
                let norm = norm.for_kernels(weights)?;
                kernels.rms_norm_backward(
                    &saved,
                    &norm,
                    &required(grad_normed)?,
                    grad_sum.as_ref(),
                    has_update,
                    casts.then_some(&weights.latest_cast),
                )
            },
        ))
    }

    fn fused_rms_norm(
        &mut self,
        kernels: CudaKernels,
        input: &Value,
        width: i64,
        weight_of: impl Fn(&Weights) -> Result<NormWeight> + 'static,
    ) -> Result<Value> {
        let shape = input.tensor.size();
        let groups = input.tensor.f_reshape([input.tensor.numel() as i64 / width, width])?;
        let (_, output) = kernels.rms_norm(NormInput::of(&groups)?, &weight_of(self.weights)?, None)?;
        Ok(self.record(
            OpKind::Elementwise,
            output.f_view(&shape[..])?,
            &[input],
            move |gradient, weights| {
                let gradient = gradient.f_reshape_as(&groups)?;
                let gradients =
                    kernels.rms_norm_backward(&groups, &weight_of(weights)?, &gradient, None, false, None)?;
                Ok(vec![gradients[0].f_view(&shape[..])?])
            },
        ))
    }

    /// Returns the CUDA kernels, if they are in use and a row of this width fits into one of their blocks.
    fn norm_kernels(&self, width: i64) -> Option<CudaKernels> {
        self.compute.fused(FastPath::Norm).filter(|_| width <= CudaKernels::WIDEST_NORM)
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

fn normalize_groups(input: &Tensor, width: i64, epsilon: f64) -> Result<Tensor> {
    let groups = fp32(input)?.f_unflatten(1, [-1, width])?;
    let scale = row_mean(&groups.f_square()?)?.f_add_scalar(epsilon)?.f_rsqrt()?;
    Ok(groups.f_mul(&scale)?.f_flatten(1, 2)?)
}

fn row_mean(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_mean_dim(-1, true, Kind::Float)?)
}

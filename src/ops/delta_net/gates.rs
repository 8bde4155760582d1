//! The gates around a recurrence: each token's decay and beta before it, and DeltaNet's gated norm after it.

use std::rc::Rc;

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::device::cuda::GateInputs;
use crate::ops::linear::projected::try_map;
use crate::ops::tape::graph::required;
use crate::ops::{
    Activation, CudaKernels, FastPath, Graph, OpKind, ParamId, Projected, RmsNorm, Value, Weights,
};

/// The parameters that turn a logit into a time step, and that into a decay. Each has an element for each value head.
#[derive(Clone, Copy)]
pub(crate) struct DecayGates {
    /// The log of the rate of decay, which transformers calls `A_log`.
    pub log_rate: ParamId,
    /// The bias of the time step, which transformers calls `dt_bias`.
    pub step_bias: ParamId,
    /// The least and the largest time step.
    pub step_limits: [f64; 2],
}

impl DecayGates {
    /// `logits` are those of the time step, and then those of beta if there are any.
    fn for_kernels<'call>(self, logits: &'call [Tensor], weights: &Weights) -> Result<GateInputs<'call>> {
        Ok(GateInputs {
            step_logits: &logits[0],
            beta_logits: logits.get(1),
            step_biases: weights.value(self.step_bias)?,
            log_rates: weights.value(self.log_rate)?,
            step_limits: self.step_limits,
        })
    }
}

impl Graph<'_> {
    /// Returns the logs of the decays and the betas, in fp32. Without `beta_logits`, beta is the time step, as in Mamba-2.
    pub fn decay_gates(
        &mut self,
        step_logits: &Value,
        beta_logits: Option<&Value>,
        gates: DecayGates,
    ) -> Result<[Value; 2]> {
        if let Some(kernels) = self.compute.fused(FastPath::Recurrence) {
            let inputs: Vec<_> = [step_logits].into_iter().chain(beta_logits).collect();
            let logits: Vec<_> = inputs.iter().map(|input| input.tensor.shallow_clone()).collect();
            let outputs = kernels.decay_gates(&gates.for_kernels(&logits, self.weights)?)?;
            return Ok(self.record_outputs(
                OpKind::Elementwise,
                outputs,
                &inputs,
                move |gradients, weights| {
                    let sums = [gates.step_bias, gates.log_rate].map(|id| weights.gradient(id));
                    kernels.decay_gates_backward(
                        &gates.for_kernels(&logits, weights)?,
                        &try_map(gradients, required)?,
                        sums,
                    )
                },
            ));
        }

        let [least, most] = gates.step_limits;
        let (step_bias, log_rate) = (self.parameter(gates.step_bias)?, self.parameter(gates.log_rate)?);
        let step = self.derived([step_logits, &step_bias], move |[logits, bias]| {
            Ok(logits.f_add(bias)?.f_softplus()?.f_clamp(least, most)?)
        })?;
        let log_decay = self
            .derived([&step, &log_rate], |[step, log_rate]| Ok(step.f_mul(&log_rate.f_exp()?.f_neg()?)?))?;
        let beta = match beta_logits {
            Some(logits) => {
                self.derived([logits], |[logits]| Ok(logits.f_to_kind(Kind::Float)?.f_sigmoid()?))?
            }
            None => step,
        };
        Ok([log_decay, beta])
    }

    /// Returns `rms_norm(input) * activation(gate)`, with a norm of each head whose weight has no offset.
    pub fn gated_norm(
        &mut self,
        input: &Value,
        gate: &Value,
        norm: RmsNorm,
        activation: Activation,
    ) -> Result<Value> {
        let fits = self.weights.shape(norm.weight)?[0] <= CudaKernels::WIDEST_GATED_NORM;
        let Some(kernels) = self.compute.fused(FastPath::Recurrence).filter(|_| fits) else {
            let normed = self.rms_norm(input, norm)?;
            return self.gate(activation, Projected::Separate([gate.shallow_clone(), normed]));
        };
        let saved = Rc::new([input, gate].map(|input| input.tensor.shallow_clone()));
        let output = kernels.gated_norm(&saved, &norm.for_kernels(self.weights)?, activation as i32)?;
        Ok(self.record(OpKind::Elementwise, output, &[input, gate], move |gradient, weights| {
            kernels.gated_norm_backward(&saved, &norm.for_kernels(weights)?, activation as i32, gradient)
        }))
    }
}

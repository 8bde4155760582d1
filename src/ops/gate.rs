//! The activation functions of MLPs, and their gated forms such as SwiGLU and GeGLU.

use std::rc::Rc;

use tch::Tensor;

use super::{CudaKernels, FastPath, Graph, OpKind, Projected, Value, Weights};
use crate::error::Result;

/// The activation function of an MLP. `cuda/kernels/gate.cu` numbers the variants in the same order.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Activation {
    Silu,
    Relu,
    Gelu,
    GeluTanh,
    Sigmoid,
}

impl Activation {
    /// Returns the activation that transformers calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "silu" | "swish" => Some(Self::Silu),
            "relu" => Some(Self::Relu),
            "gelu" => Some(Self::Gelu),
            "gelu_new" | "gelu_pytorch_tanh" => Some(Self::GeluTanh),
            _ => None,
        }
    }

    pub(in crate::ops) fn apply(self, input: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Silu => input.f_silu(),
            Self::Relu => input.f_relu(),
            Self::Gelu => input.f_gelu("none"),
            Self::GeluTanh => input.f_gelu("tanh"),
            Self::Sigmoid => input.f_sigmoid(),
        }?)
    }
}

impl Graph<'_> {
    pub fn activate(&mut self, activation: Activation, input: &Value) -> Result<Value> {
        self.derived([input], move |[input]| activation.apply(input))
    }

    /// Computes `activation(gate) * up`.
    pub fn gate(&mut self, activation: Activation, gate_up: Projected<2>) -> Result<Value> {
        if let Some(kernels) = self.compute.fused(FastPath::Gate) {
            return self.fused_gate(kernels, activation, &gate_up);
        }
        let [gate, up] = &self.separate(gate_up)?;
        match activation {
            Activation::Silu => self.swiglu(gate, up),
            _ => self.derived([gate, up], move |[gate, up]| Ok(activation.apply(gate)?.f_mul(up)?)),
        }
    }

    /// The backward pass recomputes the output instead of keeping it.
    fn fused_gate(
        &mut self,
        kernels: CudaKernels,
        activation: Activation,
        gate_up: &Projected<2>,
    ) -> Result<Value> {
        let saved = Rc::new(gate_up.tensors()?);
        let columns = gate_up.columns()?;
        let casts = self.compute.fuses_fp8_casts();
        let (output, cast) = kernels.gate(&saved, activation as i32, casts)?;
        self.weights.latest_cast.offer(&output, cast);
        let recompute = {
            let saved = saved.clone();
            move || Ok(kernels.gate(&saved, activation as i32, false)?.0)
        };
        let backward = move |gradient: &Tensor, weights: &Weights| {
            let (of_inputs, of_parts) = columns.empty_gradients(gradient.size2()?.0, gradient)?;
            let joined = &of_inputs[0];
            let cast = kernels.empty_cast(joined, casts && of_inputs.len() == 1)?;
            kernels.gate_backward(
                &saved,
                activation as i32,
                gradient,
                &of_parts,
                Some(joined).zip(cast.as_ref()),
            )?;
            weights.latest_cast.offer(joined, cast);
            Ok(of_inputs)
        };
        Ok(self.record(OpKind::Elementwise, output, &gate_up.values(), backward).recomputed_by(recompute))
    }

    /// Computes `silu(gate) * up`. The backward pass recomputes the output instead of keeping it.
    fn swiglu(&mut self, gate: &Value, up: &Value) -> Result<Value> {
        let cpu = self.compute.cpu();
        let saved = Rc::new([gate, up].map(|input| input.tensor.shallow_clone()));
        let forward = {
            let saved = saved.clone();
            move || match (cpu, &*saved) {
                (Some(cpu), [gate, up]) => cpu.swiglu(gate, up),
                (None, [gate, up]) => Ok(gate.f_silu()?.f_mul_(up)?),
            }
        };
        let backward = move |gradient: &Tensor, _: &Weights| match (cpu, &*saved) {
            (Some(cpu), [gate, up]) => cpu.swiglu_backward(gradient, gate, up),
            (None, [gate, up]) => {
                Ok(vec![gate.f_silu_backward(&gradient.f_mul(up)?)?, gate.f_silu()?.f_mul_(gradient)?])
            }
        };
        Ok(self.record(OpKind::Elementwise, forward()?, &[gate, up], backward).recomputed_by(forward))
    }
}

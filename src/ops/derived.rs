//! Operations whose backward libtorch derives. They read no weights, and keep only their inputs.

use tch::{Kind, Tensor};

use super::{Graph, OpKind, ParamId, Value};
use crate::error::{Error, Result};

/// The activation function of an MLP.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Activation {
    Silu,
    Relu,
    Gelu,
    GeluTanh,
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

    fn apply(self, input: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Silu => input.f_silu(),
            Self::Relu => input.f_relu(),
            Self::Gelu => input.f_gelu("none"),
            Self::GeluTanh => input.f_gelu("tanh"),
        }?)
    }
}

impl Graph<'_> {
    /// `function` must use every input. It is run again for the backward pass.
    pub(super) fn derived<const N: usize>(
        &mut self,
        inputs: [&Value; N],
        function: impl Fn(&[Tensor; N]) -> Result<Tensor> + 'static,
    ) -> Result<Value> {
        let saved = inputs.map(|input| input.tensor.shallow_clone());
        Ok(self.record(OpKind::Elementwise, function(&saved)?, &inputs, move |gradient, _| {
            Ok(gradients_of(saved, gradient, function)?.into())
        }))
    }

    /// Computes `activation(gate) * up`, or `activation(gate)` if there is no `up`.
    pub fn activate(&mut self, activation: Activation, gate: &Value, up: Option<&Value>) -> Result<Value> {
        match up {
            Some(up) if activation == Activation::Silu => self.swiglu(gate, up),
            Some(up) => self.derived([gate, up], move |[gate, up]| Ok(activation.apply(gate)?.f_mul(up)?)),
            None => self.derived([gate], move |[gate]| activation.apply(gate)),
        }
    }

    /// Multiplies `input` by a constant.
    pub fn scale(&mut self, input: &Value, factor: f64) -> Result<Value> {
        let scaled = move |values: &Tensor| values.f_mul_scalar(factor);
        Ok(self.record(OpKind::Elementwise, scaled(&input.tensor)?, &[input], move |gradient, _| {
            Ok(vec![scaled(gradient)?])
        }))
    }

    /// Splits each row into parts of these widths.
    pub fn split<const N: usize>(&mut self, input: &Value, widths: [i64; N]) -> Result<[Value; N]> {
        let whole: i64 = widths.iter().sum();
        let mut parts = widths.map(|_| input.shallow_clone());
        for (index, part) in parts.iter_mut().enumerate() {
            let before = widths[..index].iter().sum();
            let width = widths[index];
            let columns = input.tensor.f_narrow(1, before, width)?.f_contiguous()?;
            *part = self.record(OpKind::Elementwise, columns, &[input], move |gradient, _| {
                Ok(vec![gradient.f_constant_pad_nd([before, whole - before - width])?])
            });
        }
        Ok(parts)
    }

    /// An fp32 copy of a small parameter, which later stages can use without gathering it.
    pub fn parameter(&mut self, id: ParamId) -> Result<Value> {
        let copy = self.weights.value(id)?.f_to_dtype(Kind::Float, false, true)?;
        Ok(self.record(OpKind::Elementwise, copy, &[], move |gradient, weights| {
            if let Some(mut sum) = weights.gradient(id) {
                let _ = sum.f_add_(gradient)?;
            }
            Ok(Vec::new())
        }))
    }
}

/// Runs `function` under autograd, and returns the gradient of each input given that of the output.
pub(super) fn gradients_of<const N: usize>(
    mut inputs: [Tensor; N],
    grad_output: &Tensor,
    function: impl FnOnce(&[Tensor; N]) -> Result<Tensor>,
) -> Result<[Tensor; N]> {
    for input in &mut inputs {
        *input = input.f_detach()?.f_requires_grad_(true)?;
    }
    let total = tch::with_grad(|| Ok::<_, Error>(function(&inputs)?.f_mul(grad_output)?.f_sum(None)?))?;
    let gradients = Tensor::f_run_backward(&[total], &inputs, false, false)?;
    let contiguous = gradients.iter().map(Tensor::f_contiguous).collect::<Result<Vec<_>, _>>()?;
    contiguous.try_into().map_err(|_| Error::Failure("autograd returned no gradient for an input".into()))
}

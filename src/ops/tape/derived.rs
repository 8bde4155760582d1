//! Operations whose backward comes from libtorch's autograd. This is the way to write a new block.
//!
//! A block needs only a forward pass, built from three methods of `Graph`:
//!
//! - `linear` for each weight matrix, so that LoRA, NF4 and sharded gradients work unchanged;
//! - `parameter` for each small learned tensor, such as a gain or a gate;
//! - `derived` for any other function, written in plain tch calls.
//!
//! ```text
//! let hidden = graph.linear(stream, self.up)?;
//! let alpha = graph.parameter(self.alpha)?;
//! let hidden = graph.derived([&hidden, &alpha], |[hidden, alpha]| Ok(hidden.f_mul(alpha)?.f_tanh()?))?;
//! let update = graph.linear(&hidden, self.down)?;
//! ```
//!
//! `model/tests.rs` holds this block in full. Write a backward by hand, with `Graph::record`, only where a
//! profile shows that the derived one costs too much time or memory.

use tch::{Kind, Tensor};

use crate::error::{Error, Result};
use crate::ops::{Compute, Graph, OpKind, ParamId, Value};

impl Compute {
    /// Returns `rows` of `input`, like `index_select`. Where rows repeat, autograd adds their gradients in a fixed order.
    pub fn gather_rows(&self, input: &Tensor, rows: &Tensor) -> Result<Tensor> {
        // The backward of each of these two operators uses atomic additions on the other device.
        Ok(if self.device.is_cuda() {
            input.f_index(&[Some(rows)])?
        } else {
            input.f_index_select(0, rows)?
        })
    }
}

impl Graph<'_> {
    /// Computes `function(inputs)`, and has autograd derive the backward.
    ///
    /// Only the inputs are kept, and `function` runs again in the backward pass, as in gradient checkpointing. These
    /// rules apply to it:
    ///
    /// - It must be deterministic, and must not modify its inputs. Use `Graph::dropout` for dropout.
    /// - Every input must be a floating-point tensor that the output depends on. Capture masks and indices in the
    ///   closure instead.
    /// - A learned tensor must be an input that comes from `parameter`, since a captured tensor gets no gradient.
    /// - It must not mix the rows of different sequences, which a pack lays end to end.
    /// - A result that goes on to attention, RoPE or SwiGLU must be contiguous and in the activations' dtype, to which
    ///   `Compute::activation` casts. `linear` and `rms_norm` also take fp32.
    pub fn derived<const N: usize>(
        &mut self,
        inputs: [&Value; N],
        function: impl Fn(&[Tensor; N]) -> Result<Tensor> + 'static,
    ) -> Result<Value> {
        let saved = inputs.map(|input| input.tensor.shallow_clone());
        Ok(self.record(OpKind::Elementwise, function(&saved)?, &inputs, move |gradient, _| {
            Ok(gradients_of(saved, gradient, function)?.into())
        }))
    }

    /// Returns an fp32 copy of a small parameter, and accumulates the copy's gradient into the parameter's.
    ///
    /// The copy can be an input of `derived`, or pass to later stages, which then need not all-gather the
    /// parameter. The tape may keep it at full size on every rank, so use `linear` for a weight matrix.
    pub fn parameter(&mut self, id: ParamId) -> Result<Value> {
        let copy = self.weights.value(id)?.f_to_dtype(Kind::Float, false, true)?;
        Ok(self.record(OpKind::Elementwise, copy, &[], move |gradient, weights| {
            if let Some(mut sum) = weights.gradient(id) {
                let _ = sum.f_add_(gradient)?;
            }
            Ok(Vec::new())
        }))
    }

    /// Returns a small matrix as `parameter` does, with its LoRA update added if the model has one.
    pub fn adapted_parameter(&mut self, id: ParamId) -> Result<Value> {
        let matrix = self.parameter(id)?;
        let Some(&update) = self.weights.lora.get(&id) else { return Ok(matrix) };
        let (down, up) = (self.parameter(update.down)?, self.parameter(update.up)?);
        self.derived([&matrix, &down, &up], move |[matrix, down, up]| {
            Ok(matrix.f_add(&up.f_mm(down)?.f_mul_scalar(update.scale)?)?)
        })
    }
}

/// Runs `function` under autograd, and returns the gradient of each input given that of the output.
pub(in crate::ops) fn gradients_of<const N: usize>(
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

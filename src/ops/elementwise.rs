//! Residual addition, SwiGLU and row selection.

use std::rc::Rc;

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::linear::add_rows;
use super::{Graph, OpKind, Value, Weights};
use crate::error::Result;

impl Graph<'_> {
    /// Adds an activation to the fp32 residual stream.
    pub fn add_residual(&mut self, stream: &Value, update: &Value) -> Result<Value> {
        let compute = self.compute;
        Ok(self.record(
            OpKind::Elementwise,
            stream.tensor.f_add(&update.tensor)?,
            &[stream, update],
            move |gradient, _| Ok(vec![gradient.shallow_clone(), compute.activation(gradient)?]),
        ))
    }

    /// Computes `silu(gate) * up`. The backward pass recomputes the output instead of keeping it.
    pub fn swiglu(&mut self, gate: &Value, up: &Value) -> Result<Value> {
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

    /// Gathers `rows` of `input`, like `index_select`. Rows may repeat.
    pub fn select_rows(&mut self, input: &Value, rows: Tensor) -> Result<Value> {
        let shape = input.tensor.size();
        Ok(self.record(
            OpKind::Elementwise,
            input.tensor.f_index_select(0, &rows)?,
            &[input],
            move |gradient, _| {
                let mut grad_input = Tensor::f_zeros(&shape, (Kind::Float, gradient.device()))?;
                add_rows(&mut grad_input, &rows, &fp32(gradient)?)?;
                Ok(vec![grad_input.f_to_kind(gradient.f_kind()?)?])
            },
        ))
    }
}

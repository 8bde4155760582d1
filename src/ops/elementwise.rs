//! Operations on each element or row by itself.

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::linear::add_rows;
use super::{Graph, Value};
use crate::error::Result;

impl Graph<'_> {
    /// Adds an activation to the fp32 residual stream.
    pub fn add_residual(&mut self, stream: &Value, update: &Value) -> Result<Value> {
        let compute = self.compute;
        Ok(self.record(stream.tensor.f_add(&update.tensor)?, &[stream, update], move |gradient, _| {
            Ok(vec![gradient.shallow_clone(), compute.activation(gradient)?])
        }))
    }

    /// `silu(gate) * up`
    pub fn swiglu(&mut self, gate: &Value, up: &Value) -> Result<Value> {
        let (saved_gate, saved_up) = (gate.tensor.shallow_clone(), up.tensor.shallow_clone());
        Ok(self.record(saved_gate.f_silu()?.f_mul_(&saved_up)?, &[gate, up], move |gradient, _| {
            let of_gate = saved_gate.f_silu_backward(&gradient.f_mul(&saved_up)?)?;
            Ok(vec![of_gate, saved_gate.f_silu()?.f_mul_(gradient)?])
        }))
    }

    pub fn select_rows(&mut self, input: &Value, rows: Tensor) -> Result<Value> {
        let shape = input.tensor.size();
        Ok(self.record(input.tensor.f_index_select(0, &rows)?, &[input], move |gradient, _| {
            let mut spread = Tensor::f_zeros(&shape, (Kind::Float, gradient.device()))?;
            add_rows(&mut spread, &rows, &fp32(gradient)?)?;
            Ok(vec![spread.f_to_kind(gradient.f_kind()?)?])
        }))
    }
}

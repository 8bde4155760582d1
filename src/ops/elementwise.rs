//! Residual addition and row selection.

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::linear::add_rows;
use super::{Graph, OpKind, Value};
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

//! Residual addition, casts, constant factors, and the selection of rows and columns.

use tch::{Kind, Tensor};

use super::device::compute::fp32;
use super::linear::embedding::add_rows;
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

    /// Returns the fp32 residual stream in the activations' dtype.
    pub fn cast_stream(&mut self, stream: &Value) -> Result<Value> {
        let output = self.compute.activation(&stream.tensor)?;
        Ok(self.record(OpKind::Elementwise, output, &[stream], |gradient, _| Ok(vec![fp32(gradient)?])))
    }

    /// Multiplies `input` by a constant.
    pub fn scale(&mut self, input: &Value, factor: f64) -> Result<Value> {
        if factor == 1.0 {
            return Ok(input.shallow_clone());
        }
        let scaled = move |values: &Tensor| values.f_mul_scalar(factor);
        Ok(self.record(OpKind::Elementwise, scaled(&input.tensor)?, &[input], move |gradient, _| {
            Ok(vec![scaled(gradient)?])
        }))
    }

    /// Multiplies `input` by `factors`, which broadcast to its shape and get no gradient.
    pub fn scale_by(&mut self, input: &Value, factors: Tensor) -> Result<Value> {
        let scaled = move |values: &Tensor| values.f_mul(&factors)?.f_to_kind(values.f_kind()?);
        Ok(self.record(OpKind::Elementwise, scaled(&input.tensor)?, &[input], move |gradient, _| {
            Ok(vec![scaled(gradient)?])
        }))
    }

    /// Splits each of a row's `heads` into parts of these widths. A result holds one part of every head.
    pub fn split<const N: usize>(
        &mut self,
        input: &Value,
        heads: i64,
        widths: [i64; N],
    ) -> Result<[Value; N]> {
        let mut parts = self.split_list(input, heads, widths.into())?;
        Ok(std::array::from_fn(|_| parts.remove(0)))
    }

    /// Does what `split` does, for a number of parts that depends on the model.
    pub fn split_list(&mut self, input: &Value, heads: i64, widths: Vec<i64>) -> Result<Vec<Value>> {
        let tokens = input.tensor.size2()?.0;
        let options = (input.tensor.f_kind()?, input.tensor.device());
        let mut parts = Vec::new();
        for part in input.tensor.f_unflatten(1, [heads, -1])?.f_split_with_sizes(&widths, 2)? {
            parts.push(part.f_contiguous()?.f_flatten(1, 2)?);
        }
        Ok(self.record_list(OpKind::Elementwise, parts, &[input], move |gradients, _| {
            let mut by_head = Vec::new();
            for (gradient, width) in gradients.into_iter().zip(widths) {
                let shape = [tokens, heads, width];
                by_head.push(
                    gradient.map_or_else(|| Tensor::f_zeros(shape, options), |own| own.f_reshape(shape))?,
                );
            }
            Ok(vec![Tensor::f_cat(&by_head, 2)?.f_flatten(1, 2)?])
        }))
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

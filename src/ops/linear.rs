//! Products with a weight matrix, and lookups in one.

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::{Graph, ParamId, Value};
use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) struct Linear {
    /// `[outputs, inputs]`
    pub weight: ParamId,
    pub bias: Option<ParamId>,
}

impl Graph<'_> {
    /// `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn linear(&mut self, input: &Value, Linear { weight, bias }: Linear) -> Result<Value> {
        let (compute, saved) = (self.compute, input.tensor.shallow_clone());
        let operand = |id| compute.operand(self.weights.value(id)?);
        let output = compute.operand(&saved)?.f_linear(&operand(weight)?, bias.map(operand).transpose()?)?;
        Ok(self.record(compute.activation(&output)?, &[input], move |gradient, weights| {
            let gradient = compute.operand(gradient)?;
            if let Some(sum) = weights.gradient(weight) {
                compute.add_product(&sum, &gradient.f_tr()?, &compute.operand(&saved)?)?;
            }
            if let Some(mut sum) = bias.and_then(|bias| weights.gradient(bias)) {
                let _ = sum.f_add_(&gradient.f_sum_dim_intlist(0, false, Kind::Float)?)?;
            }
            Ok(vec![compute.activation(&gradient.f_mm(&compute.operand(weights.value(weight)?)?)?)?])
        }))
    }

    /// The rows of `table` for `tokens`, in fp32. As in torch, looking up `padding` adds nothing to its gradient.
    pub fn embed(&mut self, tokens: Tensor, table: ParamId, padding: Option<i64>) -> Result<Value> {
        let output = fp32(&self.weights.value(table)?.f_index_select(0, &tokens)?)?;
        Ok(self.record(output, &[], move |gradient, weights| {
            if let Some(mut sum) = weights.gradient(table) {
                let is_padding = tokens.f_eq(padding.unwrap_or(-1))?.f_unsqueeze(1)?;
                add_rows(&mut sum, &tokens, &gradient.f_masked_fill(&is_padding, 0.0)?)?;
            }
            Ok(Vec::new())
        }))
    }
}

/// `sum[rows] += values`, where rows may repeat, with the same result on every run.
pub(super) fn add_rows(sum: &mut Tensor, rows: &Tensor, values: &Tensor) -> Result<()> {
    let _ = if sum.device().is_cuda() {
        // There `index_add_` uses atomic additions, in no fixed order.
        sum.f_index_put_(&[Some(rows)], values, true)?
    } else {
        sum.f_index_add_(0, rows, values)?
    };
    Ok(())
}

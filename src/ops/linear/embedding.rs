//! The lookup of tokens in an embedding matrix, some of whose rows an adapter may have replaced.

use tch::Tensor;

use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::{Graph, OpKind, ParamId, TokenRows, Value};

impl Graph<'_> {
    /// Returns `input` with these `rows` replaced by constant `values`.
    pub fn replace_rows(&mut self, input: &Value, rows: Tensor, values: &Tensor) -> Result<Value> {
        let output = input.tensor.f_index_copy(0, &rows, values)?;
        Ok(self.record(OpKind::Elementwise, output, &[input], move |gradient, _| {
            Ok(vec![gradient.f_index_fill(0, &rows, 0.0)?])
        }))
    }

    /// Returns `input` with constant `values` added to these `rows`, which must be distinct.
    pub fn add_to_rows(&mut self, input: &Value, rows: &Tensor, values: &Tensor) -> Result<Value> {
        let sums = input.tensor.f_index_select(0, rows)?.f_add_(values)?;
        let output = input.tensor.f_index_copy(0, rows, &sums)?;
        Ok(self
            .record(OpKind::Elementwise, output, &[input], |gradient, _| Ok(vec![gradient.shallow_clone()])))
    }

    /// Looks up `tokens` in `vocab_matrix`, and returns the rows in fp32. As with torch's `padding_idx`, looking up
    /// `padding` adds nothing to the gradient.
    pub fn embed(&mut self, tokens: Tensor, vocab_matrix: ParamId, padding: Option<i64>) -> Result<Value> {
        let mut output = fp32(&self.weights.value(vocab_matrix)?.f_index_select(0, &tokens)?)?;
        // A one-hot matmul picks the trained rows exactly, and the host need not know where their tokens stand.
        let mut trained = None;
        if let Some(token_rows @ TokenRows { rows, .. }) = self.weights.token_rows.get(&vocab_matrix) {
            let matches = tokens.f_unsqueeze(1)?.f_eq_tensor(&self.uploaded(token_rows.upload())?[0])?;
            let one_hot = fp32(&matches)?;
            let kept = output.f_masked_fill(&matches.f_any_dim(1, true)?, 0.0)?;
            output = kept.f_addmm(&one_hot, &fp32(&self.weights.value(*rows)?)?)?;
            trained = Some((*rows, one_hot));
        }

        Ok(self.record(OpKind::Elementwise, output, &[], move |gradient, weights| {
            let without_padding =
                || gradient.f_masked_fill(&tokens.f_eq(padding.unwrap_or(-1))?.f_unsqueeze(1)?, 0.0);
            if let Some(mut sum) = weights.gradient(vocab_matrix) {
                add_rows(&mut sum, &tokens, &without_padding()?)?;
            }
            if let Some((rows, one_hot)) = trained
                && let Some(mut sum) = weights.gradient(rows)
            {
                let _ = sum.f_addmm_(&one_hot.f_tr()?, &without_padding()?)?;
            }
            Ok(Vec::new())
        }))
    }
}

/// Computes `sum[rows] += values` deterministically, even where rows repeat.
pub(in crate::ops) fn add_rows(sum: &mut Tensor, rows: &Tensor, values: &Tensor) -> Result<()> {
    let _ = if sum.device().is_cuda() {
        // On CUDA, `index_add_` uses atomic additions, whose order varies from run to run.
        sum.f_index_put_(&[Some(rows)], values, true)?
    } else {
        sum.f_index_add_(0, rows, values)?
    };
    Ok(())
}

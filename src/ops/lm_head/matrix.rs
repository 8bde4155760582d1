//! The matmuls between the head's input and a range of its matrix, in which an adapter may have replaced some rows.

use std::ops::Range;

use tch::Tensor;

use crate::error::Result;
use crate::ops::{Compute, LmHead, ParamId, Weights};

/// The rows of the LM head's matrix for a range of the vocabulary.
pub(super) struct HeadRows<'stage> {
    compute: Compute,
    weights: &'stage Weights,
    vocab_matrix: ParamId,
    tokens: Range<i64>,
    values: Tensor,
    replaced: Option<ReplacedRows>,
    soft_cap: Option<f64>,
    /// The soft cap's derivative at each logit, once `logits_for_backward` has run.
    cap_slopes: Option<Tensor>,
}

/// The trained rows whose tokens lie in a range.
struct ReplacedRows {
    param: ParamId,
    /// The index of each such row in `param`.
    indices: Tensor,
    /// The column of each such row in the range's logits.
    columns: Tensor,
    values: Tensor,
}

impl<'stage> HeadRows<'stage> {
    pub fn new(
        compute: Compute,
        weights: &'stage Weights,
        LmHead { vocab_matrix, soft_cap }: LmHead,
        tokens: Range<i64>,
    ) -> Result<Self> {
        let values = weights.value(vocab_matrix)?.f_narrow(0, tokens.start, tokens.end - tokens.start)?;
        let mut replaced = None;
        if let Some(trained) = weights.token_rows.get(&vocab_matrix) {
            let count_below =
                |end: i64| trained.tokens.iter().filter(|&&token| i64::from(token) < end).count() as i64;
            let (first, end) = (count_below(tokens.start), count_below(tokens.end));
            if first < end {
                let lists = weights.prepared.borrow().get(trained.upload(), compute.device)?;
                let indices = lists[1].f_narrow(0, first, end - first)?;
                let columns = lists[2].f_narrow(0, first, end - first)?.f_sub_scalar(tokens.start)?;
                let values = weights.value(trained.rows)?.f_index_select(0, &indices)?;
                replaced = Some(ReplacedRows { param: trained.rows, indices, columns, values });
            }
        }
        Ok(Self { compute, weights, vocab_matrix, tokens, values, replaced, soft_cap, cap_slopes: None })
    }

    /// Returns the range's fp32 logits, of the shape `[rows of input, tokens]`.
    pub fn logits(&self, input: &Tensor) -> Result<Tensor> {
        let mut logits = self.compute.fp32_matmul(input, &self.values.f_tr()?)?;
        if let Some(ReplacedRows { columns, values, .. }) = &self.replaced {
            let _ = logits.f_index_copy_(1, columns, &self.compute.fp32_matmul(input, &values.f_tr()?)?)?;
        }
        if let Some(cap) = self.soft_cap {
            let _ = logits.f_div_scalar_(cap)?.f_tanh_()?.f_mul_scalar_(cap)?;
        }
        Ok(logits)
    }

    /// Returns `logits`, and keeps what `backward` needs of them under a soft cap.
    pub fn logits_for_backward(&mut self, input: &Tensor) -> Result<Tensor> {
        let logits = self.logits(input)?;
        if let Some(cap) = self.soft_cap {
            self.cap_slopes = Some(logits.f_square()?.f_div_scalar_(-cap * cap)?.f_add_scalar_(1.0)?);
        }
        Ok(logits)
    }

    /// Adds the range's share to `grad_input`, and accumulates the gradients of whichever rows are trained.
    pub fn backward(&self, mut grad_logits: Tensor, input: &Tensor, grad_input: &Tensor) -> Result<()> {
        let Self { compute, weights, .. } = *self;
        if let Some(slopes) = &self.cap_slopes {
            let _ = grad_logits.f_mul_(slopes)?;
        }
        if let Some(ReplacedRows { param, indices, columns, values }) = &self.replaced {
            let own = grad_logits.f_index_select(1, columns)?;
            compute.add_matmul(grad_input, &own, values)?;
            if let Some(mut sum) = weights.gradient(*param) {
                let _ = sum.f_index_add_(0, indices, &compute.fp32_matmul(&own.f_tr()?, input)?)?;
            }
            // The LM head's own rows for these tokens took no part in the forward pass.
            let _ = grad_logits.f_index_fill_(1, columns, 0.0)?;
        }
        compute.add_matmul(grad_input, &grad_logits, &self.values)?;
        if let Some(sum) = weights.gradient(self.vocab_matrix) {
            let own = sum.f_narrow(0, self.tokens.start, self.tokens.end - self.tokens.start)?;
            compute.add_matmul(&own, &grad_logits.f_tr()?, input)?;
        }
        Ok(())
    }
}

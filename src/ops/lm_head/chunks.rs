//! The chunks of the vocabulary that the head works through, and the merging of their softmaxes.

use std::ops::Range;

use tch::Tensor;

use crate::error::Result;

/// A range of the vocabulary, and whether its logits are kept for the backward pass.
pub(super) struct Chunk {
    pub tokens: Range<i64>,
    pub is_kept: bool,
}

/// For each chunk, statistics of its logits `x` in the shape `[rows, 1]`. A list that nobody asked for may be empty.
#[derive(Default)]
pub(in crate::ops) struct ChunkSummaries {
    /// The values of `log(sum(exp(x)))`.
    pub log_sums: Vec<Tensor>,
    /// The logs of the Euclidean norm of `exp(x)`.
    pub log_norms: Vec<Tensor>,
    /// The means of `x` under the chunk's own softmax.
    pub mean_logits: Vec<Tensor>,
}

impl ChunkSummaries {
    /// Returns each row's log-sum-exp over the whole vocabulary, in the shape `[rows, 1]`.
    pub fn log_sum(&self) -> Result<Tensor> {
        Ok(Tensor::f_cat(&self.log_sums, 1)?.f_logsumexp(1, true)?)
    }

    pub fn log_sum_squared_probs(&self) -> Result<Tensor> {
        let log_squares = Tensor::f_cat(&self.log_norms, 1)?.f_sub_(&self.log_sum()?)?.f_mul_scalar_(2.0)?;
        Ok(log_squares.f_logsumexp(1, true)?)
    }

    pub fn entropy(&self) -> Result<Tensor> {
        let shares = Tensor::f_cat(&self.log_sums, 1)?.f_softmax(1, None)?;
        let mean_logit =
            Tensor::f_cat(&self.mean_logits, 1)?.f_mul_(&shares)?.f_sum_dim_intlist(1, true, None)?;
        Ok(self.log_sum()?.f_sub_(&mean_logit)?)
    }
}

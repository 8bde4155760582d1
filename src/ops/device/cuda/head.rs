//! Launches the LM head's log-softmax and its gradient, on one chunk of the vocabulary at a time.

use tch::{Kind, Tensor};

use super::{CudaKernels, THREADS, threads_for};
use crate::error::Result;
use crate::pack::Target;
use crate::torch::Argument::{Float, Int};
use crate::torch::{Argument, Grid};

/// A pack's targets, sorted by the row of logits that predicts them. `kernels/head.cu` describes the two lists.
pub(crate) struct SortedTargets {
    starts: Tensor,
    targets: Tensor,
}

impl SortedTargets {
    /// Returns both lists, end to end.
    pub fn lists(targets: &[Target], rows: i64) -> Vec<i32> {
        let mut sorted: Vec<_> = (0..).zip(targets).collect();
        sorted.sort_by_key(|(_, target)| target.after);
        let first_of = |row| sorted.partition_point(|(_, target)| i64::from(target.after) < row) as i32;
        let pairs = sorted.iter().flat_map(|&(index, target)| [index, target.token as i32]);
        (0..=rows).map(first_of).chain(pairs).collect()
    }

    pub fn new(lists: &Tensor, rows: i64) -> Result<Self> {
        let count = (lists.size1()? - rows - 1) / 2;
        Ok(Self {
            starts: lists.f_narrow(0, 0, rows + 1)?,
            targets: lists.f_narrow(0, rows + 1, 2 * count)?.f_view([count, 2])?,
        })
    }
}

impl CudaKernels {
    /// Fills in the logits of the targets whose tokens lie in the chunk, and returns the three columns of
    /// `ChunkSummaries`. `logits` are those before the soft cap.
    pub(crate) fn summarize_logits(
        &self,
        logits: &Tensor,
        first_token: i64,
        targets: &SortedTargets,
        soft_cap: Option<f64>,
        target_logits: &Tensor,
    ) -> Result<Tensor> {
        let summary = self.empty(&[logits.size2()?.0, 3], Kind::Float)?;
        let (grid, inputs) = self.chunk_launch(logits, first_token, targets, soft_cap)?;
        let arguments = [&inputs[..], &[self.floats(target_logits)?, self.floats(&summary)?]].concat();
        // SAFETY: the targets were sorted for these rows, and `target_logits` has an element for each.
        unsafe { self.launch("summarize_logits", grid, &arguments) }?;
        Ok(summary)
    }

    /// Overwrites the contiguous fp32 `logits` with their gradient, and returns a view of that in the activations' dtype.
    pub(crate) fn logit_gradients(
        &self,
        logits: Tensor,
        first_token: i64,
        targets: &SortedTargets,
        soft_cap: Option<f64>,
        log_sum: &Tensor,
        grad_logprobs: &Tensor,
    ) -> Result<Tensor> {
        let grad_logits = logits.f_view_dtype(self.kind)?.f_narrow(1, 0, logits.size2()?.1)?;
        let grad_logprobs = grad_logprobs.f_contiguous()?;
        let (grid, inputs) = self.chunk_launch(&logits, first_token, targets, soft_cap)?;
        let others = [self.floats(log_sum)?, self.floats(&grad_logprobs)?, self.activations(&grad_logits)?];
        // SAFETY: the shapes are those of the forward pass, and the kernel allows this overlap of input and output.
        unsafe { self.launch("logit_gradients", grid, &[&inputs[..], &others].concat()) }?;
        Ok(grad_logits)
    }

    /// Returns the grid and the first arguments, which both kernels share.
    fn chunk_launch(
        &self,
        logits: &Tensor,
        first_token: i64,
        targets: &SortedTargets,
        soft_cap: Option<f64>,
    ) -> Result<(Grid, [Argument; 5])> {
        let (rows, columns) = logits.size2()?;
        Ok((
            Grid { blocks: [rows, 1], threads: threads_for(columns).min(THREADS) },
            [
                self.floats(logits)?,
                Int(first_token as i32),
                self.ints(&targets.starts)?,
                self.ints(&targets.targets)?,
                Float(soft_cap.unwrap_or(0.0) as f32),
            ],
        ))
    }
}

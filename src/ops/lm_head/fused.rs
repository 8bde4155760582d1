//! The LM head on a GPU. One kernel reads each chunk of logits in the forward pass, and one overwrites it with its
//! gradient in the backward pass. logprobs.rs holds the portable definition.

use tch::{Kind, Tensor};

use super::chunks::{Chunk, ChunkSummaries};
use super::matrix::HeadRows;
use super::targets::{target_rows, targets_by_row};
use crate::error::Result;
use crate::ops::device::cuda::SortedTargets;
use crate::ops::{CudaKernels, Graph, LmHead, OpKind, Value};
use crate::pack::Target;

impl Graph<'_> {
    /// Returns the log-prob of each target, and the summaries of all chunks.
    pub(super) fn fused_logprobs(
        &mut self,
        kernels: CudaKernels,
        hidden: &Value,
        head: LmHead,
        targets: &[Target],
        chunks: Vec<Chunk>,
    ) -> Result<(Value, ChunkSummaries)> {
        let compute = self.compute;
        // The kernels apply the cap, so the chunks stay without it.
        let (soft_cap, head) = (head.soft_cap, LmHead::plain(head.vocab_matrix));
        let input = compute.operand(&hidden.tensor)?;
        let rows = input.size2()?.0;
        let sorted = SortedTargets::new(&self.uploaded_tensor(targets_by_row(targets.into(), rows))?, rows)?;
        let target_logits = Tensor::f_empty([targets.len() as i64], (Kind::Float, compute.device))?;
        let mut summaries = ChunkSummaries::default();
        let mut kept = Vec::new();
        for Chunk { tokens, is_kept } in &chunks {
            let logits = HeadRows::new(compute, self.weights, head, tokens.clone())?.logits(&input)?;
            let summary =
                kernels.summarize_logits(&logits, tokens.start, &sorted, soft_cap, &target_logits)?;
            summaries.log_sums.push(summary.f_narrow(1, 0, 1)?);
            summaries.log_norms.push(summary.f_narrow(1, 1, 1)?);
            summaries.mean_logits.push(summary.f_narrow(1, 2, 1)?);
            kept.push(is_kept.then_some(logits));
        }

        let log_sum = summaries.log_sum()?.f_view([-1])?;
        let target_rows = self.uploaded_tensor(target_rows(targets.into()))?;
        let logprobs = target_logits.f_sub(&log_sum.f_take(&target_rows)?)?;
        let logprobs = self.record(OpKind::Head, logprobs, &[hidden], move |gradient, weights| {
            let grad_input = Tensor::f_zeros(input.size(), (Kind::Float, compute.device))?;
            for (Chunk { tokens, .. }, logits) in chunks.into_iter().zip(kept) {
                let range = HeadRows::new(compute, weights, head, tokens.clone())?;
                let logits = logits.map_or_else(|| range.logits(&input), Ok)?;
                let grad_logits =
                    kernels.logit_gradients(logits, tokens.start, &sorted, soft_cap, &log_sum, gradient)?;
                range.backward(compute.operand(&grad_logits)?, &input, &grad_input)?;
            }
            Ok(vec![compute.activation(&grad_input)?])
        });
        Ok((logprobs, summaries))
    }
}

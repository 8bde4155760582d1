//! Normalises log-probs over the tokens that the sampler could choose from.
//!
//! Under top-k or top-p, tokens are drawn from a softmax over their sampling mask alone. The policy gradient is unbiased only if
//! the trainer differentiates that same softmax (DeepSeek-AI, 2025).

use tch::Tensor;

use crate::error::Result;
use crate::ops::{Graph, OpKind, Value};
use crate::pack::{SamplingMasks, Upload, index_tensor};

/// The most device memory that one token of a mask takes, in three int64 indices and six fp32 values.
pub(crate) const BYTES_OF_A_MASK_TOKEN: usize = 48;

/// Returns the upload that `Graph::within_masks` reads: each mask's length, and the mask that each token belongs to.
pub(crate) fn mask_upload(masks: &SamplingMasks) -> Option<Upload<'_>> {
    if masks.is_empty() {
        return None;
    }
    Some(Upload::new("the sampling masks", (), || {
        let owners = masks.tokens().map(|(mask, _)| mask);
        Ok(vec![index_tensor(masks.lengths().iter().copied())?, index_tensor(owners)?])
    }))
}

impl Graph<'_> {
    /// Takes the log-probs of `Pack::head_targets`, and returns those of the targets, each normalised over its mask.
    pub fn within_masks(&mut self, logprobs: Value, masks: &SamplingMasks) -> Result<Value> {
        let Some(upload) = mask_upload(masks) else { return Ok(logprobs) };
        let uploaded = self.uploaded(upload)?;
        let (lengths, owners) = (&uploaded[0], uploaded[1].shallow_clone());
        // This reduction uses no atomics, so its sums repeat. Its check of the lengths is off, since the host would wait for it.
        let by_mask = |values: &Tensor, reduction: &str, initial: f64| {
            Tensor::f_segment_reduce(values, reduction, Some(lengths), None, None, 0, true, initial)
        };

        let parts = logprobs.tensor.f_split_with_sizes([lengths.size1()?, owners.size1()?], 0)?;
        let (of_targets, of_masks) = (&parts[0], &parts[1]);
        let largest = by_mask(of_masks, "max", f64::NEG_INFINITY)?;
        let mut shares = of_masks.f_sub(&largest.f_take(&owners)?)?.f_exp_()?;
        let sums = by_mask(&shares, "sum", 0.0)?;
        let _ = shares.f_div_(&sums.f_take(&owners)?)?;

        let normalised = of_targets.f_sub(&largest)?.f_sub_(&sums.f_log()?)?;
        Ok(self.record(OpKind::Head, normalised, &[&logprobs], move |gradient, _| {
            let of_masks = gradient.f_neg()?.f_take(&owners)?.f_mul_(&shares)?;
            Ok(vec![Tensor::f_cat(&[gradient, &of_masks], 0)?])
        }))
    }
}

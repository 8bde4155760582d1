//! Scores a whole batch of examples over all ranks.

use super::{Engine, Model};
use crate::data::{Example, MicroBatch, partition};
use crate::error::Result;

/// With no update to wait for, a batch need only be large enough to fill packs.
const SCORED_EXAMPLES_PER_RANK: usize = 32;

impl Engine {
    /// Returns this rank's micro-batches of `batch`. Every rank gets the same number of them.
    pub(crate) fn micro_batches(&self, batch: &[Example], micro_tokens: usize) -> Result<Vec<MicroBatch>> {
        partition(batch, micro_tokens, self.group.rank, self.group.size)
    }

    /// Returns the batch size for passes without gradients.
    pub(crate) fn scoring_batch_size(&self) -> usize {
        SCORED_EXAMPLES_PER_RANK * self.group.size
    }

    /// Collective. Returns the log-prob of each scored token of each example, on every rank. If the packs ask for
    /// `log_sum_squared_probs`, those are subtracted. A reward model gives one score for each completion instead.
    pub(crate) fn score_batch(
        &mut self,
        model: &mut Model,
        batch: &[Example],
        micro_batches: &[MicroBatch],
    ) -> Result<Vec<Vec<f32>>> {
        // No result is read until all passes have been queued on the device.
        let mut scored = Vec::new();
        for micro_batch in micro_batches {
            scored.push(self.logprobs(model, &micro_batch.pack)?);
        }

        let count = |example: &Example| match model.spec.classifier {
            Some(_) => example.completions.len(),
            None => example.scored_counts().sum(),
        };
        let mut own: Vec<_> = batch.iter().map(|example| vec![0.0; count(example)]).collect();
        for (micro_batch, logprobs) in micro_batches.iter().zip(scored) {
            let values = match &logprobs.log_sum_squared_probs {
                Some(log_sum_squared_probs) => logprobs.tokens().f_sub(log_sum_squared_probs)?,
                None => logprobs.tokens().shallow_clone(),
            };
            let mut values = Vec::<f32>::try_from(values)?.into_iter();
            for &index in &micro_batch.examples {
                for (slot, value) in own[index].iter_mut().zip(&mut values) {
                    *slot = f64::from(value);
                }
            }
        }

        // Each value comes from one rank and is zero on the others, so the all-reduce is exact.
        let mut all = self.group.sum(&own.concat())?.into_iter().map(|value| value as f32);
        Ok(own.iter().map(|slots| all.by_ref().take(slots.len()).collect()).collect())
    }
}

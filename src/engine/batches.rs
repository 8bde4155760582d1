//! Scores a whole batch of examples over all ranks.

use tch::{Kind, Tensor};

use super::{Engine, Model};
use crate::data::{Example, MicroBatch, partition};
use crate::error::Result;
use crate::model::ModelSpec;

/// With no update to wait for, a batch need only be large enough to fill packs.
pub(crate) const SCORED_EXAMPLES_PER_RANK: usize = 32;

impl Engine {
    /// Returns this rank's micro-batches of `batch`. Every rank gets the same number of them, and about the same work
    /// for a model of this `spec`. Of the ranks that share a pack, only the first has its examples, since only it gets their log-probs.
    pub(crate) fn micro_batches(
        &self,
        spec: &ModelSpec,
        batch: &[Example],
        micro_tokens: usize,
    ) -> Result<Vec<MicroBatch>> {
        self.micro_batches_of_groups(spec, batch, 1, micro_tokens)
    }

    /// Does what `micro_batches` does, and keeps each `group_size` consecutive examples together and in order.
    pub(crate) fn micro_batches_of_groups(
        &self,
        spec: &ModelSpec,
        batch: &[Example],
        group_size: usize,
        micro_tokens: usize,
    ) -> Result<Vec<MicroBatch>> {
        let matmuls = spec.matmuls();
        let own_pack = self.group.rank / self.context_ranks;
        let mut micro_batches = partition(
            batch,
            group_size,
            micro_tokens,
            |size| matmuls.work(size),
            own_pack,
            self.packs_of_a_pass(),
        )?;
        if !self.is_first_of_its_pack() {
            micro_batches.iter_mut().for_each(|micro_batch| micro_batch.examples.clear());
        }
        Ok(micro_batches)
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
        let mut scored = Vec::new();
        for micro_batch in micro_batches {
            let logprobs = self.logprobs(model, &micro_batch.pack)?;
            let values = match &logprobs.log_sum_squared_probs {
                Some(log_sum_squared_probs) => logprobs.tokens().f_sub(log_sum_squared_probs)?,
                None => logprobs.tokens().shallow_clone(),
            };
            scored.push((micro_batch, values));
        }

        let count = |example: &Example| match model.spec.classifier {
            Some(_) => example.completions.len(),
            None => example.scored_counts().sum(),
        };
        let counts: Vec<_> = batch.iter().map(count).collect();
        // The host waits only here, when all passes have been queued on the device.
        let all = self.group.sum_tensor(&self.in_batch_order(&counts, scored)?)?;
        let mut all = all.into_iter().map(|value| value as f32);
        Ok(counts.iter().map(|&count| all.by_ref().take(count).collect()).collect())
    }

    /// Lays out the values of this rank's micro-batches in one flat fp64 tensor, which has `counts` values for each
    /// example of the batch. Other ranks' examples get zeros, so a sum over the ranks is exact.
    pub(crate) fn in_batch_order(
        &self,
        counts: &[usize],
        values: Vec<(&MicroBatch, Tensor)>,
    ) -> Result<Tensor> {
        let mut starts = vec![0];
        for &count in counts {
            starts.push(starts[starts.len() - 1] + count as u32);
        }
        let mut all =
            Tensor::f_zeros([i64::from(starts[counts.len()])], (Kind::Double, self.compute.device))?;
        for (micro_batch, values) in values {
            let places = micro_batch.examples.iter().flat_map(|&index| starts[index]..starts[index + 1]);
            let _ = all.f_index_copy_(
                0,
                &self.compute.indices(places)?,
                &values.f_flatten(0, -1)?.f_to_kind(Kind::Double)?,
            )?;
        }
        Ok(all)
    }
}

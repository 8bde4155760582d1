//! All that a loss may depend on.

use std::collections::BTreeMap;

use tch::Tensor;

use crate::data::Example;
use crate::engine::LogProbs;
use crate::error::{Error, Result};
use crate::recipe::ModelRole;

/// For each model, and for each example of a batch, the log-prob of every scored token.
pub(crate) type BatchLogProbs = BTreeMap<ModelRole, Vec<Vec<f32>>>;

/// One micro-batch of a step, with the log-probs that the models gave it.
pub(crate) struct LossInputs<'step> {
    /// The whole batch over all ranks, as `Objective::select` returned it.
    pub batch: &'step [Example],
    /// The indices in `batch` of this micro-batch's examples.
    pub indices: &'step [usize],
    /// The policy's log-probs. The gradient flows through these alone.
    pub policy: &'step LogProbs,
    pub frozen: &'step BTreeMap<ModelRole, LogProbs>,
    /// The policy's log-probs at the batch's first update, if this is a later one.
    pub old_logprobs: Option<&'step LogProbs>,
    /// The log-probs of `Objective::examples_to_prescore`. With `HeadOutput::WithSquaredProbs`, the policy's have
    /// their `log_sum_squared_probs` subtracted.
    pub prescored: &'step BatchLogProbs,
}

impl LossInputs<'_> {
    /// Returns the log-probs of a frozen model that the objective declared.
    pub fn logprobs_of(&self, role: ModelRole) -> Result<&LogProbs> {
        self.frozen.get(&role).ok_or_else(|| Error::Failure(format!("this objective declared no {role}")))
    }

    /// Returns a model's log-probs for each prescored example. The list is empty if none was prescored.
    pub fn prescored_by(&self, role: ModelRole) -> &[Vec<f32>] {
        self.prescored.get(&role).map_or(&[], Vec::as_slice)
    }

    /// Returns the advantage of each sequence of the micro-batch's rollouts.
    pub fn advantages(&self) -> Vec<f32> {
        self.examples().flat_map(Example::sampled).map(|sampled| sampled.advantage).collect()
    }

    /// Returns whether each sequence of the micro-batch is labelled good.
    pub fn labels(&self) -> Vec<bool> {
        self.examples().flat_map(Example::labels).copied().collect()
    }

    /// Returns the margin that the data asks of each pair of the micro-batch, which is 0 unless it has one.
    pub fn wanted_margins(&self) -> Result<Tensor> {
        self.policy.constants(self.examples().map(|pair| pair.margin().unwrap_or(0.0)))
    }

    /// Returns the log-prob that the sampler gave each token of the micro-batch's rollouts.
    pub fn sampled_logprobs(&self) -> Result<Tensor> {
        self.policy.constants(
            self.examples().flat_map(Example::sampled).flat_map(|sampled| &sampled.logprobs).copied(),
        )
    }

    /// Sums a value for each sequence into one for each example.
    pub fn sum_by_example(&self, values: &Tensor) -> Result<Tensor> {
        self.reduce_by_example(values, |part| part.sum(None))
    }

    /// Reduces a value for each sequence to one for each example.
    pub fn reduce_by_example(&self, values: &Tensor, reduce: impl Fn(&Tensor) -> Tensor) -> Result<Tensor> {
        let counts: Vec<_> = self.examples().map(|example| example.sequences() as i64).collect();
        Ok(Tensor::f_stack(&values.f_split_with_sizes(counts, 0)?.iter().map(reduce).collect::<Vec<_>>(), 0)?)
    }

    /// Sums a value for each scored token into one for each example.
    pub fn sum_tokens_by_example(&self, values: &Tensor) -> Result<Tensor> {
        self.sum_by_example(&self.policy.sum_by_sequence(values)?)
    }

    fn examples(&self) -> impl Iterator<Item = &Example> {
        self.indices.iter().map(|&index| &self.batch[index])
    }
}

/// One value for each pair's chosen completion, and one for its rejected completion.
pub(crate) struct PairValues {
    pub chosen: Tensor,
    pub rejected: Tensor,
}

impl PairValues {
    /// Splits a value for each sequence of a micro-batch of pairs.
    pub fn split(inputs: &LossInputs, values: &Tensor) -> Self {
        let by_example = values.view([inputs.indices.len() as i64, -1]);
        Self { chosen: by_example.select(1, 0), rejected: by_example.select(1, 1) }
    }

    /// Returns chosen minus rejected.
    pub fn margin(&self) -> Tensor {
        &self.chosen - &self.rejected
    }
}

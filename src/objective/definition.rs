//! The trait that every objective implements.

use tch::Tensor;

use super::{LossInputs, Requirements};
use crate::data::Example;
use crate::error::Result;
use crate::model::ModelSpec;
use crate::recipe::Recipe;

/// How the examples' values of a metric make up an update's.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reduction {
    Sum,
    Min,
    Max,
}

/// A way to train. Its loss is defined over a whole batch, so that it does not depend on ranks or micro-batches.
pub(crate) trait Objective {
    /// Returns the name of the command that trains with this objective. It is part of a run's fingerprint.
    fn name(&self) -> &'static str;

    /// Describes the objective for a model card, as in "supervised fine-tuning".
    fn description(&self) -> String;

    /// Declares the models, data and head outputs that the training loop must provide.
    fn requirements(&self, recipe: &Recipe) -> Requirements;

    /// Refuses a recipe whose shared sections do not suit this objective.
    fn check(&self, _recipe: &Recipe) -> Result<()> {
        Ok(())
    }

    /// Returns the names of the metrics that `loss_and_metrics` computes after the loss.
    fn metric_names(&self) -> Vec<&'static str>;

    /// Computes the loss and then each metric, as one value for each example of a micro-batch.
    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<Vec<Tensor>>;

    /// Returns what the batch's sum of the loss, and of each metric, is divided by. A metric whose divisor is 0 is
    /// not reported.
    fn divisors(&self, batch: &[Example]) -> Vec<f64> {
        vec![batch.len() as f64; 1 + self.metric_names().len()]
    }

    /// Returns how a metric is reduced before it is divided. An example that `select` leaves out counts as 0.
    fn reduction(&self, _metric: &str) -> Reduction {
        Reduction::Sum
    }

    /// Fills in the metrics that follow from the means of others. The loss comes first in `means`.
    fn derive_metrics(&self, _means: &mut [Option<f64>]) {}

    /// Returns the index of the metric that says by how much a pair's chosen completion is ahead.
    fn margin_metric(&self) -> Option<usize> {
        None
    }

    /// Returns whether an example's loss depends on the other examples of its batch. If so, evaluation uses batches
    /// of the training size.
    fn couples_examples(&self) -> bool {
        false
    }

    /// Returns the examples that the models run on, for an objective that drops or extends some of the batch's.
    fn select(&self, batch: &[Example], _policy: &ModelSpec) -> Vec<Example> {
        batch.into()
    }

    /// Returns examples that every model must score without gradients before the loss is computed. Their log-probs
    /// arrive in `LossInputs::prescored`.
    fn examples_to_prescore(&self, _batch: &[Example], _policy: &ModelSpec) -> Option<Vec<Example>> {
        None
    }

    /// Turns a batch's rewards, which come prompt after prompt, into advantages. Only rollouts have rewards.
    fn advantages(&self, rewards: &[f64]) -> Vec<f32> {
        rewards.iter().map(|&reward| reward as f32).collect()
    }

    /// Returns a warning about settings that are allowed, but unlikely to do what the user expects.
    fn warning(&self) -> Option<String> {
        None
    }
}

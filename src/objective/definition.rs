//! The trait that every objective implements.

use super::{LossInputs, LossTerms, Metric, Requirements};
use crate::data::Example;
use crate::error::Result;
use crate::model::ModelSpec;
use crate::recipe::Recipe;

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

    /// Computes the loss and each metric, as one value for each example of a micro-batch.
    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<LossTerms>;

    /// Returns what the sum of the examples' losses is divided by.
    fn loss_divisor(&self, batch: &[Example]) -> f64 {
        batch.len() as f64
    }

    /// Declares the metrics, with their divisors for this batch. Their names and order must not depend on the batch.
    fn metrics(&self, batch: &[Example]) -> Vec<Metric>;

    /// Names the metric that says by how much a pair's chosen completion is ahead.
    fn margin_metric(&self) -> Option<&'static str> {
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

//! Supervised fine-tuning: the mean negative log-prob of a batch's scored tokens.

use tch::Tensor;

use super::requirements::DefaultLr;
use super::{FrozenRole, LossInputs, Objective, Requirements};
use crate::data::{DataKind, Example};
use crate::error::Result;
use crate::recipe::Recipe;

pub(super) struct Sft;

impl Objective for Sft {
    fn name(&self) -> &'static str {
        "sft"
    }

    fn description(&self) -> String {
        "supervised fine-tuning".into()
    }

    fn requirements(&self, recipe: &Recipe) -> Requirements {
        // Only a loss in Python could read a reference here.
        let has_reference = recipe.train.loss.is_some() && recipe.reference.path.is_some();
        Requirements {
            frozen_models: has_reference.then(|| FrozenRole::reference(recipe)).into_iter().collect(),
            uses_dropout: true,
            default_lr: DefaultLr { full: 2e-5, adapter: 1e-4 },
            ..Requirements::new(DataKind::Completions, &["sft"])
        }
    }

    fn metric_names(&self) -> Vec<&'static str> {
        Vec::new()
    }

    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<Vec<Tensor>> {
        Ok(vec![-inputs.policy.sums()?])
    }

    fn divisors(&self, batch: &[Example]) -> Vec<f64> {
        vec![batch.iter().flat_map(Example::scored_counts).sum::<usize>() as f64]
    }
}

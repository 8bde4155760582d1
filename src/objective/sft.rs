//! Supervised fine-tuning: the mean negative log-prob of a batch's scored tokens.

use super::requirements::DefaultLr;
use super::{FrozenRole, LossInputs, LossTerms, Metric, Objective, Requirements};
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

    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<LossTerms> {
        Ok(LossTerms { loss: -inputs.policy.sums()?, metrics: Vec::new() })
    }

    fn loss_divisor(&self, batch: &[Example]) -> f64 {
        batch.iter().flat_map(Example::scored_counts).sum::<usize>() as f64
    }

    fn metrics(&self, _: &[Example]) -> Vec<Metric> {
        Vec::new()
    }
}

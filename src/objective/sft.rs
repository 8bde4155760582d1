//! Supervised fine-tuning: the mean negative log-prob of a step's scored tokens.

use tch::Tensor;

use super::{LossInputs, Objective};
use crate::data::Example;
use crate::error::Result;

pub(super) struct Sft;

impl Objective for Sft {
    fn metrics(&self) -> Vec<&'static str> {
        Vec::new()
    }

    fn evaluate(&self, inputs: &LossInputs) -> Result<Vec<Tensor>> {
        Ok(vec![-inputs.policy.sums()?])
    }

    fn divisors(&self, step: &[Example]) -> Vec<f64> {
        vec![step.iter().flat_map(Example::scored_counts).sum::<usize>() as f64]
    }
}

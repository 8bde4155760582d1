//! Supervised fine-tuning: the mean negative log-prob of a step's scored tokens.

use tch::Tensor;

use super::Objective;
use crate::data::{Example, Purpose};
use crate::engine::LogProbs;
use crate::error::Result;

pub(super) struct Sft;

impl Objective for Sft {
    fn purpose(&self) -> Purpose {
        Purpose::Answers
    }

    fn needs_reference(&self) -> bool {
        false
    }

    fn weight(&self, example: &Example) -> f64 {
        example.scored_counts().sum::<usize>() as f64
    }

    fn metrics(&self) -> &'static [&'static str] {
        &[]
    }

    fn evaluate(&self, policy: &LogProbs, _: Option<&LogProbs>) -> Result<Vec<Tensor>> {
        Ok(vec![policy.sums()?.f_neg()?])
    }
}

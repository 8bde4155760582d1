//! Losses, as pure functions of log-probs or scores.
//!
//! They compute on a few small tensors whose shapes they know, and so use tch's operators, to read as formulas.

mod dpo;
mod grpo;
mod kto;
mod pairs;
mod reference_free;
mod reward;
mod sft;
mod sorted;

use tch::Tensor;

pub(crate) use grpo::{advantages, deviation, mean};

use crate::data::{Example, HeadOutput};
use crate::engine::LogProbs;
use crate::error::{Error, Result};
use crate::recipe::{Method, Recipe};

/// A step's loss is defined over all of its examples, so that it does not depend on ranks or packs.
pub(crate) trait Objective {
    /// The names of the metrics that follow the loss.
    fn metrics(&self) -> Vec<&'static str>;

    /// The loss and then each metric, as one value for each example of a pack.
    fn evaluate(&self, inputs: &LossInputs) -> Result<Vec<Tensor>>;

    /// What the sums of those values over a step are divided by. A metric whose divisor is 0 is left out.
    fn divisors(&self, step: &[Example]) -> Vec<f64> {
        vec![step.len() as f64; 1 + self.metrics().len()]
    }

    /// Fills in those of the means that follow from the others.
    fn complete(&self, _means: &mut [Option<f64>]) {}

    /// The index of the metric that says by how much a pair's chosen answer is ahead.
    fn margin(&self) -> Option<usize> {
        self.metrics().iter().position(|name| ["rewards/margins", "margin"].contains(name))
    }

    /// Whether an example's loss depends on the others in its step.
    fn couples_examples(&self) -> bool {
        false
    }

    /// What the models are given of a step's examples.
    fn select(&self, step: &[Example]) -> Vec<Example> {
        step.into()
    }

    /// Examples that both models are to score before the step, with no gradient.
    fn to_preview(&self, _step: &[Example]) -> Option<Vec<Example>> {
        None
    }

    fn head_output(&self) -> HeadOutput {
        HeadOutput::LogProbs
    }
}

/// One pack of a step, and all that its loss may depend on.
pub(crate) struct LossInputs<'step> {
    /// The examples that were selected, and the indices of this pack's.
    pub step: &'step [Example],
    pub members: &'step [usize],
    pub policy: &'step LogProbs,
    pub reference: Option<&'step LogProbs>,
    /// The policy's at the step's first update, if this is a later one.
    pub old_logprobs: Option<&'step LogProbs>,
    pub previews: &'step [Preview],
}

/// A log-prob for each scored token of an example. The policy's are less their collisions, if those are read.
pub(crate) struct Preview {
    pub policy: Vec<f32>,
    pub reference: Vec<f32>,
}

impl LossInputs<'_> {
    fn reference(&self) -> Result<&LogProbs> {
        self.reference.ok_or_else(|| Error::Failure("this objective needs a reference".into()))
    }

    fn examples(&self) -> impl Iterator<Item = &Example> {
        self.members.iter().map(|&index| &self.step[index])
    }

    /// Of each sequence.
    fn advantages_or_labels(&self) -> Vec<f32> {
        self.examples().flat_map(|example| &example.advantages_or_labels).copied().collect()
    }

    /// From a value for each sequence to their sum for each example.
    pub fn by_example(&self, values: &Tensor) -> Result<Tensor> {
        let counts: Vec<_> = self.examples().map(|example| example.sequences() as i64).collect();
        let sums: Vec<_> = values.f_split_with_sizes(counts, 0)?.iter().map(|part| part.sum(None)).collect();
        Ok(Tensor::f_stack(&sums, 0)?)
    }
}

pub(crate) fn objective(method: Method, recipe: &Recipe, has_encoder: bool) -> Box<dyn Objective> {
    match method {
        Method::Dpo if recipe.dpo.needs_reference() => Box::new(dpo::Dpo(recipe.dpo.clone())),
        Method::Dpo => Box::new(reference_free::ReferenceFree::new(&recipe.dpo, has_encoder)),
        Method::Sft => Box::new(sft::Sft),
        Method::Kto => Box::new(kto::Kto {
            settings: recipe.kto.clone(),
            max_length: recipe.data.max_length,
            has_encoder,
        }),
        Method::Reward => Box::new(reward::BradleyTerry { center: recipe.reward.center }),
        Method::Grpo => Box::new(grpo::Grpo::new(recipe)),
    }
}

//! Losses, as pure functions of log-probs.

mod dpo;
mod sft;

use tch::Tensor;

use crate::data::{Example, Purpose};
use crate::engine::LogProbs;
use crate::error::Result;
use crate::recipe::{Method, Recipe};

pub(crate) trait Objective {
    /// The kind of example that it trains on.
    fn purpose(&self) -> Purpose;

    fn needs_reference(&self) -> bool;

    /// What an example counts for. A step's loss is the sum of its examples' losses over the sum of these.
    fn weight(&self, example: &Example) -> f64;

    /// The names of the metrics that follow the loss. Each is averaged like the loss.
    fn metrics(&self) -> &'static [&'static str];

    /// The loss and then each metric, as one value for each example of a pack.
    fn evaluate(&self, policy: &LogProbs, reference: Option<&LogProbs>) -> Result<Vec<Tensor>>;
}

pub(crate) fn objective(method: Method, recipe: &Recipe) -> Box<dyn Objective> {
    match method {
        Method::Dpo => Box::new(dpo::Dpo { beta: recipe.dpo.beta }),
        Method::Sft => Box::new(sft::Sft),
    }
}

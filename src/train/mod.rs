//! What the commands do: the one training loop, evaluation, scoring, checkpoints and the output folder.

mod answers;
mod checkpoint;
mod clock;
mod corpus;
mod evaluate;
mod export;
mod hands;
mod identity;
mod inputs;
mod measure;
mod metrics;
mod output;
mod plan;
mod record;
mod reference;
mod resident;
mod resume;
mod rewards;
mod run;
mod sampler;
mod saving;
mod schedule;
mod score;
mod sizing;
mod start;

use std::path::Path;

pub(crate) use answers::generate;
pub(crate) use checkpoint::CHECKPOINTS;
pub(crate) use corpus::Corpus;
pub(crate) use evaluate::{Comparison, evaluate};
pub(crate) use export::{ExportRequest, export};
pub(crate) use metrics::Metrics;
pub(crate) use output::MODEL;
pub(crate) use plan::Plan;
pub(crate) use resident::{Guest, Resident};
pub(crate) use score::write_logprobs;
pub(crate) use sizing::{Described, plan};
pub(crate) use start::train;

use crate::error::Result;
use crate::recipe::{Method, Recipe};
use crate::report::Reporter;
use crate::torch::World;

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every step is done, and the model is exported.
    Finished,
    /// It stopped early, and the same call resumes it.
    Stopped,
}

/// Trains as the command of `method`'s name does, on every rank of `world`. Each override is `section.key=value`.
pub fn run_recipe(
    world: &World,
    method: Method,
    recipe: &Path,
    overrides: &[String],
    report: &dyn Reporter,
) -> Result<Outcome> {
    Ok(train(world, method, Recipe::load(recipe, overrides)?, false, None, report)?.outcome)
}

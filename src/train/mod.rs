//! What the commands do: the one training loop, evaluation, scoring, checkpoints and the output folder.

mod advice;
mod answers;
mod card;
mod checkpoint;
mod clock;
mod datasets;
mod evaluate;
mod export;
mod fingerprint;
mod inputs;
mod logs;
mod measure;
mod micro_batches;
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
mod tensorboard;

use std::path::Path;

pub(crate) use answers::generate;
pub(crate) use checkpoint::CHECKPOINTS;
pub(crate) use datasets::Datasets;
pub(crate) use evaluate::{Comparison, evaluate};
pub(crate) use export::{ExportRequest, export};
pub(crate) use logs::{HARDEST, Hardest, METRICS, Metrics};
pub(crate) use output::MODEL;
pub(crate) use plan::Plan;
pub(crate) use record::RECORD;
pub(crate) use resident::{SharedBase, StepHook};
pub(crate) use score::write_logprobs;
pub(crate) use sizing::{Described, plan};
pub(crate) use start::train;

use crate::distributed::World;
use crate::error::Result;
use crate::recipe::{Method, Recipe};
use crate::reporter::Reporter;

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every step is done, and the model is exported.
    Finished,
    /// It stopped early, and the same call resumes it.
    Stopped,
}

/// What the command line has flags for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RunOptions {
    /// Each is `section.key=value`, as for `--set`.
    pub overrides: Vec<String>,
    /// As `--overwrite`.
    pub overwrite: bool,
}

/// Trains or resumes as the command of `method`'s name does, on every rank of `world`.
///
/// It handles no signal: [`Reporter::wants_stop`] stops it. Nor does it watch the other ranks, and it may wait for
/// ever for one that has died, so use a launcher that ends all ranks when one fails, as torchrun does.
pub fn run_recipe(
    world: &World,
    method: Method,
    recipe: &Path,
    options: &RunOptions,
    report: &dyn Reporter,
) -> Result<Outcome> {
    Ok(train(world, method, Recipe::load(recipe, &options.overrides)?, options.overwrite, None, report)?
        .outcome)
}

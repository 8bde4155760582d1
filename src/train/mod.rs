//! What the commands do: the one training loop, evaluation, scoring, checkpoints and the output folder.

pub(crate) mod clock;
pub(crate) mod datasets;
pub(crate) mod frozen;
pub(crate) mod inputs;
pub(crate) mod learner;
pub(crate) mod micro_batches;
pub(crate) mod schedule;
pub(crate) mod setup;
pub(crate) mod shared_base;
pub(crate) mod trainer;

use std::path::Path;

pub(crate) use crate::checkpoint::fingerprint;
pub(crate) use crate::checkpoint::manifest as checkpoint;
pub(crate) use crate::checkpoint::output;
pub(crate) use crate::checkpoint::resume;
pub(crate) use crate::checkpoint::retention as saving;
pub(crate) use crate::commands::eval as evaluate;
pub(crate) use crate::commands::export;
pub(crate) use crate::commands::logprobs as score;
pub(crate) use crate::logging::metrics as logs;
pub(crate) use crate::logging::model_card as card;
pub(crate) use crate::logging::run_json as record;
pub(crate) use crate::logging::tensorboard;
pub(crate) use crate::planner::advice;
pub(crate) use crate::planner::machine as sizing;
pub(crate) use crate::planner::plan;
pub(crate) use crate::rollout::generator as answers;
pub(crate) use crate::rollout::rewards;
pub(crate) use crate::rollout::sampler;
pub(crate) use crate::train::frozen as reference;
pub(crate) use crate::train::learner as measure;
pub(crate) use crate::train::setup as start;
pub(crate) use crate::train::shared_base as resident;
pub(crate) use crate::train::trainer as run;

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

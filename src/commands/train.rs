//! `zrl dpo` and the other commands that train.

use std::path::Path;

use super::model_folders::with_model_folders_for_run;
use crate::checkpoint::{RunFingerprint, RunState, RunStatus};
use crate::distributed::World;
use crate::error::Result;
use crate::objective;
use crate::recipe::{Method, Recipe};
use crate::reporter::Reporter;
use crate::train::{self, Outcome, RunSummary, ServerResources};

/// The options of a run that the command line has flags for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RunOptions {
    /// Keys to override, each written as `section.key=value`, as for `--set`.
    pub overrides: Vec<String>,
    /// Whether to replace another or a finished run in the output folder, as `--overwrite` does.
    pub overwrite: bool,
}

/// Trains or resumes as the command of `method`'s name does, on every rank of `world`.
///
/// This function handles no signal: [`Reporter::wants_stop`] stops the run. Nor does it watch the other ranks, and it
/// may wait for ever for one that has died, so use a launcher that ends all ranks when one fails, as torchrun does.
pub fn run_recipe(
    world: &World,
    method: Method,
    recipe: &Path,
    options: &RunOptions,
    report: &dyn Reporter,
) -> Result<Outcome> {
    let recipe = Recipe::load(recipe, &options.overrides)?;
    Ok(train(world, method, recipe, options.overwrite, None, report)?.outcome)
}

/// Collective. With a `host`, the run takes its engine and its base model from there.
pub(crate) fn train(
    world: &World,
    method: Method,
    recipe: Recipe,
    overwrite: bool,
    host: Option<ServerResources>,
    report: &dyn Reporter,
) -> Result<RunSummary> {
    let recipe = world.agree(with_model_folders_for_run(recipe, method.name(), report))?;
    let (recipe, overwrite) = with_stored_defaults(world, method, recipe, overwrite)?;
    let (recipe, objective) = objective::resolve(method, recipe)?;
    train::train(world, &*objective, &recipe, overwrite, host, report)
}

/// Collective. A run that version 0.1 began goes on with that version's defaults. If it never saved, it is replaced by one
/// with today's. Returns the recipe, and whether to overwrite.
fn with_stored_defaults(
    world: &World,
    method: Method,
    recipe: Recipe,
    overwrite: bool,
) -> Result<(Recipe, bool)> {
    let folder = recipe.output_dir(method.name());
    let stored = world.on_first_rank(|| {
        let state = RunState::read(&folder).filter(RunState::is_of_version_0_1);
        Ok(state.map(|state| (state.is_unsaved(&folder), state)))
    })?;
    let Some((is_unsaved, state)) = stored else { return Ok((recipe, overwrite)) };

    let as_stored = recipe.clone().with_defaults_of_0_1();
    let has_same_settings =
        objective::resolve(method, as_stored.clone()).is_ok_and(|(resolved, objective)| {
            let sections = objective.requirements(&resolved).sections;
            state.fingerprint.has_settings_of(&RunFingerprint::of_result(
                objective.name(),
                sections,
                &resolved,
            ))
        });
    let is_replaced = match overwrite {
        true => is_unsaved || state.status == RunStatus::Finished || !has_same_settings,
        false => is_unsaved && has_same_settings,
    };
    Ok((if is_replaced { recipe } else { as_stored }, is_replaced))
}

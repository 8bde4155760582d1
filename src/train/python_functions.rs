//! Imports the Python functions that a recipe names, so that a mistake in them costs no download.

use std::time::Duration;

use serde_json::json;

use crate::distributed::World;
use crate::error::Result;
use crate::python::Worker;
use crate::recipe::{PythonName, Recipe, RewardRule};

/// Loads the `rewards` on rank 0, and on every rank the `others`. An import may rightly take any time, as when it loads
/// a model.
pub(crate) fn load_functions(
    python: &Worker,
    world: &World,
    rewards: &[RewardRule],
    others: &[&PythonName],
) -> Result<()> {
    let rewards = rewards.iter().filter_map(|rule| rule.function.as_ref()).filter(|_| world.rank() == 0);
    let functions: Vec<_> = rewards.chain(others.iter().copied()).collect();
    if functions.is_empty() {
        return Ok(());
    }
    python.call("load", json!({ "functions": functions }), Duration::MAX)
}

/// Returns the functions that every rank calls: the loss, and with episodes the tools, the environment and the rewards.
pub(super) fn functions_of_every_rank(
    recipe: &Recipe,
    is_trained: bool,
    has_episodes: bool,
) -> Vec<&PythonName> {
    let mut functions: Vec<_> = recipe.train.loss.iter().filter(|_| is_trained).collect();
    if has_episodes {
        let settings = &recipe.grpo;
        functions.extend(settings.tools.iter().chain(&settings.environment));
        functions.extend(settings.rewards.iter().filter_map(|rule| rule.function.as_ref()));
    }
    functions
}

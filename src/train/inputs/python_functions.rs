//! Imports the Python functions that a recipe names, so that a mistake in them costs no download, and hashes the user's code.

use std::path::Path;
use std::time::Duration;

use serde_json::json;

use crate::checkpoint::FunctionHashes;
use crate::distributed::World;
use crate::error::Result;
use crate::objective::RolloutSettings;
use crate::python::Worker;
use crate::recipe::{PythonName, Recipe, RewardRule};
use crate::storage::fingerprint_file;

/// A reward program's arguments with these extensions are its code. Any other file may be one that it writes to.
const SCRIPT_EXTENSIONS: [&str; 11] = ["py", "sh", "bash", "js", "mjs", "ts", "rb", "pl", "lua", "jl", "R"];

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
pub(crate) fn functions_of_every_rank<'run>(
    recipe: &'run Recipe,
    is_trained: bool,
    rollouts: Option<&'run RolloutSettings>,
) -> Vec<&'run PythonName> {
    let mut functions: Vec<_> = recipe.train.loss.iter().filter(|_| is_trained).collect();
    if let Some(RolloutSettings { episodes: Some(episodes), rewards, .. }) = rollouts {
        functions.extend(episodes.tools.iter().chain(&episodes.environment));
        functions.extend(rewards.iter().filter_map(|rule| rule.function.as_ref()));
    }
    functions
}

/// Returns a hash of each function that has been loaded, and of each reward program's script. It is for rank 0, which has them all.
pub(in crate::train) fn hash_functions(
    python: &Worker,
    recipe: &Recipe,
    rollouts: Option<&RolloutSettings>,
) -> Result<FunctionHashes> {
    let rewards = rollouts.map_or(&[][..], |settings| &settings.rewards);
    let mut functions = functions_of_every_rank(recipe, true, rollouts);
    functions.extend(rewards.iter().filter_map(|rule| rule.function.as_ref()));
    let mut hashes = FunctionHashes::new();
    if !functions.is_empty() {
        let digests: Vec<String> =
            python.call("fingerprint", json!({ "functions": functions }), Duration::MAX)?;
        hashes.extend(functions.iter().map(ToString::to_string).zip(digests));
    }
    for (index, argument) in rewards.iter().flat_map(|rule| rule.command.iter().flatten().enumerate()) {
        let path = Path::new(argument);
        let is_script =
            SCRIPT_EXTENSIONS.iter().any(|known| path.extension().is_some_and(|own| own == *known));
        // An interpreter is no part of the reward, and changes with the machine.
        let is_own_program = index == 0 && argument.starts_with("./") && !argument.contains("/bin/");
        if (is_script || is_own_program) && path.is_file() {
            hashes.insert(argument.clone(), fingerprint_file(path, &recipe.cache_dir())?);
        }
    }
    Ok(hashes)
}

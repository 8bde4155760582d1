//! Imports the Python functions that a recipe names, so that a mistake in them costs no download.

use std::time::Duration;

use serde_json::json;

use crate::distributed::World;
use crate::error::Result;
use crate::python::Worker;
use crate::recipe::{PythonName, RewardRule};

/// Loads the functions that this rank will call. An import may rightly take any time, as when it loads a model.
pub(crate) fn load_functions(
    python: &Worker,
    world: &World,
    rewards: &[RewardRule],
    loss: Option<&PythonName>,
) -> Result<()> {
    let rewards = rewards.iter().filter_map(|rule| rule.function.as_ref()).filter(|_| world.rank() == 0);
    let functions: Vec<_> = rewards.chain(loss).collect();
    if functions.is_empty() {
        return Ok(());
    }
    python.call("load", json!({ "functions": functions }), Duration::MAX)
}

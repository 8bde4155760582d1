//! Imports the Python functions that a recipe names, so that a mistake in them costs no download.

use std::time::Duration;

use serde_json::json;

use crate::distributed::World;
use crate::error::Result;
use crate::python::Worker;
use crate::recipe::RewardRule;

/// Loads the functions that this rank will call. An import may rightly take any time, as when it loads a model.
pub(crate) fn load_functions(python: &Worker, world: &World, rewards: &[RewardRule]) -> Result<()> {
    let functions: Vec<_> = rewards.iter().filter_map(|rule| rule.function.as_ref()).collect();
    if functions.is_empty() || world.rank() > 0 {
        return Ok(());
    }
    python.call("load", json!({ "functions": functions }), Duration::MAX)
}

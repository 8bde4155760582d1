//! run.json: which run a folder holds, how far it is, and what it used.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::checkpoint::names::{RUN_JSON, checkpoint_path};
use crate::checkpoint::{Best, RunState};
use crate::engine::{Engine, Model};
use crate::error::{AtPath, Result};
use crate::model::Param;
use crate::ops::FastPath;
use crate::planner::Plan;
use crate::recipe::{ModelRole, Recipe};
use crate::storage::write_json;
use crate::torch::{memory, version};

/// The facts in run.json that no run needs in order to resume.
pub(crate) struct RunDetails<'run> {
    pub best: Option<&'run Best>,
    pub recipe: &'run Recipe,
    pub plan: &'run Plan,
    pub models: BTreeMap<ModelRole, Value>,
}

/// Collective. Every rank adds its peak memory, and rank 0 writes the file.
pub(crate) fn write_run_json(
    folder: &Path,
    state: &RunState,
    details: RunDetails,
    engine: &Engine,
) -> Result<()> {
    let RunDetails { best, recipe, plan, models } = details;
    let device = engine.compute.device;
    let gpu = memory::gpu_memory(device)?;
    let peak_memory = engine.world.all_gather_object(Ok(json!({
        "rank": engine.group.rank,
        "host_bytes": memory::peak_resident_bytes(),
        "device_bytes": gpu.map(|gpu| gpu.peak_reserved),
        "device_tensor_bytes": gpu.map(|gpu| gpu.peak_allocated),
    })))?;

    let path = folder.join(RUN_JSON);
    let mut run = serde_json::to_value(state).writing(&path)?;
    run["best"] = json!(best);
    if let Some(best) = best {
        // The path is relative to the run's folder, which may be moved.
        run["best"]["checkpoint"] = json!(checkpoint_path(Path::new(""), best.step));
    }
    run["recipe"] = serde_json::to_value(recipe).unwrap_or_default();
    // Scripts read these keys as numbers, so "auto" gives way to the number that it came to.
    for (section, role) in [
        ("model", ModelRole::POLICY),
        ("reward_model", ModelRole::REWARD_MODEL),
        ("teacher", ModelRole::TEACHER),
    ] {
        let placement = plan.choice.placements.get(&role);
        run["recipe"][section]["persist_budget"] =
            json!(placement.map_or(0, |placement| placement.persist_budget));
    }
    run["recipe"]["data"]["max_length"] = json!(recipe.data.max_length.0.unwrap_or(plan.longest_sequence));
    run["recipe"]["generation"]["batch_size"] = json!(recipe.generation.batch_size_on(plan.machine.is_gpu));
    run["versions"] = json!({ "zrl": env!("CARGO_PKG_VERSION"), "libtorch": version() });
    run["ranks"] = json!(engine.group.size);
    run["device"] = json!(if device.is_cuda() { "cuda" } else { "cpu" });
    run["precision"] = json!(engine.compute.precision());
    run["fast_paths"] = json!(engine.compute.fast_paths().iter().map(FastPath::name).collect::<Vec<_>>());
    run["context_ranks"] = json!(plan.choice.parallelism.context_ranks);
    run["micro_tokens"] = json!(plan.choice.micro_tokens);
    run["recompute"] = json!(plan.recompute);
    run["recomputed_layers"] = json!(plan.recomputed_layers);
    run["placement"] = json!(plan.choices());
    run["planned_memory"] = json!({
        "host_bytes": plan.peak_host_bytes,
        "device_bytes": plan.machine.is_gpu.then_some(plan.peak_device_bytes),
        "device_tensor_bytes": plan.machine.is_gpu.then(|| plan.tensor_bytes(true)),
    });
    run["peak_memory"] = json!(peak_memory);
    run["models"] = json!(models);
    if recipe.train.profile {
        run["profile"] = engine.profile.seconds().map(|(name, seconds)| (name, json!(seconds))).collect();
    }
    engine.world.on_first_rank(|| write_json(&path, &run))
}

/// Returns a loaded model's entry under `models`.
pub(crate) fn describe_model(model: &Model) -> Value {
    let mut facts = json!(model.counters());
    facts["parameters"] = json!(model.spec.parameters());
    facts["persistent_parameters"] = json!(model.persistent_params().map(Param::len).sum::<usize>());
    facts["shard_ranks"] = json!(model.arrangement.shard_ranks);
    facts["expert_ranks"] = json!(model.arrangement.expert_ranks);
    facts["held_bytes"] = json!(model.held_bytes());
    facts["seconds"] = json!(model.busy.map(|busy| busy.as_secs_f64()));
    facts["persistent_set"] = json!(model.persistent_set());
    facts
}

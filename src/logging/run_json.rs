//! run.json: which run a folder holds, how far it is, and what it used.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::engine::Model;
use crate::error::Result;
use crate::hub::Pins;
use crate::model::Param;
use crate::storage::write_json;
use crate::torch::memory;
use crate::train::Metrics;
use crate::train::fingerprint::RunFingerprint;
use crate::train::measure::Learner;

pub(crate) const RECORD: &str = "run.json";
pub(crate) const RECORD_FORMAT: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Running,
    Stopped,
    Finished,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunRecord {
    pub format: u64,
    pub status: Status,
    /// The latest one.
    pub evaluation: Option<Metrics>,
    pub identity: RunFingerprint,
    pub pins: Pins,
    /// What the plan expects of the fullest rank, in the keys of `peak_memory`.
    #[serde(default, skip_deserializing)]
    pub planned_memory: Value,
    /// For people and their scripts. zrl never reads these back.
    #[serde(flatten)]
    facts: Map<String, Value>,
}

impl RunRecord {
    pub fn new(identity: RunFingerprint, pins: Pins) -> Self {
        Self {
            format: RECORD_FORMAT,
            status: Status::Running,
            evaluation: None,
            identity,
            pins,
            planned_memory: Value::Null,
            facts: Map::new(),
        }
    }

    /// Collective: every rank adds its peak memory, and rank 0 writes.
    pub fn write(&mut self, folder: &Path, step: u64, learner: &Learner) -> Result<()> {
        let (group, compute) = (&learner.engine.group, learner.engine.compute);
        let mut models = json!({ "policy": describe_model(&learner.policy) });
        models["policy"]["trained_parameters"] =
            json!(learner.policy.spec.unfrozen().map(Param::len).sum::<usize>());
        if let Some(reference) = &learner.reference {
            models["reference"] = reference.describe();
        }
        if let Some((model, _)) = learner.sampler.as_ref().and_then(|sampler| sampler.rewards.model.as_ref())
        {
            models["reward_model"] = describe_model(model);
        }
        let world = &learner.engine.world;
        let gpu = memory::gpu_memory(compute.device)?;
        let peak = json!({
            "rank": group.rank,
            "host_bytes": memory::peak_resident_bytes(),
            "device_bytes": gpu.map(|gpu| gpu.peak_reserved),
            "device_tensor_bytes": gpu.map(|gpu| gpu.peak_allocated),
        });
        let facts = [
            ("step", json!(step)),
            ("recipe", serde_json::to_value(learner.recipe).unwrap_or_default()),
            ("versions", json!({ "zrl": env!("CARGO_PKG_VERSION"), "libtorch": crate::torch::version() })),
            ("ranks", json!(group.size)),
            ("device", json!(if compute.device.is_cuda() { "cuda" } else { "cpu" })),
            ("precision", json!(compute.precision())),
            ("micro_tokens", json!(learner.micro_tokens)),
            ("recompute", json!(learner.engine.recompute)),
            ("peak_memory", json!(world.all_gather_object(Ok(peak))?)),
            ("models", models),
        ];
        let seconds =
            || learner.engine.profile.seconds().map(|(name, seconds)| (name, json!(seconds))).collect();
        let facts = facts.into_iter().chain(learner.recipe.train.profile.then(|| ("profile", seconds())));
        self.facts = facts.map(|(name, fact)| (name.into(), fact)).collect();
        world.on_first_rank(|| write_json(&folder.join(RECORD), self))
    }
}

pub(crate) fn describe_model(model: &Model) -> Value {
    let mut facts = json!(model.counters());
    facts["parameters"] = json!(model.spec.parameters());
    facts["persistent_parameters"] = json!(model.persistent_params().map(Param::len).sum::<usize>());
    facts["held_bytes"] = json!(model.held_bytes());
    facts["seconds"] = json!(model.busy.map(|busy| busy.as_secs_f64()));
    facts["persistent_set"] = json!(model.persistent_set());
    facts
}

//! Shows that an objective with a further model needs no change to the loop, the checkpoint or the planner.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};

use super::{Outcome, train};
use crate::data::{DataKind, Example};
use crate::distributed::World;
use crate::error::Result;
use crate::objective::{
    FrozenRole, FrozenUse, LossInputs, LossTerms, Metric, Objective, PolicySync, Requirements,
    apply_defaults, build,
};
use crate::recipe::{Method, ModelRole, Recipe, dotted};
use crate::reporter::{Reporter, Silent};
use crate::storage::read_json;
use crate::testing::{TestDevice, fixture, on_ranks_of};

const ANCHOR: ModelRole = ModelRole("anchor");

/// Raises each completion's log-prob above the reference's, and holds it near that of a moving average of the policy.
struct Anchored;

impl Objective for Anchored {
    fn name(&self) -> &'static str {
        "anchored"
    }

    fn description(&self) -> String {
        "an objective for a test".into()
    }

    fn requirements(&self, recipe: &Recipe) -> Requirements {
        let anchor = FrozenRole {
            role: ANCHOR,
            settings: |recipe| recipe.model.clone(),
            usage: FrozenUse::LogProbs {
                cache: false,
                sync: Some(PolicySync { every_steps: 1, alpha: 0.5 }),
            },
        };
        Requirements {
            frozen_models: vec![FrozenRole::reference(recipe), anchor],
            ..Requirements::new(DataKind::Completions, &[])
        }
    }

    fn metrics(&self, batch: &[Example]) -> Vec<Metric> {
        ["above_reference", "above_anchor"].map(|name| Metric::mean(name, batch.len())).into()
    }

    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<LossTerms> {
        let policy = inputs.policy.sums()?;
        let above_reference = &policy - inputs.logprobs_of(ModelRole::REFERENCE)?.sums()?;
        let above_anchor = &policy - inputs.logprobs_of(ANCHOR)?.sums()?;
        let loss = above_anchor.square() * 0.01 - &above_reference;
        Ok(LossTerms {
            loss,
            metrics: vec![("above_reference", above_reference), ("above_anchor", above_anchor)],
        })
    }
}

/// Asks a run to stop once it has made `limit` steps.
struct StopAfter {
    limit: u64,
    step: AtomicU64,
}

impl Reporter for StopAfter {
    fn progress(&self, task: &str, done: u64, _: u64, _: &str) {
        if task == "training" {
            self.step.store(done, Ordering::Relaxed);
        }
    }

    fn wants_stop(&self) -> bool {
        self.step.load(Ordering::Relaxed) >= self.limit
    }
}

fn recipe(folder: &Path) -> Recipe {
    let keys = dotted(json!({
        "model": { "path": fixture("tied") },
        "data": { "train": fixture("pairs.csv") },
        "train": { "max_steps": 4, "batch_size": 64, "precision": "fp32", "device": "cpu" },
        "optimizer": { "lr": 1e-3 },
        "output": { "dir": folder, "cache_dir": folder.with_extension("cache") },
    }));
    Recipe::default().with(&keys).unwrap()
}

fn run(world: &World, folder: &Path, limit: u64) -> Outcome {
    let recipe = apply_defaults(&Anchored, recipe(folder)).unwrap();
    train(world, &Anchored, &recipe, false, None, &StopAfter { limit, step: AtomicU64::new(0) })
        .unwrap()
        .outcome
}

fn metric(folder: &Path, name: &str) -> Vec<f64> {
    let text = fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()[name].as_f64().unwrap()).collect()
}

#[test]
fn an_objective_with_a_further_model_is_planned_trained_saved_and_resumed() {
    on_ranks_of(TestDevice::Cpu, &[2], |world, scratch| {
        let unbroken = scratch.join("unbroken");
        let resumed = scratch.join("resumed");
        assert_eq!(run(world, &unbroken, u64::MAX), Outcome::Finished);
        assert_eq!(run(world, &resumed, 2), Outcome::Stopped);
        assert!(resumed.join("checkpoints/step-2/rank-00001-anchor.safetensors").exists());
        assert_eq!(run(world, &resumed, u64::MAX), Outcome::Finished);

        // The anchor has moved towards the policy, so the policy is less far above it than above the reference.
        let above_anchor = metric(&unbroken, "above_anchor");
        let above_reference = metric(&unbroken, "above_reference");
        assert!(0.0 < above_anchor[3] && above_anchor[3] < 0.7 * above_reference[3]);
        assert_eq!(metric(&resumed, "above_anchor"), above_anchor);
        let weights = |folder: &Path| fs::read(folder.join("model/model.safetensors")).unwrap();
        assert!(weights(&unbroken) == weights(&resumed));

        let record: Value = read_json(&unbroken.join("run.json")).unwrap();
        assert_eq!(record["models"]["anchor"]["loaded"], true);

        // The plan counts both frozen models, which SFT does without.
        let planned = |objective: &dyn Objective, folder: &str| {
            let folder = scratch.join(folder);
            let recipe = apply_defaults(objective, recipe(&folder)).unwrap();
            train(world, objective, &recipe, false, None, &Silent).unwrap();
            let record: Value = read_json(&folder.join("run.json")).unwrap();
            record["planned_memory"]["host_bytes"].as_u64().unwrap()
        };
        let anchor_bytes = record["models"]["anchor"]["held_bytes"].as_u64().unwrap();
        let with_anchor = record["planned_memory"]["host_bytes"].as_u64().unwrap();
        assert!(
            with_anchor
                >= planned(&*build(Method::Sft, &Recipe::default()).unwrap(), "sft") + 2 * anchor_bytes
        );
    });
}

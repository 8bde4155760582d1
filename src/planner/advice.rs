//! Finds the cheapest change of settings for a run that does not fit, or that has run out of memory.

use serde_json::{Value, json};

use crate::error::OutOfMemory;
use crate::recipe::{Keys, Recipe};
use crate::train::plan::{Machine, Plan, Workload};

/// What may be changed without changing what is trained, each with a rough price in speed. One value of each key is
/// tried with every value of the others.
const REMEDIES: [(&str, &[(&str, u32)]); 10] = [
    ("train.micro_tokens", &[("auto", 1)]),
    ("train.recompute", &[("auto", 2)]),
    ("model.persist_budget", &[("0GiB", 1)]),
    ("model.sharding", &[("full", 3)]),
    ("train.precision", &[("auto", 9)]),
    ("reward_model.offload", &[("cpu", 4), ("disk", 20)]),
    ("reference.offload", &[("cpu", 4), ("disk", 20)]),
    ("optimizer.offload", &[("cpu", 5), ("disk", 30)]),
    ("train.offload_activations", &[("cpu", 6), ("disk", 25)]),
    ("model.offload", &[("cpu", 12), ("disk", 40)]),
];

/// After a failed allocation, advice aims for this share of the tensors that were planned, or that there was room for.
const SHARE_AFTER_A_FAILURE: f64 = 0.9;
const SMALLEST_PACK: usize = 128;

/// A key, and the values to try for it with their prices, from the mildest to the one that saves most.
type Remedy = (&'static str, Vec<(Value, u32)>);

/// Returns the `--set` arguments with which the run would fit `machine`, if any would.
pub(crate) fn cheapest_change(recipe: &Recipe, work: Workload, machine: Machine) -> Option<String> {
    let remedies = remedies_for(recipe, work, machine);
    let plan_with = |keys: &Keys| recipe.with(keys).map(|recipe| Plan::fastest(&recipe, work, machine));
    cheapest(&remedies, |keys| plan_with(keys).is_ok_and(|plan| plan.leaves_spare()))
        .or_else(|| cheapest(&remedies, |keys| plan_with(keys).is_ok_and(|plan| plan.fits)))
}

/// Says which settings would fit, now that `plan` has proved too large. None of them changes the run's result.
pub(crate) fn after_failure(recipe: &Recipe, work: Workload, plan: &Plan, failure: &OutOfMemory) -> String {
    let room = failure.allocated.zip(failure.free).map_or(u64::MAX, |(allocated, free)| allocated + free);
    let budget = plan.tensor_bytes(failure.on_gpu).min(room) as f64 * SHARE_AFTER_A_FAILURE;
    let work = Workload { precision: Some(plan.precision), ..work };

    // The two automatic keys would only choose the same again, so they get explicit values.
    let mut remedies = remedies_for(recipe, work, plan.machine);
    remedies.retain(|(_, values)| values.iter().all(|(value, _)| value != "auto"));
    let packs = (1..).map(|halvings| (plan.micro_tokens >> halvings, halvings));
    let packs = packs
        .take_while(|(tokens, _)| *tokens >= SMALLEST_PACK)
        .map(|(tokens, price)| (json!(tokens), price));
    remedies.push(("train.micro_tokens", packs.collect()));
    remedies.push(("train.recompute", Vec::from_iter((!plan.recompute).then_some((json!(true), 2)))));
    if failure.on_gpu {
        // The disk frees no more of a GPU than host memory does.
        for (_, values) in &mut remedies {
            values.retain(|(value, _)| value != "disk");
        }
    }

    let fits = |keys: &Keys| {
        let changed = recipe.with(keys).map(|recipe| Plan::fastest(&recipe, work, plan.machine));
        changed.is_ok_and(|changed| changed.tensor_bytes(failure.on_gpu) as f64 <= budget)
    };
    let strongest =
        remedies.iter().filter_map(|(key, values)| Some((key.to_string(), values.last()?.0.clone())));
    match fits(&strongest.collect()).then(|| cheapest(&remedies, fits)).flatten() {
        Some(change) => format!("It would fit with {change}"),
        None => "No setting of offloading or packs saves enough: add ranks, or lower data.max_length".into(),
    }
}

/// The values of `REMEDIES` that would change something in this run.
fn remedies_for(recipe: &Recipe, work: Workload, machine: Machine) -> Vec<Remedy> {
    let current = recipe.keys();
    let applies = |key: &str| work.reward_model.is_some() || !key.starts_with("reward_model");
    let remedy = |(key, values): (&'static str, &[(&str, u32)])| {
        let is_new = |value: &str| {
            current[key] != value
                && !(value == "0GiB" && current[key] == 0)
                && (machine.is_gpu || value != "cpu")
        };
        let values = values.iter().filter(|(value, _)| is_new(value));
        (key, values.map(|&(value, price)| (json!(value), price)).collect())
    };
    REMEDIES.into_iter().filter(|(key, _)| applies(key)).map(remedy).collect()
}

/// Tries every combination of remedies, the cheapest first, and returns the first that `fits` as arguments.
fn cheapest(remedies: &[Remedy], fits: impl Fn(&Keys) -> bool) -> Option<String> {
    let mut changes = vec![(0, Keys::new())];
    for (key, values) in remedies {
        let without_key = changes.clone();
        for (value, price) in values {
            for (total, mut keys) in without_key.clone() {
                keys.insert(key.to_string(), value.clone());
                changes.push((total + price, keys));
            }
        }
    }
    changes.sort_by_key(|(price, _)| *price);

    let (_, keys) = changes.into_iter().find(|(_, keys)| fits(keys))?;
    let as_argument =
        |(key, value): (String, Value)| format!("--set {key}={}", value.to_string().trim_matches('"'));
    Some(keys.into_iter().map(as_argument).collect::<Vec<_>>().join(" "))
}

//! Finds the cheapest change of settings for a run that does not fit, or that has run out of memory.

use bytesize::ByteSize;
use serde_json::{Value, json};

use super::summary::short_time;
use super::{FrozenWorkload, Machine, Plan, Shortage, Workload};
use crate::error::{OutOfMemory, Result, bad_input};
use crate::recipe::{Keys, Offload, OptimizerState, Quantize, Recipe};

/// Values to try for one key, each with a rough price in speed, from the mildest to the one that saves most.
type Values = &'static [(&'static str, u32)];

/// These changes leave what is trained as it is. One value of each key is tried with every value of the others.
const EXECUTION_REMEDIES: [(&str, Values); 5] = [
    ("train.micro_tokens", &[("auto", 1)]),
    ("train.recompute", &[("auto", 2)]),
    ("model.persist_budget", NO_PERSISTENCE),
    ("model.sharding", &[("full", 3)]),
    ("train.precision", &[("auto", 9)]),
];
const NO_PERSISTENCE: Values = &[("0GiB", 1)];
const FROZEN_OFFLOAD: Values = &[("cpu", 4), ("disk", 20)];
const POLICY_OFFLOAD_REMEDIES: [(&str, Values); 3] = [
    ("optimizer.offload", &[("cpu", 5), ("disk", 30)]),
    ("train.offload_activations", &[("cpu", 6), ("disk", 25)]),
    ("model.offload", &[("cpu", 12), ("disk", 40)]),
];

/// After a failed allocation, advice aims for this share of the tensors that were planned, or that there was room for.
const SHARE_AFTER_A_FAILURE: f64 = 0.9;
/// A change of results is advised only if it saves this share of a step.
const WORTHWHILE_SAVING: f64 = 0.1;
const FEWEST_MICRO_TOKENS: usize = 128;
/// A refusal names the longest row if it has more tokens than this, since it may then be the cause.
const LONG_ROW_TOKENS: usize = 1024;

/// A key, and the values to try for it with their prices.
struct Remedy {
    key: String,
    values: Vec<(Value, u32)>,
}

/// Returns the run's plan, or refuses a run that does not fit and says what would help.
pub(crate) fn require_fit(recipe: &Recipe, work: &Workload, machine: &Machine) -> Result<Plan> {
    let plan = Plan::fastest(recipe, work, machine)?;
    let Some(Shortage { kind, needed, available }) = plan.shortage() else { return Ok(plan) };
    let changes = changes_that_fit(recipe, work, machine);
    let advice = if changes.is_empty() {
        last_resort(recipe, &plan)
    } else {
        format!("It would with {}", changes.join(", or with "))
    };
    let lengths = match recipe.data.max_length.0 {
        None if work.rows.longest > LONG_ROW_TOKENS => format!(
            " Its longest row has {} tokens. data.max_length truncates longer rows, and with data.overlong = \"drop\" leaves them out.",
            work.rows.longest
        ),
        _ => String::new(),
    };
    bad_input!(
        "this run does not fit: a rank needs {} of {kind}, and has {}. {advice}.{lengths} `zrl plan` shows what takes the room",
        ByteSize(needed),
        ByteSize(available)
    )
}

/// Returns lists of `--set` arguments with which the run would fit `machine`: the cheapest that leaves the result as it
/// is, the cheapest with the compact optimizer state, and the cheapest that quantises an adapter's base.
pub(crate) fn changes_that_fit(recipe: &Recipe, work: &Workload, machine: &Machine) -> Vec<String> {
    let mut changes = Vec::from_iter(cheapest_change(recipe, work, machine));
    if let Some(compact) = with_compact_state(recipe, work) {
        let others = cheapest_change(&compact, work, machine).filter(|others| !changes.contains(others));
        changes
            .extend(others.map(|others| format!("--set optimizer.state=compact {others}").trim_end().into()));
    }
    if work.policy.spec.has_adapter() && recipe.model.quantize == Quantize::None && !work.base_is_loaded {
        changes.extend(change_with_nf4(recipe, work, machine));
    }
    changes
}

/// Returns the recipe with the compact optimizer state, unless it has that or would gain next to nothing.
fn with_compact_state(recipe: &Recipe, work: &Workload) -> Option<Recipe> {
    if recipe.optimizer.state == OptimizerState::Compact || work.policy.spec.has_adapter() {
        return None;
    }
    recipe.with(&[("optimizer.state".into(), json!("compact"))].into()).ok()
}

/// Says how much time the compact optimizer state would save, if that is worth the user's choice.
pub(crate) fn advice_on_compact_state(recipe: &Recipe, work: &Workload, plan: &Plan) -> Option<String> {
    if !plan.machine.is_gpu || !plan.fits {
        return None;
    }
    let compact = Plan::fastest(&with_compact_state(recipe, work)?, work, &plan.machine).ok()?;
    let [before, after] = [plan, &compact].map(|plan| plan.estimate.seconds_per_step);
    (compact.leaves_spare() && after < (1.0 - WORTHWHILE_SAVING) * before).then(|| {
        format!(
            "with --set optimizer.state=compact, a step would take an estimated {} and not {}. Its 8-bit moments change results a little",
            short_time(after),
            short_time(before)
        )
    })
}

/// Says what is left to try when no setting of placement is enough.
pub(crate) fn last_resort(recipe: &Recipe, plan: &Plan) -> String {
    let samples = plan.models.values().any(|model| model.rollout.is_some());
    let why = if samples {
        ", since sampling gathers the whole policy on each rank, except for other ranks' experts"
    } else {
        ""
    };
    let smaller = if recipe.trains_adapter() { "take a smaller model" } else { "train a [lora] adapter" };
    let more = if samples { "use larger GPUs" } else { "add GPUs" };
    format!("Offloading is not enough{why}: {more}, lower data.max_length, or {smaller}")
}

fn cheapest_change(recipe: &Recipe, work: &Workload, machine: &Machine) -> Option<String> {
    let mut remedies = remedies_for(recipe, work, machine);
    // The plan has tried all that a key on "auto" offers, except for generation's batch, which depends on the device alone.
    let keys = recipe.keys();
    remedies.retain(|remedy| keys[&remedy.key] != "auto" || remedy.key == "generation.batch_size");
    let is_offloaded = recipe.optimizer.offload.0 != Some(Offload::None);
    if let Some(remedy) = remedies.iter_mut().find(|remedy| remedy.key == "optimizer.offload" && is_offloaded)
    {
        remedy.values.insert(0, (json!("auto"), 1));
    }
    let holds = |keys: &Keys, test: fn(&Plan) -> bool| {
        plan_with(keys, recipe, work, machine).is_some_and(|plan| test(&plan))
    };
    cheapest(&remedies, |keys| holds(keys, Plan::leaves_spare))
        .or_else(|| cheapest(&remedies, |keys| holds(keys, |plan| plan.fits)))
}

fn change_with_nf4(recipe: &Recipe, work: &Workload, machine: &Machine) -> Option<String> {
    let recipe = &recipe.with(&[("model.quantize".into(), json!("nf4"))].into()).ok()?;
    let policy = &work.policy.quantized();
    let sources: Vec<_> = work
        .frozen
        .iter()
        .map(|frozen| if frozen.has_policys_base { frozen.source.quantized() } else { frozen.source.clone() })
        .collect();
    let frozen =
        work.frozen.iter().zip(&sources).map(|(frozen, source)| FrozenWorkload { source, ..*frozen });
    let others =
        cheapest_change(recipe, &Workload { policy, frozen: frozen.collect(), ..work.clone() }, machine)?;
    Some(format!("--set model.quantize=nf4 {others}").trim_end().into())
}

fn plan_with(keys: &Keys, recipe: &Recipe, work: &Workload, machine: &Machine) -> Option<Plan> {
    Plan::fastest(&recipe.with(keys).ok()?, work, machine).ok()
}

/// Says which settings would fit, now that `plan` has proved too large. None of them changes the run's result.
pub(crate) fn advice_after_out_of_memory(
    recipe: &Recipe,
    work: &Workload,
    plan: &Plan,
    failure: &OutOfMemory,
) -> String {
    let room = failure.allocated.zip(failure.free).map_or(u64::MAX, |(allocated, free)| allocated + free);
    let budget = plan.tensor_bytes(failure.on_gpu).min(room) as f64 * SHARE_AFTER_A_FAILURE;
    let work = &Workload { precision: Some(plan.precision), ..work.clone() };

    // The automatic keys would only choose the same again, so they get explicit values.
    let mut remedies = remedies_for(recipe, work, &plan.machine);
    remedies.retain(|remedy| remedy.values.iter().all(|(value, _)| value != "auto"));
    let smaller_packs = (1..)
        .map(|halvings| (plan.choice.micro_tokens >> halvings, halvings))
        .take_while(|(tokens, _)| *tokens >= FEWEST_MICRO_TOKENS)
        .map(|(tokens, price)| (json!(tokens), price));
    remedies.push(Remedy { key: "train.micro_tokens".into(), values: smaller_packs.collect() });
    if plan.recomputed_layers < plan.layers {
        remedies.push(Remedy { key: "train.recompute".into(), values: vec![(json!(true), 2)] });
    }
    if failure.on_gpu {
        // The disk frees no more of a GPU than host memory does.
        for remedy in &mut remedies {
            remedy.values.retain(|(value, _)| value != "disk");
        }
    }

    let fits = |keys: &Keys| {
        plan_with(keys, recipe, work, &plan.machine)
            .is_some_and(|changed| changed.tensor_bytes(failure.on_gpu) as f64 <= budget)
    };
    let strongest =
        remedies.iter().filter_map(|remedy| Some((remedy.key.clone(), remedy.values.last()?.0.clone())));
    if fits(&strongest.collect())
        && let Some(change) = cheapest(&remedies, fits)
    {
        return format!("It would fit with {change}");
    }
    "No setting of offloading or packs saves enough: add ranks, or lower data.max_length".into()
}

/// Returns the remedies that would change something in this run.
fn remedies_for(recipe: &Recipe, work: &Workload, machine: &Machine) -> Vec<Remedy> {
    let owned = |(key, values): (&str, Values)| (key.to_owned(), values);
    let mut candidates = Vec::from(EXECUTION_REMEDIES.map(owned));
    for role in work.frozen.iter().rev().map(|frozen| frozen.declared.role) {
        candidates
            .extend([(role.key("persist_budget"), NO_PERSISTENCE), (role.key("offload"), FROZEN_OFFLOAD)]);
    }
    candidates.extend(POLICY_OFFLOAD_REMEDIES.map(owned));

    let keys = recipe.keys();
    let mut remedies = Vec::new();
    for (key, values) in candidates {
        let Some(current) = keys.get(&key) else { continue };
        let changes_something = |value: &str| {
            let is_current = current == value || (value == "0GiB" && (current == 0 || current.is_null()));
            !is_current && (machine.is_gpu || value != "cpu")
        };
        let values = values.iter().filter(|(value, _)| changes_something(value));
        remedies.push(Remedy { key, values: values.map(|&(value, price)| (json!(value), price)).collect() });
    }
    if recipe.model.shard_ranks.0.is_some() {
        remedies.push(Remedy { key: "model.shard_ranks".into(), values: vec![(json!(machine.ranks), 3)] });
    }
    for (key, chosen) in [
        ("model.expert_ranks", recipe.model.expert_ranks),
        ("train.context_ranks", recipe.train.context_ranks),
    ] {
        if chosen.0.is_some() {
            remedies.push(Remedy { key: key.into(), values: vec![(json!("auto"), 3)] });
        }
    }
    if work.rollouts.is_some() {
        let smaller =
            (1..).map(|halvings| (recipe.generation.batch_size_on(machine.is_gpu) >> halvings, 2 * halvings));
        let values = smaller.take_while(|(size, _)| *size > 0).map(|(size, price)| (json!(size), price));
        remedies.push(Remedy { key: "generation.batch_size".into(), values: values.collect() });
    }
    remedies
}

/// Tries every combination of remedies, the cheapest first, and returns the first that `fits` as arguments.
fn cheapest(remedies: &[Remedy], fits: impl Fn(&Keys) -> bool) -> Option<String> {
    let mut changes = vec![(0, Keys::new())];
    for Remedy { key, values } in remedies {
        let without_key = changes.clone();
        for (value, price) in values {
            for (total, mut keys) in without_key.clone() {
                keys.insert(key.clone(), value.clone());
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

//! `zrl plan`: a run's memory, from the models' config.json files alone.

use std::collections::BTreeSet;

use super::{Reads, with_model_folders};
use crate::data::DataKind;
use crate::error::Result;
use crate::hub::Pins;
use crate::objective;
use crate::planner::{FrozenWorkload, MachineRequest, Plan, Workload, cheapest_change};
use crate::recipe::{Method, ModelSettings, Recipe};
use crate::reporter::Reporter;
use crate::train::SourceOpener;

const MOST_RANKS: usize = 1024;

/// No data is read, so every example is taken to be as long as `data.max_length` allows.
pub(crate) fn plan(
    method: Method,
    recipe: Recipe,
    request: &MachineRequest,
    report: &dyn Reporter,
) -> Result<Plan> {
    let (recipe, objective) =
        objective::resolve(method, with_model_folders(recipe, Reads::Configs, report)?)?;
    let recipe = &recipe;
    let requirements = objective.requirements(recipe);

    let opener =
        SourceOpener { recipe, shared_base: None, finds_tokenizers: false, pins: &Pins::default(), report };
    let model = opener.model()?;
    let policy =
        if requirements.policy_is_classifier { opener.classifier(&model, None)? } else { model.clone() };
    let policy = policy.for_training(recipe, &BTreeSet::new())?;
    let mut sources = Vec::new();
    for &declared in &requirements.frozen_models {
        sources.push(opener.frozen(declared, &model, Some(&policy))?);
    }
    let frozen = requirements.frozen_models.iter().zip(&sources).map(|(&declared, source)| FrozenWorkload {
        declared,
        source,
        has_policys_base: name_same_base(&(declared.settings)(recipe), &recipe.model),
    });

    let completions = if matches!(requirements.data, DataKind::Pairs | DataKind::Labelled) { 2 } else { 1 };
    // An encoder's input has `max_length` to itself.
    let sequences = completions + usize::from(policy.spec.has_encoder());
    let work = &Workload {
        policy: &policy,
        frozen: frozen.collect(),
        completions_per_prompt: requirements.rollouts().map(|settings| settings.completions_per_prompt),
        largest_example: recipe.data.max_length.saturating_mul(sequences),
        precision: None,
    };

    let mut plan = Plan::fastest(recipe, work, request.machine(recipe, request.ranks(recipe)?)?);
    if !plan.fits {
        plan.changes.extend(cheapest_change(recipe, work, plan.machine));
        // More ranks on this machine have no more memory, so they are proposed only for described GPUs.
        if request.device_memory.is_some() {
            let ranks = fewest_ranks_that_fit(recipe, work, request, plan.machine.ranks + 1);
            plan.changes.extend(ranks.map(|ranks| format!("--ranks {ranks}")));
        }
    }
    Ok(plan)
}

fn name_same_base(one: &ModelSettings, other: &ModelSettings) -> bool {
    one.path == other.path
        && one.revision == other.revision
        && one.init == other.init
        && one.quantize == other.quantize
}

/// Tries each number of ranks up to one full machine, and powers of two beyond.
fn fewest_ranks_that_fit(
    recipe: &Recipe,
    work: &Workload,
    request: &MachineRequest,
    least: usize,
) -> Option<usize> {
    let fits = |&ranks: &usize| {
        request
            .machine(recipe, ranks)
            .is_ok_and(|machine| Plan::fastest(recipe, work, machine).leaves_spare())
    };
    (least..=MOST_RANKS).filter(|&ranks| ranks <= 8 || ranks.is_power_of_two()).find(fits)
}

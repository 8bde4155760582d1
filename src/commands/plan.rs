//! `zrl plan`: a run's memory and time, from the models' config.json files.

use std::collections::BTreeSet;

use super::data::open_datasets;
use super::{Reads, with_model_folders};
use crate::error::{Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::model::ModelSource;
use crate::objective;
use crate::planner::{
    FrozenWorkload, MachineRequest, Plan, RowSizes, Workload, advice_on_compact_state, changes_that_fit,
};
use crate::recipe::{DataSource, HeldOut, Method, ModelSettings, Recipe};
use crate::reporter::{Reporter, Silent};
use crate::train::{Datasets, SourceOpener};

const MOST_RANKS: usize = 1024;
const MOST_BYTES_READ_UNASKED: u64 = 1 << 20;
const TOKENIZER: &str = "tokenizer.json";

/// Memory is planned for examples that are as long as `data.max_length` allows, or with "auto" for the real ones if they
/// are read. Time is planned for the real ones whenever they are read.
pub(crate) fn plan(
    method: Method,
    recipe: Recipe,
    request: &MachineRequest,
    reads_data: bool,
    report: &dyn Reporter,
) -> Result<Plan> {
    let written = with_model_folders(recipe, Reads::Configs, report)?;
    let (recipe, objective) = objective::resolve(method, written.clone())?;
    let recipe = &recipe;
    let requirements = objective.requirements(recipe);

    let pins = &Pins::default();
    let opener = SourceOpener { recipe, shared_base: None, finds_tokenizers: false, pins, report };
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

    let mut rows = RowSizes::longest(recipe, requirements.data, policy.spec.has_encoder());
    let datasets = datasets_at_hand(&written, method, &model, reads_data, pins, report)?;
    if let Some(datasets) = &datasets {
        datasets.vision.show_to(&policy)?;
        let real = RowSizes::of_data(recipe, &requirements, &datasets.train, datasets.held_out.as_ref());
        rows = if recipe.data.max_length.0.is_some() { real.with_largest_of(&rows) } else { real };
    } else if recipe.data.max_length.0.is_none() {
        report.note(&format!(
            "the rows are taken to have {} tokens. To plan for yours, add --read-data or set data.max_length",
            rows.longest
        ));
    }
    let work = &Workload {
        policy: &policy,
        frozen: frozen.collect(),
        rollouts: requirements.rollouts(),
        prescores: objective.examples_to_prescore(&[], &policy.spec).is_some(),
        rows: &rows,
        precision: None,
        base_is_loaded: false,
    };

    let machine = request.machine(recipe, request.ranks(recipe)?)?;
    let mut plan = Plan::fastest(recipe, work, &machine)?;
    plan.advice = advice_on_compact_state(recipe, work, &plan);
    if !plan.fits {
        plan.changes = changes_that_fit(recipe, work, &machine);
        // More ranks on this machine have no more memory, so they are proposed only for described GPUs.
        if request.is_described() {
            let ranks = fewest_ranks_that_fit(recipe, work, request, machine.ranks + 1);
            plan.changes.extend(ranks.map(|ranks| format!("--ranks {ranks}")));
        }
    } else if !machine.is_gpu && recipe.train.rates.is_none() {
        let measured = machine.with_measured_cpu(recipe, plan.precision)?;
        plan = plan.timed_on(recipe, work, &measured)?;
    }
    Ok(plan)
}

/// Reads the rows if the user asks for that, or if it takes no download and little time.
fn datasets_at_hand(
    recipe: &Recipe,
    method: Method,
    model: &ModelSource,
    is_asked_for: bool,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<Option<Datasets>> {
    if is_asked_for {
        if recipe.data.train.0.is_empty() {
            bad_input!("--read-data needs data.train");
        }
        return open_datasets(recipe.clone(), Some(method), pins, report).map(Some);
    }
    let mut held_out = recipe.data.eval.clone();
    let held_out = held_out.iter_mut().flat_map(HeldOut::sources_mut).map(|source| &*source);
    let size =
        |source: &DataSource| Some(std::fs::metadata(&source.path).ok().filter(|file| file.is_file())?.len());
    let bytes: Option<u64> = held_out.map(size).chain(recipe.data.train.0.iter().map(size)).sum();
    let has_tokenizer = match &recipe.model.tokenizer {
        Some(name) => Repo::is_at_hand(name, None, TOKENIZER),
        None => Repo::is_at_hand(model.tokenizer_repo().name(), recipe.model.revision.as_deref(), TOKENIZER),
    };
    if !has_tokenizer || bytes.is_none_or(|bytes| bytes == 0 || bytes > MOST_BYTES_READ_UNASKED) {
        return Ok(None);
    }
    // A fault of the data is for `zrl data` to report, and leaves the plan as it would be without the data.
    Ok(open_datasets(recipe.clone(), Some(method), pins, &Silent).ok())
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
        let plan = request.machine(recipe, ranks).and_then(|machine| Plan::fastest(recipe, work, &machine));
        plan.is_ok_and(|plan| plan.leaves_spare())
    };
    (least..=MOST_RANKS).filter(|&ranks| ranks <= 8 || ranks.is_power_of_two()).find(fits)
}

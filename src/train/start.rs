//! All that comes before a run's first step: checks, the output folder, and loading or resuming.

use std::path::PathBuf;
use std::time::Instant;

use super::checkpoint::{self, Manifest};
use super::identity::Identity;
use super::inputs::{Inputs, Needs, engine_for};
use super::measure::Learner;
use super::metrics::MetricsLog;
use super::output::{MODEL, Output, previous_run};
use super::record::{Record, Status};
use super::reference::Reference;
use super::run::{Clock, Run};
use super::schedule::Timetable;
use super::{Metrics, Outcome, saving};
use crate::data::Order;
use crate::engine::{Engine, Placement, SavedState, kind_of};
use crate::error::{Result, bad_input};
use crate::objective::{Objective, objective};
use crate::recipe::{Method, Recipe};
use crate::report::Reporter;
use crate::torch::World;

pub(crate) struct Ending {
    pub outcome: Outcome,
    pub model: PathBuf,
    pub evaluation: Option<Metrics>,
}

pub(crate) fn train(
    world: &World,
    method: Method,
    recipe: Recipe,
    overwrite: bool,
    report: &dyn Reporter,
) -> Result<Ending> {
    let began = Instant::now();
    let recipe = &recipe.resolved_for(method);
    let (objective, folder) = (objective(method, recipe), recipe.output.dir.clone().unwrap_or_default());
    check_metric(recipe, objective.as_ref())?;
    let pins = previous_run(&folder).filter(|_| !overwrite).map(|record| record.pins).unwrap_or_default();
    let needs = Needs { purpose: objective.purpose(), policy: true, reference: objective.needs_reference() };
    let inputs = &Inputs::open(world, method.name(), recipe, needs, pins, report)?;
    if inputs.policy()?.source.attention_dropout > 0.0 && !objective.needs_reference() {
        bad_input!(
            "attention_dropout is not implemented: set it to 0 in the config.json of {}",
            recipe.model.path
        );
    }

    let output = Output::claim(world, &folder)?;
    let identity = Identity::of_run(method, recipe, inputs);
    let previous = if overwrite { None } else { world.on_first_rank(|| output.same_run(&identity))? };
    let model = folder.join(MODEL);
    if let Some(record) = previous.clone().filter(|record| record.status == Status::Finished)
        && world.on_first_rank(|| Ok(model.exists()))?
    {
        report.note(&format!("this run has finished already, in {}", folder.display()));
        return Ok(Ending { outcome: Outcome::Finished, model, evaluation: record.evaluation });
    }
    let saved = if previous.is_some() { saving::latest_sound(world, &folder, report)? } else { None };
    let stale = world.on_first_rank(|| {
        output.remove(&[])?;
        let all = if saved.is_none() || model.exists() {
            output.removable(&inputs.paths(recipe))?
        } else {
            Vec::new()
        };
        // A run that was killed between its export and its last record exports again.
        Ok(all.into_iter().filter(|path| saved.is_none() || *path == model).collect::<Vec<_>>())
    })?;

    let (data, train) = (&inputs.corpus, &recipe.train);
    let order = Order::new(data.train.len(), train.batch_size, recipe.data.shuffle.then_some(train.seed));
    let timetable = Timetable::new(recipe, order.steps_in_an_epoch());
    let engine = engine_for(world, recipe)?;
    let parameters = inputs.policy()?.source.parameters() as u64;
    let export_bytes =
        parameters * kind_of(recipe.output.dtype).unwrap_or(engine.compute.kind).elt_size_in_bytes() as u64;
    world.on_first_rank(|| {
        saving::require_room(&folder, output.room()?, train, timetable.steps, parameters, export_bytes)
    })?;

    let learner = load(world, engine, recipe, inputs, objective, saved.as_ref(), report)?;
    let progress = saved.map(|saved| saved.progress).unwrap_or_default();
    let mut record = Record::new(identity, inputs.pins.clone());
    record.evaluation = previous.and_then(|previous| previous.evaluation).filter(|_| progress.step > 0);
    let (log, clock) = (MetricsLog::default(), Clock::new(began, progress.step));
    let mut run =
        Run { learner, data, order, timetable, progress, record, log, folder: &folder, clock, report };
    run.prepare_reference()?;
    // Only now that the models have loaded is anything of an earlier run removed.
    world.on_first_rank(|| output.remove(&stale))?;
    run.write_record(Status::Running)?;
    world.on_first_rank(|| MetricsLog::open(&folder, &run.progress).map(|log| run.log = log))?;
    let outcome = run.train()?;
    Ok(Ending { outcome, model, evaluation: run.record.evaluation })
}

fn check_metric(recipe: &Recipe, objective: &dyn Objective) -> Result<()> {
    let known: Vec<_> =
        ["loss"].iter().chain(objective.metrics()).map(|name| format!("eval_{name}")).collect();
    match &recipe.train.keep_best {
        Some(metric) if !known.contains(metric) => {
            bad_input!("train.keep_best must be one of {}", known.join(", "))
        }
        _ => Ok(()),
    }
}

fn load<'run>(
    world: &World,
    mut engine: Engine,
    recipe: &'run Recipe,
    inputs: &'run Inputs,
    objective: Box<dyn Objective>,
    saved: Option<&Manifest>,
    report: &'run dyn Reporter,
) -> Result<Learner<'run>> {
    let (source, placement) = (&inputs.policy()?.source, Placement::of(&recipe.model));
    let device = if engine.compute.device.is_cuda() {
        "GPU".into()
    } else {
        format!("{} CPU threads", tch::get_num_threads())
    };
    report.note(&format!(
        "{}: {:.1}M parameters in {} on {} x {device}",
        recipe.model.path,
        source.parameters() as f64 / 1e6,
        format!("{:?}", engine.compute.precision()).to_lowercase(),
        world.size(),
    ));
    let mut policy = match saved {
        Some(Manifest { progress, parts, updates, .. }) => {
            let folder =
                checkpoint::path_of(recipe.output.dir.as_deref().unwrap_or("".as_ref()), progress.step);
            report.note(&format!("resuming after step {}, from {}", progress.step, folder.display()));
            inputs.pins.describe().iter().for_each(|pin| report.note(&format!("as when it began, {pin}")));
            engine.add_resumed(source, &placement, &SavedState::new(&folder, parts), *updates)?
        }
        None => engine.add_trainable(source, &placement)?,
    };
    if let Some(template) = &inputs.corpus.own_template {
        policy.companions.set_chat_template(template.clone());
    }
    let leads_machine = world.seat.local_rank == 0;
    let reference =
        |checked| Reference::new(checked, inputs.policy.as_ref(), recipe, &engine, leads_machine, report);
    Ok(Learner { policy, reference: inputs.reference.as_ref().map(reference), engine, objective, recipe })
}

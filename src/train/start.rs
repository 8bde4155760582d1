//! All that comes before a run's first step: checks, the output folder, and loading or resuming.

use std::path::PathBuf;
use std::time::Instant;

use super::checkpoint::{self, Manifest};
use super::clock::Clock;
use super::identity::Identity;
use super::inputs::{Inputs, Needs, engine_for};
use super::measure::Learner;
use super::metrics::MetricsLog;
use super::output::{MODEL, Output};
use super::record::{Record, Status};
use super::reference::Reference;
use super::resume::Found;
use super::run::Run;
use super::schedule::Timetable;
use super::{Metrics, Outcome, resume, saving};
use crate::data::Order;
use crate::engine::{Engine, Placement, SavedState, kind_of};
use crate::error::{Result, bad_input};
use crate::objective::{Objective, objective};
use crate::recipe::{Method, Precision, Recipe};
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
    let settings = Identity::of_result(method, recipe);
    let pins = resume::pins(&folder, &settings, overwrite);
    let needs = Needs { purpose: objective.purpose(), policy: true, reference: objective.needs_reference() };
    let inputs = &Inputs::open(world, method.name(), recipe, needs, pins, report)?;
    if inputs.policy()?.source.attention_dropout > 0.0 && !objective.needs_reference() {
        bad_input!(
            "attention_dropout is not implemented: set it to 0 in the config.json of {}",
            recipe.model.path
        );
    }

    let output = Output::claim(world, &folder, recipe.cache_dir())?;
    let (identity, model) = (settings.with_inputs(inputs), folder.join(MODEL));
    let Found { is_finished, saved, evaluation, stale } =
        resume::examine(world, &output, &identity, &inputs.paths(recipe), overwrite, report)?;
    if is_finished {
        report.note(&format!("this run has finished already, in {}", folder.display()));
        return Ok(Ending { outcome: Outcome::Finished, model, evaluation });
    }

    let (data, train) = (&inputs.corpus, &recipe.train);
    let order = Order::new(data.train.len(), train.batch_size, recipe.data.shuffle.then_some(train.seed));
    let timetable = Timetable::new(recipe, order.steps_in_an_epoch());
    // On other hardware, `auto` could come to mean another precision than the run has had.
    let precision =
        saved.as_ref().filter(|_| train.precision == Precision::Auto).map(|saved| saved.precision);
    let engine = engine_for(world, recipe, precision.unwrap_or(train.precision))?;
    let parameters = inputs.policy()?.source.parameters() as u64;
    let export_bytes =
        parameters * kind_of(recipe.output.dtype).unwrap_or(engine.compute.kind).elt_size_in_bytes() as u64;
    world.on_first_rank(|| {
        saving::require_room(&folder, output.room()?, train, timetable.steps, parameters, export_bytes)
    })?;

    let learner = load(world, engine, recipe, inputs, objective, saved.as_ref(), report)?;
    let progress = saved.map(|saved| saved.progress).unwrap_or_default();
    let mut record = Record::new(identity, inputs.pins.clone());
    record.evaluation = evaluation;
    let clock = Clock::new(began, progress.step, saving::likely_duration(parameters as usize));
    let log = MetricsLog::default();
    let mut run =
        Run { world, learner, data, order, timetable, progress, record, log, output: &output, clock, report };
    run.prepare_reference()?;
    if run.learner.engine.group.any([report.wants_stop()])? == [true] {
        report.note("stopped before the first step, with nothing changed");
        return Ok(Ending { outcome: Outcome::Stopped, model, evaluation: None });
    }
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

//! All that comes before a run's first step: checks, the output folder, and loading or resuming.

use std::path::PathBuf;
use std::time::Instant;

use bytesize::ByteSize;
use serde_json::json;

use crate::data::{BatchSampler, DataKind};
use crate::distributed::World;
use crate::engine::{Engine, LoadRequest, Model, Placement, SavedState, export_kind};
use crate::error::{Error, Result, bad_input};
use crate::model::{ModelSource, Param};
use crate::objective::objective;
use crate::recipe::{Method, Recipe, word_for};
use crate::reporter::Reporter;
use crate::train::card::model_card;
use crate::train::checkpoint::{self, Manifest, Origin};
use crate::train::clock::Clock;
use crate::train::fingerprint::RunFingerprint;
use crate::train::inputs::{Inputs, Needs, engine_for};
use crate::train::logs::Logs;
use crate::train::measure::Learner;
use crate::train::output::{MODEL, Output};
use crate::train::record::{RunRecord, Status};
use crate::train::reference::Reference;
use crate::train::resident::Host;
use crate::train::resume::Found;
use crate::train::run::Run;
use crate::train::sampler::{self, Sampler};
use crate::train::schedule::LrSchedule;
use crate::train::sizing::{least_machine, require_fit, workload_of};
use crate::train::{Metrics, Outcome, Plan, advice, resume, saving};

pub(crate) struct Ending {
    pub outcome: Outcome,
    pub model: PathBuf,
    pub evaluation: Option<Metrics>,
}

/// With a `host`, the run takes its engine and its base from there.
pub(crate) fn train(
    world: &World,
    method: Method,
    recipe: Recipe,
    overwrite: bool,
    host: Option<Host>,
    report: &dyn Reporter,
) -> Result<Ending> {
    let began = Instant::now();
    let recipe = &recipe.resolved_for(method)?;
    let folder = recipe.output.dir.clone().unwrap_or_default();
    check_metric(method, recipe)?;
    recipe.warning(method).into_iter().for_each(|warning| report.warn(warning));
    let settings = RunFingerprint::of_result(method, recipe);
    let pins = resume::pins(&folder, &settings, overwrite);
    let (loaded, hook) = (host.as_ref().map(|host| host.base), host.as_ref().map(|host| host.hook));
    let (purpose, reference) = (DataKind::of(method), recipe.needs_reference(method));
    let (classifies, drops) = (method == Method::Reward, method == Method::Sft);
    let needs = Needs {
        purpose,
        policy: true,
        classifies,
        trains: true,
        reference,
        base: loaded.map(|base| &base.opened),
    };
    let inputs = &Inputs::open(world, method.name(), recipe, needs, pins, report)?;
    let source = &inputs.policy()?.source;
    if !drops && source.adapter.as_ref().is_some_and(|adapter| adapter.dropout() > 0.0) {
        report.note("the adapter's dropout is off, as it is in all but `zrl sft`");
    }
    if let Some(key) = source.spec.unimplemented_dropout.filter(|_| drops && recipe.train.dropout) {
        bad_input!(
            "{key} in the config.json of {} is not implemented: set train.dropout = false",
            recipe.model.path
        );
    }
    if recipe.train.router_aux_loss > 0.0 && !source.spec.has_experts {
        bad_input!("train.router_aux_loss is set, but {} is no mixture of experts", recipe.model.path);
    }

    let output = Output::claim(world, &folder, recipe.cache_dir())?;
    let (identity, model) = (settings.with_inputs(inputs), folder.join(MODEL));
    let Found { is_finished, saved, evaluation, stale } =
        resume::examine(world, &output, &identity, &inputs.paths(recipe), overwrite, report)?;
    if is_finished {
        report.note(&format!("this run has finished already, in {}", folder.display()));
        return Ok(Ending { outcome: Outcome::Finished, model, evaluation });
    }

    let (data, train) = (&inputs.datasets, &recipe.train);
    let order =
        BatchSampler::new(data.train.len(), train.batch_size, recipe.data.shuffle.then_some(train.seed));
    let timetable = LrSchedule::new(recipe, order.steps_per_epoch());
    if host.is_some() && timetable.steps > recipe.serve.max_steps {
        bad_input!(
            "this job has {} steps, and the limit is {} (serve.max_steps)",
            timetable.steps,
            recipe.serve.max_steps
        );
    }
    // On other hardware, `auto` could come to mean another precision than the run has had.
    let settled = host
        .as_ref()
        .map(|host| host.engine.compute.precision())
        .or(saved.as_ref().map(|saved| saved.precision));
    let machine = loaded.map_or_else(|| least_machine(world, recipe), |base| Ok(base.machine))?;
    let work = workload_of(method, recipe, inputs, settled)?;
    let plan = require_fit(recipe, work, machine)?;
    if !plan.leaves_spare() {
        report.warn(
            "this run leaves less than 5% of the GPU's memory spare. `zrl plan` shows what takes the room",
        );
    }
    let mut ending = world.run_task(|| {
        let mut own_engine = None;
        let engine = match host {
            Some(host) => host.engine,
            None => own_engine.insert(engine_for(world, recipe, plan.precision)?),
        };
        engine.recompute = Some(plan.recompute);
        report.note(&introduction(source, engine, &plan));
        let kind = export_kind(&source.spec, recipe.output.dtype, engine.compute.kind);
        let export_bytes =
            (source.spec.exported().map(Param::len).sum::<usize>() * kind.elt_size_in_bytes()) as u64;
        let checkpoint_bytes = saving::checkpoint_bytes(recipe, &source.spec);
        world.on_first_rank(|| {
            saving::require_room(
                &folder,
                output.room()?,
                train,
                timetable.steps,
                checkpoint_bytes,
                export_bytes,
            )
        })?;

        let mut policy =
            load_policy(engine, recipe, inputs, saved.as_ref(), loaded.map(|base| &base.model), report)?;
        policy.assets.set_card(model_card(method, recipe, source));
        let mut reference = Reference::beside(world, engine, &policy, inputs, recipe, report)?;
        if let Some((reference, saved)) = reference.as_mut().zip(saved.as_ref())
            && !saved.reference_parts.is_empty()
        {
            let folder = checkpoint::path_of(&folder, saved.progress.step);
            reference.restore(engine, &SavedState::new(&folder, &saved.reference_parts))?;
        }
        let (objective, micro_tokens) =
            (objective(method, recipe, source.spec.has_encoder()), plan.micro_tokens);
        let sampler = (method == Method::Grpo)
            .then(|| Sampler::new(world, engine, inputs, recipe, micro_tokens, report))
            .transpose()?;
        let learner = Learner { policy, reference, sampler, engine, objective, recipe, micro_tokens };
        let progress = saved.map(|saved| saved.progress).unwrap_or_default();
        let mut record = RunRecord::new(identity, inputs.pins.clone());
        record.evaluation = evaluation;
        record.planned_memory = json!({
            "host_bytes": plan.peak_host_bytes,
            "device_bytes": plan.machine.is_gpu.then_some(plan.peak_device_bytes),
            "device_tensor_bytes": plan.machine.is_gpu.then(|| plan.tensor_bytes(true)),
        });
        let clock = Clock::new(began, progress.step, saving::likely_duration(checkpoint_bytes));
        let origin = Origin::of(inputs.policy()?, recipe);
        let mut run = Run {
            world,
            learner,
            data,
            order,
            timetable,
            progress,
            record,
            logs: None,
            method,
            output: &output,
            clock,
            origin,
            hook,
            report,
        };
        run.prepare_reference()?;
        if run.learner.engine.group.any([report.wants_stop()])? == [true] {
            report.note("stopped before the first step, with nothing changed");
            return Ok(Ending { outcome: Outcome::Stopped, model, evaluation: None });
        }
        // Only now that the models have loaded is anything of an earlier run removed.
        world.on_first_rank(|| output.remove(&stale))?;
        run.write_record(Status::Running)?;
        world.on_first_rank(|| {
            Logs::open(&folder, &run.progress, method == Method::Grpo).map(|logs| run.logs = Some(logs))
        })?;
        let outcome = run.train()?;
        Ok(Ending { outcome, model, evaluation: run.record.evaluation })
    });
    if let Err(Error::OutOfMemory(failure)) = &mut ending {
        failure.advice = Some(advice::after_failure(recipe, work, &plan, failure));
    }
    ending
}

fn check_metric(method: Method, recipe: &Recipe) -> Result<()> {
    let names = match method {
        Method::Grpo => sampler::metric_names(recipe),
        _ => {
            ["loss"].into_iter().chain(objective(method, recipe, false).metrics()).map(String::from).collect()
        }
    };
    let known: Vec<_> = names.iter().map(|name| format!("eval_{name}")).collect();
    match &recipe.train.keep_best {
        Some(metric) if !known.contains(metric) => {
            bad_input!("train.keep_best must be one of {}", known.join(", "))
        }
        _ => Ok(()),
    }
}

fn load_policy(
    engine: &mut Engine,
    recipe: &Recipe,
    inputs: &Inputs,
    saved: Option<&Manifest>,
    base: Option<&Model>,
    report: &dyn Reporter,
) -> Result<Model> {
    let source = &inputs.policy()?.source;
    let placement = &Placement::of_policy(recipe);
    let request = LoadRequest { source, placement, trains: true, base };
    let mut policy = match saved {
        Some(Manifest { progress, parts, updates, .. }) => {
            let folder =
                checkpoint::path_of(recipe.output.dir.as_deref().unwrap_or("".as_ref()), progress.step);
            report.note(&format!("resuming after step {}, from {}", progress.step, folder.display()));
            inputs.pins.describe().iter().for_each(|pin| report.note(&format!("as when it began, {pin}")));
            engine.add_resumed(request, &SavedState::new(&folder, parts), *updates)?
        }
        None => engine.add(request)?,
    };
    policy.assets.set_base_fingerprint(&inputs.policy()?.base_fingerprint);
    if let Some(template) = &inputs.datasets.own_template {
        policy.assets.set_chat_template(template.clone());
    }
    Ok(policy)
}

fn introduction(source: &ModelSource, engine: &Engine, plan: &Plan) -> String {
    let (all, trained) = (source.parameters(), source.spec.unfrozen().map(Param::len).sum::<usize>());
    let millions = |count: usize| format!("{:.1}M", count as f64 / 1e6);
    let share =
        if trained < all { format!(", {} of them trained,", millions(trained)) } else { String::new() };
    let device = match engine.compute.device.is_cuda() {
        true => "GPU".into(),
        false => format!("{} CPU threads", tch::get_num_threads()),
    };
    let (precision, peak) = (
        word_for(plan.precision),
        if plan.machine.is_gpu { plan.peak_device_bytes } else { plan.peak_host_bytes },
    );
    let (pack, recomputed) = (plan.micro_tokens, if plan.recompute { ", recomputed" } else { "" });
    format!(
        "{}: {} parameters{share} in {precision} on {} x {device}. Packs of {pack} tokens{recomputed}; up to {} a rank",
        source.repo.name(),
        millions(all),
        engine.group.size,
        ByteSize(peak)
    )
}

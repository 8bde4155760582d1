//! All that comes before a run's first step: checks, the output folder, the plan, and loading or resuming.

use std::path::PathBuf;
use std::time::Instant;

use bytesize::ByteSize;

use super::inputs::checks::{check_keep_best, check_policy, check_rows, keep_stored_tokenizer};
use super::inputs::python_functions::hash_functions;
use super::saving::RunWriter;
use super::trainer::Trainer;
use super::warnings::WarningLog;
use super::{InputNeeds, Inputs, Outcome, PolicyUse, SharedBase, StepHook, apply_cache_limit};
use crate::activity::interruptible;
use crate::checkpoint::names::MODEL;
use crate::checkpoint::names::checkpoint_path;
use crate::checkpoint::{
    Clock, InitialCheckpoint, InitialFacts, Origin, OutputDir, ResumePoint, RunFingerprint, RunState,
    RunStatus, WantedRun, find_resume_point, pins_of_previous_run, remove_replaced_run, retention,
};
use crate::data::BatchSampler;
use crate::distributed::World;
use crate::engine::{Connections, Engine, LrSchedule, Model, export_kind};
use crate::error::{Error, Result, bad_input};
use crate::logging::{Trackers, check_hub, push_to_hub};
use crate::model::{ModelSource, Param};
use crate::objective::{Objective, Requirements};
use crate::old_runs::OldRule;
use crate::planner::{
    FrozenWorkload, Machine, Plan, RowSizes, Workload, advice_after_out_of_memory, advice_on_compact_state,
    require_fit,
};
use crate::recipe::{Precision, Recipe, word_for};
use crate::reporter::{Metrics, Reporter};
use crate::rollout::SampledAhead;

pub(crate) struct RunSummary {
    pub outcome: Outcome,
    /// Whether the run had finished before this command, which then trained nothing.
    pub had_finished: bool,
    /// The folder of the exported model.
    pub model: PathBuf,
    pub evaluation: Option<Metrics>,
}

/// The engine and the loaded base that a server lends to a run.
pub(crate) struct ServerResources<'server> {
    pub engine: &'server mut Engine,
    pub base: &'server SharedBase,
    pub hook: &'server dyn StepHook,
}

/// Where a run gets its engine from.
enum Ranks<'server> {
    OfServer(ServerResources<'server>),
    /// The run makes an engine of its own from these groups, once its plan has chosen the precision.
    Connected(Box<Connections>),
}

/// A run whose inputs are open and whose output folder is claimed, but whose weights are not loaded yet.
pub(super) struct Setup<'run> {
    world: &'run World,
    pub objective: &'run dyn Objective,
    pub requirements: Requirements,
    pub recipe: &'run Recipe,
    pub inputs: Inputs,
    pub output: OutputDir,
    /// The fingerprint, function hashes and pins with which the run begins its run.json.
    state: RunState,
    pub resume: ResumePoint,
    /// The checkpoint of `train.init_from`, unless the run resumes from one of its own.
    pub initial: Option<InitialCheckpoint>,
    began: Instant,
    pub report: &'run WarningLog<'run>,
}

/// Collective. Trains or resumes a run. `recipe` must have the objective's defaults filled in.
pub(crate) fn train(
    world: &World,
    objective: &dyn Objective,
    recipe: &Recipe,
    overwrite: bool,
    host: Option<ServerResources>,
    report: &dyn Reporter,
) -> Result<RunSummary> {
    match set_up_and_train(world, objective, recipe, overwrite, host, &WarningLog::new(world, report)) {
        Err(Error::Interrupted) => {
            report.note("stopped before the first step, with nothing changed");
            let model = recipe.output_dir(objective.name()).join(MODEL);
            Ok(RunSummary { outcome: Outcome::Stopped, had_finished: false, model, evaluation: None })
        }
        summary => summary,
    }
}

fn set_up_and_train(
    world: &World,
    objective: &dyn Objective,
    recipe: &Recipe,
    overwrite: bool,
    host: Option<ServerResources>,
    report: &WarningLog,
) -> Result<RunSummary> {
    let shared_base = host.as_ref().map(|host| host.base);
    let setup = Setup::open(world, objective, recipe, overwrite, shared_base, report)?;
    if setup.resume.is_finished {
        report.note(&format!("this run has finished already, in {}", setup.output.folder.display()));
        return setup.publish(setup.summary(Outcome::Finished, setup.resume.evaluation.clone()));
    }
    check_hub(world, &setup.inputs.python, &recipe.output, report)?;
    let steps = setup.schedule().steps;
    if host.is_some() && steps > recipe.serve.max_steps {
        bad_input!(
            "this job has {steps} steps, and the limit is {} (serve.max_steps)",
            recipe.serve.max_steps
        );
    }

    // On other hardware, "auto" could come to mean another precision than the run has had.
    let (mut ranks, machine, precision) = match host {
        Some(host) => {
            let (machine, precision) = (host.base.machine.clone(), host.engine.compute.precision());
            (Ranks::OfServer(host), machine, Some(precision))
        }
        None => {
            // The groups come first, so that the plan sees the memory that NCCL has left.
            let connections = Connections::open(world, recipe.train.device)?;
            let precision = setup.resume.checkpoint.as_ref().map(|manifest| manifest.precision);
            (Ranks::Connected(Box::new(connections)), Machine::least_of_ranks(world, recipe)?, precision)
        }
    };
    let datasets = &setup.inputs.datasets;
    let rows = RowSizes::of_data(recipe, &setup.requirements, &datasets.train, datasets.held_out.as_ref());
    let work = setup.workload(&rows, precision, matches!(ranks, Ranks::OfServer(_)))?;
    let mut plan = require_fit(recipe, &work, &machine)?;
    // The groups that a plan needs take memory too, so the run is planned again with what they have left.
    while let Ranks::Connected(connections) = &mut ranks
        && connections.connect(
            plan.models.values().map(|model| model.arrangement),
            plan.choice.parallelism.context_ranks,
        )?
    {
        plan = require_fit(recipe, &work, &Machine::least_of_ranks(world, recipe)?)?;
    }
    if let Some(advice) = advice_on_compact_state(recipe, &work, &plan) {
        report.note(&advice);
    }
    if let Some(warning) = plan.idle_warning() {
        report.warn_of("idle_ranks", &warning);
    }
    if !plan.leaves_spare() {
        report.warn_of(
            "little_memory",
            "this run leaves less than 5% of the GPU's memory spare. `zrl plan` shows what takes the room",
        );
    }

    let mut summary = world.run_task(|| match ranks {
        Ranks::OfServer(ServerResources { engine, base, hook }) => {
            setup.load_and_run(engine, &plan, Some(&base.model), Some(hook))
        }
        Ranks::Connected(connections) => setup.load_and_run(
            &mut Engine::for_plan(*connections, recipe, plan.precision)?,
            &plan,
            None,
            None,
        ),
    });
    if let Err(Error::OutOfMemory(failure)) = &mut summary {
        failure.advice = Some(advice_after_out_of_memory(recipe, &work, &plan, failure));
    }
    let summary = summary?;
    report.repeat();
    setup.publish(summary)
}

impl<'run> Setup<'run> {
    /// Collective. The Hub commits and data rules are those of the run in the output folder.
    fn open(
        world: &'run World,
        objective: &'run dyn Objective,
        recipe: &'run Recipe,
        overwrite: bool,
        shared_base: Option<&SharedBase>,
        report: &'run WarningLog<'run>,
    ) -> Result<Self> {
        let began = Instant::now();
        let requirements = objective.requirements(recipe);
        check_keep_best(objective, &requirements, recipe)?;
        if let Some(warning) = objective.warning() {
            report.warn_of("objective", &warning);
        }

        let folder = recipe.output_dir(objective.name());
        let settings = RunFingerprint::of_result(objective.name(), requirements.sections, recipe);
        let pins = world.on_first_rank(|| Ok(pins_of_previous_run(&folder, &settings, overwrite)))?;
        let init_from = recipe.train.init_from.as_deref();
        let (initial_facts, initial) =
            init_from.map(|path| InitialFacts::pinned(world, path, &pins, report)).transpose()?.unzip();
        let needs = InputNeeds {
            data: requirements.data,
            policy: Some(PolicyUse { is_classifier: requirements.policy_is_classifier, is_trained: true }),
            frozen: &requirements.frozen_models,
            rollouts: requirements.rollouts(),
            shared_base: shared_base.map(|base| &base.files),
            trained_tokens: initial_facts.as_ref().map(|facts| &facts.trained_tokens),
        };
        let inputs = Inputs::open(world, objective.name(), recipe, needs, pins, report)?;
        let policy = &inputs.policy()?.source;
        check_policy(policy, &requirements, recipe, report)?;
        check_rows(&inputs, &requirements, recipe)?;

        let output = OutputDir::claim(world, &folder, recipe.cache_dir())?;
        let mut contents = inputs.content_hashes(recipe);
        contents.extend(initial_facts.map(|facts| ("train.init_from".into(), facts.content_hash)));
        let mut fingerprint = settings.with_adapter(policy.adapter.as_ref()).with_contents(contents);
        if inputs.pins.keeps(OldRule::BaseTokenizer) {
            let stored =
                world.on_first_rank(|| Ok(RunState::read(&folder).map(|state| state.fingerprint)))?;
            keep_stored_tokenizer(&mut fingerprint, &stored.unwrap_or_default(), policy, recipe);
        }
        let functions =
            world.on_first_rank(|| hash_functions(&inputs.python, recipe, requirements.rollouts()))?;
        let state = RunState::new(fingerprint, functions, inputs.pins.clone());
        world.enter("the search for a checkpoint");
        let steps_per_epoch = BatchSampler::of_recipe(recipe, &inputs.datasets.train).steps_per_epoch();
        let wanted = WantedRun {
            state: &state,
            steps: LrSchedule::new(recipe, steps_per_epoch).steps,
            dtype: recipe.output.dtype,
            inputs: &inputs.paths(recipe),
            overwrite,
        };
        let resume = find_resume_point(world, &output, wanted, report)?;
        let corrections = inputs.pins.release().corrections(requirements.episodes().is_some());
        if let Some(corrections) = corrections.filter(|_| resume.checkpoint.is_some()) {
            report.warn_of("corrections", corrections);
        }

        let initial = match init_from.filter(|_| resume.checkpoint.is_none() && !resume.is_finished) {
            Some(path) => {
                Some(initial.flatten().map_or_else(|| InitialCheckpoint::open(world, path, report), Ok)?)
            }
            None => None,
        };
        if let Some(initial) = &initial {
            initial.require_same_model(inputs.policy()?, &state.fingerprint)?;
        }
        Ok(Self {
            world,
            objective,
            requirements,
            recipe,
            inputs,
            output,
            state,
            resume,
            initial,
            began,
            report,
        })
    }

    pub fn batch_sampler(&self) -> BatchSampler {
        BatchSampler::of_recipe(self.recipe, &self.inputs.datasets.train)
    }

    /// A resumed run keeps its length and its learning rates, even if a correction has changed its number of rows. One that is
    /// extended goes on with the rates of its new length, and keeps its warm-up.
    pub fn schedule(&self) -> LrSchedule {
        let of_recipe = LrSchedule::new(self.recipe, self.batch_sampler().steps_per_epoch());
        let Some(saved) = &self.resume.checkpoint else { return of_recipe };
        let mut schedule = saved.schedule;
        schedule.steps_per_epoch = of_recipe.steps_per_epoch;
        if !saved.fingerprint.has_length_of(&self.state.fingerprint) {
            schedule.steps = of_recipe.steps;
        }
        schedule
    }

    /// Describes the run for the planner.
    fn workload<'work>(
        &'work self,
        rows: &'work RowSizes,
        precision: Option<Precision>,
        base_is_loaded: bool,
    ) -> Result<Workload<'work>> {
        let policy = self.inputs.policy()?;
        let frozen = self.inputs.frozen.values().map(|input| FrozenWorkload {
            declared: input.declared,
            source: &input.model.source,
            has_policys_base: input.model.has_base_of(policy),
        });
        Ok(Workload {
            policy: &policy.source,
            frozen: frozen.collect(),
            rollouts: self.requirements.rollouts(),
            prescores: self.objective.examples_to_prescore(&[], &policy.source.spec).is_some(),
            rows,
            precision,
            base_is_loaded,
        })
    }

    fn load_and_run(
        &self,
        engine: &mut Engine,
        plan: &Plan,
        shared_base: Option<&Model>,
        hook: Option<&dyn StepHook>,
    ) -> Result<RunSummary> {
        let Self { world, recipe, report, .. } = *self;
        let policy = self.inputs.policy()?;
        engine.recompute_before = Some(plan.choice.recompute_before);
        engine.offload_activations = plan.choice.offload_activations;
        engine.set_packs(recipe, plan.choice.micro_tokens, plan.choice.parallelism.context_ranks)?;
        report.note(&introduction(&policy.source, engine, plan));
        report.note(&plan.summary());
        let checkpoint_bytes = self.require_disk_room(engine)?;

        let checkpoint = self.resume.checkpoint.as_ref();
        let progress = checkpoint.map(|manifest| manifest.progress.clone()).unwrap_or_default();
        let new_clock =
            || Clock::new(self.began, progress.step, retention::estimated_save_time(checkpoint_bytes));
        let frozen = self.open_frozen_models(engine, plan, progress.step, &new_clock())?;
        engine.kept_free_while_sampling = plan.bytes_beside_sampling;
        let mut learner =
            interruptible(|| report.wants_stop(), || self.load_models(engine, plan, frozen, shared_base))?;
        let folder = checkpoint_path(&self.output.folder, progress.step);
        if let Some(file) = checkpoint.and_then(|manifest| manifest.rollouts_file(&folder)) {
            learner.sampled_ahead = world.agree(SampledAhead::read(&file))?;
        }
        for warning in &learner.engine.warnings {
            report.record("kernels", warning);
        }
        let mut state = self.state.clone();
        // Loading may have pinned more.
        state.pins = self.inputs.pins.clone();
        state.evaluation = self.resume.evaluation.clone();
        state.extended_after = self.resume.extended_after.clone();
        let schedule = self.schedule();
        let writer = RunWriter {
            world,
            output: &self.output,
            state,
            earlier_warnings: &self.resume.warnings,
            plan,
            schedule,
            origin: Origin::of(policy)?,
            clock: new_clock(),
            logs: None,
            background: None,
            report,
        };
        let datasets = &self.inputs.datasets;
        let batches = self.batch_sampler();
        let python = &self.inputs.python;
        let trackers = Trackers::new(world, python, report);
        let mut trainer = Trainer {
            world,
            learner,
            writer,
            datasets,
            batches,
            schedule,
            progress,
            hook,
            python,
            trackers,
            report,
        };
        apply_cache_limit(world, recipe, report);
        trainer.prepare_frozen_models()?;
        if trainer.learner.engine.group.any([report.wants_stop()])? == [true] {
            return Err(Error::Interrupted);
        }

        // Only now that the models have loaded is anything of an earlier run removed.
        world.on_first_rank(|| self.resume.make_way(&self.output, report))?;
        trainer.writer.write_run_json(RunStatus::Running, &trainer.learner, &trainer.progress)?;
        trainer.writer.open_logs(&trainer.progress, self.requirements.rollouts().is_some())?;
        trainer.writer.write_held_out(datasets)?;
        trainer.trackers.begin(recipe, &self.output.folder, trainer.progress.step)?;
        let outcome = trainer.run()?;
        Ok(self.summary(outcome, trainer.writer.state.evaluation))
    }

    /// Collective. Refuses a run whose checkpoints and export would fill the disk, and returns a checkpoint's size.
    fn require_disk_room(&self, engine: &Engine) -> Result<u64> {
        let source = &self.inputs.policy()?.source;
        let spec = &source.spec;
        let kind = export_kind(spec, self.recipe.output.dtype, engine.compute.kind);
        let synced_models =
            self.requirements.frozen_models.iter().filter(|model| model.sync().is_some()).count();
        let checkpoint_bytes = spec.checkpoint_bytes(synced_models);
        self.world.on_first_rank(|| {
            let room = self.output.room(self.resume.keeps_stale || self.resume.finished_model.is_some())?;
            let export_bytes = source.export_bytes(kind)?;
            let steps = self.schedule().steps;
            retention::require_room(
                &self.output.folder,
                room,
                &self.recipe.train,
                steps,
                checkpoint_bytes,
                export_bytes,
            )
        })?;
        Ok(checkpoint_bytes)
    }

    /// Collective. For a run that has finished, removes the one that it replaces, and uploads the model if the recipe asks for that.
    fn publish(&self, summary: RunSummary) -> Result<RunSummary> {
        if summary.outcome == Outcome::Finished {
            self.world.on_first_rank(|| remove_replaced_run(&self.output.folder))?;
            push_to_hub(self.world, &self.inputs.python, &self.recipe.output, &summary.model, self.report)?;
        }
        Ok(summary)
    }

    fn summary(&self, outcome: Outcome, evaluation: Option<Metrics>) -> RunSummary {
        RunSummary {
            outcome,
            had_finished: self.resume.is_finished,
            model: self.output.folder.join(MODEL),
            evaluation,
        }
    }
}

/// Returns the line that says what is trained, and on what.
fn introduction(policy: &ModelSource, engine: &Engine, plan: &Plan) -> String {
    let parameters = policy.parameters();
    let trained: usize = policy.spec.unfrozen().map(Param::len).sum();
    let of_them = if trained < parameters {
        format!(", {} of them trained,", short_count(trained))
    } else {
        String::new()
    };
    let (device, peak) = if plan.machine.is_gpu {
        ("GPU".into(), plan.peak_device_bytes)
    } else {
        (format!("{} CPU threads", tch::get_num_threads()), plan.peak_host_bytes)
    };
    format!(
        "{}: {} parameters{of_them} in {} on {} x {device}, with up to {} a rank",
        policy.repo.name(),
        short_count(parameters),
        word_for(plan.precision),
        engine.group.size,
        ByteSize(peak)
    )
}

/// Writes a number of parameters as model cards do: 134.5M, or 70.6B.
fn short_count(count: usize) -> String {
    let count = count as f64;
    if count < 1e9 { format!("{:.1}M", count / 1e6) } else { format!("{:.1}B", count / 1e9) }
}

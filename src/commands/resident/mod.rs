//! `zrl engine`, which keeps a model loaded and does what a training loop in Python asks of it.
//!
//! protocol.rs has the requests. sampling.rs, reference.rs and metrics.rs each serve some of them.

mod metrics;
mod protocol;
mod reference;
mod sampling;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::model_folders::with_model_folders_for_run;
use crate::api::Checkpoints;
use crate::checkpoint::RunState;
use crate::checkpoint::names::{checkpoint_path, saved_steps};
use crate::data::{DataKind, Example, Renderer, Templates, Tokenizer, TurnFormat};
use crate::distributed::World;
use crate::engine::{AdamW, Engine, LogProbs, Model, Placement};
use crate::error::{Error, Result, bad_input};
use crate::hub::Pins;
use crate::model::{ModelSource, trained_tokens_in};
use crate::objective::{LossInputs, PythonLoss};
use crate::old_runs::Release;
use crate::planner::scoring_micro_tokens;
use crate::python::{Caller, Worker};
use crate::recipe::{ModelRole, PythonName, Recipe};
use crate::reporter::Reporter;
use crate::storage::{read_json, write_json};
use crate::train::ChatFormat;
use metrics::MetricsLog;
use protocol::{Request, TokenIds, require_known};
use reference::Reference;
use sampling::LoopSampler;

const COMMAND: &str = "engine";
/// This file lies beside the checkpoints, since a loop may sample and save again without a step.
const DRAWS: &str = "draws.json";

/// The number of `sample` calls between a step and the latest save.
#[derive(Serialize, Deserialize)]
struct SavedDraws {
    format: u64,
    step: u64,
    draws: u64,
}

struct Resident<'run> {
    recipe: &'run Recipe,
    engine: Engine,
    policy: Model,
    reference: Reference<'run>,
    metrics: MetricsLog,
    checkpoints: Checkpoints<'run>,
    tokenizer: &'run Tokenizer,
    templates: &'run Templates,
    pins: &'run Pins,
    renderer: Renderer<'run>,
    turn_format: TurnFormat,
    python: &'run Worker,
    steps: u64,
    /// The number of `sample` calls since the last step. With `steps` it makes their seeds, so a resumed loop repeats them.
    draws: u64,
    report: &'run dyn Reporter,
}

/// Collective. Loads the recipe's model, or its latest checkpoint, and serves requests until Python closes the engine.
pub(crate) fn serve_python(world: &World, recipe: Recipe, report: &dyn Reporter) -> Result<()> {
    if !Caller::exists() {
        bad_input!("this command is started by Python's zrl.Engine");
    }
    let mut recipe = world.agree(with_model_folders_for_run(recipe, COMMAND, report))?;
    let folder = &recipe.output_dir(COMMAND);
    let is_of_0_1 =
        world.on_first_rank(|| Ok(RunState::read(folder).is_some_and(|state| state.is_of_version_0_1())))?;
    if is_of_0_1 {
        recipe.release = Release::LastOf0_1;
    }
    let recipe = &recipe;
    let pins = &Pins::of_release(recipe.release);
    let (base, tokenizer, templates) = &world.agree(open_model(recipe, pins, report))?;
    let format = ChatFormat::without_data(base, tokenizer, templates, pins);
    let source = &world.agree(for_training(base, recipe, &format, folder, report))?;

    let mut engine = Engine::for_recipe(world, recipe)?;
    let checkpoints = Checkpoints::open_as_given(world, folder, source, report)?;
    let steps = checkpoints.step();
    if steps > 0 {
        report
            .note(&format!("resuming after step {steps}, from {}", checkpoint_path(folder, steps).display()));
    }
    let policy = checkpoints.load(&mut engine, &Placement::with_optimizer(&recipe.model, recipe))?;
    let saved = world.on_first_rank(|| Ok(read_json::<SavedDraws>(&folder.join(DRAWS)).ok()))?;
    let python = &Worker::default();
    let mut resident = Resident {
        recipe,
        policy,
        reference: Reference::new(recipe, base, pins, report),
        metrics: MetricsLog::new(folder, steps),
        engine,
        steps,
        checkpoints,
        tokenizer,
        templates,
        pins,
        renderer: Renderer::new(tokenizer, templates, pins)?,
        turn_format: templates.turn_format(tokenizer, pins),
        python,
        draws: saved.filter(|saved| saved.step == steps).map_or(0, |saved| saved.draws),
        report,
    };

    // Each call for a request carries the outcome of the one before it.
    let mut outcome = json!({ "result": null });
    loop {
        world.enter("the wait for Python");
        outcome["steps"] = resident.steps.into();
        let request: Value = world.on_first_rank(|| python.call("next_request", outcome, Duration::MAX))?;
        let result = match serde_json::from_value(request) {
            Ok(Request::Close) => return Ok(()),
            Ok(request) => resident.serve(request),
            Err(error) => Err(Error::Input(format!("an argument is wrong: {error}"))),
        };
        if !resident.engine.is_in_sync() {
            return result.map(drop);
        }
        outcome = match world.agree(result) {
            Ok(result) => json!({ "result": result }),
            Err(Error::Input(message)) => json!({ "error": message, "is_input": true }),
            Err(Error::Failure(message)) => json!({ "error": message, "is_input": false }),
            Err(error) => return Err(error),
        };
    }
}

fn open_model(
    recipe: &Recipe,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<(ModelSource, Tokenizer, Templates)> {
    let source = ModelSource::of(&recipe.model, recipe.train.seed, pins, report)?;
    source.require_language_model()?;
    let tokenizer = source.load_tokenizer(report)?;
    let templates = Templates::chosen(&tokenizer, &recipe.data, pins, report)?;
    if source.adapter.is_some() {
        let fingerprint = source.base_fingerprint(&recipe.cache_dir(), report)?;
        if let Some(warning) = source.adapter_warning(&fingerprint, &recipe.adapters_on_unnamed_bases)? {
            report.warn_of("adapter", &warning);
        }
    }
    Ok((source, tokenizer, templates))
}

/// Returns the model as the loop trains it. A loop that resumes from `folder` trains the token rows that it has so far.
fn for_training(
    base: &ModelSource,
    recipe: &Recipe,
    format: &ChatFormat,
    folder: &Path,
    report: &dyn Reporter,
) -> Result<ModelSource> {
    let tokens = match saved_steps(folder)?
        .into_iter()
        .find_map(|step| trained_tokens_in(&checkpoint_path(folder, step)).ok())
    {
        Some(tokens) => tokens.into_iter().collect(),
        None => format.untrained_tokens(base, None, report)?,
    };
    let source = base.for_training(recipe, &tokens)?;
    source.check_groups(recipe)?;
    Ok(format.applied_to(source))
}

impl<'run> Resident<'run> {
    /// Collective.
    fn serve(&mut self, request: Request) -> Result<Value> {
        match request {
            Request::Encode { prompts, completions } => {
                let encode = |(prompt, completion): (&Value, &String)| {
                    let Example { prompt, completions, .. } =
                        self.renderer.render(prompt, Some(completion))?;
                    Ok(json!(TokenIds {
                        prompt_ids: prompt,
                        completion_ids: completions.concat(),
                        tool_mask: Vec::new()
                    }))
                };
                prompts.iter().zip(&completions).map(encode).collect()
            }
            Request::Sample(request) => {
                // A resumed loop repeats the draws, since their seed follows from the steps and the calls since the last step.
                let drawn = (self.recipe.train.seed.wrapping_add(self.draws << 32), self.steps);
                let (seed, step) = request.seed.map_or(drawn, |seed| (seed, 0));
                let samples =
                    self.sampler().sample(&mut self.engine, &mut self.policy, request, seed, step)?;
                self.draws += 1;
                Ok(samples)
            }
            Request::Logprobs { sequences, reference } => {
                let batch = self.examples(sequences)?;
                let micro_batches =
                    self.engine.micro_batches(&self.policy.spec, &batch, self.micro_tokens())?;
                let model = if reference {
                    self.reference.load(&mut self.engine, &self.policy)?
                } else {
                    &mut self.policy
                };
                Ok(json!(self.engine.score_batch(model, &batch, &micro_batches)?))
            }
            Request::ForwardBackward { sequences, loss, group_size, reference } => {
                self.forward_backward(&self.examples(sequences)?, loss, group_size.get(), reference)
            }
            Request::Log { lines } => {
                self.metrics.write(&self.engine.world, &lines, self.report).map(|()| Value::Null)
            }
            Request::Step { lr } => self.step(lr),
            Request::Save => self.save().map(|()| Value::Null),
            Request::Export { folder } => {
                self.engine.export(&self.policy, &folder, self.recipe.output.dtype).map(|()| Value::Null)
            }
            Request::Close => Ok(Value::Null),
        }
    }

    fn sampler(&self) -> LoopSampler<'run> {
        let Self { recipe, tokenizer, templates, pins, python, report, .. } = *self;
        LoopSampler {
            recipe,
            tokenizer,
            templates,
            turn_format: self.turn_format.clone(),
            pins,
            python,
            report,
        }
    }

    /// Adds the gradient of the mean of `function` over `batch`, and returns that mean.
    fn forward_backward(
        &mut self,
        batch: &[Example],
        function: PythonName,
        group_size: usize,
        with_reference: bool,
    ) -> Result<Value> {
        let timeout = self.recipe.train.timeout.0;
        let loss =
            PythonLoss::new(self.python, function, DataKind::Completions, timeout, self.engine.group.size);
        let divisor = loss.divisor(batch);
        let micro_batches =
            self.engine.micro_batches_of_groups(&self.policy.spec, batch, group_size, self.micro_tokens())?;
        let mut of_reference = None;
        if with_reference {
            let reference = self.reference.load(&mut self.engine, &self.policy)?;
            of_reference = Some(self.engine.score_batch(reference, batch, &micro_batches)?);
        }
        let mut values = Vec::new();
        for micro_batch in &micro_batches {
            self.engine.forward_backward(&mut self.policy, &micro_batch.pack, |policy: &LogProbs| {
                let mut frozen = BTreeMap::new();
                if let Some(scores) = &of_reference {
                    let own = micro_batch.examples.iter().flat_map(|&index| &scores[index]).copied();
                    frozen.insert(
                        ModelRole::REFERENCE,
                        LogProbs::new(policy.constants(own)?, &micro_batch.pack),
                    );
                }
                let by_example = loss.compute(&LossInputs {
                    batch,
                    indices: &micro_batch.examples,
                    policy,
                    frozen: &frozen,
                    old_logprobs: None,
                    prescored: &BTreeMap::new(),
                })?;
                values.push((micro_batch, by_example.f_detach()?));
                Ok(by_example.f_sum(None)?.f_div_scalar(divisor)?)
            })?;
        }
        let values =
            self.engine.group.sum_tensor(&self.engine.in_batch_order(&vec![1; batch.len()], values)?)?;
        if let Err(error) = loss.agree_on_failure(&self.engine.world) {
            // The failure has made the loss NaN, so this only clears the gradients.
            self.engine.step(&mut self.policy, &AdamW::new(0.0))?;
            return Err(error);
        }
        Ok(json!(values.iter().sum::<f64>() / divisor))
    }

    fn save(&mut self) -> Result<()> {
        if self.steps > self.checkpoints.step() {
            self.checkpoints.save(&self.engine, &self.policy, self.steps)?;
        }
        // Before the first step there is no checkpoint, and the next loop starts afresh.
        let saved =
            Some(SavedDraws { format: 1, step: self.steps, draws: self.draws }).filter(|_| self.steps > 0);
        let path = self.recipe.output_dir(COMMAND).join(DRAWS);
        self.engine.world.on_first_rank(|| saved.map_or(Ok(()), |saved| write_json(&path, &saved)))
    }

    fn step(&mut self, lr: Option<f64>) -> Result<Value> {
        let settings = &self.recipe.optimizer;
        let Some(lr) = lr.or(settings.lr).filter(|&lr| lr >= 0.0) else {
            bad_input!("a step needs a learning rate of 0 or more: pass lr, or set optimizer.lr");
        };
        let norm = self.engine.step(&mut self.policy, &AdamW::of(settings, lr))?;
        self.steps += 1;
        self.draws = 0;
        Ok(json!({ "grad_norm": norm, "learning_rate": lr }))
    }

    fn examples(&self, sequences: Vec<TokenIds>) -> Result<Vec<Example>> {
        let mut batch = Vec::new();
        for (row, sequence) in (0..).zip(sequences) {
            let unscored = sequence.tool_ranges()?;
            let TokenIds { prompt_ids, completion_ids, .. } = sequence;
            require_known(&prompt_ids, &self.policy.spec)?;
            require_known(&completion_ids, &self.policy.spec)?;
            batch.push(Example {
                row,
                prompt: prompt_ids,
                completions: vec![completion_ids],
                unscored,
                ..Example::default()
            });
        }
        Ok(batch)
    }

    fn micro_tokens(&self) -> usize {
        scoring_micro_tokens(self.recipe, &self.engine)
    }
}

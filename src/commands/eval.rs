//! `zrl eval RECIPE`: held-out metrics, and a few completions before and after training.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Reads, with_model_folders};
use crate::data::{DataKind, Example};
use crate::distributed::World;
use crate::engine::{Engine, Model, Prompt};
use crate::error::{Error, Result};
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::objective::{self, FrozenRole, Requirements};
use crate::planner::{placement_for_scoring, scoring_micro_tokens};
use crate::recipe::{Method, ModelRole, Recipe};
use crate::reporter::{Metrics, Reporter, Silent};
use crate::rollout::Generator;
use crate::train::{FrozenModel, InputNeeds, Inputs, Learner, PackLimits, PolicyUse};

/// The greedy completions of one held-out prompt.
#[derive(Serialize)]
pub(crate) struct Comparison {
    pub row: u64,
    pub prompt: String,
    /// The reference's completion, if the reference is another model.
    pub before: Option<String>,
    pub after: String,
}

/// Collective. Returns the metrics, and compares the first `samples` held-out prompts. Without a method from the caller
/// or the recipe, the model and the rows decide.
pub(crate) fn evaluate(
    world: &World,
    mut recipe: Recipe,
    method: Option<Method>,
    samples: usize,
    report: &dyn Reporter,
) -> Result<(Metrics, Vec<Comparison>)> {
    let no_rows = || Error::Input("zrl eval needs data.eval: a file, or a fraction of data.train".into());
    recipe.data.eval.as_ref().ok_or_else(no_rows)?;
    // The server may be sampling for a run, whose weights an evaluation must not replace.
    recipe.generation.server = None;
    recipe = world.agree(with_model_folders(recipe, Reads::Weights, report))?;
    let method =
        method.or_else(|| names_reward_model(&recipe).then_some(Method::Reward)).or(recipe.implied_method());
    let mut requirements = Requirements::new(DataKind::Either, &[]);
    if let Some(method) = method {
        let objective;
        (recipe, objective) = objective::resolve(method, recipe)?;
        requirements = objective.requirements(&recipe);
    }
    let recipe = &recipe;

    let inputs = &open_inputs(world, recipe, &requirements, report)?;
    let held_out = inputs.datasets.held_out.as_ref().ok_or_else(no_rows)?;
    let has_pairs = held_out.get(0).completions.len() == 2;
    let objective =
        objective::build(method.unwrap_or(if has_pairs { Method::Dpo } else { Method::Sft }), recipe)?;
    let requirements = &objective.requirements(recipe);

    let source = &inputs.policy()?.source;
    let engine = &mut Engine::for_recipe(world, recipe)?;
    let micro_tokens = scoring_micro_tokens(recipe, engine);
    let policy = engine.add_frozen(source, &placement_for_scoring(&recipe.model, source, engine)?)?;
    let mut frozen = BTreeMap::new();
    for (&role, input) in &inputs.frozen {
        let placement =
            placement_for_scoring(&(input.declared.settings)(recipe), &input.model.source, engine)?;
        frozen.insert(role, FrozenModel::new(input, placement, recipe, engine, report));
    }
    let limits = PackLimits { training: micro_tokens, scoring: micro_tokens };
    let mut learner =
        Learner::new(engine, (policy, frozen), (&*objective, requirements), inputs, recipe, limits, report)?;

    // Rollouts are judged by their rewards alone, so they need no reference here.
    let scores_reference = requirements.has(ModelRole::REFERENCE) && requirements.rollouts().is_none();
    let unscored_reference =
        if scores_reference { None } else { learner.frozen.remove(&ModelRole::REFERENCE) };
    if learner.frozen.get(&ModelRole::REFERENCE).is_some_and(|reference| reference.is_policy_at_start) {
        report.warn("the model is its own reference, so every reward is 0. To judge a trained one, use `zrl eval RUN`");
    }
    for frozen in learner.frozen.values_mut() {
        frozen.prepare_for(learner.engine, held_out.iter())?;
    }
    if source.spec.classifier.is_some_and(|head| head.is_new) && source.adapter.is_none() {
        report.warn("the model's head is untrained. To judge a trained one, use `zrl eval RUN`");
    }
    let evaluation = learner.evaluate(&inputs.datasets, || false, report)?;
    let metrics = evaluation.map(|evaluation| evaluation.metrics).unwrap_or_default();
    learner.flush_caches()?;

    let reference = unscored_reference.or(learner.frozen.remove(&ModelRole::REFERENCE));
    let Learner { mut policy, engine, .. } = learner;
    let shown: Vec<_> =
        held_out.iter().take(if requirements.policy_is_classifier { 0 } else { samples }).collect();
    let tokenizer = &inputs.datasets.tokenizer;
    let mut generator = Generator::new(
        &recipe.generation,
        source,
        tokenizer,
        inputs.datasets.turn_format(),
        micro_tokens,
        engine,
        report,
    )?;
    generator.sampling.sampler.temperature = 0.0;
    let after = complete(&generator, engine, &mut policy, &shown, report)?;
    drop(policy);
    let mut before = Vec::new();
    if let Some(mut reference) =
        reference.filter(|reference| !reference.is_policy_at_start && !after.is_empty())
    {
        let model = reference.load(engine)?;
        before = complete(&generator, engine, model, &shown, report)?;
    }

    let mut before = before.into_iter();
    let compare = |(example, after): (&Example, String)| Comparison {
        row: example.row,
        prompt: tokenizer.decode_with_images(&example.prompt),
        before: before.next(),
        after,
    };
    Ok((metrics, shown.iter().zip(after).map(compare).collect()))
}

/// Opens what the objective needs, and the reference in any case, since its completions are shown.
fn open_inputs(
    world: &World,
    recipe: &Recipe,
    requirements: &Requirements,
    report: &dyn Reporter,
) -> Result<Inputs> {
    let mut frozen = requirements.frozen_models.clone();
    if !requirements.policy_is_classifier && !requirements.has(ModelRole::REFERENCE) {
        frozen.push(FrozenRole::reference(recipe));
    }
    let needs = InputNeeds {
        data: requirements.data,
        policy: Some(PolicyUse { is_classifier: requirements.policy_is_classifier, is_trained: false }),
        frozen: &frozen,
        rollouts: requirements.rollouts(),
        shared_base: None,
        trained_tokens: None,
    };
    Inputs::open(world, "eval", recipe, needs, Pins::default(), report)
}

/// Collective. Returns the text of each example's completion, or none at all if a rank has no room for the model.
pub(super) fn complete(
    generator: &Generator,
    engine: &mut Engine,
    model: &mut Model,
    examples: &[Example],
    report: &dyn Reporter,
) -> Result<Vec<String>> {
    if examples.is_empty() {
        return Ok(Vec::new());
    }
    let prompts: Vec<_> =
        examples.iter().map(|example| Prompt { tokens: &example.prompt, seed: 0 }).collect();
    if engine.group.any([!engine.has_room_to_generate(model, generator.sampling.size(&prompts))])? == [true] {
        report.note("no completions are shown, since a rank has no room for the whole model");
        return Ok(Vec::new());
    }
    Ok(generator
        .generate(engine, model, &prompts)?
        .into_iter()
        .map(|sample| sample.completion.text)
        .collect())
}

/// A model that cannot be opened counts as a language model here, and is reported with the other inputs.
fn names_reward_model(recipe: &Recipe) -> bool {
    ModelSource::of(&recipe.model, 0, &Pins::default(), &Silent)
        .is_ok_and(|source| source.spec.classifier.is_some())
}

//! `zrl eval`: held-out metrics, and a few answers before and after training.

use serde::Serialize;

use crate::data::{DataKind, Example};
use crate::distributed::World;
use crate::engine::{Engine, Model, Placement, Prompt};
use crate::error::{Error, Result};
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::objective::objective;
use crate::recipe::{Method, Recipe};
use crate::reporter::{Reporter, Silent};
use crate::train::Metrics;
use crate::train::answers::Generator;
use crate::train::inputs::{Inputs, Needs, engine_for};
use crate::train::measure::Learner;
use crate::train::plan::pack_for_scoring;
use crate::train::reference::Reference;
use crate::train::sampler::Sampler;

#[derive(Serialize)]
pub(crate) struct Comparison {
    pub row: u64,
    pub prompt: String,
    /// The reference's answer, if that is another model.
    pub before: Option<String>,
    pub after: String,
}

/// Without a method from the caller or the recipe, the model and the rows decide.
pub(crate) fn evaluate(
    world: &World,
    recipe: Recipe,
    method: Option<Method>,
    completions: usize,
    report: &dyn Reporter,
) -> Result<(Metrics, Vec<Comparison>)> {
    let no_rows = || Error::Input("zrl eval needs data.eval: a file, or a fraction of data.train".into());
    recipe.data.eval.as_ref().ok_or_else(no_rows)?;
    let method =
        method.or_else(|| names_reward_model(&recipe).then_some(Method::Reward)).or(recipe.implied_method());
    let recipe = &method.map_or(Ok(recipe.clone()), |method| recipe.resolved_for(method))?;
    let (purpose, classifies) =
        (method.map_or(DataKind::Either, DataKind::of), method == Some(Method::Reward));
    let needs =
        Needs { purpose, policy: true, classifies, trains: false, reference: !classifies, base: None };
    let inputs = &Inputs::open(world, "eval", recipe, needs, Pins::default(), report)?;
    let (held_out, source) =
        (inputs.datasets.held_out.as_ref().ok_or_else(no_rows)?, &inputs.policy()?.source);
    let method =
        method.unwrap_or(if held_out.get(0).completions.len() == 2 { Method::Dpo } else { Method::Sft });

    let engine = &mut engine_for(world, recipe, recipe.train.precision)?;
    let (policy, micro_tokens) =
        (engine.add_frozen(source, &Placement::of(&recipe.model))?, pack_for_scoring(recipe, engine));
    let mut unused = Reference::beside(world, engine, &policy, inputs, recipe, report)?;
    let mut reference = unused.take_if(|_| method != Method::Grpo && recipe.needs_reference(method));
    if let Some(reference) = &mut reference {
        reference.is_policy_at_start.then(|| report.warn(&own_reference(recipe)));
        reference.prepare_for(engine, held_out.iter())?;
    }
    if source.spec.classifier.is_some_and(|head| head.is_new) && source.adapter.is_none() {
        report.warn("the model's head is untrained. To judge a trained one, add --set model.path=RUN/model");
    }
    let sampler = (method == Method::Grpo)
        .then(|| Sampler::new(world, engine, inputs, recipe, micro_tokens, report))
        .transpose()?;
    let objective = objective(method, recipe, source.spec.has_encoder());
    let mut learner = Learner { policy, reference, sampler, engine, objective, recipe, micro_tokens };
    let metrics = learner
        .evaluate(held_out, || false, report)?
        .map(|evaluation| evaluation.metrics)
        .unwrap_or_default();
    let Learner { mut policy, mut reference, engine, .. } = learner;
    reference.iter_mut().try_for_each(|reference| reference.flush(engine))?;

    let shown: Vec<_> = held_out.iter().take(if classifies { 0 } else { completions }).collect();
    let before = reference.or(unused).filter(|reference| !reference.is_policy_at_start);
    let mut generator =
        Generator::new(world, recipe, source, &inputs.datasets.tokenizer, micro_tokens, report)?;
    generator.sampling.temperature = 0.0;
    let Some(after) = answer(&generator, engine, &mut policy, &shown, report)? else {
        return Ok((metrics, Vec::new()));
    };
    drop(policy);
    let before = before.map(|mut reference| {
        let model = reference.loaded(engine)?;
        answer(&generator, engine, model, &shown, report)
    });
    let mut before = before.transpose()?.into_iter().flatten().flatten();
    let compare = |(example, after): (&Example, String)| Comparison {
        row: example.row,
        prompt: inputs.datasets.tokenizer.decode(&example.prompt),
        before: before.next(),
        after,
    };
    Ok((metrics, shown.iter().zip(after).map(compare).collect()))
}

/// `None` if there is nothing to answer, or no room to gather the model.
fn answer(
    generator: &Generator,
    engine: &mut Engine,
    model: &mut Model,
    examples: &[Example],
    report: &dyn Reporter,
) -> Result<Option<Vec<String>>> {
    if examples.is_empty() {
        return Ok(None);
    }
    if engine.group.any([model.bytes_to_gather(engine) > engine.room() / 4 * 3])? == [true] {
        report.note("no answers are shown, since a rank has no room for the whole model");
        return Ok(None);
    }
    let prompts: Vec<_> =
        examples.iter().map(|example| Prompt { tokens: &example.prompt, seed: 0 }).collect();
    Ok(Some(generator.answer(engine, model, &prompts)?.into_iter().map(|answer| answer.completion).collect()))
}

/// A model that cannot be opened is reported with the other inputs.
fn names_reward_model(recipe: &Recipe) -> bool {
    ModelSource::of(&recipe.model, 0, &Pins::default(), &Silent)
        .is_ok_and(|source| source.spec.classifier.is_some())
}

fn own_reference(recipe: &Recipe) -> String {
    let advice = match recipe.trains_adapter() {
        true => "--set model.adapter=RUN/model --set reference.adapter=".into(),
        false => format!("--set model.path=RUN/model --set reference.path={}", recipe.model.path),
    };
    format!("the model is its own reference, so every reward is 0. To judge a trained one, add {advice}")
}

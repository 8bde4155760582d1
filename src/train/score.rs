//! The commands that only read models: `zrl logprobs` and `zrl eval`.

use std::path::Path;

use super::Metrics;
use super::inputs::{Inputs, Needs, engine_for};
use super::measure::{Learner, SCORED_BY_A_RANK_AT_ONCE, hands};
use super::plan::usual_pack;
use super::reference::Reference;
use crate::data::{Purpose, ScoreTable};
use crate::engine::{Engine, Model, Placement};
use crate::error::{Error, Result, bad_input};
use crate::hub::Pins;
use crate::objective::objective;
use crate::recipe::{Method, Recipe};
use crate::report::Reporter;
use crate::torch::World;

/// Scores every row of `data.train` under the reference.
pub(crate) fn write_logprobs(
    world: &World,
    recipe: &Recipe,
    output: &Path,
    report: &dyn Reporter,
) -> Result<()> {
    let mut table = None;
    world.on_first_rank(|| ScoreTable::new(output).map(|new| table = Some(new)))?;
    let needs = Needs::to_score(None);
    let inputs = Inputs::open(world, "logprobs", recipe, needs, Pins::default(), report)?;
    world.on_first_rank(|| {
        let is_output = |input: &Path| {
            input.canonicalize().is_ok_and(|input| output.canonicalize().is_ok_and(|output| input == output))
        };
        if inputs.paths(recipe).iter().any(|input| is_output(input)) {
            bad_input!("--output {} is one of the files to be read", output.display());
        }
        Ok(())
    })?;
    let mut engine = engine_for(world, recipe, recipe.train.precision)?;
    score_rows(world, &mut engine, None, &inputs, recipe, table.as_mut(), report)?;
    world.on_first_rank(|| table.map_or(Ok(()), ScoreTable::write))?;
    report.note(&format!("wrote {} rows to {}", inputs.corpus.train.len(), output.display()));
    Ok(())
}

/// `base` is the reference's, if that is loaded already.
pub(super) fn score_rows(
    world: &World,
    engine: &mut Engine,
    base: Option<&Model>,
    inputs: &Inputs,
    recipe: &Recipe,
    mut table: Option<&mut ScoreTable>,
    report: &dyn Reporter,
) -> Result<()> {
    let (rows, mut done) = (&inputs.corpus.train, 0);
    let mut reference =
        Reference::new(inputs.reference()?, None, recipe, engine, world.seat.local_rank == 0, report);
    base.into_iter().try_for_each(|base| reference.share_base_of(engine, base))?;
    reference.prepare_for(engine, rows.iter())?;
    for batch in rows.batches(SCORED_BY_A_RANK_AT_ONCE * world.size()) {
        let hands = hands(engine, pack_for_scoring(recipe, engine), &batch)?;
        let scores = reference.score(engine, &batch, &hands)?;
        if let Some(table) = &mut table {
            batch
                .iter()
                .zip(&scores.by_example)
                .for_each(|(example, logprobs)| table.push(example, logprobs));
        }
        done += batch.len() as u64;
        report.progress("scoring", done, rows.len() as u64, "rows");
    }
    reference.flush(engine)
}

/// DPO's metrics on held-out pairs, or SFT's on single answers.
pub(crate) fn evaluate(world: &World, recipe: &Recipe, report: &dyn Reporter) -> Result<Metrics> {
    let no_rows = || Error::Input("zrl eval needs data.eval: a file, or a fraction of data.train".into());
    recipe.data.eval.as_ref().ok_or_else(no_rows)?;
    let needs = Needs { purpose: Purpose::Either, policy: true, trains: false, reference: true, base: None };
    let inputs = Inputs::open(world, "eval", recipe, needs, Pins::default(), report)?;
    let (held_out, policy) = (inputs.corpus.held_out.as_ref().ok_or_else(no_rows)?, inputs.policy()?);
    let objective =
        objective(if held_out.get(0).answers.len() == 2 { Method::Dpo } else { Method::Sft }, recipe);
    let engine = &mut engine_for(world, recipe, recipe.train.precision)?;
    let policy = engine.add_frozen(&policy.source, &Placement::of(&recipe.model))?;
    let mut reference = None;
    if objective.needs_reference() {
        reference = Reference::beside(world, engine, &policy, &inputs, recipe, report)?;
    }
    if let Some(reference) = &mut reference {
        if reference.is_policy_at_start {
            let advice = match recipe.trains_adapter() {
                true => "--set model.adapter=RUN/model --set reference.adapter=".into(),
                false => format!("--set model.path=RUN/model --set reference.path={}", recipe.model.path),
            };
            report.warn(&format!(
                "the model is its own reference, so every reward is 0. To judge a trained one, add {advice}"
            ));
        }
        reference.prepare_for(engine, held_out.iter())?;
    }
    let mut learner = Learner {
        micro_tokens: pack_for_scoring(recipe, engine),
        policy,
        reference,
        engine,
        objective,
        recipe,
    };
    let metrics = learner.evaluate(held_out, || false, report)?;
    learner.reference.iter_mut().try_for_each(|reference| reference.flush(learner.engine))?;
    Ok(metrics.unwrap_or_default())
}

/// A pass that keeps no activations is small enough without a plan.
fn pack_for_scoring(recipe: &Recipe, engine: &Engine) -> usize {
    recipe.train.micro_tokens.0.unwrap_or(usual_pack(engine.compute.device))
}

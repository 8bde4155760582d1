//! The objective of each command, and the defaults that a recipe takes from it.

use serde_json::{Value, json};

use super::Objective;
use super::distill::Distill;
use super::grpo::Grpo;
use super::kto::Kto;
use super::preference::{self, Preference};
use super::reward::BradleyTerry;
use super::sft::Sft;
use crate::error::{Result, bad_input};
use crate::recipe::{Method, ModelRole, Quantize, Recipe};

/// Makes the objective of `method`. It does not check whether the recipe suits it.
pub(crate) fn build(method: Method, recipe: &Recipe) -> Result<Box<dyn Objective>> {
    Ok(match method {
        Method::Dpo => Box::new(Preference::new(&recipe.dpo)?),
        Method::Sft => Box::new(Sft),
        Method::Kto => Box::new(Kto::new(recipe)),
        Method::Reward => Box::new(BradleyTerry::new(recipe)),
        Method::Grpo => Box::new(Grpo::new(recipe)),
        Method::Distill => Box::new(Distill::new(recipe)),
    })
}

/// Checks the recipe for `method`, and returns it with that objective's defaults filled in.
pub(crate) fn resolve(method: Method, recipe: Recipe) -> Result<(Recipe, Box<dyn Objective>)> {
    check_recipe(&recipe)?;
    if recipe.train.loss.is_some() {
        check_python_loss(method, &recipe)?;
    }
    let objective = build(method, &recipe)?;
    Ok((apply_defaults(&*objective, recipe)?, objective))
}

/// Checks the keys whose allowed values only this module knows, whichever command the recipe is for.
pub(crate) fn check_recipe(recipe: &Recipe) -> Result<()> {
    Preference::new(&recipe.dpo).map(drop)
}

/// Returns the JSON Schema of recipes, with the names of the registered losses.
pub(crate) fn recipe_schema() -> Value {
    let mut schema = Recipe::schema();
    schema["definitions"]["DpoLoss"]["enum"] = json!(preference::loss_names());
    schema
}

/// Checks that the recipe suits `objective`, and fills in the defaults that depend on it.
pub(crate) fn apply_defaults(objective: &dyn Objective, mut recipe: Recipe) -> Result<Recipe> {
    objective.check(&recipe)?;
    let requirements = objective.requirements(&recipe);
    let syncs_reference = recipe.reference.sync_every.is_some();
    if syncs_reference {
        check_reference_sync(&recipe, requirements.has(ModelRole::REFERENCE))?;
    }

    let lr = requirements.default_lr;
    let default_lr = if recipe.trains_adapter() { lr.adapter } else { lr.full };
    recipe.optimizer.lr.get_or_insert(default_lr);
    recipe.optimizer.groups.splice(0..0, requirements.param_groups);
    // Log-probs are worth keeping only if the same weights will score the same tokens again.
    recipe.reference.cache &= requirements.repeats_examples && !syncs_reference;
    recipe.output.dir = Some(recipe.output_dir(objective.name()));
    recipe.output.cache_dir = Some(recipe.cache_dir());
    Ok(recipe)
}

fn check_python_loss(method: Method, recipe: &Recipe) -> Result<()> {
    if matches!(method, Method::Reward | Method::Distill) {
        bad_input!("train.loss works with sft, dpo, kto and grpo, and not with {}", method.name());
    }
    if method == Method::Dpo && recipe.dpo.weighted_losses().any(|(name, _)| name == "orpo") {
        bad_input!(
            "train.loss cannot be combined with orpo. To train without a reference, set dpo.loss = \"simpo\""
        );
    }
    Ok(())
}

fn check_reference_sync(recipe: &Recipe, has_reference: bool) -> Result<()> {
    let policy = &recipe.model;
    let reference = recipe.reference_model();
    if !has_reference {
        bad_input!("reference.sync_every is set, but this objective has no reference");
    }
    if recipe.trains_adapter() || reference.adapter.is_some() || reference.quantize != Quantize::None {
        bad_input!(
            "reference.sync_every mixes whole weights, so neither model may have an adapter or be quantised"
        );
    }
    if policy.sharding != reference.sharding
        || policy.shard_ranks != reference.shard_ranks
        || policy.expert_ranks != reference.expert_ranks
        || policy.persist_below != reference.persist_below
    {
        bad_input!(
            "reference.sync_every mixes shard with shard, so both models need the same sharding, shard_ranks, expert_ranks and persist_below"
        );
    }
    Ok(())
}

//! `zrl data`: the rows that a recipe would train on.

use std::rc::Rc;

use super::{Reads, with_model_folders};
use crate::data::{DataKind, Tokenizer};
use crate::error::Result;
use crate::hub::{Pins, Repo};
use crate::model::{ModelSource, Vision};
use crate::objective::{self, Requirements};
use crate::recipe::{Method, ModelSettings, Recipe};
use crate::reporter::Reporter;
use crate::train::Datasets;

/// Makes every check of the rows that training makes. Without a method from the caller or the recipe, the rows are read
/// as pairs if they are pairs.
pub(crate) fn open_datasets(
    recipe: Recipe,
    method: Option<Method>,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<Datasets> {
    let recipe = &with_model_folders(recipe, Reads::Configs, report)?;
    let requirements = match method.or(recipe.implied_method()) {
        Some(method) => objective::build(method, recipe)?.requirements(recipe),
        None => Requirements::new(DataKind::Either, &[]),
    };
    // Rows can be looked at even for a model that zrl cannot train.
    let is_trainable = ModelSource::base(&recipe.model, 0, pins, report).is_ok();
    let model = is_trainable.then(|| ModelSource::of(&recipe.model, 0, pins, report)).transpose()?;
    let mut tokenizer = match &model {
        Some(model) => model.load_tokenizer(report)?,
        None => Tokenizer::load(&tokenizer_repo(&recipe.model, pins, report)?, "", report)?,
    };
    tokenizer.add_tokens(&recipe.model.add_tokens)?;

    let vision = model.as_ref().map(|model| Vision::new(model, recipe, true)).unwrap_or_default();
    let datasets = Datasets::open(
        (Rc::new(tokenizer), Rc::new(vision)),
        recipe,
        requirements.data,
        requirements.episodes(),
        pins,
        report,
    )?;
    if let Some(model) = &model {
        datasets.require_known_tokens(model)?;
    }
    if let Some(settings) = requirements.rollouts() {
        datasets.require_gradable(settings, recipe)?;
    }
    Ok(datasets)
}

fn tokenizer_repo(model: &ModelSettings, pins: &Pins, report: &dyn Reporter) -> Result<Repo> {
    match &model.tokenizer {
        Some(name) => Repo::model(name, None, "tokenizer.json", pins, report),
        None => Repo::model(&model.path, model.revision.as_deref(), "config.json", pins, report),
    }
}

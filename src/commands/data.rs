//! `zrl data`: the rows that a recipe would train on.

use std::rc::Rc;

use crate::data::{DataKind, Tokenizer};
use crate::error::Result;
use crate::hub::{Pins, Repo};
use crate::model::{ModelSource, TokenizerChoice};
use crate::objective;
use crate::recipe::{Method, ModelSettings, Recipe};
use crate::reporter::Reporter;
use crate::train::Datasets;

/// Without a method from the caller or the recipe, the rows are read as pairs if they are pairs.
pub(crate) fn open_datasets(
    recipe: &Recipe,
    method: Option<Method>,
    report: &dyn Reporter,
) -> Result<Datasets> {
    let kind = match method.or(recipe.implied_method()) {
        Some(method) => objective::build(method, recipe)?.requirements(recipe).data,
        None => DataKind::Either,
    };
    let pins = &Pins::default();
    let tokenizer = match ModelSource::base(&recipe.model, 0, pins, report) {
        Ok(source) => source.load_tokenizer(TokenizerChoice::Configured, report)?,
        // Rows can be looked at even for a model that zrl cannot train.
        Err(_) => Tokenizer::load(&tokenizer_repo(&recipe.model, pins, report)?, "", report)?,
    };
    Datasets::open(Rc::new(tokenizer), recipe, kind, pins, report)
}

fn tokenizer_repo(model: &ModelSettings, pins: &Pins, report: &dyn Reporter) -> Result<Repo> {
    match &model.tokenizer {
        Some(name) => Repo::model(name, None, "tokenizer.json", pins, report),
        None => Repo::model(&model.path, model.revision.as_deref(), "config.json", pins, report),
    }
}

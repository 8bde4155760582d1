//! `zrl generate`: completions for prompts from the command line.

use std::path::Path;
use std::time::Instant;

use serde_json::Value;

use super::{Reads, with_model_folders};
use crate::checkpoint::names::MODEL;
use crate::data::{Renderer, Templates};
use crate::distributed::World;
use crate::engine::{Engine, Prompt};
use crate::error::{Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::model::{ADAPTER_CONFIG, ModelSource, Vision, base_of_adapter};
use crate::planner::{placement_for_scoring, scoring_micro_tokens};
use crate::recipe::{ModelSettings, Quantize, Recipe};
use crate::reporter::Reporter;
use crate::rollout::{Completion, Generator, sample_seed};

/// Returns `samples` completions for each prompt, each with its prompt's tokens. Every prompt gets all the `images`.
pub(crate) fn generate(
    world: &World,
    recipe: Recipe,
    base: Option<&str>,
    (prompts, images): (&[Value], &[String]),
    samples: usize,
    report: &dyn Reporter,
) -> Result<Vec<(Vec<u32>, Completion)>> {
    let pins = Pins::default();
    let seed = recipe.train.seed;
    let recipe = with_named_model(recipe, base, &pins, report)?;
    let source = ModelSource::of(&recipe.model, seed, &pins, report)?;
    source.require_language_model()?;

    let tokenizer = source.load_tokenizer(report)?;
    let templates = Templates::chosen(&tokenizer, &recipe.data, &pins, report)?;
    let renderer = Renderer::new(&tokenizer, &templates, &pins)?;
    let vision = Vision::new(&source, &recipe, true);
    let render = |prompt| renderer.render_with_images(prompt, None, images.into(), vision.processor());
    let rendered = prompts.iter().map(render).collect::<Result<Vec<_>>>()?;
    vision.show_to(&source)?;
    let mut requests = Vec::new();
    for (row, example) in (0..).zip(&rendered) {
        let request = |sample| Prompt { tokens: &example.prompt, seed: sample_seed(seed, 0, row, sample) };
        requests.extend((0..samples).map(request));
    }

    let engine = &mut Engine::for_recipe(world, &recipe)?;
    let micro_tokens = scoring_micro_tokens(&recipe, engine);
    let generator = Generator::new(
        &recipe.generation,
        &source,
        &tokenizer,
        templates.turn_format(&tokenizer, &Pins::default()),
        micro_tokens,
        engine,
        report,
    )?;
    // Hashing the base reads all of its weights, and serves only to check an adapter against it.
    if source.adapter.is_none() {
        source.download_weights(report)?;
    } else if let Some(warning) = source.adapter_warning(
        &source.base_fingerprint(&recipe.cache_dir(), report)?,
        &recipe.adapters_on_unnamed_bases,
    )? {
        report.warn(&warning);
    }
    let mut model = engine.add_frozen(&source, &placement_for_scoring(&recipe.model, &source, engine)?)?;

    let began = Instant::now();
    let sampled = generator.generate(engine, &mut model, &requests)?;
    let completions: Vec<_> = sampled.into_iter().map(|sample| sample.completion).collect();
    let tokens: usize = completions.iter().map(|completion| completion.tokens.len()).sum();
    report.note(&format!("{tokens} tokens in {:.3} s", began.elapsed().as_secs_f64()));
    Ok(requests
        .iter()
        .map(|request| source.spec.with_placeholders(request.tokens))
        .zip(completions)
        .collect())
}

/// Fills in `[model]` for a `model.path` that may also name an adapter, a run's folder or a checkpoint.
pub(crate) fn with_named_model(
    mut recipe: Recipe,
    base: Option<&str>,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<Recipe> {
    // A run's export is taken as it is, so that `--base` can stand for a base that has moved.
    if !Path::new(&recipe.model.path).join(MODEL).is_dir() {
        recipe = with_model_folders(recipe, Reads::Weights, report)?;
    }
    let model = find_model(&recipe.model, base, pins, report)?;
    if base.is_none() && model.adapter != recipe.model.adapter {
        recipe.adapters_on_unnamed_bases.extend(model.adapter.clone());
    }
    recipe.model = model;
    Ok(recipe)
}

/// Returns the settings of the model, the adapter or the run's export that `given.path` names.
fn find_model(
    given: &ModelSettings,
    base: Option<&str>,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<ModelSettings> {
    let export = Path::new(&given.path).join(MODEL);
    let name = if export.is_dir() { export.to_string_lossy().into() } else { given.path.clone() };
    let is_adapter = |repo: &Repo| repo.find(ADAPTER_CONFIG, report).is_ok_and(|config| config.is_some());
    match Repo::model(&name, None, ADAPTER_CONFIG, pins, report).ok().filter(is_adapter) {
        Some(adapter) => {
            let ModelSettings { path, revision, quantize, .. } = base_of_adapter(&adapter, base)?;
            let quantize = if given.quantize == Quantize::None { quantize } else { given.quantize };
            Ok(ModelSettings { path, revision, quantize, adapter: Some(name), ..given.clone() })
        }
        None if base.is_some() => bad_input!("--base is for an adapter, and {name} is none"),
        None => Ok(ModelSettings { path: name, ..given.clone() }),
    }
}

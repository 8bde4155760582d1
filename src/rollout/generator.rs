//! Lets a model answer prompts, on all ranks together, and `zrl generate`.

use std::path::Path;
use std::time::Instant;

use serde::Serialize;
use serde_json::Value;

use crate::data::{Renderer, Tokenizer};
use crate::distributed::World;
use crate::engine::{Engine, Model, Placement, Prompt, Sampling};
use crate::error::{Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::model::{ADAPTER_CONFIG, ModelSource, base_of_adapter};
use crate::ops::random;
use crate::recipe::{GenerationSettings, ModelSettings, Recipe};
use crate::reporter::Reporter;
use crate::torch::catch_out_of_memory;
use crate::train::inputs::{engine_for, trained_tokenizer};
use crate::train::output::MODEL;
use crate::train::plan::pack_for_scoring;

#[derive(Clone, Serialize)]
pub(crate) struct Completion {
    pub completion: String,
    pub completion_ids: Vec<u32>,
    /// It ended by itself, and not at `generation.max_tokens`.
    pub finished: bool,
}

/// How one model's answers are made.
pub(crate) struct Generator<'run> {
    world: &'run World,
    tokenizer: &'run Tokenizer,
    pub sampling: Sampling,
}

impl<'run> Generator<'run> {
    pub fn new(
        world: &'run World,
        recipe: &Recipe,
        source: &ModelSource,
        tokenizer: &'run Tokenizer,
        micro_tokens: usize,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let GenerationSettings { max_tokens, temperature, top_p, batch_size, .. } = recipe.generation;
        // Training ends every answer with the tokenizer's EOS, which the model's config may not list.
        let mut stop: Vec<_> = source.end_tokens(report)?.into_iter().chain(tokenizer.eos()).collect();
        for text in &recipe.generation.stop {
            let Some(token) = tokenizer.single_token(text) else {
                bad_input!("generation.stop has {text:?}, which is not one token of this model");
            };
            stop.push(token);
        }
        Ok(Self {
            world,
            tokenizer,
            sampling: Sampling { max_tokens, temperature, top_p, stop, batch_size, micro_tokens },
        })
    }

    /// Collective. Each rank answers a run of the prompts, and all get every answer.
    pub fn answer(
        &self,
        engine: &mut Engine,
        model: &mut Model,
        prompts: &[Prompt],
    ) -> Result<Vec<Completion>> {
        let bound = |rank: usize| (prompts.len() * rank).div_ceil(self.world.size());
        let own = &prompts[bound(self.world.rank())..bound(self.world.rank() + 1)];
        let began = Instant::now();
        let mut generator = engine.gather(model)?;
        let written = catch_out_of_memory(move || generator.generate(own, &self.sampling));
        model.was_busy_since(began);
        // Ranks may end far apart, so they meet outside any collective, whose timeout would be too short.
        let written = self.world.all_gather_object(written)?;
        let answer = |completion_ids: Vec<u32>| Completion {
            completion: self.tokenizer.decode_completion(&completion_ids),
            finished: self.sampling.has_stopped(&completion_ids),
            completion_ids,
        };
        Ok(written.into_iter().flatten().map(answer).collect())
    }
}

/// The same for the same numbers, on any rank.
pub(crate) fn seed_of(seed: u64, step: u64, row: u64, sample: usize) -> u64 {
    [step, row, sample as u64].into_iter().fold(seed, random::bits)
}

/// `samples` answers to each prompt, with its tokens. `recipe.model.path` may also name an adapter or a run.
pub(crate) fn generate(
    world: &World,
    mut recipe: Recipe,
    base: Option<&str>,
    prompts: &[Value],
    samples: usize,
    report: &dyn Reporter,
) -> Result<Vec<(Vec<u32>, Completion)>> {
    let pins = Pins::default();
    find_model(&mut recipe, base, &pins, report)?;
    let source = ModelSource::of(&recipe.model, recipe.train.seed, &pins, report)?;
    source.require_language_model()?;
    let tokenizer = trained_tokenizer(&source, report)?;
    let renderer = Renderer::new(&tokenizer, &recipe.data.template, &pins)?;
    let rendered = prompts.iter().map(|prompt| renderer.render(prompt, None)).collect::<Result<Vec<_>>>()?;
    let requests = (0..).zip(&rendered).flat_map(|(row, example)| {
        (0..samples).map(move |sample| Prompt {
            tokens: &example.prompt,
            seed: seed_of(recipe.train.seed, 0, row, sample),
        })
    });
    let requests: Vec<_> = requests.collect();

    let engine = &mut engine_for(world, &recipe, recipe.train.precision)?;
    let generator =
        Generator::new(world, &recipe, &source, &tokenizer, pack_for_scoring(&recipe, engine), report)?;
    let warning = source.adapter_warning(&source.base_fingerprint(&recipe.cache_dir(), report)?)?;
    warning.iter().for_each(|warning| report.warn(warning));
    let (mut model, began) = (engine.add_frozen(&source, &Placement::of(&recipe.model))?, Instant::now());
    let completions = generator.answer(engine, &mut model, &requests)?;
    let tokens: usize = completions.iter().map(|answer| answer.completion_ids.len()).sum();
    report.note(&format!("{tokens} tokens in {:.3} s", began.elapsed().as_secs_f64()));
    Ok(requests.iter().map(|request| request.tokens.into()).zip(completions).collect())
}

fn find_model(recipe: &mut Recipe, base: Option<&str>, pins: &Pins, report: &dyn Reporter) -> Result<()> {
    let of_run = Path::new(&recipe.model.path).join(MODEL);
    let name = if of_run.is_dir() { of_run.to_string_lossy().into() } else { recipe.model.path.clone() };
    let is_adapter = |repo: &Repo| repo.find(ADAPTER_CONFIG, report).is_ok_and(|config| config.is_some());
    let Some(adapter) = Repo::model(&name, None, ADAPTER_CONFIG, pins, report).ok().filter(is_adapter) else {
        if base.is_some() {
            bad_input!("--base is for an adapter, and {name} is none");
        }
        recipe.model.path = name;
        return Ok(());
    };
    recipe.model = ModelSettings { adapter: Some(name), ..base_of_adapter(&adapter, base)? };
    Ok(())
}

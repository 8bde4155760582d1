//! Sets up a sampler of graded completions, for an objective that learns from them or for a comparison of models.

use std::rc::Rc;

use super::Inputs;
use crate::data::{Templates, Tokenizer, TurnFormat};
use crate::engine::Engine;
use crate::error::Result;
use crate::hub::Pins;
use crate::model::{ModelSource, Vision};
use crate::objective::RolloutSettings;
use crate::python::Worker;
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::rollout::{
    EpisodeRunner, Generator, RewardModel, Rewards, RolloutRunner, RolloutSampler, RolloutSource,
    SamplingServer, TrainerRanks,
};

/// All that a sampler reads beside the recipe.
pub(crate) struct SamplerInputs<'run> {
    pub policy: &'run ModelSource,
    pub tokenizer: &'run Tokenizer,
    pub templates: &'run Templates,
    pub turn_format: TurnFormat,
    /// The tokenizer and the images of a reward model.
    pub reward_reader: Option<(&'run Tokenizer, &'run Vision)>,
    pub pins: &'run Pins,
    pub python: &'run Worker,
}

impl<'run> SamplerInputs<'run> {
    pub(super) fn of_run(inputs: &'run Inputs) -> Result<Self> {
        Ok(Self {
            policy: &inputs.policy()?.source,
            tokenizer: &inputs.datasets.tokenizer,
            templates: &inputs.datasets.templates,
            turn_format: inputs.datasets.turn_format(),
            reward_reader: inputs
                .frozen
                .values()
                .find_map(|input| Some((input.tokenizer.as_ref()?, &*input.vision))),
            pins: &inputs.pins,
            python: &inputs.python,
        })
    }
}

pub(crate) fn new_sampler<'run>(
    settings: &'run RolloutSettings,
    engine: &Engine,
    inputs: SamplerInputs<'run>,
    recipe: &'run Recipe,
    micro_tokens: usize,
    report: &'run dyn Reporter,
) -> Result<RolloutSampler<'run>> {
    let SamplerInputs { policy, tokenizer, templates, turn_format, reward_reader, pins, python } = inputs;
    let mut generator =
        Generator::new(&recipe.generation, policy, tokenizer, turn_format, micro_tokens, engine, report)?;
    generator.sampling.sampler = generator.sampling.sampler.for_training(settings.corrects_for_sampler);
    let reward_model = reward_reader.map(|reader| RewardModel::new(reader, &recipe.data, pins, micro_tokens));
    let rewards = Rewards::new(&settings.rewards, recipe, reward_model.transpose()?)?.for_run(pins);
    let new_runner = |episodes| {
        EpisodeRunner::new(
            episodes,
            recipe.prompt_limits(),
            (tokenizer, templates),
            pins,
            &generator,
            python,
            report,
        )
    };
    let episodes = settings.episodes.as_ref().map(new_runner).transpose()?;
    let source: Box<dyn RolloutSource> = match &recipe.generation.server {
        Some(url) => Box::new(SamplingServer::new(url, recipe, &generator, report)?),
        None => Box::new(TrainerRanks),
    };
    Ok(RolloutSampler {
        settings,
        runner: RolloutRunner { generator: Rc::new(generator), episodes: episodes.map(Rc::new), source },
        tokenizer,
        rewards,
        python,
        seed: recipe.train.seed,
        has_warned_of_no_reward: false,
        report,
    })
}

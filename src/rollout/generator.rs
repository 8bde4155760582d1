//! Generates completions on all ranks together.

use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use super::stop_rules::StopRules;
use super::trajectory::Trajectory;
use crate::data::{Tokenizer, TurnFormat};
use crate::distributed::World;
use crate::engine::{
    CompletionQueue, ContinuousBatch, Engine, Generated, Model, Prompt, Sampling, StopCheck,
};
use crate::error::Result;
use crate::model::{GenerationSize, ModelSource};
use crate::ops::{TokenSampler, random};
use crate::recipe::GenerationSettings;
use crate::reporter::Reporter;
use crate::torch::catch_out_of_memory;

/// The settings and the tokenizer with which one model's completions are made.
pub(crate) struct Generator<'run> {
    pub(super) tokenizer: &'run Tokenizer,
    turn_format: TurnFormat,
    pub(super) stops: Rc<StopRules<'run>>,
    pub sampling: Sampling,
    report: &'run dyn Reporter,
}

impl<'run> Generator<'run> {
    pub fn new(
        settings: &GenerationSettings,
        source: &ModelSource,
        tokenizer: &'run Tokenizer,
        turn_format: TurnFormat,
        micro_tokens: usize,
        engine: &Engine,
        report: &'run dyn Reporter,
    ) -> Result<Self> {
        let batch_size = settings.batch_size_on(engine.compute.device.is_cuda());
        let sampler = TokenSampler::new(settings);
        let micro_tokens = engine.own_part_of_a_pack(micro_tokens);
        let end_tokens = end_tokens(source, tokenizer, &turn_format, report)?;
        Ok(Self {
            tokenizer,
            turn_format,
            stops: Rc::new(StopRules::new(settings, end_tokens, tokenizer)),
            sampling: Sampling { max_tokens: settings.max_tokens, sampler, batch_size, micro_tokens },
            report,
        })
    }

    /// Collective. Each rank completes a contiguous part of the prompts, and all get every completion.
    pub fn generate(
        &self,
        engine: &mut Engine,
        model: &mut Model,
        prompts: &[Prompt],
    ) -> Result<Vec<Trajectory>> {
        let own_prompts = &prompts[own_part(prompts.len(), &engine.world)];
        let began = Instant::now();
        let mut batch = self.start_batch(engine, model, self.sampling.size(own_prompts))?;
        let own = catch_out_of_memory(|| batch.complete(own_prompts));
        batch.serve_other_ranks(own.as_ref().err())?;
        drop(batch);
        model.was_busy_since(began);
        self.warn_of_decoding(model);
        self.gather(&engine.world, own, model.updates())
    }

    /// Collective. Gathers the model for a generation of this size.
    pub(super) fn start_batch(
        &self,
        engine: &mut Engine,
        model: &mut Model,
        size: GenerationSize,
    ) -> Result<ContinuousBatch<'run>> {
        let gathered = engine.gather(model, size)?;
        engine
            .world
            .agree(catch_out_of_memory(|| ContinuousBatch::new(gathered, &self.sampling, self.stop_check())))
    }

    pub(super) fn warn_of_decoding(&self, model: &Model) {
        if let Some(warning) = model.take_decoding_warning() {
            self.report.warn_of("kernels", &warning);
        }
    }

    pub(super) fn stop_check(&self) -> StopCheck<'run> {
        let stops = self.stops.clone();
        Rc::new(move |completion| stops.has_stopped(completion))
    }

    /// Collective. Returns the completions of all ranks, in the order of the ranks.
    pub(super) fn gather(
        &self,
        world: &World,
        own: Result<Vec<Generated>>,
        weights_version: u64,
    ) -> Result<Vec<Trajectory>> {
        // Ranks may end far apart, so they wait outside any collective, whose timeout would be too short.
        let all = world.all_gather_object(own)?;
        Ok(all.into_iter().flatten().map(|generated| self.decode(generated, weights_version)).collect())
    }

    pub(super) fn has_stopped(&self, completion: &[u32]) -> bool {
        self.stops.has_stopped(completion)
    }

    pub(super) fn decode(&self, generated: Generated, weights_version: u64) -> Trajectory {
        let (reasoning, text) = self.text_of(&generated.tokens);
        Trajectory::new(generated, text, reasoning, weights_version)
    }

    /// Returns the reasoning that one turn has set apart, and its text up to the end of a stop string.
    pub(super) fn text_of(&self, tokens: &[u32]) -> (String, String) {
        let (reasoning, mut text) = self.turn_format.read(tokens, self.tokenizer);
        text.truncate(self.stops.end_of_stop_string(&text).unwrap_or(text.len()));
        (reasoning, text)
    }
}

/// Returns the tokens that end a completion. Training ends each with EOS or the template's own token, which the model's config may
/// not list.
pub(crate) fn end_tokens(
    source: &ModelSource,
    tokenizer: &Tokenizer,
    turn_format: &TurnFormat,
    report: &dyn Reporter,
) -> Result<Vec<u32>> {
    Ok(source.end_tokens(report)?.into_iter().chain(tokenizer.eos()).chain(turn_format.end).collect())
}

/// Returns this rank's contiguous part of so many samples.
pub(super) fn own_part(samples: usize, world: &World) -> Range<usize> {
    let first_of = |rank: usize| (samples * rank).div_ceil(world.size());
    first_of(world.rank())..first_of(world.rank() + 1)
}

/// Returns the seed of one sample. It depends on nothing else, so a sample is the same on any rank and in any batch.
pub(crate) fn sample_seed(seed: u64, step: u64, row: u64, sample: usize) -> u64 {
    [step, row, sample as u64].into_iter().fold(seed, random::bits)
}

//! Generates completions on all ranks together.

use std::time::Instant;

use serde::Serialize;

use crate::data::Tokenizer;
use crate::engine::{Engine, Model, Prompt, Sampling};
use crate::error::{Result, bad_input};
use crate::model::ModelSource;
use crate::ops::random;
use crate::recipe::GenerationSettings;
use crate::reporter::Reporter;
use crate::torch::catch_out_of_memory;

/// A sampled completion.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The decoded text, without special tokens.
    #[serde(rename = "completion")]
    pub text: String,
    /// The token ids, with the token that stopped the completion.
    #[serde(rename = "completion_ids")]
    pub tokens: Vec<u32>,
    /// Whether the completion ended with a stop token, and not at the limit of tokens.
    pub finished: bool,
}

/// The settings and the tokenizer with which one model's completions are made.
pub(crate) struct Generator<'run> {
    tokenizer: &'run Tokenizer,
    pub sampling: Sampling,
}

impl<'run> Generator<'run> {
    pub fn new(
        settings: &GenerationSettings,
        source: &ModelSource,
        tokenizer: &'run Tokenizer,
        micro_tokens: usize,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let GenerationSettings { max_tokens, temperature, top_p, batch_size, .. } = *settings;
        // Training ends every completion with the tokenizer's EOS, which the model's config may not list.
        let mut stop: Vec<_> = source.end_tokens(report)?.into_iter().chain(tokenizer.eos()).collect();
        for text in &settings.stop {
            let Some(token) = tokenizer.single_token(text) else {
                bad_input!("generation.stop has {text:?}, which is not one token of this model");
            };
            stop.push(token);
        }
        Ok(Self {
            tokenizer,
            sampling: Sampling { max_tokens, temperature, top_p, stop, batch_size, micro_tokens },
        })
    }

    /// Collective. Each rank completes a contiguous part of the prompts, and all get every completion.
    pub fn generate(
        &self,
        engine: &mut Engine,
        model: &mut Model,
        prompts: &[Prompt],
    ) -> Result<Vec<Completion>> {
        let rank = engine.group.rank;
        let first_of = |rank: usize| (prompts.len() * rank).div_ceil(engine.group.size);
        let own_prompts = &prompts[first_of(rank)..first_of(rank + 1)];

        let began = Instant::now();
        let mut gathered = engine.gather(model)?;
        let own = catch_out_of_memory(move || gathered.generate(own_prompts, &self.sampling));
        model.was_busy_since(began);

        // Ranks may end far apart, so they wait outside any collective, whose timeout would be too short.
        let all = engine.world.all_gather_object(own)?;
        let decode = |tokens: Vec<u32>| Completion {
            text: self.tokenizer.decode_completion(&tokens),
            finished: self.sampling.has_stopped(&tokens),
            tokens,
        };
        Ok(all.into_iter().flatten().map(decode).collect())
    }
}

/// Returns the seed of one sample. It depends on nothing else, so a sample is the same on any rank and in any batch.
pub(crate) fn sample_seed(seed: u64, step: u64, row: u64, sample: usize) -> u64 {
    [step, row, sample as u64].into_iter().fold(seed, random::bits)
}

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

/// An opening tag is looked for in this many last tokens of a prompt, which is enough even if each is one letter.
const TOKENS_OF_A_TAG: usize = 16;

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
    end_of_turn: Option<u32>,
    pub sampling: Sampling,
}

impl<'run> Generator<'run> {
    /// `end_of_turn` is the token with which the chat template in use ends a turn.
    pub fn new(
        settings: &GenerationSettings,
        source: &ModelSource,
        tokenizer: &'run Tokenizer,
        end_of_turn: Option<u32>,
        micro_tokens: usize,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let GenerationSettings { max_tokens, temperature, top_p, batch_size, .. } = *settings;
        // Training ends every completion with EOS or the template's own token, which the model's config may not list.
        let mut stop: Vec<_> =
            source.end_tokens(report)?.into_iter().chain(tokenizer.eos()).chain(end_of_turn).collect();
        for text in &settings.stop {
            let Some(token) = tokenizer.single_token(text) else {
                bad_input!("generation.stop has {text:?}, which is not one token of this model");
            };
            stop.push(token);
        }
        Ok(Self {
            tokenizer,
            end_of_turn,
            sampling: Sampling { max_tokens, temperature, top_p, stop, batch_size, micro_tokens },
        })
    }

    /// Returns the tag, such as `<think>`, that a prompt ends with, and any white space after it. It is empty if there is none.
    pub fn opening_tag(&self, prompt: &[u32]) -> String {
        let end = self.tokenizer.decode(&prompt[prompt.len().saturating_sub(TOKENS_OF_A_TAG)..]);
        let tag = end.rfind('<').map_or("", |start| &end[start..]);
        let name =
            tag.trim_end().strip_prefix('<').and_then(|rest| rest.strip_suffix('>')).unwrap_or_default();
        let is_opening =
            !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '_');
        if is_opening { tag.into() } else { String::new() }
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
            text: self
                .tokenizer
                .decode_completion(tokens.strip_suffix(self.end_of_turn.as_slice()).unwrap_or(&tokens)),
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

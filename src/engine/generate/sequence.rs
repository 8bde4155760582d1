//! The settings of a generation, its prompts, and its results.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::model::GenerationSize;
use crate::ops::{SampledRows, SampledToken, TokenSampler, random};
use crate::pack::SamplingMasks;

/// Says whether a completion ends with its newest token.
pub(crate) type StopCheck<'run> = Rc<dyn Fn(&[u32]) -> bool + 'run>;

#[derive(Clone)]
pub(crate) struct Sampling {
    pub max_tokens: usize,
    pub sampler: TokenSampler,
    /// The most sequences that are decoded at once.
    pub batch_size: usize,
    /// The number of prompt tokens in one pass of a prefill.
    pub micro_tokens: usize,
}

impl Sampling {
    /// Returns the size of a generation that completes these prompts.
    pub fn size(&self, prompts: &[Prompt]) -> GenerationSize {
        let groups = prompts.chunk_by(|one, next| one.tokens == next.tokens);
        let lengths = groups.map(|group| group[0].tokens.len()).collect();
        GenerationSize::of_completions(self.batch_size, prompts.len(), lengths, self.max_tokens)
    }
}

/// A prompt and the seed of its sample. The completion depends on nothing else in its batch.
pub(crate) struct Prompt<'tokens> {
    pub tokens: &'tokens [u32],
    pub seed: u64,
}

/// The tokens of one completion.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Generated {
    /// The sampled tokens, with the one that stopped the completion.
    pub tokens: Vec<u32>,
    /// The log-prob of each token, as `TokenSampler::reports` says.
    pub logprobs: Vec<f32>,
    pub masks: SamplingMasks,
    /// The sum of the entropies at all tokens.
    pub entropy: f64,
    /// Whether the completion stopped by itself, and not at the limit of tokens.
    pub has_stopped: bool,
}

/// A completion that has settings of its own, and whose tokens are handed out as they are sampled. A server's requests are streams.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Stream {
    pub prompt: Vec<u32>,
    /// The tokens that an earlier batch has sampled. The stream goes on as if it had never left that batch.
    pub completion: Vec<u32>,
    pub seed: u64,
    pub max_tokens: usize,
    pub settings: StreamSettings,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StreamSettings {
    pub sampler: TokenSampler,
    pub stop_tokens: Vec<u32>,
    /// The number of likeliest tokens that are reported at each position.
    pub top_logprobs: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StreamedToken {
    pub sampled: SampledToken,
    /// The likeliest tokens at this position, with their raw log-probs.
    pub likeliest: Vec<(u32, f32)>,
    /// Whether this is a stop token, or the last that `max_tokens` allows.
    pub is_last: bool,
}

/// One sample that has been asked for.
pub(super) struct Sequence {
    pub id: usize,
    pub seed: u64,
    pub max_tokens: usize,
    pub is_turn_of_episode: bool,
    /// The prompt, and then the completion so far.
    pub tokens: Vec<u32>,
    pub generated: Generated,
    /// A stream's settings, which replace those of its batch.
    pub stream: Option<StreamSettings>,
}

impl Sequence {
    pub fn new(id: usize, prompt: &Prompt, max_tokens: usize, is_turn_of_episode: bool) -> Self {
        let (seed, tokens) = (prompt.seed, prompt.tokens.into());
        Self {
            id,
            seed,
            max_tokens,
            is_turn_of_episode,
            tokens,
            generated: Generated::default(),
            stream: None,
        }
    }

    pub fn of_stream(id: usize, Stream { prompt, completion, seed, max_tokens, settings }: Stream) -> Self {
        Self {
            id,
            seed,
            max_tokens,
            is_turn_of_episode: false,
            tokens: [&prompt[..], &completion].concat(),
            generated: Generated { tokens: completion, ..Generated::default() },
            stream: Some(settings),
        }
    }

    /// Returns the most tokens that the sequence can come to have, with its prompt.
    pub fn longest(&self) -> usize {
        self.prompt_and_completion().0.len() + self.max_tokens
    }

    /// An episode's turns share one limit of tokens, so only the first has all of it.
    pub fn is_first_turn(&self, sampling: &Sampling) -> bool {
        self.max_tokens == sampling.max_tokens && self.generated.tokens.is_empty()
    }

    /// Appends a token, and returns whether the completion has ended.
    pub fn ends_with(&mut self, sampled: &SampledToken, has_stopped: &StopCheck) -> bool {
        let generated = &mut self.generated;
        self.tokens.push(sampled.token);
        generated.tokens.push(sampled.token);
        generated.logprobs.push(sampled.logprob);
        if let Some(mask) = &sampled.mask {
            generated.masks.push(mask);
        }
        generated.entropy += f64::from(sampled.entropy);
        generated.has_stopped = match &self.stream {
            Some(settings) => settings.stop_tokens.contains(&sampled.token),
            None => has_stopped(&generated.tokens),
        };
        generated.has_stopped || generated.tokens.len() >= self.max_tokens
    }

    pub fn prompt_and_completion(&self) -> (&[u32], &[u32]) {
        self.tokens.split_at(self.tokens.len() - self.generated.tokens.len())
    }
}

/// Returns the sampler's inputs for the next token of each of `sequences`.
pub(super) fn sampled_rows<'batch>(sequences: &[&'batch Sequence]) -> SampledRows<'batch> {
    SampledRows {
        uniforms: sequences
            .iter()
            .map(|own| random::uniform(own.seed, own.generated.tokens.len() as u64))
            .collect(),
        longest: sequences.iter().map(|own| own.tokens.len()).max().unwrap_or(0),
        histories: sequences.iter().map(|own| &own.tokens[..]).collect(),
    }
}

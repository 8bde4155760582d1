//! Checks that a server samples from the trainer's policy, and reports the log-probs that the loss needs.

use std::sync::Arc;

use super::client::LoadedServer;
use super::pool::RequestPool;
use super::protocol::CompletionRequest;
use crate::data::{Example, SampledCompletion};
use crate::engine::{CompletionQueue, Engine, Generated, Model, Prompt};
use crate::error::Result;
use crate::ops::{ReportedLogProbs, TokenSampler};
use crate::pack::HeadOutput;
use crate::reporter::Reporter;

/// A prompt with many likely continuations, whose log-probs therefore depend on the weights.
pub(super) const PROBE_TEXT: &str = "Here is something that happened to me last year:";
const PROBE_SAMPLES: u64 = 4;
const PROBE_TOKENS: usize = 24;
/// The largest mean difference between two log-probs of a token that is put down to rounding. In bf16 it is about 0.02.
const LARGEST_GAP: f64 = 0.1;

pub(super) struct Probe<'run> {
    pub server: &'run Arc<LoadedServer>,
    pub prompt: &'run [u32],
    /// The run's own sampler.
    pub sampler: TokenSampler,
    pub report: &'run dyn Reporter,
}

impl Probe<'_> {
    /// Fails unless log-probs are from after the temperature and the filters. With a top-k of 1 those are all 0.
    pub fn require_processed_logprobs(&self) -> Result<()> {
        let samples = self.sample(TokenSampler { temperature: 1.0, top_k: 1, ..TokenSampler::GREEDY }, 1)?;
        if samples.iter().flat_map(|sample| &sample.logprobs).any(|logprob| logprob.abs() > 1e-4) {
            return Err(self.server.client.failure(
                "its log-probs are from before the temperature and the filters. Start it with --logprobs-mode \
                 processed_logprobs",
            ));
        }
        Ok(())
    }

    /// Collective. Fails unless the trainer gives the server's samples the log-probs that the server does.
    pub fn require_same_policy(
        &self,
        engine: &mut Engine,
        policy: &mut Model,
        micro_tokens: usize,
    ) -> Result<()> {
        // The trainer's log-probs have no penalty, and no filter but by a sampling mask.
        let mut sampler = TokenSampler { repetition_penalty: 1.0, ..self.sampler };
        if sampler.reports != ReportedLogProbs::Sampled {
            sampler = TokenSampler { top_k: 0, top_p: 1.0, min_p: 0.0, ..sampler };
        }
        let samples = engine.world.on_first_rank(|| self.sample(sampler, PROBE_SAMPLES))?;

        let mut example = Example { prompt: self.prompt.into(), ..Example::default() };
        for Generated { tokens, logprobs, masks, .. } in samples {
            example.push_sampled(tokens, SampledCompletion { advantage: 0.0, logprobs, masks });
        }
        let batch = [example];
        let mut micro_batches = engine.micro_batches(&policy.spec, &batch, micro_tokens)?;
        for micro_batch in &mut micro_batches {
            micro_batch.pack.head_output = HeadOutput::AtTemperature(sampler.temperature);
        }
        let ours = engine.score_batch(policy, &batch, &micro_batches)?.concat();
        let theirs = batch[0].sampled().iter().flat_map(|sampled| &sampled.logprobs);
        let gap = ours.iter().zip(theirs).map(|(ours, theirs)| f64::from(ours - theirs).abs()).sum::<f64>()
            / ours.len() as f64;
        if gap > LARGEST_GAP || gap.is_nan() {
            return engine.world.agree(Err(self.server.client.failure(&format!(
                "its log-probs differ from the trainer's by {gap:.2} a token, and rounding explains at most {LARGEST_GAP}. Its \
                 model `{}` must be model.path, with the same revision and quantisation",
                self.server.base_model.id
            ))));
        }
        Ok(())
    }

    fn sample(&self, sampler: TokenSampler, count: u64) -> Result<Vec<Generated>> {
        let template = CompletionRequest::new(sampler, PROBE_TOKENS, self.server.vocabulary);
        let prompts: Vec<_> =
            (0..count).map(|index| Prompt { tokens: self.prompt, seed: index << 1 }).collect();
        RequestPool::new(
            self.server.clone(),
            template,
            std::rc::Rc::new(|_| false),
            prompts.len(),
            self.report,
        )
        .complete(&prompts)
    }
}

//! Generates completions a token at a time, with a model that has been all-gathered whole.

use std::cell::RefCell;
use std::collections::VecDeque;

use tch::Tensor;

use super::comm::CommScheduler;
use super::schedule::{Event, PassKind, schedule};
use super::{Engine, Model};
use crate::data::{Pack, Target};
use crate::error::{Result, bad_input};
use crate::model::ModelSpec;
use crate::ops::{Compute, Graph, KvCache, OpKind, StageOutputs, Weights, pick_tokens, random};

#[derive(Clone)]
pub(crate) struct Sampling {
    pub max_tokens: usize,
    pub temperature: f64,
    pub top_p: f64,
    /// A completion ends with the first of these tokens that it samples.
    pub stop: Vec<u32>,
    /// The number of sequences that are decoded at once.
    pub batch_size: usize,
    /// The number of prompt tokens in one pass of the prefill.
    pub micro_tokens: usize,
}

/// A prompt and the seed of its sample. The completion depends on nothing else in its batch.
pub(crate) struct Prompt<'tokens> {
    pub tokens: &'tokens [u32],
    pub seed: u64,
}

/// All of a model's weights on this rank. Generation needs no collective, and no update can come while this lives.
pub(crate) struct GatheredModel<'model> {
    spec: &'model ModelSpec,
    compute: Compute,
    stages: Vec<Weights>,
}

/// A sequence whose completion is being generated.
struct Sequence<'job> {
    prompt: &'job Prompt<'job>,
    completion: &'job mut Vec<u32>,
    /// The index of each of the sequence's tokens in the KV caches.
    path: Vec<u32>,
}

impl Engine {
    /// Collective. All-gathers every unit of the model, after which each rank generates alone.
    pub(crate) fn gather<'model>(&mut self, model: &'model mut Model) -> Result<GatheredModel<'model>> {
        self.require_usable(model)?;
        self.world.enter("the sampling");
        let events = schedule(&model.spec, &model.layouts(), &model.stage_units, PassKind::GatherAll);

        self.interrupted = true;
        let mut comm = CommScheduler::new(self, model);
        let mut stages = Vec::new();
        for event in events {
            match event {
                Event::Transfer(transfer) => comm.perform(transfer)?,
                Event::Forward(stage) => {
                    stages.push(Weights { profile: self.profile.clone(), ..comm.weights(stage)? })
                }
                Event::Loss | Event::Backward(_) => {}
            }
        }
        comm.finish()?;
        self.interrupted = false;
        self.profile.ended(OpKind::Waiting);
        Ok(GatheredModel { spec: &model.spec, compute: self.compute, stages })
    }
}

impl GatheredModel<'_> {
    /// Returns a completion for each prompt, with the token that stopped it.
    pub fn generate(&mut self, prompts: &[Prompt], sampling: &Sampling) -> Result<Vec<Vec<u32>>> {
        let vocabulary = self.spec.vocabulary;
        if let Some(token) =
            prompts.iter().flat_map(|prompt| prompt.tokens).find(|&&token| token as usize >= vocabulary)
        {
            bad_input!("token {token} lies outside the model's vocabulary of {vocabulary}");
        }
        let mut completions = vec![Vec::new(); prompts.len()];
        let mut waiting: VecDeque<_> = prompts
            .iter()
            .zip(&mut completions)
            .map(|(prompt, completion)| Sequence { prompt, completion, path: Vec::new() })
            .collect();
        while !waiting.is_empty() {
            let sequences = waiting.drain(..sampling.batch_size.min(waiting.len())).collect();
            let restarted = if self.spec.has_encoder() {
                self.generate_without_cache(sequences, sampling)?
            } else {
                self.generate_with_cache(sequences, sampling)?
            };
            waiting.extend(restarted);
        }
        drop(waiting);
        Ok(completions)
    }

    /// Returns the sequences that crossed the LongRoPE threshold and need a new prefill.
    fn generate_with_cache<'job>(
        &mut self,
        mut sequences: Vec<Sequence<'job>>,
        sampling: &Sampling,
    ) -> Result<Vec<Sequence<'job>>> {
        let arrangement = self.spec.arrangement;
        let mut prompts_pack = Pack::new();
        for sequence in &sequences {
            prompts_pack.push_open([sequence.prompt.tokens, sequence.completion].concat(), arrangement);
        }
        for (sequence, path) in sequences.iter_mut().zip(prompts_pack.paths()) {
            sequence.path = path.into();
        }
        let mut cache_len = prompts_pack.tokens.len();
        let cache_capacity = cache_len + sequences.len() * sampling.max_tokens;
        for weights in &mut self.stages {
            weights.cache = Some(RefCell::new(KvCache::new(cache_capacity)));
            weights.recurrent_cache = RefCell::default();
        }

        let mut needs_prefill = Vec::new();
        let mut logits = self.prefill(&prompts_pack, sampling.micro_tokens)?;
        loop {
            sample_next_tokens(&mut sequences, &logits, sampling)?;
            let root = |sequence: &Sequence, more: usize| arrangement.root_for(sequence.path.len() + more);
            needs_prefill.extend(sequences.extract_if(.., |sequence| root(sequence, 1) != root(sequence, 0)));
            if sequences.is_empty() {
                return Ok(needs_prefill);
            }
            let mut pack = Pack::of_logits();
            for sequence in &mut sequences {
                sequence.path.push(cache_len as u32);
                pack.continued_slots.push(cache_len as u32);
                cache_len += 1;
                pack.push_continuation(
                    &sequence.completion[sequence.completion.len() - 1..],
                    &sequence.path,
                    root(sequence, 0),
                );
                pack.targets.push(Target { after: pack.tokens.len() as u32 - 1, token: 0 });
            }
            logits = self.logits(&pack)?;
        }
    }

    /// Returns the logits that follow each of the pack's sequences. A token's index in the pack becomes its index in
    /// the KV caches.
    fn prefill(&self, prompts_pack: &Pack, micro_tokens: usize) -> Result<Tensor> {
        let mut segments = prompts_pack.segments.iter().peekable();
        let mut parts = Vec::new();
        let mut rows = Vec::new();
        while let Some(first) = segments.peek().map(|segment| segment.tokens.start) {
            let mut pack = Pack::of_logits();
            while let Some(segment) = segments
                .next_if(|segment| pack.tokens.is_empty() || segment.tokens.end - first <= micro_tokens)
            {
                pack.push_continuation(
                    &prompts_pack.tokens[segment.tokens.clone()],
                    &prompts_pack.keys[segment.keys.clone()],
                    segment.root,
                );
            }
            let parents = segments.clone().filter_map(|segment| prompts_pack.parent_of(segment));
            pack.continued_slots =
                prompts_pack.targets.iter().map(|target| target.after).chain(parents).collect();
            for (row, target) in prompts_pack.targets.iter().enumerate() {
                if (first..first + pack.tokens.len()).contains(&(target.after as usize)) {
                    pack.targets.push(Target { after: target.after - first as u32, token: 0 });
                    rows.push(row as u32);
                }
            }
            parts.push(self.logits(&pack)?);
        }
        Ok(Tensor::f_cat(&parts, 0)?.f_index_select(0, &self.compute.indices(rows)?.f_argsort(0, false)?)?)
    }

    /// An encoder-decoder reads its source and the completion so far anew for each token.
    fn generate_without_cache<'job>(
        &self,
        mut sequences: Vec<Sequence<'job>>,
        sampling: &Sampling,
    ) -> Result<Vec<Sequence<'job>>> {
        while !sequences.is_empty() {
            let longest = sequences
                .iter()
                .map(|sequence| sequence.prompt.tokens.len() + sequence.completion.len() + 1)
                .max();
            let logits_of = |part: &[Sequence]| {
                let mut pack = Pack::of_logits();
                for Sequence { prompt, completion, .. } in part {
                    pack.push_scoring(prompt.tokens, &[completion, &[0][..]].concat(), |index| {
                        index == completion.len()
                    })?;
                }
                self.logits(&self.spec.arranged(&pack).unwrap_or(pack))
            };
            let parts = sequences.chunks((sampling.micro_tokens / longest.unwrap_or(1)).max(1));
            let logits = Tensor::f_cat(&parts.map(logits_of).collect::<Result<Vec<_>>>()?, 0)?;
            sample_next_tokens(&mut sequences, &logits, sampling)?;
        }
        Ok(sequences)
    }

    fn logits(&self, pack: &Pack) -> Result<Tensor> {
        let mut outputs = StageOutputs::Hidden(Vec::new());
        for ((stage, _), weights) in self.spec.stages.iter().zip(&self.stages) {
            let inputs = outputs.into_hidden()?;
            (outputs, _) = Graph::run(self.compute, weights, &inputs, false, |graph, inputs| {
                stage.forward(graph, pack, inputs)
            })?;
        }
        Ok(outputs.into_head()?.per_target)
    }
}

/// Samples the next token of each sequence, and drops the sequences that have ended.
fn sample_next_tokens(sequences: &mut Vec<Sequence>, logits: &Tensor, sampling: &Sampling) -> Result<()> {
    let uniforms: Vec<_> = sequences
        .iter()
        .map(|sequence| random::uniform(sequence.prompt.seed, sequence.completion.len() as u64))
        .collect();
    for (sequence, token) in
        sequences.iter_mut().zip(pick_tokens(logits, sampling.temperature, sampling.top_p, &uniforms)?)
    {
        sequence.completion.push(token);
    }
    sequences.retain(|sequence| {
        sequence.completion.len() < sampling.max_tokens && !sampling.has_stopped(sequence.completion)
    });
    Ok(())
}

impl Sampling {
    pub fn has_stopped(&self, completion: &[u32]) -> bool {
        completion.last().is_some_and(|token| self.stop.contains(token))
    }
}

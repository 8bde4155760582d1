//! Writes answers a token at a time, with a model that has been gathered whole.

use std::cell::RefCell;
use std::collections::VecDeque;

use tch::Tensor;

use super::comm::CommScheduler;
use super::pass::forward_schedule;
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
    /// An answer ends with the first of these.
    pub stop: Vec<u32>,
    /// Answers that are written at once, and tokens of their prompts that are read at once.
    pub batch_size: usize,
    pub micro_tokens: usize,
}

/// The answer depends on these and on nothing else in its batch.
pub(crate) struct Prompt<'tokens> {
    pub tokens: &'tokens [u32],
    pub seed: u64,
}

/// All of a model on this rank. It needs no collective, and no update can come while it lasts.
pub(crate) struct GatheredModel<'model> {
    spec: &'model ModelSpec,
    compute: Compute,
    stages: Vec<Weights>,
}

/// An answer that is being written.
struct Sequence<'job> {
    prompt: &'job Prompt<'job>,
    answer: &'job mut Vec<u32>,
    /// Its tokens' places in the caches.
    path: Vec<u32>,
}

impl Engine {
    /// Collective.
    pub(crate) fn gather<'model>(&mut self, model: &'model mut Model) -> Result<GatheredModel<'model>> {
        self.check(model)?;
        self.world.enter("the sampling");
        self.interrupted = true;
        let count = model.spec.stages.len();
        let mut comm = CommScheduler::new(&self.group, self.compute, model).keeping_all();
        let of_stage = |stage| {
            Ok(Weights { profile: self.profile.clone(), ..comm.weights(forward_schedule(count, stage))? })
        };
        let stages = (0..count).map(of_stage).collect::<Result<_>>()?;
        comm.finish()?;
        self.interrupted = false;
        self.profile.ended(OpKind::Waiting);
        Ok(GatheredModel { spec: &model.spec, compute: self.compute, stages })
    }
}

impl GatheredModel<'_> {
    /// An answer for each prompt, with the token that stopped it.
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
            .map(|(prompt, answer)| Sequence { prompt, answer, path: Vec::new() })
            .collect();
        while !waiting.is_empty() {
            let sequences = waiting.drain(..sampling.batch_size.min(waiting.len())).collect();
            let unfinished = match self.spec.has_encoder() {
                true => self.write_without_cache(sequences, sampling)?,
                false => self.write(sequences, sampling)?,
            };
            waiting.extend(unfinished);
        }
        drop(waiting);
        Ok(completions)
    }

    /// Returns those that have grown so long that the model computes them in another way, from their start.
    fn write<'job>(
        &mut self,
        mut sequences: Vec<Sequence<'job>>,
        sampling: &Sampling,
    ) -> Result<Vec<Sequence<'job>>> {
        let arrangement = self.spec.arrangement;
        let mut trie = Pack::new();
        for sequence in &sequences {
            trie.push_open([sequence.prompt.tokens, sequence.answer].concat(), arrangement);
        }
        sequences.iter_mut().zip(trie.paths()).for_each(|(sequence, path)| sequence.path = path.into());
        let (mut used, mut outgrown) = (trie.tokens.len(), Vec::new());
        let room = used + sequences.len() * sampling.max_tokens;
        self.stages.iter_mut().for_each(|weights| weights.cache = Some(RefCell::new(KvCache::new(room))));

        let mut logits = self.read_prompts(&trie, sampling.micro_tokens)?;
        loop {
            extend(&mut sequences, &logits, sampling)?;
            let root = |sequence: &Sequence, more: usize| arrangement.root_for(sequence.path.len() + more);
            outgrown.extend(sequences.extract_if(.., |sequence| root(sequence, 1) != root(sequence, 0)));
            if sequences.is_empty() {
                return Ok(outgrown);
            }
            let mut pack = Pack::of_logits();
            for sequence in &mut sequences {
                sequence.path.push(used as u32);
                used += 1;
                pack.push_continuation(
                    &sequence.answer[sequence.answer.len() - 1..],
                    &sequence.path,
                    root(sequence, 0),
                );
                pack.targets.push(Target { after: pack.tokens.len() as u32 - 1, token: 0 });
            }
            logits = self.logits(&pack)?;
        }
    }

    /// The logits that follow each of the trie's sequences. Its tokens get the same places in the caches.
    fn read_prompts(&self, trie: &Pack, micro_tokens: usize) -> Result<Tensor> {
        let (mut segments, mut parts, mut rows) = (trie.segments.iter().peekable(), Vec::new(), Vec::new());
        while let Some(first) = segments.peek().map(|segment| segment.tokens.start) {
            let mut pack = Pack::of_logits();
            while let Some(segment) = segments
                .next_if(|segment| pack.tokens.is_empty() || segment.tokens.end - first <= micro_tokens)
            {
                pack.push_continuation(
                    &trie.tokens[segment.tokens.clone()],
                    &trie.keys[segment.keys.clone()],
                    segment.root,
                );
            }
            for (row, target) in trie.targets.iter().enumerate() {
                if (first..first + pack.tokens.len()).contains(&(target.after as usize)) {
                    pack.targets.push(Target { after: target.after - first as u32, token: 0 });
                    rows.push(row as u32);
                }
            }
            parts.push(self.logits(&pack)?);
        }
        Ok(Tensor::f_cat(&parts, 0)?.f_index_select(0, &self.compute.indices(rows)?.f_argsort(0, false)?)?)
    }

    /// An encoder-decoder reads its source and the answer so far anew for each token.
    fn write_without_cache<'job>(
        &self,
        mut sequences: Vec<Sequence<'job>>,
        sampling: &Sampling,
    ) -> Result<Vec<Sequence<'job>>> {
        while !sequences.is_empty() {
            let longest = sequences
                .iter()
                .map(|sequence| sequence.prompt.tokens.len() + sequence.answer.len() + 1)
                .max();
            let of_part = |part: &[Sequence]| {
                let mut pack = Pack::of_logits();
                for Sequence { prompt, answer, .. } in part {
                    pack.push_scoring(prompt.tokens, &[answer, &[0][..]].concat(), |index| {
                        index == answer.len()
                    })?;
                }
                self.logits(&self.spec.arranged(&pack).unwrap_or(pack))
            };
            let parts = sequences.chunks((sampling.micro_tokens / longest.unwrap_or(1)).max(1));
            let logits = Tensor::f_cat(&parts.map(of_part).collect::<Result<Vec<_>>>()?, 0)?;
            extend(&mut sequences, &logits, sampling)?;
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

/// Gives each draft its next token, and keeps those that go on.
fn extend(sequences: &mut Vec<Sequence>, logits: &Tensor, sampling: &Sampling) -> Result<()> {
    let uniforms: Vec<_> = sequences
        .iter()
        .map(|sequence| random::uniform(sequence.prompt.seed, sequence.answer.len() as u64))
        .collect();
    for (sequence, token) in
        sequences.iter_mut().zip(pick_tokens(logits, sampling.temperature, sampling.top_p, &uniforms)?)
    {
        sequence.answer.push(token);
    }
    sequences.retain(|sequence| {
        sequence.answer.len() < sampling.max_tokens && !sampling.has_stopped(sequence.answer)
    });
    Ok(())
}

impl Sampling {
    pub fn has_stopped(&self, answer: &[u32]) -> bool {
        answer.last().is_some_and(|token| self.stop.contains(token))
    }
}

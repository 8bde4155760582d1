//! Continuous batching: a sequence that ends gives its slot to a waiting one before the next decoding step.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::model::GatheredModel;
use super::queue::CompletionQueue;
use super::sequence::{Generated, Prompt, Sampling};
use crate::data::common_prefix_len;
use crate::error::{Error, Result, bad_input};
use crate::ops::{SampledToken, random};
use crate::pack::{CommonPrefix, PackLayout};

/// A common prefix that is shorter than this is computed again in each prefill.
const SHORTEST_KEPT_PREFIX: usize = 16;

/// The sequences that one rank is generating, and those that wait for a slot.
pub(crate) struct ContinuousBatch<'run> {
    model: GatheredModel<'run>,
    sampling: &'run Sampling,
    /// Says whether a completion ends with its newest token.
    has_stopped: &'run dyn Fn(&[u32]) -> bool,
    slots: Vec<Option<RunningSequence>>,
    waiting: VecDeque<WaitingGroup>,
    /// The tokens with which all prompts so far begin. No prompt ends within them.
    common_prefix: Option<Vec<u32>>,
    is_prefix_cached: bool,
    finished: Vec<(usize, Generated)>,
    pub occupancy: Occupancy,
}

/// How full the batch was, summed over the decoding steps during which prompts waited.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Occupancy {
    pub busy_slots: u64,
    pub all_slots: u64,
}

/// One sample that has been asked for.
struct Request {
    id: usize,
    seed: u64,
    max_tokens: usize,
}

struct RunningSequence {
    request: Request,
    /// The prompt, and then the completion so far.
    tokens: Vec<u32>,
    generated: Generated,
}

/// The samples of one prompt that have no slot yet. They share one prefill, even if they start at different times.
struct WaitingGroup {
    prompt: Vec<u32>,
    samples: VecDeque<Request>,
    /// The slot that holds the prompt, with the logits that follow it.
    prefilled: Option<(usize, Tensor)>,
}

impl CompletionQueue for ContinuousBatch<'_> {
    fn submit_with_limit(
        &mut self,
        id: usize,
        &Prompt { tokens, seed }: &Prompt,
        max_tokens: usize,
    ) -> Result<()> {
        let request = Request { id, seed, max_tokens };
        if let Some(group) = self.waiting.back_mut().filter(|group| group.prompt == tokens) {
            group.samples.push_back(request);
            return Ok(());
        }
        let vocabulary = self.model.spec.vocabulary;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            bad_input!("token {token} lies outside the model's vocabulary of {vocabulary}");
        }
        let fits = !self.slots.is_empty() && tokens.len() + max_tokens <= self.model.size.longest;
        let Some((_, all_but_last)) = tokens.split_last().filter(|_| fits) else {
            return Err(Error::Failure("a prompt is empty, or does not fit the KV cache".into()));
        };

        let prefix = self.common_prefix.get_or_insert_with(|| all_but_last.into());
        let shared = common_prefix_len(&*prefix, all_but_last);
        self.is_prefix_cached &= shared == prefix.len();
        prefix.truncate(shared);
        self.waiting.push_back(WaitingGroup {
            prompt: tokens.into(),
            samples: [request].into(),
            prefilled: None,
        });
        Ok(())
    }

    fn max_tokens(&self) -> usize {
        self.sampling.max_tokens
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.slots.iter().all(Option::is_none)
    }

    /// Fills the free slots, and samples one more token in every slot. Returns the completions that have ended.
    fn step(&mut self) -> Result<Vec<(usize, Generated)>> {
        self.fill_slots()?;
        self.close_gaps()?;
        let sequences: Vec<_> = self.slots.iter().flatten().collect();
        if !self.waiting.is_empty() {
            self.occupancy.busy_slots += sequences.len() as u64;
            self.occupancy.all_slots += self.slots.len() as u64;
        }
        if !sequences.is_empty() {
            let logits = if self.model.spec.has_encoder() {
                let parts: Vec<_> =
                    sequences.iter().map(|sequence| sequence.prompt_and_completion()).collect();
                self.model.decode_without_cache(&parts, self.sampling.micro_tokens)?
            } else {
                self.model
                    .decode(&sequences.iter().map(|sequence| &sequence.tokens[..]).collect::<Vec<_>>())?
            };
            self.sample(&(0..sequences.len()).collect::<Vec<_>>(), &logits)?;
        }
        Ok(std::mem::take(&mut self.finished))
    }
}

impl<'run> ContinuousBatch<'run> {
    pub fn new(
        mut model: GatheredModel<'run>,
        sampling: &'run Sampling,
        has_stopped: &'run dyn Fn(&[u32]) -> bool,
    ) -> Result<Self> {
        model.prepare()?;
        Ok(Self {
            slots: (0..model.size.sequences).map(|_| None).collect(),
            model,
            sampling,
            has_stopped,
            waiting: VecDeque::new(),
            common_prefix: None,
            is_prefix_cached: false,
            finished: Vec::new(),
            occupancy: Occupancy::default(),
        })
    }

    /// Returns the number of sequences that have no slot yet.
    pub fn waiting(&self) -> usize {
        self.waiting.iter().map(|group| group.samples.len()).sum()
    }

    /// Prefills until every slot is ready to decode, or nothing waits. A sequence may end with its first token.
    fn fill_slots(&mut self) -> Result<()> {
        loop {
            let free: Vec<_> = (0..self.slots.len()).filter(|&slot| self.slots[slot].is_none()).collect();
            if let Some((slot, tokens)) = self.outgrown_sequence() {
                let logits = self.model.prefill(&[(slot, tokens)], CommonPrefix::None)?;
                self.sample(&[slot], &logits)?;
            } else if free.is_empty() || self.waiting.is_empty() {
                return Ok(());
            } else if self.model.spec.has_encoder() {
                self.start_next_sample(free[0]);
            } else {
                if self.waiting[0].prefilled.is_none() {
                    self.prefill_next_groups(&free)?;
                }
                self.start_prefilled_samples(&free)?;
            }
        }
    }

    /// Returns a sequence that has just crossed LongRoPE's threshold, with its slot. All its keys must be computed again.
    fn outgrown_sequence(&self) -> Option<(usize, &[u32])> {
        let layout = self.model.spec.arrangement;
        let mut sequences =
            self.slots.iter().enumerate().filter_map(|(slot, own)| Some((slot, &own.as_ref()?.tokens[..])));
        sequences.find(|(_, tokens)| layout.root_for(tokens.len()) != layout.root_for(tokens.len() - 1))
    }

    /// Prefills one pack of the first waiting prompts. Each goes into the first of the `free` slots that its samples will take.
    fn prefill_next_groups(&mut self, free: &[usize]) -> Result<()> {
        let prefix_length = self.common_prefix.as_ref().map_or(0, Vec::len);
        let mut prefix =
            if self.is_prefix_cached { CommonPrefix::Reuse(prefix_length) } else { CommonPrefix::None };
        let mut prompts: Vec<(usize, &[u32])> = Vec::new();
        let mut taken_slots = 0;
        let mut tokens = 0;
        let mut keys = 0;
        for WaitingGroup { prompt, samples, .. } in &self.waiting {
            let shared =
                prompts.last().map_or(prefix.reused_tokens(), |(_, last)| common_prefix_len(*last, prompt));
            tokens += prompt.len() - shared;
            keys += prompt.len();
            // A pack's cost is counted as in `Example::cost`.
            let is_full = !prompts.is_empty() && tokens.max(keys / 2) > self.sampling.micro_tokens;
            let Some(&slot) = free.get(taken_slots).filter(|_| !is_full) else { break };
            prompts.push((slot, prompt));
            taken_slots += samples.len();
        }

        let can_keep =
            self.model.spec.arrangement == PackLayout::Causal && prefix_length >= SHORTEST_KEPT_PREFIX;
        if can_keep && !self.is_prefix_cached && prompts.len() < self.waiting.len() {
            prefix = CommonPrefix::Keep(prefix_length);
            self.is_prefix_cached = true;
        }
        let logits = self.model.prefill(&prompts, prefix)?.f_unbind(0)?;
        let slots: Vec<_> = prompts.iter().map(|&(slot, _)| slot).collect();
        for (group, prefilled) in self.waiting.iter_mut().zip(slots.into_iter().zip(logits)) {
            group.prefilled = Some(prefilled);
        }
        Ok(())
    }

    /// Gives the `free` slots to samples whose prompts are prefilled, and samples the first token of each.
    fn start_prefilled_samples(&mut self, free: &[usize]) -> Result<()> {
        let mut logits = Vec::new();
        for &slot in free {
            let Some(WaitingGroup { prompt, prefilled: Some((source, own_logits)), .. }) =
                self.waiting.front()
            else {
                break;
            };
            if *source != slot {
                self.model.copy_slot(*source, slot, prompt.len())?;
            }
            logits.push(own_logits.shallow_clone());
            self.start_next_sample(slot);
        }

        // The samples that still wait need their prompt as it is now, before decoding changes its slot.
        let spare = self.slots.len();
        if let Some(WaitingGroup { prompt, prefilled: Some((source, _)), .. }) = self.waiting.front_mut()
            && *source != spare
        {
            self.model.copy_slot(*source, spare, prompt.len())?;
            *source = spare;
        }
        self.sample(&free[..logits.len()], &Tensor::f_stack(&logits, 0)?)
    }

    fn start_next_sample(&mut self, slot: usize) {
        let Some(group) = self.waiting.front_mut() else { return };
        let start = |request| RunningSequence {
            request,
            tokens: group.prompt.clone(),
            generated: Generated::default(),
        };
        self.slots[slot] = group.samples.pop_front().map(start);
        if group.samples.is_empty() {
            self.waiting.pop_front();
        }
    }

    /// Moves the last sequences into slots that stay free, so that a step computes on the first slots only.
    fn close_gaps(&mut self) -> Result<()> {
        while let Some(gap) = self.slots.iter().position(Option::is_none)
            && let Some(last) = self.slots.iter().rposition(Option::is_some).filter(|&last| last > gap)
        {
            let tokens = self.slots[last].as_ref().map_or(0, |sequence| sequence.tokens.len());
            self.model.copy_slot(last, gap, tokens)?;
            self.slots.swap(gap, last);
        }
        Ok(())
    }

    /// Samples the next token in each of `slots`, and frees those whose sequence ends with it.
    fn sample(&mut self, slots: &[usize], logits: &Tensor) -> Result<()> {
        let sequences = slots.iter().filter_map(|&slot| self.slots[slot].as_ref());
        let uniform = |sequence: &RunningSequence| {
            random::uniform(sequence.request.seed, sequence.generated.tokens.len() as u64)
        };
        let uniforms: Vec<_> = sequences.clone().map(uniform).collect();
        let histories: Vec<_> = sequences.map(|sequence| &sequence.tokens[..]).collect();
        let sampled = self.sampling.sampler.sample(logits, &uniforms, &histories)?;

        for (&slot, SampledToken { token, logprob, entropy, mask }) in slots.iter().zip(sampled) {
            let has_ended = |RunningSequence { request, tokens, generated }: &mut RunningSequence| {
                tokens.push(token);
                generated.tokens.push(token);
                generated.logprobs.push(logprob);
                if let Some(mask) = &mask {
                    generated.masks.push(mask);
                }
                generated.entropy += f64::from(entropy);
                generated.has_stopped = (self.has_stopped)(&generated.tokens);
                generated.has_stopped || generated.tokens.len() >= request.max_tokens
            };
            if let Some(sequence) = self.slots[slot].take_if(has_ended) {
                self.finished.push((sequence.request.id, sequence.generated));
            }
        }
        Ok(())
    }
}

impl RunningSequence {
    fn prompt_and_completion(&self) -> (&[u32], &[u32]) {
        self.tokens.split_at(self.tokens.len() - self.generated.tokens.len())
    }
}

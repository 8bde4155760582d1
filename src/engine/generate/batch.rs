//! Continuous batching: a waiting sequence joins the batch as soon as it has a free row and enough free pages.
//!
//! Pages are taken only as a sequence grows, so the batch may outgrow the cache. The sequence that joined last is then preempted:
//! it gives up its pages, waits, and later goes on from a prefill of all its tokens. No sample depends on any of this.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::kept::{KeptCaches, Progress};
use super::model::GatheredModel;
use super::queue::CompletionQueue;
use super::sequence::{
    Generated, Prompt, Sampling, Sequence, StopCheck, Stream, StreamedToken, sampled_rows,
};
use super::streams::sample_each;
use crate::data::common_prefix_len;
use crate::error::{Error, Result, bad_input};
use crate::pack::{CachedSequence, PackLayout, PrefilledSequence, has_images};

/// While all ranks of an expert group wait for tools, they ask each other this often whether any can go on.
const PAUSE_OF_A_WAITING_GROUP: Duration = Duration::from_millis(2);

/// The sequences that one rank is generating, and those that wait for their turn.
pub(crate) struct ContinuousBatch<'run> {
    model: GatheredModel,
    sampling: Sampling,
    has_stopped: StopCheck<'run>,
    /// The rows of the next decoding step. Each has all its tokens in the cache but the newest.
    running: Vec<RunningSequence>,
    waiting: VecDeque<WaitingGroup>,
    kept: KeptCaches,
    /// The number of times that a sequence has joined the batch.
    admissions: u64,
    finished: Vec<(usize, Generated)>,
    streamed: Vec<(usize, StreamedToken)>,
    pub occupancy: Occupancy,
}

/// How full the batch was, summed over the decoding steps during which prompts waited.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Occupancy {
    pub busy_rows: u64,
    pub all_rows: u64,
}

struct RunningSequence {
    sequence: Sequence,
    cache: CachedSequence,
    admission: u64,
}

/// One or more sequences with the same tokens. They share one prefill and its pages, even if they start at different times.
struct WaitingGroup {
    samples: VecDeque<Sequence>,
    progress: Progress,
}

impl CompletionQueue for ContinuousBatch<'_> {
    fn submit(&mut self, id: usize, prompt: &Prompt) -> Result<()> {
        self.enqueue(Sequence::new(id, prompt, self.sampling.max_tokens, false))
    }

    fn submit_turn(&mut self, id: usize, prompt: &Prompt, max_tokens: usize) -> Result<()> {
        self.enqueue(Sequence::new(id, prompt, max_tokens, true))
    }

    fn end_episode(&mut self, id: usize) {
        self.kept.end_episode(id);
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    fn is_needed_by_other_ranks(&self) -> bool {
        self.model.has_expert_group()
    }

    fn stand_by(&self) -> Result<()> {
        if !self.model.answer_roll_call(true)?.has_pass {
            std::thread::sleep(PAUSE_OF_A_WAITING_GROUP);
        }
        Ok(())
    }

    fn serve_other_ranks(&self, failure: Option<&Error>) -> Result<()> {
        self.model.serve_other_ranks(failure)
    }

    /// Fills the batch, and samples one more token of each sequence in it. Returns the completions that have ended.
    fn step(&mut self) -> Result<Vec<(usize, Generated)>> {
        if self.is_idle() {
            return Ok(Vec::new());
        }
        self.model.allocate_cache()?;
        self.admit_waiting()?;
        self.reserve_next_tokens();
        if !self.waiting.is_empty() {
            self.occupancy.busy_rows += self.running.len() as u64;
            self.occupancy.all_rows += self.model.size.sequences as u64;
        }
        if !self.running.is_empty() {
            let sampled = self.decode()?;
            self.append(0, sampled);
        }
        Ok(std::mem::take(&mut self.finished))
    }
}

impl<'run> ContinuousBatch<'run> {
    pub fn new(mut model: GatheredModel, sampling: &Sampling, has_stopped: StopCheck<'run>) -> Result<Self> {
        model.merge_weights()?;
        Ok(Self {
            model,
            sampling: sampling.clone(),
            has_stopped,
            running: Vec::new(),
            waiting: VecDeque::new(),
            kept: KeptCaches::default(),
            admissions: 0,
            finished: Vec::new(),
            streamed: Vec::new(),
            occupancy: Occupancy::default(),
        })
    }

    /// Queues a stream, whose tokens `take_streamed` returns under `id`.
    pub fn submit_stream(&mut self, id: usize, stream: Stream) -> Result<()> {
        // A client's token ids must not reach the images of a job that shares the base.
        if has_images(&stream.prompt) {
            bad_input!("a token lies outside the model's vocabulary of {}", self.model.spec.vocabulary);
        }
        self.enqueue(Sequence::of_stream(id, stream))
    }

    /// Returns the tokens that streams have got since the last call, in the order in which they were sampled.
    pub fn take_streamed(&mut self) -> Vec<(usize, StreamedToken)> {
        std::mem::take(&mut self.streamed)
    }

    /// Removes the sequence `id`, if it has not ended, and frees its pages.
    pub fn cancel(&mut self, id: usize) {
        if let Some(row) = self.running.iter().position(|own| own.sequence.id == id) {
            self.running.swap_remove(row);
        }
        self.waiting.retain_mut(|group| {
            group.samples.retain(|sequence| sequence.id != id);
            !group.samples.is_empty()
        });
    }

    /// Returns the number of sequences that are not in the batch yet.
    pub fn waiting(&self) -> usize {
        self.waiting.iter().map(|group| group.samples.len()).sum()
    }

    /// Returns the bytes of the KV cache and the recurrent states.
    pub fn cache_bytes(&self) -> u64 {
        self.model.cache_bytes()
    }

    fn enqueue(&mut self, sequence: Sequence) -> Result<()> {
        if let Some(group) =
            self.waiting.back_mut().filter(|group| group.samples[0].tokens == sequence.tokens)
            && group.samples[0].max_tokens == sequence.max_tokens
        {
            self.kept.end_episode(sequence.id);
            group.samples.push_back(sequence);
            return Ok(());
        }
        let vocabulary = self.model.spec.vocabulary;
        if let Some(token) = self.model.spec.unknown_token(sequence.tokens.iter().copied()) {
            bad_input!("token {token} lies outside the model's vocabulary of {vocabulary}");
        }
        if sequence.tokens.is_empty() || self.model.size.sequences == 0 {
            return Err(Error::Failure(
                "a prompt is empty or was not planned for, which is a bug in zrl".into(),
            ));
        }
        if sequence.longest() > self.model.size.longest {
            self.give_up_cache();
            self.model.grow_for(sequence.longest());
        }

        self.kept.note_prompt(&sequence.tokens);
        let layout = self.model.spec.arrangement;
        match self.kept.take_for_turn(sequence.id, &sequence.tokens) {
            Progress::Part(cache) if is_outgrown(layout, &cache, &sequence.tokens) => {
                self.waiting.push_front(WaitingGroup::of(sequence, Progress::Nothing))
            }
            Progress::Nothing => self.waiting.push_back(WaitingGroup::of(sequence, Progress::Nothing)),
            // A sequence that holds pages goes first, since only its end frees them.
            progress => self.waiting.push_front(WaitingGroup::of(sequence, progress)),
        }
        Ok(())
    }

    /// Lets waiting sequences join until the batch or the cache is full. A sequence may end with its first token.
    fn admit_waiting(&mut self) -> Result<()> {
        let layout = self.model.spec.arrangement;
        loop {
            let is_stale = |own: &RunningSequence| is_outgrown(layout, &own.cache, &own.sequence.tokens);
            while let Some(row) = self.running.iter().position(is_stale) {
                self.preempt(row);
            }
            if self.waiting.is_empty() || self.running.len() >= self.model.size.sequences {
                return Ok(());
            }
            if self.model.spec.has_encoder() {
                self.start_next_sample(CachedSequence::default());
            } else if !(self.start_prefilled_samples()?
                || self.prefill_next_groups()?
                || self.evict_unneeded())
            {
                if !self.running.is_empty() {
                    return Ok(());
                } else if !self.evict_needed() {
                    return Err(Error::Failure(
                        "a prompt does not fit the empty KV cache, which is a bug in zrl".into(),
                    ));
                }
            }
        }
    }

    /// Starts the first waiting samples whose prompts are prefilled, with one token each. Returns whether there were any.
    fn start_prefilled_samples(&mut self) -> Result<bool> {
        let first_row = self.running.len();
        let mut all_logits = Vec::new();
        while self.running.len() < self.model.size.sequences
            && let Some(WaitingGroup { samples, progress: Progress::Prefilled(prompt, logits) }) =
                self.waiting.front_mut()
        {
            let is_last = samples.len() == 1;
            // The last sample takes the prompt's pages over, and the others fork them.
            let mut cache = if is_last { std::mem::take(prompt) } else { prompt.clone() };
            if !self.model.pages.reserve(&mut cache, samples[0].tokens.len(), self.running.len()) {
                *prompt = cache;
                break;
            }
            if is_last && samples[0].is_turn_of_episode && samples[0].is_first_turn(&self.sampling) {
                self.kept.keep_first_prompt(&samples[0].tokens, &cache, logits);
            }
            all_logits.push(logits.shallow_clone());
            self.start_next_sample(cache);
        }
        if all_logits.is_empty() {
            return Ok(false);
        }
        let logits = Tensor::f_stack(&all_logits, 0)?;
        let sampled = sample_each(&self.sequences_from(first_row), &logits, self.sampling.sampler)?;
        self.append(first_row, sampled);
        Ok(true)
    }

    fn start_next_sample(&mut self, cache: CachedSequence) {
        let sequence = self.waiting.front_mut().and_then(|group| group.samples.pop_front());
        self.waiting.pop_front_if(|group| group.samples.is_empty());
        self.admissions += 1;
        self.running.extend(sequence.map(|sequence| RunningSequence {
            sequence,
            cache,
            admission: self.admissions,
        }));
    }

    /// Prefills one pack of the first waiting prompts. Returns false if the very first is prefilled already, or has no room.
    fn prefill_next_groups(&mut self) -> Result<bool> {
        self.prefill_common_prefix()?;
        let most_held = self.model.most_held();
        let mut sequences: Vec<PrefilledSequence> = Vec::new();
        let mut held = self.running.len();
        let mut new_tokens = 0;
        let mut keys = 0;
        for WaitingGroup { samples, progress } in &mut self.waiting {
            let tokens = &samples[0].tokens;
            let mut from_prefix = self.kept.common_prefix.clone().unwrap_or_default();
            let cache = match progress {
                Progress::Nothing => &mut from_prefix,
                Progress::Part(cache) => cache,
                Progress::Prefilled(..) => break,
            };
            let shared = sequences.last().map_or(0, |last| common_prefix_len(last.tokens, tokens));
            new_tokens += tokens.len() - shared.max(cache.len());
            keys += tokens.len();
            // A pack's cost is counted as in `Example::cost`.
            let is_full = new_tokens.max(keys / 2) > self.sampling.micro_tokens || held >= most_held;
            let past = cache.pages_so_far();
            if (is_full && !sequences.is_empty()) || !self.model.pages.reserve(cache, tokens.len(), held) {
                break;
            }
            sequences.push(PrefilledSequence { tokens, past, cache: std::mem::take(cache) });
            held += samples.len();
        }
        if sequences.is_empty() {
            return Ok(false);
        }

        let logits = self.model.prefill(&sequences)?.f_unbind(0)?;
        let caches: Vec<_> = sequences.into_iter().map(|sequence| sequence.cache).collect();
        for (group, (cache, logits)) in self.waiting.iter_mut().zip(caches.into_iter().zip(logits)) {
            group.progress = Progress::Prefilled(cache, logits);
        }
        Ok(true)
    }

    /// Caches the tokens with which all prompts begin, if several prompts will share them.
    fn prefill_common_prefix(&mut self) -> Result<()> {
        let mut new_groups = self.waiting.iter().filter(|group| matches!(group.progress, Progress::Nothing));
        let mut cache = CachedSequence::default();
        if let Some(tokens) = self.kept.uncached_prefix()
            && self.model.spec.arrangement == PackLayout::Causal
            && new_groups.nth(1).is_some()
            && self.model.pages.reserve(&mut cache, tokens.len(), self.running.len())
        {
            let sequence =
                PrefilledSequence { tokens, past: CachedSequence::default(), cache: cache.clone() };
            let _ = self.model.prefill(&[sequence])?;
            self.kept.common_prefix = Some(cache);
        }
        Ok(())
    }

    /// Gives each running sequence room for its newest token, at the cost of those that joined last.
    fn reserve_next_tokens(&mut self) {
        let mut row = 0;
        while let Some(RunningSequence { sequence, cache, .. }) = self.running.get_mut(row) {
            if cache.len() == sequence.tokens.len()
                || self.model.pages.reserve(cache, sequence.tokens.len(), 0)
            {
                row += 1;
            } else if !(self.evict_unneeded() || self.evict_needed()) {
                let newest =
                    (0..self.running.len()).max_by_key(|&row| self.running[row].admission).unwrap_or(row);
                self.preempt(newest);
                row = row.min(newest);
            }
        }
    }

    fn preempt(&mut self, row: usize) {
        let RunningSequence { sequence, .. } = self.running.swap_remove(row);
        self.waiting.push_front(WaitingGroup::of(sequence, Progress::Nothing));
    }

    /// Evicts a prompt that was prefilled in case it is needed, or ahead of its turn. Returns whether there was one.
    fn evict_unneeded(&mut self) -> bool {
        let mut ahead =
            self.waiting.iter_mut().skip(1).filter(|group| matches!(group.progress, Progress::Prefilled(..)));
        self.kept.evict_first_prompt()
            || ahead.next_back().map(|group| group.progress = Progress::Nothing).is_some()
    }

    /// Evicts any other cache of a sequence that is not running. Returns whether there was one.
    fn evict_needed(&mut self) -> bool {
        let mut holders =
            self.waiting.iter_mut().filter(|group| !matches!(group.progress, Progress::Nothing));
        self.kept.evict_needed()
            || holders.next_back().map(|group| group.progress = Progress::Nothing).is_some()
    }

    /// Makes all sequences let go of the cache, which is about to be replaced.
    fn give_up_cache(&mut self) {
        while !self.running.is_empty() {
            self.preempt(0);
        }
        self.waiting.iter_mut().for_each(|group| group.progress = Progress::Nothing);
        self.kept.evict_all();
    }

    fn decode(&self) -> Result<Vec<StreamedToken>> {
        let sampler = self.sampling.sampler;
        let sequences = self.sequences_from(0);
        if self.model.spec.has_encoder() {
            let parts: Vec<_> = sequences.iter().map(|own| own.prompt_and_completion()).collect();
            let logits = self.model.decode_without_cache(&parts, self.sampling.micro_tokens)?;
            return sample_each(&sequences, &logits, sampler);
        }
        let newest: Vec<_> =
            self.running.iter().map(|own| (&own.sequence.tokens[..own.cache.len()], &own.cache)).collect();
        let rows = sampled_rows(&sequences);
        if sequences.iter().any(|own| own.stream.is_some()) {
            return sample_each(&sequences, &self.model.decode_to_logits(&newest, rows)?, sampler);
        }
        Ok(self.model.decode(&newest, &sampler, rows)?.into_iter().map(Into::into).collect())
    }

    fn sequences_from(&self, first_row: usize) -> Vec<&Sequence> {
        self.running[first_row..].iter().map(|own| &own.sequence).collect()
    }

    /// Appends a token to each sequence from `first_row` on. The last row takes the place of one that ends, so few states move.
    fn append(&mut self, first_row: usize, tokens: Vec<StreamedToken>) {
        for (row, token) in (first_row..self.running.len()).zip(tokens).rev() {
            let sequence = &mut self.running[row].sequence;
            let is_last = sequence.ends_with(&token.sampled, &self.has_stopped);
            if sequence.stream.is_some() {
                self.streamed.push((sequence.id, StreamedToken { is_last, ..token }));
            }
            if is_last {
                let RunningSequence { sequence, cache, .. } = self.running.swap_remove(row);
                if sequence.is_turn_of_episode {
                    self.kept.keep_turn(sequence.id, sequence.tokens, cache);
                }
                self.finished.push((sequence.id, sequence.generated));
            }
        }
    }
}

/// Returns whether a sequence has crossed LongRoPE's threshold since it was cached, so that all its keys must be computed again.
fn is_outgrown(layout: PackLayout, cache: &CachedSequence, tokens: &[u32]) -> bool {
    layout.root_for(cache.len()) != layout.root_for(tokens.len())
}

impl WaitingGroup {
    fn of(sequence: Sequence, progress: Progress) -> Self {
        Self { samples: [sequence].into(), progress }
    }
}

//! The size of a generation, and of the KV cache that it gets within some memory.

use std::collections::BTreeSet;

use super::ModelSpec;
use crate::ops::Compute;
use crate::pack::{CacheSize, PAGE_TOKENS, PageKind};

/// Prompts are prefilled this far ahead of their turn, as a share of the batch, so that a prefill has several of them.
const PREFILLED_AHEAD: usize = 8;

/// All that one rank would hold at once if no sequence ever had to wait for memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct GenerationSize {
    /// The number of sequences that are decoded at once.
    pub sequences: usize,
    /// The number that have a part of the cache. The others among them are prefilled, or wait for a tool.
    pub held: usize,
    /// The most tokens in one sequence, with its prompt.
    pub longest: usize,
    /// The tokens of all that are held, of which a prompt counts once for all its samples.
    pub tokens: usize,
}

/// The size of a prefill's pack that room is left for, unless one prompt is longer.
const PREFILL_TOKENS: usize = 8192;

impl GenerationSize {
    /// Returns the most tokens of a prefill that room is left for.
    pub fn prefill_tokens(self) -> usize {
        self.tokens.min(PREFILL_TOKENS).max(self.longest)
    }

    /// Returns the size for `samples` completions in all, whose distinct prompts have these lengths.
    pub fn of_completions(
        batch_size: usize,
        samples: usize,
        prompt_lengths: Vec<usize>,
        max_tokens: usize,
    ) -> Self {
        let held = samples.min(batch_size + batch_size / PREFILLED_AHEAD);
        Self::holding(batch_size, held, prompt_lengths, max_tokens)
    }

    /// Returns the size for episodes, all of which keep their cache between their turns.
    pub fn of_episodes(batch_size: usize, prompt_lengths: Vec<usize>, max_tokens: usize) -> Self {
        Self::holding(batch_size, prompt_lengths.len(), prompt_lengths, max_tokens)
    }

    fn holding(batch_size: usize, held: usize, mut prompt_lengths: Vec<usize>, max_tokens: usize) -> Self {
        prompt_lengths.sort_unstable();
        Self {
            sequences: batch_size.min(held),
            held,
            longest: prompt_lengths.last().unwrap_or(&0) + max_tokens,
            tokens: prompt_lengths.iter().rev().take(held).sum::<usize>() + held * max_tokens,
        }
    }

    /// Returns a size with room for a sequence of `tokens` tokens, if each of the others turns out longer by as much.
    pub fn grown_for(self, tokens: usize) -> Self {
        let longest = tokens.max(self.longest + self.longest / 4);
        Self { longest, tokens: self.tokens + self.held * (longest - self.longest), ..self }
    }

    /// Returns this size with a cache that is at least as large as `other`'s.
    pub fn at_least(self, other: Self) -> Self {
        Self {
            sequences: self.sequences,
            held: self.held.max(other.held),
            longest: self.longest.max(other.longest),
            tokens: self.tokens.max(other.tokens),
        }
    }

    /// Returns the largest useful cache within `bytes`. It always has room for the longest sequence, whatever that takes.
    pub fn cache_within(self, spec: &ModelSpec, compute: Compute, bytes: u64) -> CacheSize {
        let least = self.cache_with_share(spec, 0.0);
        let [least_bytes, full_bytes] =
            [&least, &self.cache_with_share(spec, 1.0)].map(|cache| cache_bytes(cache, spec, compute));
        let share = bytes.saturating_sub(least_bytes) as f64 / (full_bytes - least_bytes).max(1) as f64;
        self.cache_with_share(spec, share.min(1.0))
    }

    /// Returns the bytes of `cache_within`.
    pub fn cache_bytes_within(self, spec: &ModelSpec, compute: Compute, bytes: u64) -> u64 {
        cache_bytes(&self.cache_within(spec, compute, bytes), spec, compute)
    }

    /// A `share` of 0 gives the smallest cache with which generation can go on, and 1 the largest that it could use.
    fn cache_with_share(self, spec: &ModelSpec, share: f64) -> CacheSize {
        let between =
            |least: usize, most: usize| least + (most.saturating_sub(least) as f64 * share) as usize;
        let pages_of = |kind: PageKind| {
            let of_longest = kind.most_pages(self.longest);
            // A sequence may begin and end within a page, and the batch keeps one free for each to grow into.
            let of_all = (self.tokens / PAGE_TOKENS).min((self.held + 1) * of_longest) + 3 * (self.held + 1);
            // Beside the longest sequence, there are page 0, a copy of a shared page, and a window's next page.
            (kind, between(of_longest + 3, of_all + 3))
        };
        let kinds: BTreeSet<_> = spec.cached_layers.iter().map(|layer| layer.heads.page_kind()).collect();
        // Beside the sequences, a prompt and the common prefix of all prompts have a state.
        let states = if spec.recurrent_state_len == 0 { 0 } else { between(2, self.held + 2) };
        CacheSize { pages: kinds.into_iter().map(pages_of).collect(), states }
    }
}

fn cache_bytes(cache: &CacheSize, spec: &ModelSpec, compute: Compute) -> u64 {
    let mut elements = 0;
    for &(kind, pages) in &cache.pages {
        let layers = spec.cached_layers.iter().filter(|layer| layer.heads.page_kind() == kind).count();
        elements += 2 * layers * pages * PAGE_TOKENS * kind.width;
    }
    (elements * compute.kind.elt_size_in_bytes() + cache.states * spec.recurrent_state_len * size_of::<f32>())
        as u64
}

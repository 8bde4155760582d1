//! Builds the packs of a generation: those that prefill prompts, and those that decode one token of each sequence.

use std::ops::Range;

use super::cache_access::{CacheAccess, Decode, PageTables, Prefill, PrefillRows, StateAfter};
use super::image_tokens::has_images;
use super::pages::{CachedSequence, PageAllocator};
use super::{Pack, PackLayout, Segment, Target};

/// One sequence of a prefill.
pub(crate) struct PrefilledSequence<'step> {
    /// All its tokens, with those that are cached already.
    pub tokens: &'step [u32],
    /// The pages of the cached tokens, as they were before room was reserved for the rest.
    pub past: CachedSequence,
    pub cache: CachedSequence,
}

/// The shape of a decoding step. A CUDA graph needs one that does not depend on the sequences.
#[derive(Clone, Copy)]
pub(crate) struct DecodingShape {
    pub rows: usize,
    /// The most tokens in a sequence.
    pub longest: usize,
}

impl Pack {
    /// Returns the pack that computes the tokens of each sequence that are not cached yet, and yields the logits after each.
    pub(crate) fn for_prefill(
        sequences: &[PrefilledSequence],
        allocator: &PageAllocator,
        layout: PackLayout,
    ) -> Self {
        // Sequences that continue the same tokens have one trie, and read the past of the first of them.
        let mut pasts: Vec<&PrefilledSequence> = Vec::new();
        let mut trie = Self::new();
        for sequence in sequences {
            let known = pasts.iter().position(|other| other.continues_as(sequence, layout));
            let root = known.unwrap_or(pasts.len());
            if known.is_none() {
                pasts.push(sequence);
            }
            trie.push_open_to(root, &sequence.tokens[sequence.past.len()..]);
        }
        let mut past_keys = Vec::new();
        let mut cached_tokens = 0;
        for sequence in &pasts {
            past_keys.push(cached_tokens..cached_tokens + sequence.past.len() as u32);
            cached_tokens += sequence.past.len() as u32;
        }

        let mut pack = Self::of_logits();
        for Segment { tokens, keys, root } in &trie.segments {
            let first_key = pack.keys.len();
            pack.keys.extend(
                past_keys[*root].clone().chain(trie.keys[keys.clone()].iter().map(|key| cached_tokens + key)),
            );
            pack.positions
                .extend(trie.positions[tokens.clone()].iter().map(|own| past_keys[*root].len() as u32 + own));
            pack.cached_tails.push(tail_of(&pasts[*root].tokens[..pasts[*root].past.len()]));
            let root = layout.root_for(pasts[*root].tokens.len());
            pack.segments.push(Segment { tokens: tokens.clone(), keys: first_key..pack.keys.len(), root });
        }

        let paths: Vec<_> = trie.paths().collect();
        let rows = allocator
            .kinds()
            .enumerate()
            .map(|(index, kind)| (kind, prefill_rows(index, &pasts, sequences, &paths)));
        let initial_state = |(sequence, keys): (&&PrefilledSequence, &Range<u32>)| {
            Some(StateAfter { key: keys.clone().last()?, slot: sequence.cache.state_slot()? })
        };
        let final_state = |(sequence, path): (&PrefilledSequence, &&[u32])| {
            Some(StateAfter { key: cached_tokens + path.last()?, slot: sequence.cache.state_slot()? })
        };
        pack.cache_access = CacheAccess::Prefill(Prefill {
            cached_tokens: cached_tokens as usize,
            rows: rows.collect(),
            initial_states: pasts.iter().zip(&past_keys).filter_map(initial_state).collect(),
            final_states: sequences.iter().zip(&paths).filter_map(final_state).collect(),
        });
        pack.tokens = trie.tokens;
        pack.targets = trie.targets;
        pack
    }

    /// Returns the pack of one decoding step. Each sequence comes with its tokens, for the last of which it has reserved room.
    pub(crate) fn for_decoding(
        sequences: &[(&[u32], &CachedSequence)],
        shape: DecodingShape,
        allocator: &PageAllocator,
        layout: PackLayout,
    ) -> Self {
        allocator.line_up_states(sequences.iter().map(|&(_, cache)| cache));
        let mut pack = Self::of_logits();
        for row in 0..shape.rows {
            let (tokens, length) =
                sequences.get(row).map_or((&[][..], 1), |&(tokens, cache)| (tokens, cache.len()));
            let (&token, earlier) = tokens.split_last().unwrap_or((&0, &[]));
            pack.cached_tails.push(tail_of(earlier));
            pack.tokens.push(token);
            pack.positions.push(length as u32 - 1);
            pack.segments.push(Segment { tokens: row..row + 1, keys: 0..0, root: layout.root_for(length) });
            pack.targets.push(Target { after: row as u32, token: 0 });
        }

        let mut tables = Vec::new();
        for (index, kind) in allocator.kinds().enumerate() {
            let mut own = PageTables { width: kind.most_pages(shape.longest), ..PageTables::default() };
            for (row, (_, cache)) in sequences.iter().enumerate() {
                let (first_cached, pages) = cache.pages(index);
                own.pages.extend(pages.map(|page| page as i32));
                own.pages.resize((row + 1) * own.width, 0);
                own.starts.push((kind.visible(cache.len()).start - first_cached) as i32);
                own.ends.push((cache.len() - first_cached) as i32);
            }
            // A row of padding writes to row 1 of page 0, and attends to that alone. Row 0 stands for masked keys.
            own.pages.resize(shape.rows * own.width, 0);
            own.starts.resize(shape.rows, 1);
            own.ends.resize(shape.rows, 2);
            tables.push((kind, own));
        }
        pack.cache_access =
            CacheAccess::Decode(Decode { tables, sequences: sequences.len(), advances_states: true });
        pack
    }

    pub(crate) fn prefill(&self) -> Option<&Prefill> {
        if let CacheAccess::Prefill(prefill) = &self.cache_access { Some(prefill) } else { None }
    }

    pub(crate) fn decode(&self) -> Option<&Decode> {
        if let CacheAccess::Decode(decode) = &self.cache_access { Some(decode) } else { None }
    }

    pub(crate) fn advance_states(&mut self, advances: bool) {
        if let CacheAccess::Decode(decode) = &mut self.cache_access {
            decode.advances_states = advances;
        }
    }

    pub(crate) fn is_decoding(&self) -> bool {
        self.decode().is_some()
    }
}

impl PrefilledSequence<'_> {
    fn continues_as(&self, other: &Self, layout: PackLayout) -> bool {
        self.tokens[..self.past.len()] == other.tokens[..other.past.len()]
            && layout.root_for(self.tokens.len()) == layout.root_for(other.tokens.len())
    }
}

/// An image moves the positions of all tokens after it, so a sequence that has one is kept whole.
fn tail_of(tokens: &[u32]) -> Vec<u32> {
    if has_images(tokens) {
        return tokens.into();
    }
    tokens[tokens.len().saturating_sub(Pack::MOST_EARLIER_TOKENS)..].into()
}

/// `paths` has the indices in the pack of each sequence's new tokens.
fn prefill_rows(
    kind: usize,
    pasts: &[&PrefilledSequence],
    sequences: &[PrefilledSequence],
    paths: &[&[u32]],
) -> PrefillRows {
    let mut rows = PrefillRows::default();
    for PrefilledSequence { past, .. } in pasts {
        rows.cached.extend((0..past.len()).map(|position| past.row(kind, position)));
    }
    for (PrefilledSequence { past, cache, .. }, path) in sequences.iter().zip(paths) {
        let (first_cached, _) = cache.pages(kind);
        for position in first_cached.max(past.len())..cache.len() {
            rows.stored_tokens.push(path[position - past.len()]);
            rows.stored_rows.push(cache.row(kind, position));
        }
    }
    rows
}

//! One rank's part of a pack that several ranks share, which is context parallelism.
//!
//! Each rank computes on a run of consecutive tokens, and scores the targets that those predict. Its `Pack` still describes the whole
//! trie, which a token mixer needs once the ranks have exchanged their tokens for heads.

use std::ops::Range;

use super::{Pack, PackSplit, SamplingMasks, Segment, Target};

impl PackSplit {
    pub fn ranks(&self) -> usize {
        self.targets_by_rank.len()
    }
}

/// Splits `0..count` into `parts` ranges whose lengths differ by at most one, the longer ones first, and returns that with this `index`.
pub(crate) fn even_part(count: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (count / parts) + index.min(count % parts);
    start(index)..start(index + 1)
}

/// Returns the index of the `even_part` that contains `item`.
pub(crate) fn even_part_of(count: usize, parts: usize, item: usize) -> usize {
    let (short, long_parts) = (count / parts, count % parts);
    match item.checked_sub(long_parts * (short + 1)) {
        Some(after_long_parts) => long_parts + after_long_parts / short,
        None => item / (short + 1),
    }
}

impl Pack {
    /// Returns a pack of one token, with which a rank that has no rows still runs the stages in which others need it.
    pub(crate) fn placeholder() -> Self {
        let mut pack = Self::new();
        pack.push_open_to(0, &[0]);
        pack
    }

    /// Returns a copy with at least so many `tokens`. The padding is a sequence of its own, on which no result depends.
    pub(crate) fn padded(&self, tokens: usize) -> Self {
        let mut pack = self.copy_for_a_pass();
        let padding = pack.tokens.len()..tokens;
        if !padding.is_empty() {
            let keys = pack.keys.len()..pack.keys.len() + padding.len();
            pack.keys.extend(padding.clone().map(|index| index as u32));
            pack.positions.extend(0..padding.len() as u32);
            pack.tokens.resize(tokens, 0);
            pack.segments.push(Segment { tokens: padding, keys, root: 0 });
        }
        pack
    }

    /// Returns the part of one `rank` in a group of `ranks`, none of which may be left without a token. Its targets count their positions
    /// from its first token. A rank that has none gets a placeholder, so that it runs the LM head as the others do.
    pub(crate) fn into_part(mut self, ranks: usize, rank: usize) -> Self {
        let mut targets_by_rank = vec![Vec::new(); ranks];
        for (index, target) in (0..).zip(&self.targets) {
            targets_by_rank[even_part_of(self.tokens.len(), ranks, target.after as usize)].push(index);
        }
        let first_token = even_part(self.tokens.len(), ranks, rank).start as u32;
        let own = targets_by_rank[rank].iter().map(|&index| self.targets[index as usize]);
        self.targets = own.map(|target| Target { after: target.after - first_token, ..target }).collect();
        if self.targets.is_empty() {
            self.targets.push(Target { after: 0, token: 0 });
        }

        let masks: Vec<_> = self.sampling_masks.iter().collect();
        let mut sampling_masks = SamplingMasks::default();
        for mask in targets_by_rank[rank].iter().filter_map(|&index| masks.get(index as usize)) {
            sampling_masks.push(mask);
        }
        self.sampling_masks = sampling_masks;
        self.split = Some(PackSplit { rank, targets_by_rank });
        self
    }

    /// Returns the tokens that this rank computes on.
    pub(crate) fn own_tokens(&self) -> Range<usize> {
        let (ranks, rank) = self.split.as_ref().map_or((1, 0), |split| (split.ranks(), split.rank));
        even_part(self.tokens.len(), ranks, rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn even_parts_cover_every_item_once_and_know_their_items() {
        for (count, parts) in (0..20).flat_map(|count| (1..8).map(move |parts| (count, parts))) {
            let ranges: Vec<_> = (0..parts).map(|index| even_part(count, parts, index)).collect();
            assert!(ranges.iter().cloned().flatten().eq(0..count));
            assert!(ranges[0].len() <= ranges[parts - 1].len() + 1);
            assert!((0..count).all(|item| ranges[even_part_of(count, parts, item)].contains(&item)));
        }
    }
}

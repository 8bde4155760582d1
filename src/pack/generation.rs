//! Builds the packs of a generation: those that prefill prompts, and those that decode one token of each sequence.

use super::cache_access::{CacheAccess, CommonPrefix, Prefill, PrefilledPrompt};
use super::{Pack, PackLayout, Segment, Target};

impl Pack {
    /// Returns the pack that fills each slot with its prompt, and yields the logits that follow each prompt.
    pub(crate) fn for_prefill(prompts: &[(usize, &[u32])], prefix: CommonPrefix, layout: PackLayout) -> Self {
        let reused = prefix.reused_tokens();
        let mut trie = Self::new();
        for (_, tokens) in prompts {
            trie.push_open(tokens[reused..].into(), layout);
        }
        let after_prefix = |own: &[u32]| -> Vec<u32> {
            (0..reused as u32).chain(own.iter().map(|&key| key + reused as u32)).collect()
        };

        let mut pack = Self::of_logits();
        for segment in &trie.segments {
            let first_key = pack.keys.len();
            pack.keys.extend(after_prefix(&trie.keys[segment.keys.clone()]));
            pack.segments.push(Segment { keys: first_key..pack.keys.len(), ..segment.clone() });
        }
        let prefilled = |(&(slot, _), path)| PrefilledPrompt { slot, keys: after_prefix(path) };
        let prompts = prompts.iter().zip(trie.paths()).map(prefilled).collect();
        pack.cache_access = CacheAccess::Prefill(Prefill { prefix, prompts });
        pack.positions = trie.positions.iter().map(|&position| position + reused as u32).collect();
        pack.tokens = trie.tokens;
        pack.targets = trie.targets;
        pack
    }

    /// Returns the pack of one decoding step. Each slot gives its sequence's newest token, and that token's position.
    pub(crate) fn for_decoding(
        newest: impl Iterator<Item = (u32, usize)>,
        slot_lengths: Vec<usize>,
        layout: PackLayout,
    ) -> Self {
        let mut pack = Self::of_logits();
        for (slot, (token, position)) in newest.enumerate() {
            pack.tokens.push(token);
            pack.positions.push(position as u32);
            pack.segments.push(Segment {
                tokens: slot..slot + 1,
                keys: 0..0,
                root: layout.root_for(position + 1),
            });
            pack.targets.push(Target { after: slot as u32, token: 0 });
        }
        pack.cache_access = CacheAccess::Decode { slot_lengths };
        pack
    }

    pub(crate) fn prefill(&self) -> Option<&Prefill> {
        if let CacheAccess::Prefill(prefill) = &self.cache_access { Some(prefill) } else { None }
    }

    pub(crate) fn is_decoding(&self) -> bool {
        matches!(self.cache_access, CacheAccess::Decode { .. })
    }
}

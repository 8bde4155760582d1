//! How state flows through a recurrent layer: along a pack's trie, and during generation from one pack to the next.

use std::collections::BTreeSet;

use tch::Tensor;

use crate::data::Pack;

/// What a Gated DeltaNet layer keeps between the packs of a generation.
#[derive(Default)]
pub(crate) struct RecurrentCache {
    pub(super) convolution: SavedStates,
    pub(super) delta_rule: SavedStates,
}

/// The states of one operation after some tokens.
#[derive(Default)]
pub(super) struct SavedStates {
    /// The KV cache slot of each of those tokens.
    pub slots: Vec<u32>,
    /// The states, along the first dimension. There are none before the first pack.
    pub values: Option<Tensor>,
}

/// A point in a sequence, after which a recurrence has a state.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum After {
    /// The sequence has no token yet, and its state is zero.
    Nothing,
    /// The token came in an earlier pack, and has this index in `SavedStates`.
    Saved(usize),
    /// The token has this index in the pack.
    Token(usize),
}

/// The links between a pack's tokens and the states before and after it.
pub(super) struct Lineage {
    /// The point from which each token continues.
    pub predecessors: Vec<After>,
    /// The points whose states later packs need, each with its KV cache slot.
    pub continued: Vec<(u32, After)>,
}

impl Lineage {
    pub fn new(pack: &Pack, saved: &SavedStates) -> Self {
        // A pack's own tokens take consecutive slots, which outside generation are their indices.
        let first_slot =
            pack.segments.first().map_or(0, |first| pack.keys[first.keys.end - first.tokens.len()]);
        let locate = |slot: u32| match slot.checked_sub(first_slot) {
            Some(token) => After::Token(token as usize),
            None => saved.slots.iter().position(|&own| own == slot).map_or(After::Nothing, After::Saved),
        };

        let mut predecessors = Vec::new();
        for segment in &pack.segments {
            predecessors.push(pack.parent_of(segment).map_or(After::Nothing, locate));
            predecessors.extend((segment.tokens.start..segment.tokens.end - 1).map(After::Token));
        }
        let end_slot = first_slot + pack.tokens.len() as u32;
        let slots: BTreeSet<_> =
            pack.continued_slots.iter().copied().filter(|&slot| slot < end_slot).collect();
        Self { predecessors, continued: slots.into_iter().map(|slot| (slot, locate(slot))).collect() }
    }
}

//! How state flows through a recurrent layer: along a pack's trie, and during generation from one pack to the next.

use std::collections::BTreeSet;

use tch::Tensor;

use crate::error::{Error, Result};
use crate::ops::Compute;
use crate::pack::{Decode, Pack, Prefill, Upload};

/// A recurrent operation keeps each sequence's state here during generation, in place of a KV cache.
pub(in crate::ops) struct RecurrentStates {
    slots: usize,
    /// The state in each slot, along the first dimension. The first prefill allocates them.
    pub(super) by_slot: Option<Tensor>,
}

/// The states of one operation after some tokens.
#[derive(Default)]
pub(in crate::ops) struct SavedStates {
    /// Each of those tokens, as `Pack::keys` names it.
    pub keys: Vec<u32>,
    /// The states, along the first dimension, if there are any.
    pub values: Option<Tensor>,
}

impl RecurrentStates {
    pub fn new(slots: usize) -> Self {
        Self { slots, by_slot: None }
    }

    /// Returns the states that a prefill continues from.
    pub fn before(&self, compute: Compute, prefill: &Prefill) -> Result<SavedStates> {
        if prefill.initial_states.is_empty() {
            return Ok(SavedStates::default());
        }
        let slots = compute.indices(prefill.initial_states.iter().map(|state| state.slot))?;
        let values = self.first_slots(self.slots)?.f_index_select(0, &slots)?;
        Ok(SavedStates { keys: initial_keys(prefill), values: Some(values) })
    }

    /// Stores the states that a prefill has computed at `Lineage::continued`.
    pub fn store(&mut self, compute: Compute, prefill: &Prefill, states: SavedStates) -> Result<()> {
        let Some(values) = states.values else { return Ok(()) };
        if self.by_slot.is_none() {
            let shape = [&[self.slots as i64], &values.size()[1..]].concat();
            self.by_slot = Some(Tensor::f_zeros(shape, (values.f_kind()?, compute.device))?);
        }
        let row_of = |key| states.keys.iter().take_while(|&&other| other != key).count() as u32;
        let rows = compute.indices(prefill.final_states.iter().map(|state| row_of(state.key)))?;
        let slots = compute.indices(prefill.final_states.iter().map(|state| state.slot))?;
        let _ = self.first_slots(self.slots)?.f_index_copy_(0, &slots, &values.f_index_select(0, &rows)?)?;
        Ok(())
    }

    /// Returns a view of the first slots' states, which a decoding step updates in place.
    pub fn first_slots(&self, count: usize) -> Result<Tensor> {
        let states =
            self.by_slot.as_ref().ok_or_else(|| Error::Failure("the states were not prefilled".into()))?;
        Ok(states.f_narrow(0, 0, count as i64)?)
    }
}

/// Returns the upload of a boolean column, which is true for each row of a decoding step whose state advances.
pub(in crate::ops) fn advancing_rows_upload<'pass>(
    pack: &'pass Pack,
    decode: &'pass Decode,
) -> Upload<'pass> {
    Upload::new("the rows whose states advance", (), || {
        let advances: Vec<_> =
            (0..pack.tokens.len()).map(|row| decode.advances_states && row < decode.sequences).collect();
        Ok(vec![Tensor::f_from_slice(&advances)?.f_view([-1, 1])?])
    })
}

fn initial_keys(prefill: &Prefill) -> Vec<u32> {
    prefill.initial_states.iter().map(|state| state.key).collect()
}

/// A point in a sequence, after which a recurrence has a state.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::ops) enum After {
    /// The sequence has no token yet, and its state is zero.
    Nothing,
    /// The token came in an earlier pack, and has this index in `SavedStates`.
    Saved(usize),
    /// The token has this index in the pack.
    Token(usize),
}

/// The links between a pack's tokens and the states before and after it.
pub(in crate::ops) struct Lineage {
    /// The point from which each token continues.
    pub predecessors: Vec<After>,
    /// The points whose states later packs need, each with its token's key.
    pub continued: Vec<(u32, After)>,
    /// The number of states from earlier packs.
    pub saved_states: usize,
}

impl Lineage {
    pub fn new(pack: &Pack) -> Self {
        let saved_keys = pack.prefill().map(initial_keys).unwrap_or_default();
        let first_key = pack.prefill().map_or(0, |prefill| prefill.cached_tokens as u32);
        let locate = |key: u32| match key.checked_sub(first_key) {
            Some(token) => After::Token(token as usize),
            None => saved_keys.iter().position(|&own| own == key).map_or(After::Nothing, After::Saved),
        };

        let mut predecessors = Vec::new();
        for segment in &pack.segments {
            predecessors.push(pack.parent_of(segment).map_or(After::Nothing, locate));
            predecessors.extend((segment.tokens.start..segment.tokens.end - 1).map(After::Token));
        }
        let mut continued = BTreeSet::new();
        if let Some(prefill) = pack.prefill() {
            continued.extend(prefill.final_states.iter().map(|state| state.key));
        }
        let continued = continued.into_iter().map(|key| (key, locate(key))).collect();
        Self { predecessors, continued, saved_states: saved_keys.len() }
    }
}

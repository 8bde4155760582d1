//! All that one stage remembers of a generation's sequences.

use tch::Tensor;

use super::DeviceCopies;
use super::kv::KvCache;
use super::recurrent::RecurrentStates;
use crate::error::{Error, Result};

/// A stage's caches. Those that its operations do not use stay empty.
pub(crate) struct StageCache {
    /// The keys and values of attention, and then those of its indexer if it has one.
    attention: Vec<KvCache>,
    pub(in crate::ops) convolution: RecurrentStates,
    pub(in crate::ops) delta_rule: RecurrentStates,
}

impl StageCache {
    pub fn new(attention: Vec<KvCache>, states: usize) -> Self {
        Self {
            attention,
            convolution: RecurrentStates::new(states),
            delta_rule: RecurrentStates::new(states),
        }
    }

    pub(in crate::ops) fn attention(&self, index: usize) -> Result<&KvCache> {
        self.attention
            .get(index)
            .ok_or_else(|| Error::Failure("a layer has no KV cache, which is a bug in zrl".into()))
    }

    pub fn copy_states(&self, copies: &DeviceCopies) -> Result<()> {
        self.states().try_for_each(|states| copies.apply(states, 0))
    }

    /// Yields every tensor that the stage has in the cache.
    pub(in crate::ops) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.attention.iter().flat_map(|cache| [&cache.keys, &cache.values]).chain(self.states())
    }

    fn states(&self) -> impl Iterator<Item = &Tensor> {
        self.convolution.by_slot.iter().chain(&self.delta_rule.by_slot)
    }
}

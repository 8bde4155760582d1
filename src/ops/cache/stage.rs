//! All that one stage remembers of a generation's sequences.

use super::kv::{CacheSize, KvCache};
use super::recurrent::RecurrentStates;
use crate::error::Result;

/// A stage's caches. Those that its operations do not use stay empty.
pub(crate) struct StageCache {
    pub(in crate::ops) attention: KvCache,
    pub(in crate::ops) convolution: RecurrentStates,
    pub(in crate::ops) delta_rule: RecurrentStates,
}

impl StageCache {
    pub fn new(size: CacheSize) -> Self {
        Self {
            attention: KvCache::new(size),
            convolution: RecurrentStates::new(size.slots),
            delta_rule: RecurrentStates::new(size.slots),
        }
    }

    /// Copies a sequence of so many `tokens` into another slot.
    pub fn copy_slot(&self, from: usize, to: usize, tokens: usize) -> Result<()> {
        self.attention.copy_slot(from, to, tokens)?;
        self.convolution.copy_slot(from, to)?;
        self.delta_rule.copy_slot(from, to)
    }
}

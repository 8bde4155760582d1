//! The KV cache of one layer. Each sequence of a generation owns a slot, which attention reads in place.

use tch::Tensor;

use crate::error::{Error, Result};
use crate::ops::{Compute, Heads};
use crate::pack::{CommonPrefix, Prefill};

/// The room that a generation needs.
#[derive(Clone, Copy)]
pub(crate) struct CacheSize {
    pub slots: usize,
    /// The most tokens in a sequence, with its prompt.
    pub tokens: usize,
}

impl CacheSize {
    /// Returns the number of tokens in a slot of a layer with these heads.
    pub fn slot_length(self, heads: Heads) -> usize {
        heads.window.map_or(self.tokens, |window| window.min(self.tokens))
    }
}

/// One layer's keys and values.
///
/// A slot is a ring, in which position `p` has the row `p % length`. Under a sliding window a new token thus replaces the
/// one that has left the window. Keys are stored after RoPE, so their order does not matter to attention.
pub(in crate::ops) struct KvCache {
    size: CacheSize,
    /// The keys and the values, of shape `[2, slots, slot length, width]`. The first prefill allocates them.
    stored: Option<Tensor>,
    /// The keys and the values of the `CommonPrefix`.
    prefix: Option<[Tensor; 2]>,
}

impl KvCache {
    pub fn new(size: CacheSize) -> Self {
        Self { size, stored: None, prefix: None }
    }

    /// Fills the prompts' slots from a pack's keys and values. Returns the rows that `Pack::keys` refers to.
    pub fn prefill(
        &mut self,
        compute: Compute,
        heads: Heads,
        prefill: &Prefill,
        own: [&Tensor; 2],
    ) -> Result<[Tensor; 2]> {
        let mut visible = own.map(Tensor::shallow_clone);
        match (prefill.prefix, &self.prefix) {
            (CommonPrefix::Reuse(_), Some(prefix)) => {
                for (visible, prefix) in visible.iter_mut().zip(prefix) {
                    *visible = Tensor::f_cat(&[prefix, visible], 0)?;
                }
            }
            (CommonPrefix::Keep(tokens), _) => {
                let copy = |rows: &Tensor| rows.f_narrow_copy(0, 0, tokens as i64);
                self.prefix = Some([copy(own[0])?, copy(own[1])?]);
            }
            _ => {}
        }

        let length = self.size.slot_length(heads);
        if self.stored.is_none() {
            let shape = [2, self.size.slots as i64, length as i64, own[0].size2()?.1];
            let options = (own[0].f_kind()?, compute.device);
            // The CPU's kernel reads only rows that were written, so the rest need never become resident.
            let is_lazy = compute.cpu().is_some();
            self.stored = Some(if is_lazy {
                Tensor::f_empty(shape, options)
            } else {
                Tensor::f_zeros(shape, options)
            }?);
        }
        let mut sources = Vec::new();
        let mut destinations = Vec::new();
        for prompt in &prefill.prompts {
            for (position, &key) in
                prompt.keys.iter().enumerate().skip(prompt.keys.len().saturating_sub(length))
            {
                sources.push(key);
                destinations.push((prompt.slot * length + position % length) as u32);
            }
        }
        let sources = compute.indices(sources)?;
        let destinations = compute.indices(destinations)?;
        for (slots, rows) in self.first_slots(self.size.slots)?.iter().zip(&visible) {
            let _ =
                slots.f_flatten(0, 1)?.f_index_copy_(0, &destinations, &rows.f_index_select(0, &sources)?)?;
        }
        Ok(visible)
    }

    /// Returns views of the keys and of the values, each of shape `[count, slot length, width]`.
    pub fn first_slots(&self, count: usize) -> Result<[Tensor; 2]> {
        let stored =
            self.stored.as_ref().ok_or_else(|| Error::Failure("the KV cache was not prefilled".into()))?;
        let slots = stored.f_narrow(1, 0, count as i64)?;
        Ok([slots.f_select(0, 0)?, slots.f_select(0, 1)?])
    }

    /// Copies a sequence of so many `tokens` into another slot.
    pub fn copy_slot(&self, from: usize, to: usize, tokens: usize) -> Result<()> {
        let Some(stored) = &self.stored else { return Ok(()) };
        let used = stored.f_narrow(2, 0, stored.size4()?.2.min(tokens as i64))?;
        Ok(used.f_select(1, to as i64)?.f_copy_(&used.f_select(1, from as i64)?)?)
    }
}

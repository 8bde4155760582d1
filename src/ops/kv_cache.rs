//! The KV cache of one layer, for generation.

use tch::Tensor;

use crate::error::Result;

/// One layer's keys and values of all tokens so far.
///
/// Tokens are stored in order of arrival, and a sequence refers to its own by index. Samples therefore share
/// their prompt's entries, and nothing has to move when one of them ends.
pub(crate) struct KvCache {
    capacity: i64,
    used: i64,
    /// The keys and the values. They are allocated on first use, when their width is known.
    stored: Option<[Tensor; 2]>,
}

impl KvCache {
    /// Makes an empty cache with a capacity of `tokens`.
    pub fn new(tokens: usize) -> Self {
        Self { capacity: tokens as i64, used: 0, stored: None }
    }

    /// Appends keys and values, and returns all keys and all values so far.
    pub(super) fn extend(&mut self, keys: &Tensor, values: &Tensor) -> Result<[Tensor; 2]> {
        let (tokens, width) = keys.size2()?;
        let empty = || Tensor::f_empty([self.capacity, width], (keys.f_kind()?, keys.device()));
        let [all_keys, all_values] = match &self.stored {
            Some(stored) => stored,
            None => &*self.stored.insert([empty()?, empty()?]),
        };

        all_keys.f_narrow(0, self.used, tokens)?.f_copy_(keys)?;
        all_values.f_narrow(0, self.used, tokens)?.f_copy_(values)?;
        self.used += tokens;
        Ok([all_keys.f_narrow(0, 0, self.used)?, all_values.f_narrow(0, 0, self.used)?])
    }
}

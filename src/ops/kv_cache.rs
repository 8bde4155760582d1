//! One layer's keys and values of the tokens so far, while answers are generated.

use tch::Tensor;

use crate::error::Result;

/// Tokens are stored in the order in which they come, and a sequence names its own by their places. So samples
/// share their prompt, and one that ends leaves nothing to move.
pub(crate) struct KvCache {
    room: i64,
    used: i64,
    /// Made on first use, when their width is known.
    stored: Option<[Tensor; 2]>,
}

impl KvCache {
    pub fn new(tokens: usize) -> Self {
        Self { room: tokens as i64, used: 0, stored: None }
    }

    /// Adds keys and values, and returns all so far.
    pub(super) fn extend(&mut self, keys: &Tensor, values: &Tensor) -> Result<[Tensor; 2]> {
        let (tokens, width) = keys.size2()?;
        let empty = || Tensor::f_empty([self.room, width], (keys.f_kind()?, keys.device()));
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

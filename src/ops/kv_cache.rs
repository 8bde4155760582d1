//! One layer's keys and values of the tokens so far, while answers are generated.

use tch::Tensor;

use super::Value;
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
    pub(super) fn extend(&mut self, new: [&Value; 2]) -> Result<[Value; 2]> {
        let like = &new[0].tensor;
        let (tokens, width) = like.size2()?;
        let empty = || Tensor::f_empty([self.room, width], (like.f_kind()?, like.device()));
        let stored = match &self.stored {
            Some(stored) => stored,
            None => self.stored.insert([empty()?, empty()?]),
        };
        for (stored, new) in stored.iter().zip(new) {
            stored.f_narrow(0, self.used, tokens)?.f_copy_(&new.tensor)?;
        }
        self.used += tokens;
        let [keys, values] =
            stored.each_ref().map(|stored| stored.f_narrow(0, 0, self.used).map(Value::constant));
        Ok([keys?, values?])
    }
}

//! The shape of a recurrent layer's heads, which all kernels of the delta rule share.

use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::head_share::HeadShare;
use crate::error::Result;

/// The head counts and head sizes of one layer of Gated DeltaNet or of Mamba-2.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeltaHeads {
    /// The number of query heads and of key heads, which divides the number of value heads.
    pub key: i64,
    pub value: i64,
    pub key_head_dim: i64,
    pub value_head_dim: i64,
    /// Whether queries and keys are normalised, and a token erases what the state holds for its key. Mamba-2 does neither, and
    /// calls the queries `C`, the keys `B` and the values `x`.
    pub erases: bool,
}

impl DeltaHeads {
    /// Queries and keys are divided by `sqrt(sum of squares + EPSILON)`.
    pub(in crate::ops) const EPSILON: f64 = 1e-6;

    /// Returns the widths of a token's queries, keys and values.
    pub fn widths(self) -> [i64; 3] {
        [self.key * self.key_head_dim, self.key * self.key_head_dim, self.value * self.value_head_dim]
    }

    /// Returns the sum of `widths`.
    pub fn channels(self) -> i64 {
        self.widths().iter().sum()
    }

    /// Returns the columns at which the queries, keys and values begin when they lie side by side. Mamba-2 has them in reverse.
    pub(in crate::ops) fn starts(self) -> [i64; 3] {
        let [queries, keys, values] = self.widths();
        if self.erases { [0, queries, queries + keys] } else { [values + keys, values, 0] }
    }

    /// Returns the most heads that one of so many ranks computes.
    pub fn largest_share(self, context_ranks: usize) -> Self {
        self.narrowed(&HeadShare::largest(self.value, self.key, context_ranks))
    }

    pub(in crate::ops) fn narrowed(self, share: &HeadShare) -> Self {
        Self { key: share.group_count(), value: share.head_count(), ..self }
    }

    /// Returns views of the queries, keys and values, which lie side by side in the last dimension.
    pub(in crate::ops) fn split(self, projected: &Tensor) -> Result<[Tensor; 3]> {
        let [queries, keys, values] = self.widths();
        let starts = self.starts();
        let part = |start, width| projected.f_narrow(-1, start, width);
        Ok([part(starts[0], queries)?, part(starts[1], keys)?, part(starts[2], values)?])
    }

    /// Returns the FLOPs of one token's forward pass, which writes the state, reads it, and reads it again if it erases.
    pub fn flops(self) -> f64 {
        (if self.erases { 6.0 } else { 4.0 }) * self.state_len() as f64
    }

    /// Returns the number of elements in one sequence's state.
    pub fn state_len(self) -> usize {
        (self.value * self.key_head_dim * self.value_head_dim) as usize
    }
}

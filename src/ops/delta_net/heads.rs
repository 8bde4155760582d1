//! The shape of a Gated DeltaNet layer's heads, which all kernels of the delta rule share.

/// The head counts and head sizes of one Gated DeltaNet layer.
#[derive(Clone, Copy)]
pub(crate) struct DeltaHeads {
    /// The number of query heads and of key heads, which divides the number of value heads.
    pub key: i64,
    pub value: i64,
    pub key_head_dim: i64,
    pub value_head_dim: i64,
}

impl DeltaHeads {
    /// Queries and keys are divided by `sqrt(sum of squares + EPSILON)`.
    pub(super) const EPSILON: f64 = 1e-6;

    /// Returns the widths of a token's queries, keys and values.
    pub fn widths(self) -> [i64; 3] {
        [self.key * self.key_head_dim, self.key * self.key_head_dim, self.value * self.value_head_dim]
    }

    /// Returns the number of elements in one sequence's state.
    pub fn state_len(self) -> usize {
        (self.value * self.key_head_dim * self.value_head_dim) as usize
    }
}

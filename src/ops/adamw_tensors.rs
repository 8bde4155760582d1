//! The operands of an AdamW update, which the portable definition and the CPU kernel share.

use tch::Tensor;

/// The tensors that AdamW updates for one contiguous piece of a shard.
pub(crate) struct AdamWTensors {
    /// The master weights, the gradient, the first moment and the second moment, all flat and in fp32.
    pub state: [Tensor; 4],
    /// The bf16 compute weights, which receive a rounded copy of the new master weights.
    pub rounded: Option<Tensor>,
}

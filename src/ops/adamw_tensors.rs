//! The operands of an AdamW update, which the portable definition and the CPU kernel share.

use tch::Tensor;

pub(crate) struct AdamWTensors {
    /// Weights, gradient and both moments, flat and in fp32.
    pub state: [Tensor; 4],
    /// Where the new weights are also to go, in bf16.
    pub rounded: Option<Tensor>,
}

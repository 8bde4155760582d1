//! libtorch's fused AdamW kernel.

use tch::Tensor;

use super::ffi;
use crate::error::Result;

/// The hyperparameters of one AdamW update.
pub(crate) struct AdamStep {
    /// The number of this update, counted from 1, for the bias correction.
    pub step: u64,
    pub lr: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    /// Gradients are divided by this as they are read, so clipping needs no extra pass over them.
    pub gradient_divisor: f64,
}

/// Applies one AdamW update in place to each `[weights, gradient, first moment, second moment]`.
pub(crate) fn fused_adamw<'state>(
    tensors: impl Iterator<Item = &'state [Tensor; 4]>,
    adam: &AdamStep,
) -> Result<()> {
    let [beta1, beta2] = adam.betas;
    let pointers: Vec<_> = tensors.flatten().map(Tensor::as_ptr).collect();
    if pointers.is_empty() {
        return Ok(());
    }
    // SAFETY: `pointers` holds live tensors in fours, and is not empty.
    unsafe {
        ffi::check(ffi::zrl_fused_adamw(
            pointers.as_ptr(),
            pointers.len() / 4,
            adam.step as i64,
            adam.lr,
            beta1,
            beta2,
            adam.epsilon,
            adam.weight_decay,
            adam.gradient_divisor,
        ))
    }
}

//! The optimizer step: gradient clipping, AdamW, rounding the weights to bf16, and zeroing the gradients.

use super::Compute;
use crate::error::Result;
use crate::torch::{AdamStep, AdamWTensors, fused_adamw};

impl Compute {
    /// Updates each piece's weights and moments in place, and zeroes its gradient.
    pub fn adamw(&self, mut pieces: Vec<AdamWTensors>, adam: &AdamStep) -> Result<()> {
        if let Some(cpu) = self.cpu() {
            return cpu.adamw(&mut pieces, adam);
        }

        fused_adamw(&pieces, adam)?;
        for AdamWTensors { weights, gradient, rounded, .. } in &mut pieces {
            let _ = gradient.f_zero_()?;
            if let Some(rounded) = rounded {
                rounded.f_copy_(weights)?;
            }
        }
        Ok(())
    }
}

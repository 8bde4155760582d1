//! The update of some pieces of parameters: clipping, AdamW, rounding the weights, and clearing the gradient.

use super::{AdamWTensors, Compute};
use crate::error::Result;
use crate::torch::{AdamStep, fused_adamw};

impl Compute {
    pub fn adamw(&self, mut pieces: Vec<AdamWTensors>, adam: &AdamStep) -> Result<()> {
        if let Some(cpu) = self.cpu() {
            return cpu.adamw(&mut pieces, adam);
        }
        fused_adamw(pieces.iter().map(|piece| &piece.state), adam)?;
        for AdamWTensors { state: [weights, gradient, ..], rounded } in &mut pieces {
            let _ = gradient.f_zero_()?;
            rounded.iter_mut().try_for_each(|rounded| rounded.f_copy_(weights))?;
        }
        Ok(())
    }
}

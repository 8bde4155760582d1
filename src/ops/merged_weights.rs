//! Prepares a stage's matrices once for a generation, in which every token would otherwise dequantise and adapt them.

use std::rc::Rc;

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::{Compute, LoraUpdate, ParamId, Stored, Weights};
use crate::error::Result;

impl Weights {
    /// Replaces `matrices` with dense copies, and adds to each the LoRA update that `merges` allows. The copies are
    /// neighbours in one buffer, so that `stacked` still finds a view of them.
    pub fn make_dense(
        &mut self,
        compute: Compute,
        matrices: &[ParamId],
        merges: impl Fn(ParamId) -> bool,
    ) -> Result<()> {
        let mut lengths = Vec::new();
        for &id in matrices {
            lengths.push(self.shape(id)?.iter().product::<i64>());
        }
        let buffer = Tensor::f_empty([lengths.iter().sum::<i64>()], (compute.kind, compute.device))?;
        for (&id, part) in matrices.iter().zip(buffer.f_split_with_sizes(&lengths, 0)?) {
            let mut matrix = self.value(id)?;
            if let Some(&LoraUpdate { down, up, scale, .. }) = self.lora.get(&id).filter(|_| merges(id)) {
                // The sum is rounded once, so that as little of a small update as possible is lost.
                let scaled = fp32(&self.value(up)?)?.f_mul_scalar(scale)?;
                matrix = matrix
                    .f_to_dtype(Kind::Float, false, true)?
                    .f_addmm_(&scaled, &fp32(&self.value(down)?)?)?;
                Rc::make_mut(&mut self.lora).remove(&id);
            }
            let mut copy = part.f_view_as(&matrix)?;
            copy.f_copy_(&matrix)?;
            self.values.insert(id, Stored::Dense(copy));
        }
        Ok(())
    }
}

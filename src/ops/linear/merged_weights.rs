//! Prepares a stage's matrices once for a generation, in which every token would otherwise dequantise and adapt them.

use std::rc::Rc;

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::{Compute, LoraUpdate, ParamId, Stored, Weights};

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
                let scaled = fp32(&self.value(up)?)?.f_mul_scalar(scale)?;
                matrix = matrix
                    .f_to_dtype(Kind::Float, false, true)?
                    .f_addmm_(&scaled, &fp32(&self.value(down)?)?)?;
                if compute.kind == Kind::BFloat16 {
                    round_without_bias(&matrix)?;
                }
                Rc::make_mut(&mut self.lora).remove(&id);
            }
            let mut copy = part.f_view_as(&matrix)?;
            copy.f_copy_(&matrix)?;
            self.values.insert(id, Stored::Dense(copy));
        }
        Ok(())
    }
}

/// Rounds an fp32 matrix in place to values of bf16, each up or down with the odds that keep its expected value.
///
/// Early in training an adapter's update is far below bf16's spacing, and rounding to nearest would undo all of it. The
/// dither is a fixed low-discrepancy pattern, so that all ranks and all runs round alike.
fn round_without_bias(matrix: &Tensor) -> Result<()> {
    const LOW_BITS: i64 = 0xffff;
    // These are the steps of Roberts' R2 sequence, in units of 2^-16.
    const STEPS: [i64; 2] = [49_471, 37_345];
    let (rows, columns) = matrix.size2()?;
    let multiples = |count: i64, step: i64| {
        Tensor::f_arange(count, (Kind::Int64, matrix.device()))?
            .f_mul_scalar(step)?
            .f_bitwise_and(LOW_BITS)?
            .f_to_kind(Kind::Int)
    };
    let dither = multiples(rows, STEPS[0])?
        .f_unsqueeze(1)?
        .f_add(&multiples(columns, STEPS[1])?)?
        .f_bitwise_and_(LOW_BITS)?;
    let _ = matrix.f_view_dtype(Kind::Int)?.f_add_(&dither)?.f_bitwise_and_(!LOW_BITS)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::random;

    #[test]
    fn an_update_far_below_the_spacing_of_bf16_keeps_its_effect() {
        let draw = |key, rows: i64, columns: i64, deviation| {
            let values = random::normal(key, 0..(rows * columns) as usize, deviation).unwrap();
            values.view([rows, columns]).to_kind(Kind::BFloat16)
        };
        let [base, down, up] = [draw(0, 512, 512, 0.02), draw(1, 2, 512, 0.05), draw(2, 512, 2, 1e-4)];
        let update = LoraUpdate { down: ParamId(1), up: ParamId(2), scale: 0.5, dropout: 0.0 };
        let stored = [&base, &down, &up].map(|matrix| Stored::Dense(matrix.shallow_clone()));
        let mut weights = Weights {
            values: (0..).map(ParamId).zip(stored).collect(),
            lora: Rc::new([(ParamId(0), update)].into()),
            ..Weights::default()
        };
        weights
            .make_dense(Compute { kind: Kind::BFloat16, ..Compute::PORTABLE }, &[ParamId(0)], |_| true)
            .unwrap();

        let [base, down, up, merged] =
            [base, down, up, weights.value(ParamId(0)).unwrap()].map(|own| own.to_kind(Kind::Float));
        let wanted = up.mm(&down) * update.scale;
        let share_kept = |merged: Tensor| {
            (((merged - &base) * &wanted).sum(None) / wanted.square().sum(None)).double_value(&[])
        };
        assert!(weights.lora.is_empty() && (share_kept(merged) - 1.0).abs() < 0.05);
        assert!(share_kept((&base + &wanted).to_kind(Kind::BFloat16).to_kind(Kind::Float)) < 0.3);
    }
}

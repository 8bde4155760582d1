//! Counts the FLOPs of a pass, for MFU.
//!
//! The count is of the matmuls that the pack needs, attention's included. A shared prefix counts once, and neither
//! recomputation nor the masked half of attention counts at all.

use super::{ModelSpec, Param, ParamRole};
use crate::data::Pack;
use crate::ops::Heads;

impl ModelSpec {
    /// Returns the FLOPs of a forward pass, and of a backward pass down to the stage `first_trained` if that is given.
    pub fn flops(&self, pack: &Pack, first_trained: Option<usize>) -> f64 {
        let mut flops = 0.0;
        for (index, (stage, params)) in self.stages.iter().enumerate() {
            let work = stage.work(pack);
            let has_backward = first_trained.is_some_and(|first| index >= first);
            // A backward pass repeats a matmul for the input's gradient, and again for a trained weight's.
            let matmuls = |is_trained: bool| 1.0 + f64::from(has_backward) * (1.0 + f64::from(is_trained));
            let of_param = |param: &Param| {
                let rows = match param.role {
                    ParamRole::Expert => work.rows_of_an_expert,
                    ParamRole::Bias | ParamRole::Gain => 0.0,
                    _ => work.rows,
                };
                2.0 * rows * param.len() as f64 * matmuls(!param.frozen)
            };
            flops += params.iter().map(|id| of_param(&self.params[id.0])).sum::<f64>()
                + work.attention * matmuls(true);
        }
        flops
    }
}

/// Returns the FLOPs of the two matmuls of causal attention over `pack`.
pub(super) fn attention_flops(heads: Heads, pack: &Pack) -> f64 {
    let window = heads.window.unwrap_or(usize::MAX);
    let keys_seen: usize = pack.positions.iter().map(|&position| window.min(position as usize + 1)).sum();
    4.0 * (heads.query * heads.width) as f64 * keys_seen as f64
}

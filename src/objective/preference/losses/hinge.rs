//! The hinge loss on DPO's margin, as in SLiC.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss::new("hinge", loss);

fn loss(pairs: &Pairs) -> Result<Tensor> {
    Ok((-pairs.rewards().margin() + 1.0).relu())
}

//! Anchored preference optimisation that raises the chosen completion's reward and lowers the rejected one's.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss::new("apo_zero", loss);

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let PairValues { chosen, rejected } = pairs.rewards();
    Ok((-chosen).sigmoid() + rejected.sigmoid())
}

//! Anchored preference optimisation that lowers both rewards, and the rejected one more.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss::new("apo_down", loss);

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let rewards = pairs.rewards();
    Ok(rewards.chosen.sigmoid() + (-rewards.margin()).sigmoid())
}

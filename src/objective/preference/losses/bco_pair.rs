//! Binary classifier optimisation: a logistic loss on each completion's reward.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss::new("bco_pair", loss);

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let PairValues { chosen, rejected } = pairs.rewards();
    Ok(-chosen.log_sigmoid() - (-rejected).log_sigmoid())
}

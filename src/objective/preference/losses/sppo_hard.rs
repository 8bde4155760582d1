//! Self-play preference optimisation with hard labels, which pulls the rewards to 1/2 and -1/2.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss::new("sppo_hard", loss);

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let beta = pairs.settings.beta;
    let PairValues { chosen, rejected } = pairs.rewards();
    Ok(((chosen - 0.5) / beta).square() + ((rejected + 0.5) / beta).square())
}

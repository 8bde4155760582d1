//! Noise contrastive alignment, which trains each completion's own reward and not only the margin.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss::new("nca_pair", loss);

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let PairValues { chosen, rejected } = pairs.rewards();
    Ok(-chosen.log_sigmoid() - ((-chosen).log_sigmoid() + (-rejected).log_sigmoid()) * 0.5)
}

//! Identity preference optimisation, which regresses the margin of mean log-ratios onto a target.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss::new("ipo", loss);

fn loss(pairs: &Pairs) -> Result<Tensor> {
    Ok((pairs.mean_log_ratios()?.margin() - 0.5 / pairs.settings.beta).square())
}

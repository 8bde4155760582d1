//! DPO's loss on log-ratios that are divided by their completions' lengths.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss::new("sigmoid_norm", loss);

fn loss(pairs: &Pairs) -> Result<Tensor> {
    Ok(-(pairs.mean_log_ratios()?.margin() * pairs.settings.beta).log_sigmoid())
}

//! Unbiased DPO, for labels of which a known share is flipped.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss { uses_label_smoothing: true, ..PairLoss::new("udpo", loss) };

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let flipped = pairs.settings.label_smoothing;
    let odds = flipped / (1.0 - flipped);
    let margin = pairs.rewards().margin();
    let log_likelihood = margin.log_sigmoid().logaddexp(&((-margin).log_sigmoid() + odds.ln()));
    Ok(-log_likelihood * ((1.0 + odds.sqrt()) / (1.0 - odds.sqrt())))
}

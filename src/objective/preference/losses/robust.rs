//! Robust DPO: an unbiased estimate of DPO's loss when a known share of the labels is flipped.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss { uses_label_smoothing: true, ..PairLoss::new("robust", loss) };

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let flipped = pairs.settings.label_smoothing;
    Ok(logistic(&pairs.rewards().margin(), -flipped / (1.0 - 2.0 * flipped)))
}

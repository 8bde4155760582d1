//! DiscoPOP, which blends the logistic and the exponential loss according to the margin.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss::new("discopop", loss);

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let margin = pairs.rewards().margin();
    let blend = (&margin / pairs.settings.discopop_tau).sigmoid();
    Ok((-margin.log_sigmoid()).lerp_tensor(&(-&margin).exp(), &blend))
}

//! The loss of direct preference optimisation (Rafailov et al., 2023).

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss::new("sigmoid", loss);

fn loss(pairs: &Pairs) -> Result<Tensor> {
    Ok(-pairs.rewards().margin().log_sigmoid())
}

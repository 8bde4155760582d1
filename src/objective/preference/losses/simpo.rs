//! SimPO (Meng et al., 2024): a logistic loss on the margin of mean log-probs, with no reference.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss {
    uses_label_smoothing: true,
    reference: ReferenceUse::Forbidden,
    ..PairLoss::new("simpo", loss)
};

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let DpoSettings { beta, label_smoothing, simpo_gamma, .. } = *pairs.settings;
    Ok(logistic(&(pairs.mean_logps()?.margin() * beta - simpo_gamma), label_smoothing))
}

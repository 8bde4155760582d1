//! Alignment by optimal transport (Melnyk et al., 2024): the policy's sorted margins against the reference's.

use super::prelude::*;

pub(super) const LOSS: PairLoss =
    PairLoss { uses_label_smoothing: true, scope: LossScope::SortedBatch, ..PairLoss::new("aot", loss) };

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let margins =
        |role| pairs.prescored(role).iter().map(|pair| pair.chosen - pair.rejected).collect::<Vec<_>>();
    let matched = matched_values(pairs, &margins(ModelRole::POLICY), &margins(ModelRole::REFERENCE))?;
    let margin = (pairs.logps().margin() - matched) * pairs.settings.beta;
    Ok(logistic(&margin, pairs.settings.label_smoothing))
}

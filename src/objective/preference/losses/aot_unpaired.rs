//! Unpaired AOT (Melnyk et al., 2024): the sorted log-ratios of chosen completions against those of rejected ones.

use super::prelude::*;

pub(super) const LOSS: PairLoss = PairLoss {
    uses_label_smoothing: true,
    scope: LossScope::SortedBatch,
    ..PairLoss::new("aot_unpaired", loss)
};

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let mut all_chosen = Vec::new();
    let mut all_rejected = Vec::new();
    for (policy, reference) in
        pairs.prescored(ModelRole::POLICY).iter().zip(pairs.prescored(ModelRole::REFERENCE))
    {
        all_chosen.push(policy.chosen - reference.chosen);
        all_rejected.push(policy.rejected - reference.rejected);
    }

    let PairValues { chosen, rejected } = pairs.log_ratios();
    let loss = |margin: Tensor| logistic(&(margin * pairs.settings.beta), pairs.settings.label_smoothing);
    let chosen_loss = loss(chosen - matched_values(pairs, &all_chosen, &all_rejected)?);
    // A rejected completion's term is counted with its match, which may be on another rank. Only its gradient is due
    // here.
    let rejected_loss = loss(matched_values(pairs, &all_rejected, &all_chosen)? - rejected);
    Ok(chosen_loss + (&rejected_loss - rejected_loss.detach()))
}

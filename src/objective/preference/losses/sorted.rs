//! Losses that compare the sorted values of a whole batch.

use super::prelude::*;

/// Alignment by optimal transport (Melnyk et al., 2024): the policy's sorted margins against the reference's.
pub(super) const AOT: PairLoss =
    PairLoss { uses_label_smoothing: true, scope: LossScope::SortedBatch, ..PairLoss::new("aot", aot) };

fn aot(pairs: &Pairs) -> Result<Tensor> {
    let margins =
        |role| pairs.prescored(role).iter().map(|pair| pair.chosen - pair.rejected).collect::<Vec<_>>();
    let matched = matched_values(pairs, &margins(ModelRole::POLICY), &margins(ModelRole::REFERENCE))?;
    let margin = (pairs.logps().margin() - matched) * pairs.settings.beta;
    Ok(logistic(&margin, pairs.settings.label_smoothing))
}

/// Unpaired AOT (Melnyk et al., 2024): the sorted log-ratios of chosen completions against those of rejected ones.
pub(super) const AOT_UNPAIRED: PairLoss = PairLoss {
    uses_label_smoothing: true,
    scope: LossScope::SortedBatch,
    ..PairLoss::new("aot_unpaired", aot_unpaired)
};

fn aot_unpaired(pairs: &Pairs) -> Result<Tensor> {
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

//! Alignment by optimal transport (Melnyk et al., 2024): two lists are sorted, and compared place by place.
//!
//! The lists span the whole step. A preview gives each value its place, and the partner that it has there.

use tch::Tensor;

use super::LossInputs;
use super::pairs::logistic;
use crate::error::Result;
use crate::recipe::DpoSettings;

/// The log-probs of a pair's chosen and rejected answer.
pub(super) struct Sums {
    pub policy: [f32; 2],
    pub reference: [f32; 2],
}

/// The policy's gaps between chosen and rejected, against the reference's.
pub(super) fn paired(
    inputs: &LossInputs,
    [chosen, rejected]: &[Tensor; 2],
    step: &[Sums],
    settings: &DpoSettings,
) -> Result<Tensor> {
    let gaps =
        |of: fn(&Sums) -> [f32; 2]| step.iter().map(|sums| of(sums)[0] - of(sums)[1]).collect::<Vec<_>>();
    let partners = partners(inputs, &gaps(|sums| sums.policy), &gaps(|sums| sums.reference))?;
    Ok(logistic(&((chosen - rejected - partners) * settings.beta), settings.label_smoothing))
}

/// The chosen answers' log-ratios, against the rejected answers'.
pub(super) fn unpaired(
    inputs: &LossInputs,
    [chosen, rejected]: &[Tensor; 2],
    step: &[Sums],
    settings: &DpoSettings,
) -> Result<Tensor> {
    let [all_chosen, all_rejected] = [0, 1]
        .map(|side| step.iter().map(|sums| sums.policy[side] - sums.reference[side]).collect::<Vec<_>>());
    let loss = |gap: Tensor| logistic(&(gap * settings.beta), settings.label_smoothing);
    let of_chosen = loss(chosen - partners(inputs, &all_chosen, &all_rejected)?);
    // A rejected answer's term is counted with its partner, which may be on another rank. Its gradient is due here.
    let of_rejected = loss(partners(inputs, &all_rejected, &all_chosen)? - rejected);
    Ok(of_chosen + (&of_rejected - of_rejected.detach()))
}

/// For each example of the pack, the value in `theirs` that has the same place as its own has in `ours`.
fn partners(inputs: &LossInputs, ours: &[f32], theirs: &[f32]) -> Result<Tensor> {
    let (mut order, mut sorted): (Vec<_>, _) = ((0..ours.len()).collect(), theirs.to_vec());
    order.sort_by(|&one, &other| ours[one].total_cmp(&ours[other]));
    sorted.sort_by(f32::total_cmp);
    let mut partners = vec![0.0; ours.len()];
    order.into_iter().zip(sorted).for_each(|(index, partner)| partners[index] = partner);
    inputs.policy.constants(inputs.members.iter().map(|&index| partners[index]))
}

//! One-dimensional optimal transport, for the aot losses: two lists are sorted, and matched place by place.

use tch::Tensor;

use super::pairs::Pairs;
use crate::error::Result;

/// Returns, for each pair of the micro-batch, the value in `theirs` that has the same rank as the pair's value has
/// in `ours`. Both lists span the whole batch.
pub(super) fn matched_values(pairs: &Pairs, ours: &[f32], theirs: &[f32]) -> Result<Tensor> {
    let mut order: Vec<_> = (0..ours.len()).collect();
    order.sort_by(|&one, &other| ours[one].total_cmp(&ours[other]));
    let mut sorted = theirs.to_vec();
    sorted.sort_by(f32::total_cmp);

    let mut matched = vec![0.0; ours.len()];
    for (index, value) in order.into_iter().zip(sorted) {
        matched[index] = value;
    }
    pairs.inputs.policy.constants(pairs.inputs.indices.iter().map(|&index| matched[index]))
}

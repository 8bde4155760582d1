//! The mean negative log-prob of the batch's chosen tokens, for mixing with another loss.

use super::prelude::*;

pub(super) const LOSS: PairLoss =
    PairLoss { reference: ReferenceUse::Unused, scope: LossScope::BatchTokens, ..PairLoss::new("sft", loss) };

fn loss(pairs: &Pairs) -> Result<Tensor> {
    // dpo.ld_alpha does not apply to this loss, so it sums the log-probs afresh.
    let logps = PairValues::split(pairs.inputs, &pairs.inputs.policy.sums()?);
    Ok(-pairs.mean_over_tokens(&logps.chosen, false))
}

//! Losses on the policy's log-probs alone, which need no reference.

use std::f64::consts::LN_2;

use super::prelude::*;

/// The mean negative log-prob of the batch's chosen tokens, for mixing with another loss.
pub(super) const SFT: PairLoss =
    PairLoss { reference: ReferenceUse::Unused, scope: LossScope::BatchTokens, ..PairLoss::new("sft", sft) };

fn sft(pairs: &Pairs) -> Result<Tensor> {
    // dpo.ld_alpha does not apply to this loss, so it sums the log-probs afresh.
    let logps = PairValues::split(pairs.inputs, &pairs.inputs.policy.sums()?);
    Ok(-pairs.mean_over_tokens(&logps.chosen, false))
}

/// SimPO (Meng et al., 2024): a logistic loss on the margin of mean log-probs, with no reference.
pub(super) const SIMPO: PairLoss = PairLoss {
    uses_label_smoothing: true,
    reference: ReferenceUse::Forbidden,
    ..PairLoss::new("simpo", simpo)
};

fn simpo(pairs: &Pairs) -> Result<Tensor> {
    let DpoSettings { beta, label_smoothing, simpo_gamma, .. } = *pairs.settings;
    Ok(logistic(&(pairs.mean_logps()?.margin() * beta - simpo_gamma), label_smoothing))
}

/// ORPO (Hong et al., 2024): the chosen completion's negative log-prob plus a loss on the odds ratio.
pub(super) const ORPO: PairLoss = PairLoss {
    reference: ReferenceUse::Forbidden,
    scope: LossScope::BatchTokens,
    scores_prompt: true,
    ..PairLoss::new("orpo", orpo)
};

fn orpo(pairs: &Pairs) -> Result<Tensor> {
    // As in TRL, the likelihood term includes a decoder's prompt, which is each example's third sequence.
    let chosen_with_prompt =
        pairs.inputs.sum_by_example(&pairs.inputs.policy.sums()?)? - pairs.logps().rejected;
    let means = pairs.mean_logps()?;
    let log_odds_ratio = log_odds(&means.chosen) - log_odds(&means.rejected);
    Ok(-pairs.mean_over_tokens(&chosen_with_prompt, true)
        - log_odds_ratio.log_sigmoid() * pairs.settings.beta)
}

fn log_odds(logp: &Tensor) -> Tensor {
    // A completion that is certain to fp32's precision would have infinite odds.
    let logp = logp.clamp_max(-f64::from(f32::EPSILON));
    // Each form of log(1 - p) keeps its digits on its own side of one half.
    &logp - (-logp.expm1()).log().where_self(&logp.gt(-LN_2), &(-logp.clamp_max(-LN_2).exp()).log1p())
}

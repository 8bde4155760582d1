//! Losses that move each completion's own reward, and not only the margin.

use super::prelude::*;

/// Noise contrastive alignment, which trains each completion's own reward and not only the margin.
pub(super) const NCA_PAIR: PairLoss = PairLoss::new("nca_pair", nca_pair);

fn nca_pair(pairs: &Pairs) -> Result<Tensor> {
    let PairValues { chosen, rejected } = pairs.rewards();
    Ok(-chosen.log_sigmoid() - ((-chosen).log_sigmoid() + (-rejected).log_sigmoid()) * 0.5)
}

/// Binary classifier optimisation: a logistic loss on each completion's reward.
pub(super) const BCO_PAIR: PairLoss = PairLoss::new("bco_pair", bco_pair);

fn bco_pair(pairs: &Pairs) -> Result<Tensor> {
    let PairValues { chosen, rejected } = pairs.rewards();
    Ok(-chosen.log_sigmoid() - (-rejected).log_sigmoid())
}

/// Self-play preference optimisation with hard labels, which pulls the rewards to 1/2 and -1/2.
pub(super) const SPPO_HARD: PairLoss = PairLoss::new("sppo_hard", sppo_hard);

fn sppo_hard(pairs: &Pairs) -> Result<Tensor> {
    let beta = pairs.settings.beta;
    let PairValues { chosen, rejected } = pairs.rewards();
    Ok(((chosen - 0.5) / beta).square() + ((rejected + 0.5) / beta).square())
}

/// Anchored preference optimisation that raises the chosen completion's reward and lowers the rejected one's.
pub(super) const APO_ZERO: PairLoss = PairLoss::new("apo_zero", apo_zero);

fn apo_zero(pairs: &Pairs) -> Result<Tensor> {
    let PairValues { chosen, rejected } = pairs.rewards();
    Ok((-chosen).sigmoid() + rejected.sigmoid())
}

/// Anchored preference optimisation that lowers both rewards, and the rejected one more.
pub(super) const APO_DOWN: PairLoss = PairLoss::new("apo_down", apo_down);

fn apo_down(pairs: &Pairs) -> Result<Tensor> {
    let rewards = pairs.rewards();
    Ok(rewards.chosen.sigmoid() + (-rewards.margin()).sigmoid())
}

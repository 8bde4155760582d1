//! The values of `dpo.loss`. To add one, define a `PairLoss` in the file of its kind, and list it below.

mod anchored;
mod likelihood;
mod margin;
mod prelude;
mod sorted;

use super::loss::PairLoss;

pub(super) const ALL: &[PairLoss] = &[
    margin::SIGMOID,
    margin::HINGE,
    margin::IPO,
    margin::EXO_PAIR,
    anchored::NCA_PAIR,
    margin::ROBUST,
    anchored::BCO_PAIR,
    anchored::SPPO_HARD,
    sorted::AOT,
    sorted::AOT_UNPAIRED,
    anchored::APO_ZERO,
    anchored::APO_DOWN,
    margin::DISCOPOP,
    likelihood::SFT,
    margin::SIGMOID_NORM,
    margin::UDPO,
    likelihood::SIMPO,
    likelihood::ORPO,
];

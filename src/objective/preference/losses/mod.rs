//! The values of `dpo.loss`. To add one, write a file that defines `LOSS`, and add that file to the list below.

mod prelude;

use super::loss::PairLoss;

/// Declares each file as a module, and lists its loss in `ALL`.
macro_rules! register {
    ($($file:ident,)*) => {
        $(mod $file;)*
        pub(super) const ALL: &[PairLoss] = &[$($file::LOSS),*];
    };
}

register! {
    sigmoid,
    hinge,
    ipo,
    exo_pair,
    nca_pair,
    robust,
    bco_pair,
    sppo_hard,
    aot,
    aot_unpaired,
    apo_zero,
    apo_down,
    discopop,
    sft,
    sigmoid_norm,
    udpo,
    simpo,
    orpo,
}

//! Efficient exact optimisation: the KL divergence of the policy's preference from the smoothed label.

use super::prelude::*;

pub(super) const LOSS: PairLoss =
    PairLoss { uses_label_smoothing: true, check, ..PairLoss::new("exo_pair", loss) };

fn loss(pairs: &Pairs) -> Result<Tensor> {
    let flipped = pairs.settings.label_smoothing;
    let margin = pairs.rewards().margin();
    let term = |margin: &Tensor, label: f64| margin.sigmoid() * (margin.log_sigmoid() - label.ln());
    Ok(term(&margin, 1.0 - flipped) + term(&-&margin, flipped))
}

fn check(settings: &DpoSettings) -> Result<()> {
    if settings.label_smoothing == 0.0 {
        bad_input!("the exo_pair loss needs a dpo.label_smoothing above 0, such as 0.001");
    }
    Ok(())
}

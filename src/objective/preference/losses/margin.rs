//! Losses on the margin between the chosen and the rejected completion.

use super::prelude::*;

/// The loss of direct preference optimisation (Rafailov et al., 2023).
pub(super) const SIGMOID: PairLoss = PairLoss::new("sigmoid", sigmoid);

fn sigmoid(pairs: &Pairs) -> Result<Tensor> {
    Ok(-pairs.rewards().margin().log_sigmoid())
}

/// The hinge loss on DPO's margin, as in SLiC.
pub(super) const HINGE: PairLoss = PairLoss::new("hinge", hinge);

fn hinge(pairs: &Pairs) -> Result<Tensor> {
    Ok((-pairs.rewards().margin() + 1.0).relu())
}

/// Identity preference optimisation, which regresses the margin of mean log-ratios onto a target.
pub(super) const IPO: PairLoss = PairLoss::new("ipo", ipo);

fn ipo(pairs: &Pairs) -> Result<Tensor> {
    Ok((pairs.mean_log_ratios()?.margin() - 0.5 / pairs.settings.beta).square())
}

/// Efficient exact optimisation: the KL divergence of the policy's preference from the smoothed label.
pub(super) const EXO_PAIR: PairLoss =
    PairLoss { uses_label_smoothing: true, check: check_exo_pair, ..PairLoss::new("exo_pair", exo_pair) };

fn exo_pair(pairs: &Pairs) -> Result<Tensor> {
    let flipped = pairs.settings.label_smoothing;
    let margin = pairs.rewards().margin();
    let term = |margin: &Tensor, label: f64| margin.sigmoid() * (margin.log_sigmoid() - label.ln());
    Ok(term(&margin, 1.0 - flipped) + term(&-&margin, flipped))
}

fn check_exo_pair(settings: &DpoSettings) -> Result<()> {
    if settings.label_smoothing == 0.0 {
        bad_input!("the exo_pair loss needs a dpo.label_smoothing above 0, such as 0.001");
    }
    Ok(())
}

/// Robust DPO: an unbiased estimate of DPO's loss when a known share of the labels is flipped.
pub(super) const ROBUST: PairLoss =
    PairLoss { uses_label_smoothing: true, ..PairLoss::new("robust", robust) };

fn robust(pairs: &Pairs) -> Result<Tensor> {
    let flipped = pairs.settings.label_smoothing;
    Ok(logistic(&pairs.rewards().margin(), -flipped / (1.0 - 2.0 * flipped)))
}

/// DiscoPOP, which blends the logistic and the exponential loss according to the margin.
pub(super) const DISCOPOP: PairLoss = PairLoss::new("discopop", discopop);

fn discopop(pairs: &Pairs) -> Result<Tensor> {
    let margin = pairs.rewards().margin();
    let blend = (&margin / pairs.settings.discopop_tau).sigmoid();
    Ok((-margin.log_sigmoid()).lerp_tensor(&(-&margin).exp(), &blend))
}

/// DPO's loss on log-ratios that are divided by their completions' lengths.
pub(super) const SIGMOID_NORM: PairLoss = PairLoss::new("sigmoid_norm", sigmoid_norm);

fn sigmoid_norm(pairs: &Pairs) -> Result<Tensor> {
    Ok(-(pairs.mean_log_ratios()?.margin() * pairs.settings.beta).log_sigmoid())
}

/// Unbiased DPO, for labels of which a known share is flipped.
pub(super) const UDPO: PairLoss = PairLoss { uses_label_smoothing: true, ..PairLoss::new("udpo", udpo) };

fn udpo(pairs: &Pairs) -> Result<Tensor> {
    let flipped = pairs.settings.label_smoothing;
    let odds = flipped / (1.0 - flipped);
    let margin = pairs.rewards().margin();
    let log_likelihood = margin.log_sigmoid().logaddexp(&((-margin).log_sigmoid() + odds.ln()));
    Ok(-log_likelihood * ((1.0 + odds.sqrt()) / (1.0 - odds.sqrt())))
}

//! Direct preference optimisation (Rafailov et al., 2023).

use tch::{Kind, Tensor};

use super::Objective;
use crate::data::{Example, Purpose};
use crate::engine::LogProbs;
use crate::error::{Error, Result};

pub(super) struct Dpo {
    pub beta: f64,
}

impl Objective for Dpo {
    fn purpose(&self) -> Purpose {
        Purpose::Pairs
    }

    fn needs_reference(&self) -> bool {
        true
    }

    fn weight(&self, _: &Example) -> f64 {
        1.0
    }

    fn metrics(&self) -> &'static [&'static str] {
        &[
            "rewards/chosen",
            "rewards/rejected",
            "rewards/accuracies",
            "rewards/margins",
            "logps/chosen",
            "logps/rejected",
        ]
    }

    fn evaluate(&self, policy: &LogProbs, reference: Option<&LogProbs>) -> Result<Vec<Tensor>> {
        let reference = reference.ok_or_else(|| Error::Failure("DPO needs a reference".into()))?;
        let logps = policy.sums()?;
        let [chosen, rejected] = sides(&logps.f_sub(&reference.sums()?)?.f_mul_scalar(self.beta)?)?;
        let margin = chosen.f_sub(&rejected)?;
        let loss = margin.f_log_sigmoid()?.f_neg()?;
        let correct = margin.f_gt(0.0)?.f_to_kind(Kind::Float)?;
        Ok([loss, chosen, rejected, correct, margin].into_iter().chain(sides(&logps)?).collect())
    }
}

/// Sequences alternate between chosen and rejected.
fn sides(sequences: &Tensor) -> Result<[Tensor; 2]> {
    let pairs = sequences.f_view([-1, 2])?;
    Ok([pairs.f_select(1, 0)?, pairs.f_select(1, 1)?])
}

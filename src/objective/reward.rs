//! The Bradley-Terry loss, by which a reward model learns to score a chosen answer above a rejected one.

use tch::{Kind, Tensor};

use super::pairs::sides;
use super::{LossInputs, Objective};
use crate::error::Result;

pub(super) struct BradleyTerry {
    /// The weight of the term that keeps scores around 0 (Eisenstein et al., 2023).
    pub center: f64,
}

impl Objective for BradleyTerry {
    fn metrics(&self) -> Vec<&'static str> {
        vec!["accuracy", "margin", "mean_reward"]
    }

    fn evaluate(&self, inputs: &LossInputs) -> Result<Vec<Tensor>> {
        let [chosen, rejected] = sides(inputs, inputs.policy.tokens());
        let (margin, sum) = (&chosen - &rejected, &chosen + &rejected);
        let loss = -margin.log_sigmoid() + sum.square() * self.center;
        Ok(vec![loss, margin.gt(0.0).to_kind(Kind::Float), margin, sum / 2.0])
    }
}

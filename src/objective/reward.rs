//! The Bradley-Terry loss, by which a reward model learns to score a chosen completion above a rejected one.

use tch::Kind;

use super::loss_inputs::PairValues;
use super::requirements::DefaultLr;
use super::{LossInputs, LossTerms, Metric, Objective, Requirements};
use crate::data::{DataKind, Example};
use crate::error::Result;
use crate::recipe::{ParamGroup, Patterns, Recipe, SCORE_HEAD};

pub(super) struct BradleyTerry {
    /// The weight of the term that keeps scores around 0 (Eisenstein et al., 2023).
    center: f64,
}

impl BradleyTerry {
    pub fn new(recipe: &Recipe) -> Self {
        Self { center: recipe.reward.center }
    }
}

impl Objective for BradleyTerry {
    fn name(&self) -> &'static str {
        "reward"
    }

    fn description(&self) -> String {
        "the Bradley-Terry loss, as a reward model".into()
    }

    fn requirements(&self, recipe: &Recipe) -> Requirements {
        let head_group =
            |lr| ParamGroup { params: Patterns::just(SCORE_HEAD), lr: Some(lr), weight_decay: None };
        Requirements {
            policy_is_classifier: true,
            default_lr: DefaultLr { full: 1e-4, adapter: 1e-3 },
            param_groups: Vec::from_iter(recipe.reward.head_lr.map(head_group)),
            ..Requirements::new(DataKind::PairsWithMargins, &["reward"])
        }
    }

    fn metrics(&self, batch: &[Example]) -> Vec<Metric> {
        ["accuracy", "margin", "mean_reward"].map(|name| Metric::mean(name, batch.len())).into()
    }

    fn margin_metric(&self) -> Option<&'static str> {
        Some("margin")
    }

    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<LossTerms> {
        let scores = PairValues::split(inputs, inputs.policy.tokens());
        let margin = scores.margin();
        let sum = &scores.chosen + &scores.rejected;
        let loss = -(&margin - inputs.wanted_margins()?).log_sigmoid() + sum.square() * self.center;
        let accuracy = margin.gt(0.0).to_kind(Kind::Float);
        Ok(LossTerms {
            loss,
            metrics: vec![("accuracy", accuracy), ("margin", margin), ("mean_reward", sum / 2.0)],
        })
    }
}

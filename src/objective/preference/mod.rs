//! The objective of `zrl dpo`: a weighted sum of losses over pairs of a chosen and a rejected completion.

mod loss;
mod losses;
mod pairs;
mod transport;

use tch::{Kind, Tensor};

use loss::{LossScope, PairLoss, ReferenceUse};
use pairs::Pairs;

use super::loss_inputs::PairValues;
use super::{FrozenRole, LossInputs, LossTerms, Metric, Objective, Requirements};
use crate::data::{DataKind, Example};
use crate::error::{Result, bad_input};
use crate::model::ModelSpec;
use crate::pack::HeadOutput;
use crate::recipe::{DpoSettings, Recipe};

const METRICS: [&str; 6] = [
    "rewards/chosen",
    "rewards/rejected",
    "rewards/accuracies",
    "rewards/margins",
    "logps/chosen",
    "logps/rejected",
];

pub(super) struct Preference {
    settings: DpoSettings,
    /// The losses of `dpo.loss`, each with its weight.
    losses: Vec<(&'static PairLoss, f64)>,
}

pub(super) fn loss_names() -> Vec<&'static str> {
    losses::ALL.iter().map(|loss| loss.name).collect()
}

impl Preference {
    pub fn new(settings: &DpoSettings) -> Result<Self> {
        let mut losses = Vec::new();
        for (name, weight) in settings.weighted_losses() {
            let Some(loss) = losses::ALL.iter().find(|loss| loss.name == name) else {
                bad_input!(
                    "dpo.loss: unknown value `{name}`, expected one of `{}`",
                    loss_names().join("`, `")
                );
            };
            (loss.check)(settings)?;
            losses.push((loss, weight));
        }
        let objective = Self { settings: settings.clone(), losses };
        objective.check_combination()?;
        Ok(objective)
    }

    fn check_combination(&self) -> Result<()> {
        let DpoSettings { use_weighting, ld_alpha, .. } = self.settings;
        if let Some(sorting) =
            self.find(|loss| loss.scope == LossScope::SortedBatch).filter(|_| use_weighting)
        {
            bad_input!("dpo.use_weighting cannot be combined with the {sorting} loss. Remove one of them");
        }
        let Some(reference_free) = self.find(|loss| loss.reference == ReferenceUse::Forbidden) else {
            return Ok(());
        };
        if let Some(other) = self.find(|loss| loss.reference == ReferenceUse::Required) {
            bad_input!(
                "{reference_free} has no reference, so dpo.loss cannot mix it with {other}, which needs one"
            );
        }
        if ld_alpha.is_some() || use_weighting {
            bad_input!("dpo.ld_alpha and dpo.use_weighting do not apply to {reference_free}");
        }
        Ok(())
    }

    /// Returns the name of the first of the recipe's losses that has a property.
    fn find(&self, has_property: impl Fn(&PairLoss) -> bool) -> Option<&'static str> {
        self.losses.iter().find(|(loss, _)| has_property(loss)).map(|(loss, _)| loss.name)
    }

    fn has_reference(&self) -> bool {
        self.find(|loss| loss.reference == ReferenceUse::Forbidden).is_none()
    }
}

impl Objective for Preference {
    fn name(&self) -> &'static str {
        "dpo"
    }

    fn description(&self) -> String {
        let names: Vec<_> = self.losses.iter().map(|(loss, _)| loss.name).collect();
        format!("preference optimisation with the loss {}", names.join(" + "))
    }

    fn requirements(&self, recipe: &Recipe) -> Requirements {
        let mut requirements = Requirements::new(DataKind::Pairs, &["dpo"]);
        if self.has_reference() {
            requirements.frozen_models.push(FrozenRole::reference(recipe));
        }
        if self.settings.use_weighting {
            requirements.head_output = HeadOutput::WithSquaredProbs;
        }
        requirements
    }

    fn metrics(&self, batch: &[Example]) -> Vec<Metric> {
        METRICS.map(|name| Metric::mean(name, batch.len())).into()
    }

    fn margin_metric(&self) -> Option<&'static str> {
        Some("rewards/margins")
    }

    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<LossTerms> {
        let pairs = Pairs::new(inputs, &self.settings, self.has_reference())?;
        let wpo_weights = pairs.wpo_weights()?;
        let mut total = Tensor::from(0.0_f32);
        for (loss, weight) in &self.losses {
            let term = (loss.compute)(&pairs)? * *weight;
            let weighted = match &wpo_weights {
                Some(_) if loss.scope == LossScope::BatchTokens => term * pairs.mean_wpo_weight(),
                Some(weights) => term * weights,
                None => term,
            };
            total = weighted + total;
        }

        // As in TRL, the losses without a reference report mean log-probs, and beta times those as rewards.
        let (rewards, logps) = if self.has_reference() {
            (pairs.rewards(), pairs.logps())
        } else {
            let means = pairs.mean_logps()?;
            let beta = self.settings.beta;
            (PairValues { chosen: &means.chosen * beta, rejected: &means.rejected * beta }, means)
        };
        let margin = rewards.margin();
        let accuracy = margin.gt(0.0).to_kind(Kind::Float);
        let metrics = vec![
            ("rewards/chosen", rewards.chosen),
            ("rewards/rejected", rewards.rejected),
            ("rewards/accuracies", accuracy),
            ("rewards/margins", margin),
            ("logps/chosen", logps.chosen),
            ("logps/rejected", logps.rejected),
        ];
        Ok(LossTerms { loss: total, metrics })
    }

    fn couples_examples(&self) -> bool {
        self.find(|loss| loss.scope != LossScope::Pair).is_some()
    }

    fn select(&self, batch: &[Example], policy: &ModelSpec) -> Vec<Example> {
        let scores_prompt = self.find(|loss| loss.scores_prompt).is_some() && !policy.has_encoder();
        batch.iter().map(|pair| Example { scores_prompt, ..pair.clone() }).collect()
    }

    fn examples_to_prescore(&self, batch: &[Example], _: &ModelSpec) -> Option<Vec<Example>> {
        let needs_whole_batch = |loss: &PairLoss| match loss.scope {
            LossScope::Pair => false,
            LossScope::BatchTokens => self.settings.use_weighting,
            LossScope::SortedBatch => true,
        };
        self.find(needs_whole_batch).map(|_| batch.into())
    }

    fn warning(&self) -> Option<String> {
        if self.settings.label_smoothing == 0.0 || self.find(|loss| loss.uses_label_smoothing).is_some() {
            return None;
        }
        let smoothed: Vec<_> =
            losses::ALL.iter().filter(|loss| loss.uses_label_smoothing).map(|loss| loss.name).collect();
        Some(format!("as in TRL, dpo.label_smoothing changes only the losses {}", smoothed.join(", ")))
    }
}

//! The ways to train, and what each makes of a recipe.

use serde::{Deserialize, Serialize};

use super::{KtoLoss, Recipe};

/// A way to train.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// Direct preference optimisation and its variants, SimPO and ORPO among them.
    Dpo,
    /// Supervised fine-tuning.
    Sft,
    /// Kahneman-Tversky optimisation, on answers that are labelled good or bad.
    Kto,
    /// Training a reward model.
    Reward,
    /// Group relative policy optimisation.
    Grpo,
}

impl Method {
    pub(crate) const ALL: [Self; 5] = [Self::Dpo, Self::Sft, Self::Kto, Self::Reward, Self::Grpo];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Dpo => "dpo",
            Self::Sft => "sft",
            Self::Kto => "kto",
            Self::Reward => "reward",
            Self::Grpo => "grpo",
        }
    }

    pub(super) fn default_lr(self, trains_adapter: bool) -> f64 {
        let [of_all_weights, of_adapter] = match self {
            Self::Dpo | Self::Kto | Self::Grpo => [1e-6, 1e-5],
            Self::Sft => [2e-5, 1e-4],
            Self::Reward => [1e-4, 1e-3],
        };
        if trains_adapter { of_adapter } else { of_all_weights }
    }
}

impl Recipe {
    /// The method whose section it has, if it has just one.
    pub fn implied_method(&self) -> Option<Method> {
        let mut written = Method::ALL.into_iter().filter(|method| self.written.contains_key(method.name()));
        written.next().filter(|_| written.next().is_none())
    }

    pub fn needs_reference(&self, method: Method) -> bool {
        match method {
            Method::Dpo => self.dpo.needs_reference(),
            Method::Kto => true,
            Method::Grpo => self.grpo.beta > 0.0,
            Method::Sft | Method::Reward => false,
        }
    }

    /// Log-probs are worth keeping only if the same weights will score the same tokens again.
    pub(super) fn can_cache_reference(&self, method: Method) -> bool {
        let meets_new_rows =
            method == Method::Grpo || (method == Method::Kto && self.kto.loss == KtoLoss::Kto);
        self.reference.sync_every.is_none() && !meets_new_rows
    }
}

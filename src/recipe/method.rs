//! The commands that train.

use serde::{Deserialize, Serialize};

/// A way to train.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// Direct preference optimisation and its variants, SimPO and ORPO among them.
    Dpo,
    /// Supervised fine-tuning.
    Sft,
    /// Kahneman-Tversky optimisation, on completions that are labelled good or bad.
    Kto,
    /// Training a reward model.
    Reward,
    /// Group relative policy optimisation.
    Grpo,
    /// On-policy distillation from a teacher.
    Distill,
}

impl Method {
    pub(crate) const ALL: [Self; 6] =
        [Self::Dpo, Self::Sft, Self::Kto, Self::Reward, Self::Grpo, Self::Distill];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Dpo => "dpo",
            Self::Sft => "sft",
            Self::Kto => "kto",
            Self::Reward => "reward",
            Self::Grpo => "grpo",
            Self::Distill => "distill",
        }
    }
}

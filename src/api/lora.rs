//! Adds a new LoRA adapter to a model.

use std::collections::BTreeSet;

use serde_json::json;

use crate::error::Result;
use crate::model::ModelSource;
use crate::recipe::{LoraSettings, Recipe, dotted};

/// The settings of a new LoRA adapter. The defaults are those of a recipe's `[lora]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lora {
    /// The rank of the two matrices.
    pub rank: usize,
    /// The update is scaled by `alpha / rank`.
    pub alpha: f64,
    /// Patterns of the linear layers to adapt, such as `q_proj`, or the one word `all-linear`.
    pub targets: Vec<String>,
    /// The seed of the adapter's initial weights.
    pub seed: u32,
}

impl Default for Lora {
    fn default() -> Self {
        let targets = vec![LoraSettings::ALL_LINEAR.into()];
        Self { rank: LoraSettings::RANK, alpha: LoraSettings::ALPHA, targets, seed: 42 }
    }
}

impl ModelSource {
    /// Returns this model with a new LoRA adapter. An engine then trains, saves and exports only the adapter.
    pub fn with_lora(&self, lora: &Lora) -> Result<Self> {
        let keys = dotted(json!({
            "model": { "path": self.repo.name() },
            "lora": { "rank": lora.rank, "alpha": lora.alpha, "targets": lora.targets },
            "train": { "seed": lora.seed },
        }));
        self.for_training(&Recipe::default().with(&keys)?, &BTreeSet::new())
    }
}

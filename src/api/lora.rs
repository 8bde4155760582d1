//! Opens a model as zrl's commands do, and adds a new LoRA adapter to it.

use serde_json::json;

use super::Tokenizer;
use crate::error::Result;
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::recipe::{LoraSettings, ModelSettings, Recipe, dotted};
use crate::reporter::Silent;
use crate::train::ChatFormat;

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
    /// Opens the model at `path`, which is a folder or a Hub id. Its exports stop where its chat template ends a turn.
    pub fn open(path: &str) -> Result<Self> {
        let settings = ModelSettings { path: path.into(), ..ModelSettings::default() };
        let model = Self::base(&settings, 0, &Pins::default(), &Silent)?.dequantized();
        Ok(model.in_chat_format(|format| Ok(format.applied_to(model.clone())))?.unwrap_or(model))
    }

    /// Returns this model with a new LoRA adapter. An engine then trains, saves and exports only the adapter. On a base model,
    /// it also trains the rows of the chat template's tokens.
    pub fn with_lora(&self, lora: &Lora) -> Result<Self> {
        let keys = dotted(json!({
            "model": { "path": self.repo.name() },
            "lora": { "rank": lora.rank, "alpha": lora.alpha, "targets": lora.targets, "target_parameters": [] },
            "train": { "seed": lora.seed },
        }));
        let untrained = self.in_chat_format(|format| format.untrained_tokens(self, None, &Silent))?;
        self.for_training(&Recipe::default().with(&keys)?, &untrained.unwrap_or_default())
    }

    /// Returns `None` for a model without a tokenizer, which a loop that brings its own tokens does not need.
    fn in_chat_format<T>(&self, apply: impl FnOnce(&ChatFormat) -> Result<T>) -> Result<Option<T>> {
        let Ok(tokenizer) = Tokenizer::of(self) else { return Ok(None) };
        apply(&ChatFormat::without_data(self, &tokenizer.0, &tokenizer.templates()?, &Pins::default()))
            .map(Some)
    }
}

//! Finds the tokenizer that goes with a model.

use super::ModelSource;
use crate::data::Tokenizer;
use crate::error::Result;
use crate::reporter::Reporter;

/// Which tokenizer to load, where an adapter brings one of its own.
#[derive(Clone, Copy)]
pub(crate) enum TokenizerChoice {
    /// Take the one that the model's settings name, as a training run does.
    Configured,
    /// Prefer the one that the model was last trained with, for a model that is used as it is.
    LastTrained,
}

impl ModelSource {
    pub(crate) fn load_tokenizer(&self, choice: TokenizerChoice, report: &dyn Reporter) -> Result<Tokenizer> {
        let tokenizer = match choice {
            TokenizerChoice::Configured => Tokenizer::load(self.tokenizer_repo(), "", report)?,
            // An adapter's folder has no config.json, so the base's family must be passed on.
            TokenizerChoice::LastTrained => {
                Tokenizer::load(self.trained_tokenizer_repo(), self.family(), report)?
            }
        };
        Ok(if self.spec.has_encoder() { tokenizer.for_an_encoder() } else { tokenizer })
    }
}

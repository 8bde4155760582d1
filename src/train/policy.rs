//! Prepares a policy for its chat template, in one way for a run and for `zrl.Engine`: which of its tokens are untrained,
//! and what its export says of the template.

use std::collections::BTreeSet;

use crate::data::{Templates, Tokenizer};
use crate::error::Result;
use crate::model::{HfAssets, ModelSource};
use crate::reporter::Reporter;

/// The chat format in which a policy is trained.
pub(crate) struct ChatFormat<'run> {
    pub tokenizer: &'run Tokenizer,
    pub templates: &'run Templates,
    /// The token with which the template ends a turn, if the rows are chats.
    pub end_of_turn: Option<u32>,
    /// The added tokens that the policy is trained on.
    pub added_tokens: &'run BTreeSet<u32>,
}

impl ChatFormat<'_> {
    /// Returns the chat template's tokens among `added_tokens`, if `model` was never trained to end a turn as this
    /// template does. That is the sign of a base model, whose rows for all these tokens mean nothing yet.
    pub fn tokens_new_to(&self, model: &ModelSource, report: &dyn Reporter) -> Result<BTreeSet<u32>> {
        let tokenizer = self.tokenizer;
        let mut known = model.end_tokens(report)?;
        known.extend(tokenizer.eos());
        let Some(end_of_turn) = self.end_of_turn.filter(|token| !known.contains(token)) else {
            return Ok(BTreeSet::new());
        };
        known.extend(tokenizer.bos());
        let in_use = self.added_tokens.iter().copied().filter(|token| !known.contains(token));
        Ok(in_use.filter(|&token| self.templates.prints(tokenizer, token)).chain([end_of_turn]).collect())
    }

    /// Returns the tokens whose rows an adapter must train. `with_zero_rows` spares reading the rows, if they are known.
    pub fn untrained_tokens(
        &self,
        model: &ModelSource,
        with_zero_rows: Option<&BTreeSet<u32>>,
        report: &dyn Reporter,
    ) -> Result<BTreeSet<u32>> {
        let mut untrained = self.tokens_new_to(model, report)?;
        untrained.extend(
            self.added_tokens.iter().filter(|&&token| model.new_tokens().contains(&(token as usize))),
        );
        match with_zero_rows {
            Some(known) => untrained.extend(known.intersection(self.added_tokens)),
            None => untrained.extend(model.tokens_with_zero_rows(self.added_tokens.iter().copied(), report)?),
        }
        Ok(untrained)
    }

    /// Makes the model's exports carry the template, and stop at its end of a turn.
    pub fn describe_in(&self, assets: &mut HfAssets, model: &ModelSource) {
        assets.set_chat_templates(&self.templates.sources);
        if let Some(token) = self.end_of_turn.filter(|_| model.spec.classifier.is_none()) {
            assets.set_end_of_turn(token, self.tokenizer);
        }
    }
}

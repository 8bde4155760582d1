//! Prepares a policy for its chat template, in one way for a run, `zrl.Engine` and the Rust API: which of its tokens are untrained,
//! and what its export says of the template.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::{Map, Value};

use crate::data::{Templates, Tokenizer};
use crate::error::Result;
use crate::hub::Pins;
use crate::model::{ModelSource, TrainedChat};
use crate::reporter::Reporter;

/// The chat format in which a policy is trained.
pub(crate) struct ChatFormat<'run> {
    pub tokenizer: &'run Tokenizer,
    pub templates: &'run Templates,
    /// The token with which the template ends a turn, if the rows are chats.
    pub end_of_turn: Option<u32>,
    pub processor_kwargs: Map<String, Value>,
    /// The added tokens that the policy is trained on.
    pub added_tokens: BTreeSet<u32>,
}

impl<'run> ChatFormat<'run> {
    /// Returns the format for a user's own loop. That has no data to look at, so all that the template prints, and all that the
    /// recipe adds, counts as trained on.
    pub fn without_data(
        model: &ModelSource,
        tokenizer: &'run Tokenizer,
        templates: &'run Templates,
        pins: &Pins,
    ) -> Self {
        let is_in_use = |&token: &u32| {
            templates.prints(tokenizer, token) || model.new_tokens().contains(&(token as usize))
        };
        let is_known = |&token: &u32| (token as usize) < model.spec.vocabulary;
        let added_tokens = tokenizer.added_tokens().into_keys().filter(is_in_use).filter(is_known).collect();
        Self {
            tokenizer,
            templates,
            end_of_turn: templates.turn_format(tokenizer, pins).end,
            processor_kwargs: Map::new(),
            added_tokens,
        }
    }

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
            Some(known) => untrained.extend(known.intersection(&self.added_tokens)),
            None => untrained.extend(model.tokens_with_zero_rows(self.added_tokens.iter().copied(), report)?),
        }
        Ok(untrained)
    }

    /// Returns `model` such that its exports carry the template, and stop at its end of a turn.
    pub fn applied_to(&self, mut model: ModelSource) -> ModelSource {
        let end_of_turn = self.end_of_turn.filter(|_| model.spec.classifier.is_none());
        model.trained_chat = Some(Rc::new(TrainedChat {
            templates: self.templates.sources.clone(),
            processor_kwargs: self.processor_kwargs.clone(),
            end_of_turn: end_of_turn.map(|token| (token, self.tokenizer.decode(&[token]))),
        }));
        model
    }
}

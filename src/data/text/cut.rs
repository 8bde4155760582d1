//! Truncates an example to `max_length`. The prompt's start is cut first, and the completions' ends last.

use super::Tokenizer;
use crate::data::Example;
use crate::data::summary::RowOutcome;
use crate::recipe::{DataSettings, Overlong};

/// The recipe's limits on length, with what truncation must know of the tokenizer.
pub(in crate::data) struct LengthLimits {
    max_length: usize,
    min_prompt: usize,
    overlong: Overlong,
    bos: Option<u32>,
    is_encoder_decoder: bool,
}

impl LengthLimits {
    pub fn new(settings: &DataSettings, tokenizer: &Tokenizer) -> Self {
        let min_prompt = settings.min_prompt_length.unwrap_or(settings.max_length / 4).max(1);
        Self {
            max_length: settings.max_length,
            min_prompt,
            overlong: settings.overlong,
            bos: tokenizer.bos(),
            is_encoder_decoder: tokenizer.is_encoder_decoder,
        }
    }

    /// Truncates the example and adds to `outcomes` what was cut, or returns the reason why the example is dropped.
    pub fn fit(&self, example: &mut Example, outcomes: &mut Vec<RowOutcome>) -> Result<(), RowOutcome> {
        if self.is_encoder_decoder {
            return self.fit_each(example, outcomes);
        }
        let Example { prompt, completions, unscored, .. } = example;
        let longest = completions.iter().map(Vec::len).max().unwrap_or(0);
        if prompt.len() + longest <= self.max_length {
            return Ok(());
        }
        if self.overlong == Overlong::Drop {
            return Err(RowOutcome::TooLong);
        }

        let prompt_kept = self.max_length.saturating_sub(longest).max(self.min_prompt).min(prompt.len());
        let room = self.max_length - prompt_kept;
        // Unscored turns that no scored token follows are of no use, so their room goes back to the prompt.
        let room = unscored
            .iter()
            .find(|range| range.start < room && room <= range.end)
            .map_or(room, |range| range.start);
        if longest > room {
            unscored.retain(|range| range.end < room);
            for completion in completions {
                completion.truncate(room);
            }
            outcomes.push(RowOutcome::CompletionCut);
        }

        let excess = (prompt.len() + longest.min(room)).saturating_sub(self.max_length);
        if excess > 0 {
            let start = usize::from(prompt.first() == self.bos.as_ref());
            prompt.drain(start..start + excess);
            outcomes.push(RowOutcome::PromptCut);
        }
        Ok(())
    }

    /// Truncates an encoder-decoder's example. The source and each target may have `max_length` tokens, and keep
    /// their start and their last token, as in transformers.
    fn fit_each(
        &self,
        Example { prompt, completions, .. }: &mut Example,
        outcomes: &mut Vec<RowOutcome>,
    ) -> Result<(), RowOutcome> {
        let parts = [(prompt, RowOutcome::SourceCut)]
            .into_iter()
            .chain(completions.iter_mut().map(|completion| (completion, RowOutcome::CompletionCut)));
        for (tokens, outcome) in parts.filter(|(tokens, _)| tokens.len() > self.max_length) {
            if self.overlong == Overlong::Drop {
                return Err(RowOutcome::TooLong);
            }
            tokens.drain(self.max_length - 1..tokens.len() - 1);
            if !outcomes.contains(&outcome) {
                outcomes.push(outcome);
            }
        }
        Ok(())
    }
}

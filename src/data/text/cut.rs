//! Truncates an example to `max_length`. The prompt's start is cut first, and the completions' ends last.

use super::Tokenizer;
use crate::data::Example;
use crate::data::summary::{RowNotes, RowOutcome};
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

    /// Truncates the example and adds to `notes` what was cut, or returns the reason why the example is dropped.
    pub fn fit(&self, example: &mut Example, notes: &mut RowNotes) -> Result<(), RowOutcome> {
        if self.is_encoder_decoder {
            return self.fit_each(example, notes);
        }
        if example.with_later_sequences().all(|sequence| sequence.length() <= self.max_length) {
            return Ok(());
        }
        if self.overlong == Overlong::Drop {
            return Err(RowOutcome::TooLong);
        }

        self.cut(example, self.min_prompt, notes);
        // A later turn keeps all of its context, as it would in a conversation that is one sequence.
        for mut later in std::mem::take(&mut example.later_sequences) {
            if later.prompt.len() < self.max_length {
                self.cut(&mut later, self.max_length, notes);
                example.later_sequences.push(later);
            } else {
                notes.add(RowOutcome::CompletionCut);
            }
        }
        Ok(())
    }

    /// Splits plain text into examples of at most `max_length` tokens, so that every token is scored once. Each window
    /// begins with BOS, if the text does, and with the token before its first.
    pub fn windows(&self, text: Example, notes: &mut RowNotes) -> Vec<Example> {
        if text.length() <= self.max_length {
            return vec![text];
        }
        notes.add(RowOutcome::SplitIntoWindows);
        let bos = self.bos.filter(|bos| text.prompt.first() == Some(bos) && self.max_length > 2);
        let mut windows = Vec::new();
        let mut prompt = text.prompt.clone();
        let mut rest = &text.completions[0][..];
        while !rest.is_empty() {
            let completion;
            (completion, rest) = rest.split_at(rest.len().min(self.max_length - prompt.len()));
            let next_prompt = bos.into_iter().chain(completion.last().copied()).collect();
            let prompt = std::mem::replace(&mut prompt, next_prompt);
            windows.push(Example {
                prompt,
                completions: vec![completion.into()],
                prompt_key: text.prompt_key,
                ..Example::default()
            });
        }
        windows
    }

    /// Truncates one sequence, whose prompt keeps at least `min_prompt` tokens.
    fn cut(
        &self,
        Example { prompt, completions, unscored, .. }: &mut Example,
        min_prompt: usize,
        notes: &mut RowNotes,
    ) {
        let longest = completions.iter().map(Vec::len).max().unwrap_or(0);
        if prompt.len() + longest <= self.max_length {
            return;
        }
        let prompt_kept = self.max_length.saturating_sub(longest).max(min_prompt).min(prompt.len());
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
            notes.add(RowOutcome::CompletionCut);
        }

        let excess = (prompt.len() + longest.min(room)).saturating_sub(self.max_length);
        if excess > 0 {
            let start = usize::from(prompt.first() == self.bos.as_ref());
            prompt.drain(start..start + excess);
            notes.add(RowOutcome::PromptCut);
        }
    }

    /// Truncates an encoder-decoder's example. The source and each target may have `max_length` tokens, and keep
    /// their start and their last token, as in transformers.
    fn fit_each(
        &self,
        Example { prompt, completions, .. }: &mut Example,
        notes: &mut RowNotes,
    ) -> Result<(), RowOutcome> {
        let parts = [(prompt, RowOutcome::SourceCut)]
            .into_iter()
            .chain(completions.iter_mut().map(|completion| (completion, RowOutcome::CompletionCut)));
        for (tokens, outcome) in parts.filter(|(tokens, _)| tokens.len() > self.max_length) {
            if self.overlong == Overlong::Drop {
                return Err(RowOutcome::TooLong);
            }
            tokens.drain(self.max_length - 1..tokens.len() - 1);
            notes.add(outcome);
        }
        Ok(())
    }
}

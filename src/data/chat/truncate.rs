//! The limit on an example's length, and the cuts that work on tokens: of plain text, and of the completions' ends.
//!
//! A conversation's prompt is never truncated as tokens, since no template makes what would be left. `shorten.rs` removes text
//! from its messages instead.

use super::Tokenizer;
use crate::data::Example;
use crate::data::summary::{RowNotes, RowOutcome};
use crate::recipe::{DataSettings, Overlong};

/// The length of a plain text's windows, unless `data.max_length` is a number.
const WINDOW_TOKENS: usize = 1024;

/// The recipe's limits on length, with what truncation must know of the tokenizer.
pub(in crate::data) struct LengthLimits {
    pub max_length: usize,
    /// Whether `max_length` is the model's context, and not the user's choice. No row is then cut.
    pub is_context: bool,
    min_prompt: usize,
    /// Whether a conversation's completions may lose their ends, and with them the end of their turn.
    truncates_turns: bool,
    overlong: Overlong,
    /// Whether every prompt loses its first tokens, markup and all, as in a run that version 0.1 began.
    pub truncates_markup: bool,
    bos: Option<u32>,
    is_encoder_decoder: bool,
}

impl LengthLimits {
    pub fn new(settings: &DataSettings, tokenizer: &Tokenizer, truncates_markup: bool) -> Self {
        let max_length = settings.max_length.0.or(tokenizer.context).unwrap_or(usize::MAX);
        Self {
            max_length,
            is_context: settings.max_length.0.is_none(),
            min_prompt: settings.min_prompt_length.unwrap_or(max_length / 4).max(1),
            truncates_turns: settings.min_prompt_length.is_some(),
            overlong: settings.overlong,
            truncates_markup,
            bos: tokenizer.bos(),
            is_encoder_decoder: tokenizer.is_encoder_decoder,
        }
    }

    fn holds(&self, example: &Example) -> bool {
        example.longest_sequence() <= self.max_length
    }

    /// Returns whether a conversation fits as it is, or needs only cuts at its completions' ends that the user has allowed.
    pub(super) fn allows_conversation(&self, example: &Example) -> bool {
        self.holds(example) || (self.truncates_turns && example.prompt.len() <= self.min_prompt)
    }

    /// Returns whether this conversation is too long, and should lose some of its prompt.
    pub fn must_shorten(&self, example: &Example) -> bool {
        !self.truncates_markup && !self.allows_conversation(example) && self.reason_to_drop(example).is_none()
    }

    /// Returns whether the scored tokens leave the prompt enough room to be worth training on.
    pub(super) fn leaves_room_for_prompt(&self, example: &Example) -> bool {
        self.truncates_turns
            || example.scored_counts().all(|scored| scored + self.min_prompt <= self.max_length)
    }

    /// Returns why an example that is too long is dropped, or `None` if it may be truncated.
    fn reason_to_drop(&self, example: &Example) -> Option<RowOutcome> {
        // TRL keeps a row's start, and drops the row if that leaves nothing of a completion.
        let prompt_fills_row = self.truncates_turns
            && self.min_prompt + 1 == self.max_length
            && example.prompt.len() > self.min_prompt;
        if self.is_context {
            Some(RowOutcome::BeyondContext)
        } else if self.overlong == Overlong::Drop {
            Some(RowOutcome::TooLong)
        } else {
            (prompt_fills_row && !self.truncates_markup).then_some(RowOutcome::CannotBeTruncated)
        }
    }

    /// Truncates the example and adds to `notes` what was truncated, or returns the reason why the example is dropped.
    pub fn fit(&self, example: &mut Example, notes: &mut RowNotes) -> Result<(), RowOutcome> {
        if self.is_encoder_decoder {
            return self.fit_each(example, notes);
        }
        if self.holds(example) {
            return Ok(());
        }
        if let Some(reason) = self.reason_to_drop(example) {
            return Err(reason);
        }
        if notes.has_markup() && self.must_shorten(example) {
            return Err(RowOutcome::CannotBeTruncated);
        }

        self.cut(example, self.min_prompt, notes);
        // A later turn keeps all of its context, as it would in a conversation that is one sequence.
        for mut later in std::mem::take(&mut example.later_sequences) {
            if later.prompt.len() < self.max_length {
                self.cut(&mut later, self.max_length, notes);
                example.later_sequences.push(later);
            } else {
                notes.add(RowOutcome::CompletionTruncated);
            }
        }
        Ok(())
    }

    /// Returns the length of the windows into which a row of plain text is split, if it is.
    pub fn window(&self, is_prose: bool) -> Option<usize> {
        match (is_prose || self.overlong == Overlong::Split, self.is_context) {
            (true, true) => Some(self.max_length.min(WINDOW_TOKENS)),
            (false, false) => None,
            _ => Some(self.max_length).filter(|_| is_prose || self.overlong != Overlong::Drop),
        }
    }

    /// Splits plain text into examples of at most `length` tokens, so that every token is scored once. Each window
    /// begins with BOS, if the text does, and with the token before its first.
    pub fn windows(&self, text: Example, length: usize, notes: &mut RowNotes) -> Vec<Example> {
        if text.length() <= length {
            return vec![text];
        }
        notes.add(RowOutcome::SplitIntoWindows);
        let bos = self.bos.filter(|bos| text.prompt.first() == Some(bos) && length > 2);
        let mut windows = Vec::new();
        let mut prompt = text.prompt.clone();
        let mut rest = &text.completions[0][..];
        while !rest.is_empty() {
            let completion;
            (completion, rest) = rest.split_at(rest.len().min(length - prompt.len()));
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
            notes.add(RowOutcome::CompletionTruncated);
        }

        let excess = (prompt.len() + longest.min(room)).saturating_sub(self.max_length);
        if excess > 0 {
            let start = usize::from(prompt.first() == self.bos.as_ref());
            prompt.drain(start..start + excess);
            notes.add(RowOutcome::PromptTruncated);
        }
    }

    /// Truncates an encoder-decoder's example. The source and each target may have `max_length` tokens, and keep
    /// their start and their last token, as in transformers.
    fn fit_each(
        &self,
        Example { prompt, completions, .. }: &mut Example,
        notes: &mut RowNotes,
    ) -> Result<(), RowOutcome> {
        let parts = [(prompt, RowOutcome::SourceTruncated)]
            .into_iter()
            .chain(completions.iter_mut().map(|completion| (completion, RowOutcome::CompletionTruncated)));
        for (tokens, outcome) in parts.filter(|(tokens, _)| tokens.len() > self.max_length) {
            if self.is_context {
                return Err(RowOutcome::BeyondContext);
            } else if self.overlong == Overlong::Drop {
                return Err(RowOutcome::TooLong);
            }
            tokens.drain(self.max_length - 1..tokens.len() - 1);
            notes.add(outcome);
        }
        Ok(())
    }
}

//! Finds the assistant's turns in a conversation, without `{% generation %}` marks in the template.
//!
//! Each turn is scored as the template renders it when it is the last, since that is what the model must generate.
//! Where a later rendering only appends to an earlier one, both turns share a sequence. Where the template rewrites
//! an earlier turn, as by dropping its reasoning, a new sequence begins.

use std::ops::Range;

use super::as_sampled::TurnRepairs;
use super::coverage::{Rendering, RowTemplate};
use super::{Rejection, Tokenizer};
use crate::data::Example;
use crate::data::prefix::shared_len;
use crate::data::rows::Message;
use crate::data::summary::{RowNotes, RowOutcome};

/// A placeholder for a turn's content. No real text contains it, and no template trims it.
const MARKER: &str = "\u{f8fe}turn\u{f8fe}";

pub(super) struct Conversation<'row> {
    pub template: &'row RowTemplate<'row>,
    pub tokenizer: &'row Tokenizer,
    pub repairs: &'row TurnRepairs,
    pub messages: &'row [Message],
}

/// The text of one sequence, and the bytes of each turn that is scored in it.
#[derive(Default)]
struct SequenceText {
    text: String,
    spans: Vec<Range<usize>>,
    token_boundaries: Vec<usize>,
}

impl Conversation<'_> {
    /// Returns the conversation as an example, in which only the messages at the indices `turns` are scored. It ends
    /// with the first sequence whose context alone fills `max_length`, since none after that could be kept.
    pub fn example(
        &self,
        turns: &[usize],
        max_length: usize,
        notes: &mut RowNotes,
    ) -> Result<Example, Rejection> {
        let mut sequences = Vec::new();
        let mut current = SequenceText::default();
        let mut checked = 0;
        for &turn in turns {
            let messages = &[&self.messages[..=turn]];
            let before = &self.messages[..turn];
            let opened = self.template.render(&[before], true)?;
            let text = self.repairs.render(self.template, before, &self.messages[turn..=turn], &opened)?;
            let start = self.start_of(before, &opened, &text)?;
            let rendering = Rendering {
                messages,
                has_generation_prompt: false,
                text: &text,
                checked,
                last_turn_start: start,
            };
            self.template.check(&rendering, notes)?;
            checked = turn + 1;
            let text = self.repairs.with_end(text, self.messages.get(turn));

            if !current.is_continued_by(&text, self.tokenizer) {
                let finished = self.tokenise(&std::mem::take(&mut current))?;
                let is_full = finished.prompt.len() >= max_length;
                sequences.push(finished);
                if is_full {
                    notes.add(RowOutcome::CompletionTruncated);
                    break;
                }
            }
            current.spans.push(start..text.len());
            current.token_boundaries.extend(self.repairs.token_boundary(&opened, &text));
            current.text = text;
        }
        if !current.spans.is_empty() {
            sequences.push(self.tokenise(&current)?);
        }

        let mut example = sequences.remove(0);
        example.later_sequences = sequences;
        if !example.later_sequences.is_empty() {
            notes.add(RowOutcome::SplitByTurn);
        }
        if example
            .later_sequences
            .iter()
            .any(|later| later.prompt.is_empty() || later.completions[0].is_empty())
        {
            return Err("the chat template leaves a turn without a prompt or without tokens"
                .to_owned()
                .into());
        }
        Ok(example)
    }

    /// Returns the offset at which the model's own text begins in `text`, which has one turn after the messages `before`.
    /// `opened` is their generation prompt.
    fn start_of(&self, before: &[Message], opened: &str, text: &str) -> Result<usize, Rejection> {
        let start = shared_len(opened, text);
        // The turn follows the generation prompt, or at least its header, after which a prompt may open a thinking block.
        if start == opened.len() || start > shared_len(opened, &self.template.render(&[before], false)?) {
            return Ok(start);
        }
        // The template rewrites the prompt once a turn follows it, so the turn begins where another turn would differ.
        Ok(shared_len(&self.template.render(&[before, &[Message::new("assistant", MARKER)]], false)?, text))
    }

    fn tokenise(&self, sequence: &SequenceText) -> Result<Example, Rejection> {
        let tokens = self.tokenizer.encode_with_offsets(&sequence.text, &sequence.token_boundaries)?;
        // A token that straddles a span's start holds some of the turn, and is scored. One that straddles its end
        // belongs to the next header, and is not.
        let in_span = |offsets: &Range<usize>| {
            sequence.spans.iter().any(|span| span.start < offsets.end && offsets.end <= span.end)
        };
        let scored: Vec<_> = tokens.iter().map(|(_, offsets)| in_span(offsets)).collect();
        let first = scored.iter().position(|&scored| scored).unwrap_or(scored.len());

        let mut unscored = Vec::new();
        let mut start = 0;
        for run in scored[first..].chunk_by(|one, next| one == next) {
            if !run[0] {
                unscored.push(start..start + run.len());
            }
            start += run.len();
        }
        let mut prompt: Vec<_> = tokens.into_iter().map(|(id, _)| id).collect();
        let completions = vec![prompt.split_off(first)];
        Ok(Example { prompt, completions, unscored, ..Example::default() })
    }
}

impl SequenceText {
    /// Returns whether `later` only appends to this text. An EOS that closes the whole conversation, after the last
    /// turn's own end token, does not count, and is then taken out of that turn.
    fn is_continued_by(&mut self, later: &str, tokenizer: &Tokenizer) -> bool {
        if later.starts_with(&self.text) {
            return true;
        }
        let eos = tokenizer.named_tokens.get("eos_token");
        let open = eos.and_then(|eos| self.text.strip_suffix(eos));
        let Some(open) = open.filter(|open| open.trim_end().ends_with("|>") && later.starts_with(open))
        else {
            return false;
        };
        if let Some(span) = self.spans.last_mut() {
            span.end = open.len();
        }
        true
    }
}

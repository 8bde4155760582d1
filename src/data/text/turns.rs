//! Finds the assistant's turns in a rendered conversation, without `{% generation %}` marks in the template.

use std::ops::Range;

use serde_json::{Map, Value};

use super::{ChatTemplate, Rejection, Tokenizer};
use crate::data::Example;
use crate::data::rows::Message;

/// A placeholder for a turn's content. No real text contains it, and no template trims it.
const MARKER: &str = "\u{f8fe}turn\u{f8fe}";

/// A conversation's text, with all that is needed to render parts and variants of it again.
pub(super) struct RenderedConversation<'row> {
    template: &'row ChatTemplate,
    tokenizer: &'row Tokenizer,
    messages: &'row [Message],
    arguments: &'row Map<String, Value>,
    text: String,
}

impl<'row> RenderedConversation<'row> {
    pub fn render(
        template: &'row ChatTemplate,
        tokenizer: &'row Tokenizer,
        messages: &'row [Message],
        arguments: &'row Map<String, Value>,
    ) -> Result<Self, Rejection> {
        Ok(Self {
            template,
            tokenizer,
            messages,
            arguments,
            text: template.render(&[messages], arguments, false)?,
        })
    }

    /// Returns the whole conversation as an example, in which only the messages at the indices `turns` are scored.
    pub fn example(&self, turns: &[usize]) -> Result<Example, Rejection> {
        let mut spans = Vec::new();
        for &turn in turns {
            let span = match self.span_by_appending(turn)? {
                Some(span) => Some(span),
                None => self.span_by_marker(turn)?,
            };
            let Some(span) = span else {
                return Err(Rejection::Malformed(format!(
                    "the chat template rewrites message {} once later ones exist, so its tokens cannot be told \
                     apart. Give each assistant turn a row of its own",
                    turn + 1
                )));
            };
            spans.push(span);
        }

        let tokens = self.tokenizer.encode_with_offsets(&self.text)?;
        // A token that straddles a span's start holds some of the turn, and is scored. One that straddles its end
        // belongs to the next header, and is not.
        let in_span = |offsets: &Range<usize>| {
            spans.iter().any(|span| span.start < offsets.end && offsets.end <= span.end)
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

    /// Returns the turn's bytes in the text, if the template only appends, as most do. The turn is then what it adds
    /// to the generation prompt before it.
    fn span_by_appending(&self, turn: usize) -> Result<Option<Range<usize>>, Rejection> {
        let render = |messages, open| self.template.render(&[messages], self.arguments, open);
        let before = &self.messages[..turn];
        let through = render(&self.messages[..=turn], false)?;
        let opened = render(before, true)?;
        let start = shared_len(&opened, &through);
        let only_appends = self.text.starts_with(&through)
            && (start == opened.len() || start > shared_len(&opened, &render(before, false)?));
        Ok(only_appends.then_some(start..through.len()))
    }

    /// Returns the turn's bytes in the text, for a template that renders earlier turns anew. The content is where a
    /// marker lands in its place, and the turn's ending is what would follow the marker if it were the last turn.
    fn span_by_marker(&self, turn: usize) -> Result<Option<Range<usize>>, Rejection> {
        let mut marked = self.messages.to_vec();
        marked[turn].0.insert("content".into(), MARKER.into());
        let render = |messages| self.template.render(&[messages], self.arguments, false);
        let whole = render(&marked)?;
        let as_last = render(&marked[..=turn])?;
        let Some((before, after)) = whole.split_once(MARKER) else { return Ok(None) };
        let Some((_, ending)) = as_last.split_once(MARKER) else { return Ok(None) };
        if !self.text.ends_with(after) || self.text.len() < after.len() + shared_len(before, &self.text) {
            return Ok(None);
        }

        // The real turn may differ from the marked one within its own header, as when it holds a thinking block.
        let start = shared_len(before, &self.text);
        let shared = &after[..shared_len(after, ending)];
        let ending = match first_tag(after) {
            _ if shared == ending || marked[turn].calls_tools() => shared,
            // The last turn ends otherwise than this one, so only the end token itself is certain.
            Some(end_token) => end_token,
            None => return Ok(None),
        };
        Ok(Some(start..self.text.len() - after.len() + ending.len()))
    }
}

/// Returns the token, such as `<|end|>`, with which `text` begins, including the white space around it.
fn first_tag(text: &str) -> Option<&str> {
    let (_, rest) = text.trim_start().strip_prefix('<')?.split_once('>')?;
    text.strip_suffix(rest.trim_start())
}

/// Returns the length in bytes of the texts' common prefix, which ends at a character boundary.
fn shared_len(one: &str, other: &str) -> usize {
    one.floor_char_boundary(
        one.bytes().zip(other.bytes()).take_while(|(ours, theirs)| ours == theirs).count(),
    )
}

//! Reads one choice's tokens as reasoning, content and tool calls, both while they arrive and at their end.

use serde_json::{Value, json};

use super::request::Route;
use crate::data::ToolChat;
use crate::engine::StreamedToken;
use crate::rollout::{StopRules, opening_tag};
use crate::serve::served::catalog::TextFormat;

const OPEN_REASONING: &str = "<think>";
const CLOSE_REASONING: &str = "</think>";

/// The rules by which all choices of one request are read.
pub(super) struct ChoiceReader<'request> {
    pub route: Route,
    pub format: &'request TextFormat,
    pub stops: StopRules<'request>,
    /// The reader of calls and the tools' schemas, if the request has tools.
    pub tools: Option<(ToolChat<'request>, &'request [Value])>,
}

#[derive(Default)]
pub(super) struct Choice {
    pub prompt: Vec<u32>,
    pub tokens: Vec<StreamedToken>,
    ids: Vec<u32>,
    /// Whether the choice has stopped by itself, once it has ended.
    has_stopped: Option<bool>,
    /// All that earlier deltas have had.
    sent: ReplyText,
    sent_tokens: usize,
}

#[derive(Default)]
struct ReplyText {
    reasoning: String,
    content: String,
}

/// The part of a choice that the client has not had yet.
pub(super) struct Delta<'choice> {
    pub is_first: bool,
    pub prompt: &'choice [u32],
    pub reasoning: String,
    pub content: String,
    /// Each call's name and arguments, as OpenAI's `function` object.
    pub calls: Vec<Value>,
    pub tokens: &'choice [StreamedToken],
    pub finish_reason: Option<&'static str>,
}

impl Choice {
    pub fn new(prompt: Vec<u32>) -> Self {
        Self { prompt, ..Self::default() }
    }

    pub fn has_ended(&self) -> bool {
        self.has_stopped.is_some()
    }

    pub fn has_news(&self) -> bool {
        self.sent_tokens < self.tokens.len()
    }

    /// Adds a token, unless a stop string has ended the choice before the ranks learnt of that.
    pub fn push(&mut self, token: StreamedToken, stops: &StopRules) {
        if self.has_ended() {
            return;
        }
        self.ids.push(token.sampled.token);
        let has_stopped = stops.has_stopped(&self.ids);
        if has_stopped || token.is_last {
            self.has_stopped = Some(has_stopped);
        }
        self.tokens.push(token);
    }

    /// Returns all that is new since the last call. Text that later tokens could still turn into a marker is held back.
    pub fn take_delta(&mut self, reader: &ChoiceReader) -> Delta<'_> {
        let (text, calls) =
            if self.has_ended() { reader.read_whole(self) } else { (reader.read_start(self), Vec::new()) };
        let finish_reason = self.has_stopped.map(|has_stopped| match has_stopped {
            false => "length",
            true if calls.is_empty() => "stop",
            true => "tool_calls",
        });
        let first_token = std::mem::replace(&mut self.sent_tokens, self.tokens.len());
        Delta {
            is_first: first_token == 0,
            prompt: &self.prompt,
            reasoning: advance(&mut self.sent.reasoning, text.reasoning),
            content: advance(&mut self.sent.content, text.content),
            calls,
            tokens: &self.tokens[first_token..],
            finish_reason,
        }
    }
}

/// Returns what `text` adds to the text that was `sent`, and records that as sent too.
fn advance(sent: &mut String, text: String) -> String {
    if sent.starts_with(&text) {
        return String::new();
    }
    let new = text.strip_prefix(sent.as_str()).unwrap_or(&text).to_owned();
    *sent = text;
    new
}

impl ChoiceReader<'_> {
    fn read_whole(&self, choice: &Choice) -> (ReplyText, Vec<Value>) {
        let mut text = self.read(choice);
        // A turn that was cut short makes no call.
        let Some((chat, tools)) = self.tools.as_ref().filter(|_| choice.has_stopped == Some(true)) else {
            return (text, Vec::new());
        };
        let (before_calls, calls) = chat.parse(&choice.ids, tools);
        let functions = calls.into_iter().map(|call| {
            Some(json!({ "name": call.name, "arguments": Value::from(call.arguments.ok()?).to_string() }))
        });
        // A malformed call stays in the content, where the client can see it.
        let functions = functions.collect::<Option<Vec<_>>>().unwrap_or_default();
        if !functions.is_empty() {
            // Where special tokens part the reasoning from the content, the text before the calls is all reasoning.
            let before_calls = self.split_reasoning(choice, before_calls).content;
            text.content = if text.content.contains(&before_calls) { before_calls } else { String::new() };
        }
        (text, functions)
    }

    fn read_start(&self, choice: &Choice) -> ReplyText {
        if self.route == Route::Chat && !self.format.turn.can_read_start(&choice.ids, &self.format.tokenizer)
        {
            return ReplyText::default();
        }
        let ReplyText { reasoning, mut content } = self.read(choice);
        let mut markers: Vec<_> = self.stops.strings.iter().map(String::as_str).collect();
        if self.route == Route::Chat {
            markers.extend([OPEN_REASONING, CLOSE_REASONING]);
        }
        if let Some((chat, tools)) = &self.tools {
            markers.extend(chat.openers());
            if chat.may_be_unmarked_call(&content) || !chat.parse(&choice.ids, tools).1.is_empty() {
                content.clear();
            }
        }
        ReplyText {
            reasoning: settled(&reasoning, &markers).into(),
            content: settled(&content, &markers).into(),
        }
    }

    /// Returns the choice's text up to its stop token or its stop string, neither of which OpenAI's replies include.
    fn read(&self, choice: &Choice) -> ReplyText {
        let tokenizer = &self.format.tokenizer;
        let has_stop_token = choice.ids.last().is_some_and(|last| self.stops.tokens.contains(last));
        let ids = &choice.ids[..choice.ids.len() - usize::from(has_stop_token)];
        let before_stop = |mut text: String| {
            let stop = self.stops.strings.iter().filter_map(|stop| text.find(stop.as_str())).min();
            text.truncate(stop.unwrap_or(text.len()));
            text
        };
        if self.route == Route::Completions {
            // SentencePiece drops the space that a text begins with, so the completion is decoded after the prompt's end.
            let context = &choice.prompt[choice.prompt.len() - 1..];
            let joined = tokenizer.decode_completion(&[context, ids].concat());
            let text = joined.strip_prefix(&tokenizer.decode_completion(context)).map(String::from);
            let content = before_stop(text.unwrap_or_else(|| tokenizer.decode_completion(ids)));
            return ReplyText { reasoning: String::new(), content };
        }
        match self.format.turn.read(ids, tokenizer) {
            (reasoning, text) if reasoning.is_empty() => self.split_reasoning(choice, before_stop(text)),
            (reasoning, text) => ReplyText { reasoning: before_stop(reasoning), content: before_stop(text) },
        }
    }

    /// Splits a text that begins with reasoning between tags. The prompt may have the opening tag.
    fn split_reasoning(&self, choice: &Choice, text: String) -> ReplyText {
        let is_opened = opening_tag(&choice.prompt, &self.format.tokenizer).trim_end() == OPEN_REASONING;
        let Some(body) = text.trim_start().strip_prefix(OPEN_REASONING).or(is_opened.then_some(&text)) else {
            return ReplyText { reasoning: String::new(), content: text };
        };
        let (reasoning, content) = body.split_once(CLOSE_REASONING).unwrap_or((body, ""));
        ReplyText { reasoning: reasoning.trim().into(), content: content.trim_start().into() }
    }
}

/// Returns `text` without an end that may change: half a character, the start of one of `markers`, or white space before those.
fn settled<'text>(text: &'text str, markers: &[&str]) -> &'text str {
    let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
    let longest = markers.iter().map(|marker| marker.len()).max().unwrap_or(0);
    let begins_marker = |&start: &usize| {
        text.get(start..).is_some_and(|end| markers.iter().any(|marker| marker.starts_with(end)))
    };
    let end = (text.len().saturating_sub(longest)..text.len()).find(begins_marker);
    text[..end.unwrap_or(text.len())].trim_end()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_may_become_a_marker_is_held_back() {
        let markers = ["</think>", "é!"];
        for (text, sent) in
            [("a <", "a"), ("a </thin", "a"), ("a <b", "a <b"), ("café", "caf"), ("a\u{fffd}", "a")]
        {
            assert_eq!(settled(text, &markers), sent);
        }
    }
}

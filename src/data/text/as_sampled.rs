//! Makes a finished turn's text equal to what a model is given and must write when it samples that turn.
//!
//! A few templates print something else once the turn is in the conversation, and training on that would teach the model
//! a context that it never sees, or no way to stop.

use serde_json::Map;

use super::reasoning::{ReasoningFormat, probe_calls};
use super::{ChatTemplate, Tokenizer};
use crate::data::rows::Message;

const REPLY: &str = "zrlreplyx";

#[derive(Default)]
pub(in crate::data) struct TurnRepairs {
    pub(super) reasoning: Option<ReasoningFormat>,
    /// If the template ends no turn, as GLM's does not, the model stops by writing the next role's marker. This is the user's.
    pub(super) next_marker: Option<String>,
    /// This is the marker that follows a turn with tool calls.
    marker_after_calls: Option<String>,
}

impl TurnRepairs {
    pub(super) fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let added = tokenizer.added_tokens();
        let marker_at_start = |text: &str| {
            let first = *tokenizer.encode(text).ok()?.first()?;
            added.get(&first).map(|token| token.content.clone()).filter(|marker| !marker.trim().is_empty())
        };
        let ending = |turns: &[Message]| {
            let text =
                template.render(&[&[Message::new("user", "Hello")], turns], &Map::new(), false).ok()?;
            Some(text.split_once(REPLY)?.1.to_owned())
        };
        let reply = Message::new("assistant", REPLY);
        let is_left_open = ending(std::slice::from_ref(&reply)).is_some_and(|ending| ending.is_empty());
        let marker_between = |turn: Message, next: Message| {
            let alone = ending(std::slice::from_ref(&turn))?;
            marker_at_start(ending(&[turn, next])?.strip_prefix(&alone)?)
        };
        let mut call = Message::new("assistant", "");
        call.0.insert("tool_calls".into(), probe_calls(REPLY));
        Self {
            reasoning: ReasoningFormat::of(template, tokenizer),
            next_marker: is_left_open.then(|| marker_between(reply, Message::new("user", "Hello"))).flatten(),
            marker_after_calls: is_left_open
                .then(|| marker_between(call, Message::new("tool", "Done")))
                .flatten(),
        }
    }

    /// Returns `text`, which ends with the turn `last`, with the marker that ends that turn.
    pub(super) fn with_end(&self, text: String, last: Option<&Message>) -> String {
        let marker = match last.filter(|turn| turn.is_assistant()) {
            Some(turn) if turn.tool_calls().is_empty() => self.next_marker.as_deref(),
            Some(_) => self.marker_after_calls.as_deref(),
            None => None,
        };
        text + marker.unwrap_or_default()
    }
}

//! Makes a finished turn's text equal to what a model is given and must write when it samples that turn.
//!
//! A few templates print something else once the turn is in the conversation, and training on that would teach the model
//! a context that it never sees, or no way to stop.

use serde_json::{Map, json};

use super::coverage::RowTemplate;
use super::reasoning::{ReasoningFormat, ReasoningTags};
use super::{ChatTemplate, Rejection, Tokenizer};
use crate::data::prefix::shared_len;
use crate::data::rows::{Message, REASONING_KEYS};

const REPLY: &str = "zrlreplyx";

#[derive(Default)]
pub(in crate::data) struct TurnRepairs {
    /// Whether turns are repaired at all. Those of a run that version 0.1 began are not.
    is_enabled: bool,
    tags: Option<ReasoningTags>,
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
        // Mistral's templates demand an id of nine characters.
        let function = json!({ "name": REPLY, "arguments": {} });
        call.0.insert(
            "tool_calls".into(),
            json!([{ "type": "function", "id": "call00001", "function": function }]),
        );
        Self {
            is_enabled: true,
            tags: ReasoningTags::of(template),
            reasoning: ReasoningFormat::of(template),
            next_marker: is_left_open.then(|| marker_between(reply, Message::new("user", "Hello"))).flatten(),
            marker_after_calls: is_left_open
                .then(|| marker_between(call, Message::new("tool", "Done")))
                .flatten(),
        }
    }

    /// Renders `turns` after the messages `before`, whose generation prompt is `opened`. The text begins with `opened`
    /// wherever the first turn can be sampled after that, and it keeps that turn's reasoning.
    pub(super) fn render(
        &self,
        template: &RowTemplate,
        before: &[Message],
        turns: &[Message],
        opened: &str,
    ) -> Result<String, Rejection> {
        let text = template.render(&[before, turns], false)?;
        let Some(turn) = turns.first().filter(|turn| self.is_enabled && turn.is_assistant()) else {
            return Ok(text);
        };
        let prompt = GenerationPrompt::new(opened, self.tags);
        let Some(printed) = prompt.turn_in(&text, template, before)? else { return Ok(text) };
        let as_printed = format!("{}{printed}", prompt.head);
        let Some(tags) = self.tags else { return Ok(as_printed) };

        let parts = TurnParts::of(turn, tags);
        let is_right = printed.strip_prefix(prompt.block).is_some_and(|sampled| parts.are_in(sampled, tags));
        // With thinking off, no turn with reasoning can be sampled, so the template's own form stays.
        if is_right || (prompt.ending == PromptEnding::ClosedReasoning && !parts.reasoning.trim().is_empty())
        {
            return Ok(as_printed);
        }

        let mut without_reasoning = turns.to_vec();
        without_reasoning[0].0.retain(|key, _| !REASONING_KEYS.contains(&key.as_str()));
        if parts.inline_separator.is_some() {
            without_reasoning[0].0.insert("content".into(), parts.content.into());
        }
        let bare = template.render(&[before, &without_reasoning], false)?;
        let Some(bare) = prompt.turn_in(&bare, template, before)? else { return Ok(as_printed) };
        let after_open = bare.trim_start().strip_prefix(tags.open).unwrap_or(bare);
        let answer = after_open.trim_start().strip_prefix(tags.close).map_or(bare, str::trim_start);
        Ok(format!("{opened}{}{answer}", self.sampled_reasoning(&prompt, &parts, tags)))
    }

    /// Returns all that the model writes between the generation prompt and the content.
    fn sampled_reasoning(&self, prompt: &GenerationPrompt, parts: &TurnParts, tags: ReasoningTags) -> String {
        let usual = self.reasoning.as_ref().map_or(tags.separator, |format| &format.separator);
        let block = format!("{}{}", parts.reasoning, parts.inline_separator.unwrap_or(usual));
        match prompt.ending {
            PromptEnding::ClosedReasoning => String::new(),
            PromptEnding::OpenReasoning if prompt.block.ends_with('\n') => block.trim_start().into(),
            PromptEnding::OpenReasoning => block,
            PromptEnding::Header if parts.inline_separator.is_some() => format!("{}{block}", tags.open),
            PromptEnding::Header => format!("{}\n{block}", tags.open),
        }
    }

    /// Returns the offset in `text` that no token may span, because sampling begins there.
    ///
    /// Qwen3.5's prompt ends in `<think>\n`, and a turn without reasoning goes on with another newline. As one text, the two
    /// would be one token, which the model is never given.
    pub(super) fn token_boundary(&self, opened: &str, text: &str) -> Option<usize> {
        let is_open = GenerationPrompt::new(opened, self.tags).ending == PromptEnding::OpenReasoning;
        (is_open && text.starts_with(opened)).then_some(opened.len())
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

#[derive(Clone, Copy, PartialEq)]
enum PromptEnding {
    Header,
    OpenReasoning,
    ClosedReasoning,
}

/// A generation prompt, split where its last block of reasoning begins.
struct GenerationPrompt<'text> {
    /// The conversation so far, and the header of the assistant's turn.
    head: &'text str,
    /// The open or empty block of reasoning that ends the prompt, if one does.
    block: &'text str,
    ending: PromptEnding,
}

impl<'text> GenerationPrompt<'text> {
    fn new(opened: &'text str, tags: Option<ReasoningTags>) -> Self {
        let without = |text: &'text str, tag| text.trim_end().strip_suffix(tag);
        let (head, ending) = match tags {
            Some(tags) if let Some(head) = without(opened, tags.open) => (head, PromptEnding::OpenReasoning),
            Some(tags) if let Some(head) = without(opened, tags.close) => {
                (without(head, tags.open).unwrap_or(head), PromptEnding::ClosedReasoning)
            }
            _ => (opened, PromptEnding::Header),
        };
        Self { head, block: &opened[head.len()..], ending }
    }

    /// Returns what follows the turn's header in `rendered`, or `None` if the header cannot be found. A template may rewrite the
    /// messages `before` once a turn follows them, and the header is then found by counting the ones before it.
    fn turn_in<'rendered>(
        &self,
        rendered: &'rendered str,
        template: &RowTemplate,
        before: &[Message],
    ) -> Result<Option<&'rendered str>, Rejection> {
        if let Some(turn) = rendered.strip_prefix(self.head) {
            return Ok(Some(turn));
        }
        let unopened = template.render(&[before], false)?;
        let header = &self.head[shared_len(self.head, &unopened)..];
        if header.trim().is_empty() || !self.head.starts_with(&unopened) {
            return Ok(None);
        }
        let found = rendered.match_indices(header).nth(unopened.matches(header).count());
        Ok(found.map(|(start, _)| &rendered[start + header.len()..]))
    }
}

/// An assistant's reasoning and content, whether its message holds them apart or in one text.
struct TurnParts<'turn> {
    reasoning: &'turn str,
    /// The closing tag and the white space after it, if the reasoning stands in the message's content.
    inline_separator: Option<&'turn str>,
    content: &'turn str,
}

impl<'turn> TurnParts<'turn> {
    fn of(turn: &'turn Message, tags: ReasoningTags) -> Self {
        let text = turn.content();
        match text.split_once(tags.close) {
            Some((reasoning, content)) if turn.reasoning().is_empty() => {
                let content = content.trim_start();
                Self {
                    reasoning: reasoning.trim_start().strip_prefix(tags.open).unwrap_or(reasoning),
                    inline_separator: Some(&text[reasoning.len()..text.len() - content.len()]),
                    content,
                }
            }
            _ => Self { reasoning: turn.reasoning(), inline_separator: None, content: text },
        }
    }

    /// Returns whether the first block of reasoning in `sampled` is this turn's.
    fn are_in(&self, sampled: &str, tags: ReasoningTags) -> bool {
        let reasoning = self.reasoning.trim();
        let Some((first_block, rest)) = sampled.split_once(tags.close) else {
            return sampled.contains(reasoning);
        };
        let repeats_empty_block = reasoning.is_empty()
            && self.inline_separator.is_some()
            && rest.matches(tags.close).count() > self.content.matches(tags.close).count();
        first_block.contains(reasoning) && !repeats_empty_block
    }
}

//! Splits a sampled turn into its reasoning and its content, where the chat template parts them with special tokens.
//!
//! Decoding drops special tokens, so gpt-oss's turn would read `analysisNot Oslo.assistantfinalBergen`. A marker that is
//! text, as `</think>` mostly is, stays in the completion, where rewards expect it and the template reads it back.

use serde_json::{Map, Value, json};

use super::{ChatTemplate, Tokenizer};
use crate::data::prefix::shared_len;
use crate::data::rows::Message;

const REASONING: &str = "zrlreasoningx";
const CONTENT: &str = "zrlcontentx";

/// The markers that a chat template prints around the reasoning in an assistant's turn.
#[derive(Clone)]
pub(crate) struct ReasoningFormat {
    /// The start of a turn with reasoning, unless the generation prompt has that already.
    opening: String,
    /// The text between the reasoning and the content.
    separator: String,
    /// The start of a turn without reasoning.
    plain_opening: String,
}

impl ReasoningFormat {
    /// Returns `None` if the template prints no reasoning, or ends it with no special token.
    pub(super) fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Option<Self> {
        let question = Message::new("user", "Hello");
        let render = |turn: &[Message]| {
            template.render(&[std::slice::from_ref(&question), turn], &Map::new(), turn.is_empty()).ok()
        };
        let plain_turn = Message::new("assistant", CONTENT);
        let mut reasoned_turn = plain_turn.clone();
        reasoned_turn.set_reasoning(REASONING.into());
        let mut calling_turn = reasoned_turn.clone();
        calling_turn.0.insert("tool_calls".into(), probe_calls("probe"));
        let (opened, plain) = (render(&[])?, render(&[plain_turn])?);
        let before_content = plain.split_once(CONTENT)?.0;

        // Each of these returns the text before the reasoning, and the separator.
        let beside_content = || {
            let text = render(&[reasoned_turn])?;
            let (before, rest) = text.split_once(REASONING)?;
            Some((before.to_owned(), rest.split_once(CONTENT)?.0.to_owned()))
        };
        // Most of Gemma 4's templates print reasoning only beside a call, and one shows only the prompt's empty block.
        let beside_call = || {
            let text = render(&[calling_turn])?;
            let (before, rest) = text.split_once(REASONING)?;
            Some((before.to_owned(), rest[..tokenizer.first_special_token_in(rest)?.end].to_owned()))
        };
        let in_prompt = || {
            let block = opened.strip_prefix(before_content)?;
            let opened_at = tokenizer.first_special_token_in(block)?.end;
            let closing = opened_at + tokenizer.first_special_token_in(&block[opened_at..])?.start;
            let (before, separator) = opened.split_at(before_content.len() + closing);
            Some((before.to_owned(), separator.to_owned()))
        };
        let (before_reasoning, separator) = beside_content().or_else(beside_call).or_else(in_prompt)?;
        let start = shared_len(&opened, before_content).min(shared_len(&opened, &before_reasoning));
        tokenizer.first_special_token_in(&separator).map(|_| Self {
            opening: before_reasoning[start..].into(),
            separator,
            plain_opening: before_content[start..].into(),
        })
    }

    /// Returns `text` with the empty reasoning that ends the generation prompt `opened`, if the template has left that out of
    /// the finished turn. Gemma 4's does so with thinking off.
    pub(super) fn with_empty_reasoning(&self, opened: &str, text: &str) -> Option<String> {
        let block = opened.rfind(&self.opening).filter(|_| !self.opening.is_empty())?;
        let is_empty = opened[block + self.opening.len()..].trim() == self.separator.trim();
        let turn = text
            .strip_prefix(&opened[..block])
            .filter(|turn| is_empty && !turn.starts_with(&self.opening))?;
        Some(format!("{opened}{turn}"))
    }

    /// Returns the reasoning and the content of a turn, without special tokens. A turn that ends within its reasoning, or
    /// goes on with a tool call's header, has no content.
    pub fn split(&self, turn: &[u32], tokenizer: &Tokenizer) -> (String, String) {
        let text = tokenizer.decode(turn);
        let after = |start: &str| text.strip_prefix(start).filter(|_| !start.is_empty());
        let opened = after(&self.opening);
        let body = opened.unwrap_or(&text);
        // A model may vary the white space around the marker.
        let parts = body.split_once(&self.separator).or_else(|| body.split_once(self.separator.trim()));
        let (reasoning, content) = match (after(&self.plain_opening), parts) {
            (Some(content), _) => ("", content),
            (None, Some(parts)) => parts,
            (None, None) if opened.is_some() => {
                (&body[..tokenizer.first_special_token_in(body).map_or(body.len(), |token| token.start)], "")
            }
            (None, None) => ("", body),
        };
        (tokenizer.without_special_tokens(reasoning), tokenizer.without_special_tokens(content))
    }
}

/// Returns the `tool_calls` of a turn that shows how a template prints a call. Mistral's demand an id of nine characters.
pub(super) fn probe_calls(name: &str) -> Value {
    json!([{ "type": "function", "id": "call00001", "function": { "name": name, "arguments": {} } }])
}

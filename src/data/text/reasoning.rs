//! Splits a sampled turn into its reasoning and its content, where the chat template parts them with special tokens.
//!
//! Decoding drops special tokens, so gpt-oss's turn would read `analysisNot Oslo.assistantfinalBergen`. A marker that is
//! text, as `</think>` mostly is, stays in the completion, where rewards expect it and the template reads it back.

use serde_json::Map;

use super::{ChatTemplate, Tokenizer};
use crate::data::prefix::shared_len;
use crate::data::rows::Message;

const REASONING: &str = "zrlreasoningx";
const CONTENT: &str = "zrlcontentx";

/// What a template prints around a turn's reasoning.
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
        let (opened, plain, reasoned) = (render(&[])?, render(&[plain_turn])?, render(&[reasoned_turn])?);

        let (before_reasoning, rest) = reasoned.split_once(REASONING)?;
        let before_content = plain.split_once(CONTENT)?.0;
        let start = shared_len(&opened, before_content).min(shared_len(&opened, before_reasoning));
        let separator = rest.split_once(CONTENT)?.0;
        tokenizer.first_special_token_in(separator).map(|_| Self {
            opening: before_reasoning[start..].into(),
            separator: separator.into(),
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
                (&body[..tokenizer.first_special_token_in(body).unwrap_or(body.len())], "")
            }
            (None, None) => ("", body),
        };
        (tokenizer.without_special_tokens(reasoning), tokenizer.without_special_tokens(content))
    }
}

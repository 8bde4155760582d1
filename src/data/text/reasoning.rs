//! Splits a sampled turn into its reasoning and its content, where the chat template parts them with special tokens.
//!
//! Decoding drops special tokens, so gpt-oss's turn would read `analysisNot Oslo.assistantfinalBergen`. A marker that is
//! text, as `</think>` mostly is, stays in the completion, where rewards expect it and the template reads it back.

use serde_json::Map;

use super::turns::shared_len;
use super::{ChatTemplate, Tokenizer};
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

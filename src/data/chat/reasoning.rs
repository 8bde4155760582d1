//! Splits a sampled turn into its reasoning and its content, where the chat template parts them with special tokens.
//!
//! Decoding drops special tokens, so gpt-oss's turn would read `analysisNot Oslo.assistantfinalBergen`. A marker that is
//! text, as `</think>` mostly is, stays in the completion, where rewards expect it and training reads it back.

use serde_json::Map;

use super::{ChatTemplate, Tokenizer};
use crate::data::prefix::shared_len;
use crate::data::rows::Message;

const REASONING: &str = "zrlreasoningx";
const CONTENT: &str = "zrlcontentx";

/// The tags around a block of reasoning. A generation prompt may open such a block, or hold an empty one.
#[derive(Clone, Copy)]
pub(super) struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
    /// The usual text between the reasoning and the content.
    pub separator: &'static str,
}

/// Some templates name these tags only to remove the reasoning, so no rendering shows them.
const REASONING_TAGS: [ReasoningTags; 2] = [
    ReasoningTags { open: "<|channel>thought", close: "<channel|>", separator: "\n<channel|>" },
    ReasoningTags { open: "<think>", close: "</think>", separator: "\n</think>\n\n" },
];

impl ReasoningTags {
    pub fn of(template: &ChatTemplate) -> Option<Self> {
        REASONING_TAGS.into_iter().find(|tags| template.has_text(tags.open) || template.has_text(tags.close))
    }
}

/// The markers that a chat template prints around the reasoning in an assistant's turn.
#[derive(Clone)]
pub(crate) struct ReasoningFormat {
    /// The start of a turn with reasoning, unless the generation prompt has that already.
    opening: String,
    /// The text between the reasoning and the content.
    pub(super) separator: String,
    /// The start of a turn without reasoning.
    plain_opening: String,
}

impl ReasoningFormat {
    /// Returns `None` if the template knows of no reasoning.
    pub(super) fn of(template: &ChatTemplate) -> Option<Self> {
        let question = Message::new("user", "Hello");
        let render = |turn: &[Message]| {
            template.render(&[std::slice::from_ref(&question), turn], &Map::new(), turn.is_empty()).ok()
        };
        let plain_turn = Message::new("assistant", CONTENT);
        let mut reasoned_turn = plain_turn.clone();
        reasoned_turn.set_reasoning(REASONING.into());
        let (opened, plain) = (render(&[])?, render(&[plain_turn])?);
        let before_content = plain.split_once(CONTENT)?.0;

        // Each of these returns the text before the reasoning, and the separator.
        let as_printed = || {
            let text = render(&[reasoned_turn])?;
            let (before, rest) = text.split_once(REASONING)?;
            Some((before.to_owned(), rest.split_once(CONTENT)?.0.to_owned()))
        };
        let from_tags = || {
            let tags = ReasoningTags::of(template)?;
            Some((format!("{before_content}{}\n", tags.open), tags.separator.to_owned()))
        };
        let (before_reasoning, separator) = as_printed().or_else(from_tags)?;
        let start = shared_len(&opened, before_content).min(shared_len(&opened, &before_reasoning));
        Some(Self {
            opening: before_reasoning[start..].into(),
            separator,
            plain_opening: before_content[start..].into(),
        })
    }

    /// Returns whether decoding would drop the marker that ends the reasoning.
    pub(super) fn is_lost_in_decoding(&self, tokenizer: &Tokenizer) -> bool {
        tokenizer.first_special_token_in(&self.separator).is_some()
    }

    /// Returns whether `turn` is still within one of the two openings, so that it may yet go on with reasoning or without.
    pub(super) fn is_within_opening(&self, turn: &[u32], tokenizer: &Tokenizer) -> bool {
        let openings = [&self.opening, &self.plain_opening];
        // A token has at least one byte, so a longer turn need not be decoded.
        openings
            .iter()
            .any(|opening| turn.len() < opening.len() && opening.starts_with(&tokenizer.decode(turn)))
    }

    /// Returns the reasoning and the content of a turn, without special tokens. A turn that ends within its reasoning, or
    /// goes on with a tool call's header, has no content.
    pub(super) fn split(&self, turn: &[u32], tokenizer: &Tokenizer) -> (String, String) {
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

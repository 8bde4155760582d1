//! Finds the markers that a chat template puts around turns, by rendering a short conversation.

use regex::Regex;
use serde_json::Map;

use super::as_sampled::TurnRepairs;
use super::reasoning::ReasoningFormat;
use super::{ChatTemplate, Tokenizer};
use crate::data::rows::Message;

/// Matches what is written as a control token: `<|im_end|>`, `<start_of_turn>` or `[/INST]`.
const MARKER: &str = r"<[^\s<>]{2,40}>|\[/?[A-Z_]{3,}\]";
const REPLY: &str = "zrlreplyx";

/// How a template writes an assistant's turn, which a sampler must know to end and to read one.
#[derive(Clone, Default)]
pub(crate) struct TurnFormat {
    /// The added token with which the template ends the turn, at which sampling must stop.
    pub end: Option<u32>,
    /// The reasoning's markers, if they are special tokens.
    reasoning: Option<ReasoningFormat>,
}

impl TurnFormat {
    /// Returns the reasoning that a sampled turn has set apart, and the rest of its text.
    pub fn read(&self, turn: &[u32], tokenizer: &Tokenizer) -> (String, String) {
        let turn = turn.strip_suffix(self.end.as_slice()).unwrap_or(turn);
        match &self.reasoning {
            Some(format) => format.split(turn, tokenizer),
            None => (String::new(), tokenizer.decode_completion(turn)),
        }
    }

    /// Returns whether `read` gives parts of an unfinished turn that later tokens will only add to.
    pub fn can_read_start(&self, turn: &[u32], tokenizer: &Tokenizer) -> bool {
        !self.reasoning.as_ref().is_some_and(|format| format.is_within_opening(turn, tokenizer))
    }
}

pub(crate) struct TemplateMarkers {
    pub turn: TurnFormat,
    /// The markers that are not tokens of the vocabulary, and so are spelt out in ordinary tokens.
    pub unknown: Vec<String>,
}

impl TemplateMarkers {
    /// Returns `None` if the template cannot render a question and its reply.
    pub(super) fn of(template: &ChatTemplate, repairs: TurnRepairs, tokenizer: &Tokenizer) -> Option<Self> {
        let messages = [
            Message::new("system", "Hello"),
            Message::new("user", "Hello"),
            Message::new("assistant", REPLY),
        ];
        let render = |messages| template.render(&[messages], &Map::new(), false).ok();
        let without_system = render(&messages[1..])?;
        let (_, ending) = without_system.split_once(REPLY)?;
        let added = tokenizer.added_tokens();
        // Some vocabularies have white space among their added tokens.
        let is_marker = |id: &u32| added.get(id).is_some_and(|token| !token.content.trim().is_empty());
        let end = tokenizer
            .encode(repairs.next_marker.as_deref().unwrap_or(ending))
            .ok()?
            .into_iter()
            .find(is_marker);

        let mut unknown = Vec::new();
        for marker in
            Regex::new(MARKER).ok()?.find_iter(render(&messages).as_ref().unwrap_or(&without_system))
        {
            let marker = marker.as_str().to_owned();
            if tokenizer.single_token(&marker).is_none() && !unknown.contains(&marker) {
                unknown.push(marker);
            }
        }
        let reasoning = repairs.reasoning.filter(|format| format.is_lost_in_decoding(tokenizer));
        Some(Self { turn: TurnFormat { end, reasoning }, unknown })
    }
}

//! The part of a sample that only an episode with tools or an environment has.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An episode is a sample of several turns, between which tools answer. This record holds its prompt and its messages,
/// and says which of its tokens came from tools.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Episode {
    /// The row's prompt, with the environment's first observation.
    pub prompt: Value,
    /// The tokens of that prompt, with the tools' schemas.
    pub prompt_tokens: Vec<u32>,
    /// Whether the prompt was too long, and has lost tokens.
    pub is_cut: bool,
    /// The model's and the tools' messages.
    pub messages: Vec<Value>,
    /// The ranges of the completion that the model did not write.
    pub tool_ranges: Vec<Range<usize>>,
    pub tool_calls: usize,
    pub tool_failures: usize,
}

impl Episode {
    /// Returns TRL's `tool_mask` for a completion of `length` tokens, which is 1 where the model wrote the token.
    pub fn tool_mask(&self, length: usize) -> Vec<u8> {
        (0..length)
            .map(|index| u8::from(!self.tool_ranges.iter().any(|range| range.contains(&index))))
            .collect()
    }
}

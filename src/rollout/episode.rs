//! The part of a trajectory that only an episode with tools or an environment has.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An episode is a sample of several turns, between which tools answer. This record holds its prompt and its messages.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Episode {
    /// The row's prompt, with the environment's first observation.
    pub prompt: Value,
    /// The tokens of that prompt, with the tools' schemas.
    pub prompt_tokens: Vec<u32>,
    /// Whether the prompt was too long, and has lost tokens.
    pub is_truncated: bool,
    /// The model's and the tools' messages.
    pub messages: Vec<Value>,
    pub tool_calls: usize,
    pub tool_failures: usize,
}

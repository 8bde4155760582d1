//! What a reward is given: a completion, and the row of its prompt.

use serde_json::{Map, Value, json};

use crate::data::Example;
use crate::rollout::episode::Episode;
use crate::rollout::{Completion, Sample};

/// A prompt's row in the data. It is parsed once for all of the prompt's completions.
pub(crate) struct PromptRow {
    pub row: u64,
    pub columns: Map<String, Value>,
    /// The columns from which the prompt was made. Only Python gets those, as it does in TRL.
    pub prompt_sources: Map<String, Value>,
    /// The tag, such as `<think>`, with which the prompt has already opened the completion, or else nothing.
    pub opening_tag: String,
}

impl PromptRow {
    pub fn new(example: &Example, opening_tag: String) -> Self {
        Self {
            row: example.row,
            columns: example.columns(),
            prompt_sources: example.prompt_sources(),
            opening_tag,
        }
    }

    /// Returns the prompt as text, or as a list of messages.
    pub fn prompt(&self) -> &Value {
        self.columns.get("prompt").unwrap_or_default()
    }

    /// Returns the whole row, as Python gets it.
    pub fn all_columns(&self) -> Map<String, Value> {
        self.prompt_sources.clone().into_iter().chain(self.columns.clone()).collect()
    }

    /// Returns the columns other than the prompt.
    pub fn other_columns(&self) -> Map<String, Value> {
        self.columns.clone().into_iter().filter(|(name, _)| name != "prompt").collect()
    }
}

pub(crate) struct Rollout<'step> {
    pub prompt: &'step PromptRow,
    pub completion: &'step Completion,
    pub episode: Option<&'step Episode>,
}

impl<'step> Rollout<'step> {
    pub(in crate::rollout) fn of(prompt: &'step PromptRow, sample: &'step Sample) -> Self {
        Self { prompt, completion: &sample.completion, episode: sample.episode.as_ref() }
    }

    /// Returns the prompt that the model was given, with an environment's first observation.
    pub fn prompt(&self) -> &Value {
        self.episode.map_or(self.prompt.prompt(), |episode| &episode.prompt)
    }

    /// Returns the row number, the prompt and the completion's fields, without the row's other columns.
    pub fn to_json(&self) -> Map<String, Value> {
        let mut line = Map::new();
        line.insert("row".into(), json!(self.prompt.row));
        line.insert("prompt".into(), self.prompt().clone());
        if !self.prompt.opening_tag.is_empty() {
            line.insert("opening_tag".into(), json!(self.prompt.opening_tag));
        }
        if let Value::Object(completion) = json!(self.completion) {
            line.extend(completion);
        }
        if let Some(episode) = self.episode {
            line.insert("messages".into(), json!(episode.messages));
            line.insert("tool_mask".into(), json!(episode.tool_mask(self.completion.tokens.len())));
        }
        line
    }
}

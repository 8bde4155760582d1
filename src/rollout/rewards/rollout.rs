//! What a reward is given: a completion, and the row of its prompt.

use serde_json::{Map, Value, json};

use crate::data::{Example, Tokenizer};
use crate::rollout::episode::Episode;
use crate::rollout::{Completion, Trajectory};

/// An opening tag is looked for in this many last tokens of a prompt, which is enough even if each is one letter.
const TOKENS_OF_A_TAG: usize = 16;

/// A prompt's row in the data. It is parsed once for all of the prompt's completions.
pub(crate) struct PromptRow {
    pub row: u64,
    pub columns: Map<String, Value>,
    /// The columns from which the prompt was made. Only Python gets those, as it does in TRL.
    pub prompt_sources: Map<String, Value>,
    /// The tag, such as `<think>`, with which the prompt has already opened the completion, or else nothing.
    pub opening_tag: String,
    /// Whether the column `images` lists the prompt's images. Otherwise any column of that name is ordinary data.
    pub has_images: bool,
}

impl PromptRow {
    pub fn new(example: &Example, tokenizer: &Tokenizer) -> Self {
        Self {
            row: example.row,
            columns: example.columns(),
            prompt_sources: example.prompt_sources(),
            opening_tag: opening_tag(&example.prompt, tokenizer),
            has_images: !example.images().is_empty(),
        }
    }

    /// Returns the prompt as text, or as a list of messages.
    pub fn prompt(&self) -> &Value {
        self.columns.get("prompt").unwrap_or_default()
    }

    /// Returns the path or the data URI of each of the prompt's images.
    pub fn images(&self) -> Vec<String> {
        let listed = self.columns.get("images").filter(|_| self.has_images).and_then(Value::as_array);
        listed.into_iter().flatten().filter_map(|image| Some(image.as_str()?.to_owned())).collect()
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
    /// The trajectory, unless the completion comes from a file.
    pub trajectory: Option<&'step Trajectory>,
}

impl<'step> Rollout<'step> {
    pub(in crate::rollout) fn of(prompt: &'step PromptRow, trajectory: &'step Trajectory) -> Self {
        Self { prompt, completion: &trajectory.completion, trajectory: Some(trajectory) }
    }

    pub fn episode(&self) -> Option<&'step Episode> {
        self.trajectory?.episode.as_ref()
    }

    /// Returns the prompt that the model was given, with an environment's first observation.
    pub fn prompt(&self) -> &Value {
        self.episode().map_or(self.prompt.prompt(), |episode| &episode.prompt)
    }

    /// Returns the row number, the prompt and the completion's fields, without the row's other columns.
    pub fn to_json(&self) -> Map<String, Value> {
        let mut line = Map::new();
        line.insert("row".into(), json!(self.prompt.row));
        line.insert("prompt".into(), self.prompt().clone());
        // An image that came as bytes would make every line long, and the row's number finds it.
        let paths: Vec<_> =
            self.prompt.images().into_iter().filter(|image| !image.starts_with("data:")).collect();
        if !paths.is_empty() {
            line.insert("images".into(), paths.into());
        }
        if !self.prompt.opening_tag.is_empty() {
            line.insert("opening_tag".into(), json!(self.prompt.opening_tag));
        }
        if let Value::Object(completion) = json!(self.completion) {
            line.extend(completion);
        }
        if let Some((trajectory, episode)) = self.trajectory.zip(self.episode()) {
            line.insert("messages".into(), json!(episode.messages));
            line.insert("tool_mask".into(), json!(trajectory.tool_mask()));
        }
        line
    }
}

/// Returns the tag, such as `<think>`, that a prompt ends with, and any white space after it. It is empty if there is none.
pub(crate) fn opening_tag(prompt: &[u32], tokenizer: &Tokenizer) -> String {
    let end = tokenizer.decode(&prompt[prompt.len().saturating_sub(TOKENS_OF_A_TAG)..]);
    let tag = end.rfind('<').map_or("", |start| &end[start..]);
    let name = tag.trim_end().strip_prefix('<').and_then(|rest| rest.strip_suffix('>')).unwrap_or_default();
    let is_opening =
        !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '_');
    if is_opening { tag.into() } else { String::new() }
}

//! A chat message, in the form that transformers passes to a chat template.

use serde_json::{Map, Value, json};

/// The keys under which data sets put an assistant's reasoning.
pub(in crate::data) const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// The keys with which data sets exclude a turn from the loss, by a value of false or 0. OpenAI's is `weight`.
const MASK_KEYS: [&str; 7] =
    ["weight", "loss_weight", "loss", "train", "training", "loss_mask", "step_loss_mask"];

/// These stand around the reference of an image in a message's text. They are noncharacters, which Unicode reserves for a program's
/// own use.
pub(in crate::data::rows) const IMAGE_START: &str = "\u{fdd1}\u{fdd1}";
pub(in crate::data::rows) const IMAGE_END: &str = "\u{fdd2}";
/// This stands for an image once its reference has been taken out.
pub(in crate::data) const IMAGE_MARK: &str = "\u{fdd1}\u{fdd1}\u{fdd2}";

/// One chat message. It has a `role` and, unless it only calls tools, a `content` that is text. Other keys are passed
/// on to the chat template.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) struct Message(pub Map<String, Value>);

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self([("role".into(), role.into()), ("content".into(), content.into())].into_iter().collect())
    }

    pub fn role(&self) -> &str {
        self.text("role")
    }

    pub fn content(&self) -> &str {
        self.text("content")
    }

    /// Returns the reasoning that the message holds beside its content.
    pub fn reasoning(&self) -> &str {
        self.text("reasoning_content")
    }

    /// Sets the reasoning under both names that templates read it by, as transformers does.
    pub fn set_reasoning(&mut self, reasoning: Value) {
        self.0.insert("thinking".into(), reasoning.clone());
        self.0.insert("reasoning_content".into(), reasoning);
    }

    pub fn tool_calls(&self) -> &[Value] {
        self.0.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// Yields the `function` of each tool call, which has its `name` and `arguments`.
    pub fn called_functions(&mut self) -> impl Iterator<Item = &mut Map<String, Value>> {
        let calls = self.0.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        calls.filter_map(|call| call.get_mut("function")?.as_object_mut())
    }

    /// Joins the messages' contents with blank lines, for a model that has no chat template.
    pub fn joined(messages: &[Self]) -> String {
        messages.iter().map(Self::content).collect::<Vec<_>>().join("\n\n")
    }

    pub fn images(&self) -> usize {
        self.content().matches(IMAGE_MARK).count()
    }

    /// Returns the message with its content as a list of typed parts, which is how a chat template takes images.
    pub fn with_parts(&self) -> Self {
        let mut message = self.clone();
        if let Some(Value::String(text)) = self.0.get("content") {
            let mut parts = Vec::new();
            for (index, piece) in text.split(IMAGE_MARK).enumerate() {
                parts.extend((index > 0).then(|| json!({ "type": "image" })));
                parts.extend(
                    (!piece.is_empty() || text.is_empty()).then(|| json!({ "type": "text", "text": piece })),
                );
            }
            message.0.insert("content".into(), parts.into());
        }
        message
    }

    pub fn is_assistant(&self) -> bool {
        self.role() == "assistant"
    }

    pub fn is_system(&self) -> bool {
        ["system", "developer"].contains(&self.role())
    }

    pub fn is_blank(&self) -> bool {
        self.content().trim().is_empty() && self.tool_calls().is_empty() && self.reasoning().trim().is_empty()
    }

    /// Returns the key that excludes the message from the loss, if one does.
    pub fn masked_by(&self) -> Option<&'static str> {
        MASK_KEYS.into_iter().find(|key| self.0.get(*key).and_then(as_flag) == Some(false))
    }

    /// Returns whether the message is an assistant turn to train on.
    pub fn is_scored(&self) -> bool {
        self.is_assistant() && !self.is_blank() && self.masked_by().is_none()
    }

    /// Yields the keys that hold something, but mean nothing to zrl itself. Only a template can read them.
    pub fn other_keys(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.0.iter().filter(|(key, value)| match key.as_str() {
            "role" | "content" | "tool_calls" => false,
            // These two only link a result to its call.
            "name" | "tool_call_id" if !["user", "assistant", "system"].contains(&self.role()) => false,
            key if REASONING_KEYS.contains(&key) => {
                value.as_str().is_none_or(|text| !text.trim().is_empty() && text != self.reasoning())
            }
            key if MASK_KEYS.contains(&key) => as_flag(value).is_none(),
            _ => *value != "" && value.as_array().is_none_or(|items| !items.is_empty()),
        })
    }

    fn text(&self, key: &str) -> &str {
        self.0.get(key).and_then(Value::as_str).unwrap_or_default()
    }
}

/// Reads true or false, and 1 or 0, in any spelling. Any other value is no flag.
pub(in crate::data::rows) fn as_flag(value: &Value) -> Option<bool> {
    let written = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
    match written.as_str() {
        "true" | "1" | "1.0" => Some(true),
        "false" | "0" | "0.0" => Some(false),
        _ => None,
    }
}

//! Reads one cell as text, or as messages in any of the usual formats.

use serde_json::{Map, Value, json};

use crate::data::python_repr::parse_repr;

/// The hint for JSON that was saved by column, whose cells then hold whole columns.
const WHOLE_COLUMNS: &str =
    ". If the file holds whole columns, save it as records: orient=\"records\" in pandas";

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

    /// Joins the messages' contents with blank lines, for a model that has no chat template.
    pub fn joined(messages: &[Self]) -> String {
        messages.iter().map(Self::content).collect::<Vec<_>>().join("\n\n")
    }

    pub fn is_assistant(&self) -> bool {
        self.role() == "assistant"
    }

    pub fn calls_tools(&self) -> bool {
        self.0.get("tool_calls").and_then(Value::as_array).is_some_and(|calls| !calls.is_empty())
    }

    pub fn is_blank(&self) -> bool {
        self.content().trim().is_empty() && !self.calls_tools()
    }

    /// Returns whether the message is an assistant turn to train on. OpenAI's format excludes a turn by a `weight` of
    /// 0.
    pub fn is_scored(&self) -> bool {
        self.is_assistant() && !self.is_blank() && self.0.get("weight").and_then(Value::as_f64) != Some(0.0)
    }

    fn text(&self, key: &str) -> &str {
        self.0.get(key).and_then(Value::as_str).unwrap_or_default()
    }

    /// Reads a message in OpenAI's or ShareGPT's format, and normalises its role and content.
    pub fn read(value: &Value) -> Result<Self, String> {
        let Some(mut fields) = value.as_object().cloned().filter(|_| is_message(value)) else {
            return Err(format!("holds a list with an item that is not a message{WHOLE_COLUMNS}"));
        };
        fields.retain(|key, value| !value.is_null() || key == "content");
        let is_sharegpt = !fields.contains_key("role");
        let (role_key, content_key) = if is_sharegpt { ("from", "value") } else { ("role", "content") };
        let written = value[role_key].as_str().unwrap_or_default();
        let content = &value[content_key];
        let role = match known_role(written) {
            Some("function_call") => return Self::tool_call(content),
            Some(role) => role,
            None => return Err(format!("has a message with the unknown role `{written}`")),
        };

        fields.retain(|key, _| !is_sharegpt || !["from", "value"].contains(&key.as_str()));
        fields.insert("role".into(), role.into());
        match content {
            Value::Null if fields.contains_key("tool_calls") => {}
            Value::Null => return Err("has a message with no content".into()),
            content => {
                fields.insert("content".into(), flatten(content)?.into());
            }
        }

        let reasoning =
            ["reasoning_content", "thinking", "reasoning"].iter().find_map(|key| fields.get(*key)).cloned();
        if let Some(reasoning) = reasoning {
            // Templates read the reasoning under either name, so transformers passes both.
            fields.entry("thinking").or_insert(reasoning.clone());
            fields.insert("reasoning_content".into(), reasoning);
        }
        Ok(Self(fields))
    }

    /// Converts a ShareGPT `function_call`, whose content is a call or a list of calls as JSON text, to an assistant
    /// message.
    fn tool_call(content: &Value) -> Result<Self, String> {
        let calls = parse_structured(content)
            .map_err(|reason| format!("has a function call that cannot be read: {reason}"))?;
        let calls = calls.as_array().map_or(std::slice::from_ref(&calls), Vec::as_slice);
        let mut message = Self::new("assistant", "");
        let calls = calls.iter().map(|call| json!({ "type": "function", "function": call }));
        message.0.insert("tool_calls".into(), calls.collect());
        Ok(message)
    }
}

/// Returns the standard name of a role, or `None` if the role is unknown.
fn known_role(written: &str) -> Option<&'static str> {
    let kept = [
        "system",
        "user",
        "assistant",
        "developer",
        "tool",
        "ipython",
        "function",
        "environment",
        "function_call",
    ];
    match written.trim().to_lowercase().as_str() {
        "human" => Some("user"),
        "gpt" | "chatgpt" | "bard" | "bing" | "bot" | "model" | "ai" => Some("assistant"),
        "observation" => Some("tool"),
        other => kept.into_iter().find(|role| *role == other),
    }
}

fn is_message(value: &Value) -> bool {
    let has = |key| value.get(key).is_some();
    (value["role"].is_string() && (has("content") || has("tool_calls")))
        || (value["from"].is_string() && has("value"))
}

/// Returns a message's content as text. The content may be a list of typed parts, whose texts are joined.
fn flatten(content: &Value) -> Result<String, String> {
    match content {
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            let texts: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
            texts.ok_or_else(|| "has a message with a part that is not text".into())
        }
        other => Ok(other.to_string()),
    }
}

pub(super) enum Cell {
    Text(String),
    /// Messages, with the tools that came in the same cell, or null if none did.
    Messages(Vec<Message>, Value),
}

impl Cell {
    /// Reads a cell. An error is worded to follow "the column `name`" in a sentence.
    pub fn read(value: &Value) -> Result<Self, String> {
        match value {
            Value::Null => Ok(Self::Text(String::new())),
            Value::Bool(_) | Value::Number(_) => Ok(Self::Text(value.to_string())),
            Value::String(text) if !mentions_messages(text) => Ok(Self::Text(text.clone())),
            Value::String(text) => match parse_structured(value) {
                Ok(inner) if holds_messages(&inner) => Self::read(&inner),
                Err(reason) if begins_as_messages(text) => {
                    Err(format!("holds messages that cannot be read: {reason}"))
                }
                _ => Ok(Self::Text(text.clone())),
            },
            Value::Array(items) => {
                Ok(Self::Messages(items.iter().map(Message::read).collect::<Result<_, _>>()?, Value::Null))
            }
            Value::Object(_) if is_message(value) => {
                Ok(Self::Messages(vec![Message::read(value)?], Value::Null))
            }
            Value::Object(_) => match Self::read(&value["messages"])? {
                Self::Messages(messages, _) => Ok(Self::Messages(messages, value["tools"].clone())),
                Self::Text(_) => Err(format!("holds neither text nor messages{WHOLE_COLUMNS}")),
            },
        }
    }
}

/// Returns whether a value that was parsed from text is messages, rather than a completion that happens to be JSON.
fn holds_messages(value: &Value) -> bool {
    let has = |value: &Value, role: &str, content: &str| {
        value[role].as_str().and_then(known_role).is_some() && value[content].is_string()
    };
    let is_plainly_one = |value: &Value| has(value, "role", "content") || has(value, "from", "value");
    let opens_list =
        |first: &Value| is_plainly_one(first) || (first["role"].is_string() && is_message(first));
    is_plainly_one(value) || opens_list(&value[0]) || opens_list(&value["messages"][0])
}

/// Returns whether `text` may be serialised messages. This cheap test spares most cells a parse.
fn mentions_messages(text: &str) -> bool {
    text.trim_start().starts_with(['[', '{'])
        && ["role", "from", "content"].iter().any(|key| text.contains(key))
}

/// Returns whether `text` begins as serialised messages do. If such text does not parse, it is damaged, and must not
/// be trained on as it stands.
fn begins_as_messages(text: &str) -> bool {
    let letters = text.chars().filter(|letter| !letter.is_whitespace() && !"'\"".contains(*letter));
    let start: String = letters.take(32).collect();
    let speaker = ["{role:", "{from:"]
        .iter()
        .find_map(|key| start.trim_start_matches('[').strip_prefix(key)?.split(',').next());
    ["[{role:", "[{content:", "{messages:[{"].iter().any(|opening| start.starts_with(opening))
        || speaker.and_then(known_role).is_some()
}

/// Reads a cell that must be a list or a dict, which may be written as JSON or as Python's repr. A blank cell is
/// null.
pub(super) fn parse_structured(value: &Value) -> Result<Value, String> {
    match value.as_str().map(str::trim) {
        Some("") => Ok(Value::Null),
        Some(text) => serde_json::from_str(text).or_else(|_| parse_repr(text)),
        None => Ok(value.clone()),
    }
}

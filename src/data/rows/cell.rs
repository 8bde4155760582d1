//! Reads one cell as text, or as messages in any of the usual formats.

use serde_json::Value;

use super::Message;
use super::messages::conversation::{WHOLE_COLUMNS, is_message, known_role, read_messages};
use super::messages::parts::text_of_parts;
use super::messages::structured::{first_of, items_of, parse_structured};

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
            _ if let Some(text) = text_of_parts(value) => Ok(Self::Text(text)),
            _ if value.is_array() || is_message(value) => match read_messages(items_of(value)) {
                Ok(messages) => Ok(Self::Messages(messages, Value::Null)),
                // A list of texts or of lists is what a whole column looks like.
                Err(reason) if value.is_array() && !value[0].is_object() => Err(reason + WHOLE_COLUMNS),
                Err(reason) => Err(reason),
            },
            _ => match Self::read(&value["messages"])? {
                Self::Messages(messages, _) => Ok(Self::Messages(messages, value["tools"].clone())),
                Self::Text(_) => Err(format!("holds neither text nor messages{WHOLE_COLUMNS}")),
            },
        }
    }
}

/// Returns whether a value that was parsed from text is messages, rather than a completion that happens to be JSON.
fn holds_messages(value: &Value) -> bool {
    let has_known_role = |value: &Value| {
        first_of(value, &["role", "from"]).and_then(Value::as_str).and_then(known_role).is_some()
    };
    let is_plainly_one = |value: &Value| {
        has_known_role(value)
            && first_of(value, &["content", "value", "parts"])
                .is_some_and(|body| body.is_string() || body.is_array())
    };
    let opens_list = |first: &Value| {
        is_plainly_one(first)
            || (first["role"].is_string()
                && ["content", "tool_calls"].iter().any(|key| first.get(key).is_some()))
    };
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

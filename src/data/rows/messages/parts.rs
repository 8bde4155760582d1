//! Reads a message's content, which OpenAI, Anthropic, Gemini and Bedrock each write as a list of typed parts.

use serde_json::Value;

use super::message::{IMAGE_END, IMAGE_START};
use super::structured::{first_of, items_of};
use super::tools::read_tool_call;
use crate::data::rows::Message;

/// All that the parts of one message hold.
#[derive(Default)]
pub(super) struct Content {
    pub text: String,
    pub reasoning: String,
    pub tool_calls: Vec<Value>,
    /// The results of tools, each as a message of its own. Most vendors put them inside a user's turn.
    pub tool_results: Vec<Message>,
}

impl Content {
    pub fn read(written: &Value) -> Result<Self, String> {
        let mut content = Self::default();
        match written {
            Value::Null => {}
            Value::String(text) => content.text = text.clone(),
            Value::Array(parts) => {
                for part in parts {
                    content.add(part)?;
                }
            }
            other => content.text = other.to_string(),
        }
        Ok(content)
    }

    fn add(&mut self, part: &Value) -> Result<(), String> {
        let kind = part["type"].as_str().unwrap_or_default();
        let own_or =
            |kinds: &[&str], keys| if kinds.contains(&kind) { Some(part) } else { first_of(part, keys) };
        if let Some(call) =
            own_or(&["tool_use", "function_call"], &["functionCall", "function_call", "toolUse"])
        {
            self.tool_calls.push(read_tool_call(call)?);
        } else if kind == "tool_call" {
            let call = first_of(part, &["value", "tool_call", "content"]).unwrap_or(part);
            self.tool_calls.push(read_tool_call(call)?);
        } else if let Some(result) =
            own_or(&["tool_result"], &["functionResponse", "function_response", "toolResult"])
        {
            self.tool_results.push(tool_result(result)?);
        } else if ["image", "image_url", "input_image"].contains(&kind) {
            self.text.extend([IMAGE_START, &image_reference(part).unwrap_or_default(), IMAGE_END]);
        } else if let Some(reasoning) = reasoning_of(part) {
            self.reasoning += reasoning;
        } else if let Some(text) = text_of(part) {
            self.text += text;
        } else if first_of(part, &["cachePoint"]).is_none() {
            return Err(
                "has a message with a part that is neither text nor an image, such as video or audio".into(),
            );
        }
        Ok(())
    }
}

/// Returns the path or the data URI in a part or in a cell, as `datasets`, transformers, OpenAI and Anthropic write them.
pub(in crate::data::rows) fn image_reference(value: &Value) -> Option<String> {
    if let Some(text) = value.as_str() {
        return Some(text.trim().into()).filter(|_| !text.trim().is_empty());
    }
    let encoded = first_of(value, &["base64", "data"])
        .and_then(Value::as_str)
        .filter(|text| !text.starts_with("data:"));
    let keys = ["bytes", "base64", "image", "image_url", "source", "url", "path"];
    encoded
        .map(|text| format!("data:;base64,{text}"))
        .or_else(|| keys.iter().find_map(|key| image_reference(value.get(key)?)))
}

/// Returns the text of a list of parts that are all text, as a Bedrock or Gemini system prompt is.
pub(in crate::data::rows) fn text_of_parts(parts: &Value) -> Option<String> {
    let parts = parts.as_array().filter(|parts| !parts.is_empty() && parts.iter().all(is_bare_part))?;
    parts.iter().map(text_of).collect()
}

/// Returns whether a value has no key but those of a part. Any other is data, whose fields must all be kept.
fn is_bare_part(value: &Value) -> bool {
    let keys = ["type", "text", "value", "content", "json", "cache_control"];
    value
        .as_object()
        .is_some_and(|part| part.iter().all(|(key, value)| value.is_null() || keys.contains(&key.as_str())))
}

fn text_of(part: &Value) -> Option<&str> {
    let keys: &[&str] = if part["type"] == "text" { &["text", "value", "content"] } else { &["text"] };
    first_of(part, keys).unwrap_or(part).as_str()
}

fn reasoning_of(part: &Value) -> Option<&str> {
    if part["thought"] == true || part["type"] == "thinking" || part["type"] == "reasoning" {
        return first_of(part, &["thinking", "reasoning", "text", "value"])?.as_str();
    }
    part["reasoningContent"]["reasoningText"]["text"].as_str()
}

fn tool_result(result: &Value) -> Result<Message, String> {
    let text = result_text(first_of(result, &["content", "response"]).unwrap_or_default())?;
    let mut message = Message::new("tool", &text);
    if let Some(name) = first_of(result, &["name"]) {
        message.0.insert("name".into(), name.clone());
    }
    if let Some(id) = first_of(result, &["tool_use_id", "toolUseId", "id"]) {
        message.0.insert("tool_call_id".into(), id.clone());
    }
    Ok(message)
}

/// Returns what a tool returned as text. A result that is data, and not a list of parts, is written as JSON.
pub(super) fn result_text(result: &Value) -> Result<String, String> {
    let parts = items_of(result);
    if parts
        .iter()
        .any(|part| part["type"] == "image" || part["type"] == "image_url" || part["image"].is_object())
    {
        return Err("has a tool result with an image".into());
    }
    let part_text = |part: &Value| {
        first_of(part, &["json"]).map(Value::to_string).or_else(|| text_of(part).map(Into::into))
    };
    let is_list_of_parts = result.is_array() && !parts.is_empty() && parts.iter().all(is_bare_part);
    Ok(match result {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        _ if is_list_of_parts => {
            parts.iter().map(part_text).collect::<Option<_>>().unwrap_or(result.to_string())
        }
        _ => result.to_string(),
    })
}

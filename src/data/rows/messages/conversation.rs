//! Reads the turns of a conversation, as OpenAI, ShareGPT, Anthropic, Gemini and Bedrock write them.

use serde_json::Value;

use super::message::REASONING_KEYS;
use super::parts::{Content, result_text};
use super::structured::{first_of, items_of, parse_structured};
use super::tools::read_tool_call;
use crate::data::rows::Message;

const ROLE_KEYS: [&str; 2] = ["role", "from"];
const CONTENT_KEYS: [&str; 4] = ["content", "value", "parts", "text"];
/// A turn with one of these keys needs no content. `candidates` are the two completions of a Bedrock pair.
const KEYS_IN_PLACE_OF_CONTENT: [&str; 3] = ["tool_calls", "function_call", "candidates"];
/// ShareGPT's role for a turn whose content is a tool call.
const FUNCTION_CALL: &str = "function_call";

/// The hint for JSON that was saved by column, whose cells then hold whole columns.
pub(in crate::data::rows) const WHOLE_COLUMNS: &str =
    ". If the file holds whole columns, save it as records: orient=\"records\" in pandas";

/// Converts turns to messages. A turn may become several, as when it holds the results of parallel tool calls.
pub(in crate::data) fn read_messages(turns: &[Value]) -> Result<Vec<Message>, String> {
    let mut messages = Vec::new();
    for turn in turns {
        if !is_message(turn) {
            return Err(
                "holds a list with an item that is not a message, which has a role and a content".into()
            );
        }
        let written = first_of(turn, &ROLE_KEYS).and_then(Value::as_str).unwrap_or_default();
        match known_role(written) {
            Some(FUNCTION_CALL) => add_function_call(&mut messages, turn)?,
            Some(role) => add_turn(&mut messages, role, turn)?,
            None => return Err(format!("has a message with the unknown role `{written}`")),
        }
    }
    Ok(messages)
}

fn add_turn(messages: &mut Vec<Message>, role: &str, turn: &Value) -> Result<(), String> {
    let written = first_of(turn, &CONTENT_KEYS).unwrap_or_default();
    if written.is_null()
        && first_of(turn, &[&KEYS_IN_PLACE_OF_CONTENT[..], &REASONING_KEYS].concat()).is_none()
    {
        return Err("has a message with no content".into());
    }
    let is_tool = !["system", "developer", "user", "assistant"].contains(&role);
    let content = match Content::read(written) {
        Ok(content) if !is_tool || !content.tool_results.is_empty() => content,
        _ if is_tool => Content { text: result_text(written)?, ..Content::default() },
        content => content?,
    };

    let mut message = with_other_keys(Message::new(role, &content.text), turn);
    let mut calls = content.tool_calls;
    for key in ["tool_calls", FUNCTION_CALL] {
        calls.extend(read_calls(&message.0.shift_remove(key).unwrap_or_default())?);
    }
    if !calls.is_empty() {
        message.0.insert("tool_calls".into(), calls.into());
        if written.is_null() {
            message.0.insert("content".into(), Value::Null);
        }
    }
    if !content.reasoning.is_empty() {
        message.set_reasoning(content.reasoning.into());
    }

    let holds_only_results = !content.tool_results.is_empty() && message.is_blank();
    messages.extend(content.tool_results);
    if !holds_only_results {
        messages.push(message);
    }
    Ok(())
}

/// Adds ShareGPT's `function_call` to the assistant turn before it, so that calls in a row are parallel calls.
fn add_function_call(messages: &mut Vec<Message>, turn: &Value) -> Result<(), String> {
    let mut calls = read_calls(first_of(turn, &CONTENT_KEYS).unwrap_or_default())?;
    let mut message = with_other_keys(Message::new("assistant", ""), turn);
    if let Some(earlier) =
        messages.pop_if(|last| last.is_assistant() && last.masked_by() == message.masked_by())
    {
        calls.splice(0..0, earlier.tool_calls().iter().cloned());
        message.0.extend(earlier.0);
    }
    message.0.insert("tool_calls".into(), calls.into());
    messages.push(message);
    Ok(())
}

fn read_calls(written: &Value) -> Result<Vec<Value>, String> {
    match parse_structured(written)
        .map_err(|reason| format!("has a tool call that cannot be read: {reason}"))?
    {
        Value::Null => Ok(Vec::new()),
        calls => items_of(&calls).iter().map(read_tool_call).collect(),
    }
}

/// Copies every key of `turn` to `message`, but for those that gave its role and its content.
fn with_other_keys(mut message: Message, turn: &Value) -> Message {
    let source_of = |keys: &[&'static str]| keys.iter().copied().find(|key| !turn[key].is_null());
    let sources = [source_of(&ROLE_KEYS), source_of(&CONTENT_KEYS)];
    for (key, value) in turn.as_object().into_iter().flatten() {
        if !value.is_null() && !sources.contains(&Some(key.as_str())) {
            message.0.insert(key.clone(), value.clone());
        }
    }
    let mut reasonings = REASONING_KEYS.iter().filter_map(|key| turn[key].as_str());
    if let Some(reasoning) = reasonings.find(|text| !text.trim().is_empty()) {
        message.set_reasoning(reasoning.into());
    }
    message
}

/// Returns the standard name of a role, or `None` if the role is unknown.
pub(in crate::data::rows) fn known_role(written: &str) -> Option<&'static str> {
    let kept = [
        "system",
        "user",
        "assistant",
        "developer",
        "tool",
        "ipython",
        "function",
        "environment",
        FUNCTION_CALL,
    ];
    match written.trim().to_lowercase().as_str() {
        "human" => Some("user"),
        "gpt" | "chatgpt" | "bard" | "bing" | "bot" | "chatbot" | "model" | "ai" => Some("assistant"),
        "observation" | "tool_response" | "function_response" => Some("tool"),
        "tool_call" => Some(FUNCTION_CALL),
        other => kept.into_iter().find(|role| *role == other),
    }
}

pub(in crate::data::rows) fn is_message(value: &Value) -> bool {
    let mut body_keys = CONTENT_KEYS.iter().chain(&KEYS_IN_PLACE_OF_CONTENT).chain(&REASONING_KEYS);
    first_of(value, &ROLE_KEYS).is_some_and(Value::is_string) && body_keys.any(|key| value.get(key).is_some())
}

//! Converts each vendor's tool definitions and tool calls to OpenAI's form, which chat templates expect.

use serde_json::{Value, json};

use super::structured::{first_of, items_of, parse_structured};

/// Returns a row's tools as a list, or null if it has none. Some templates print a whole preamble for an empty list.
pub(in crate::data::rows) fn read_tools(written: &Value) -> Result<Value, String> {
    // Bedrock's `toolConfig` has the list one level down.
    let listed = match first_of(written, &["tools"]).unwrap_or(written) {
        Value::Null => return Ok(Value::Null),
        Value::Array(listed) => listed,
        _ => return Err("the tools are not a list".into()),
    };
    let mut tools = Vec::new();
    for tool in listed {
        let tool = parse_structured(tool).map_err(|reason| format!("a tool is not JSON: {reason}"))?;
        if let Some(declared) = first_of(&tool, &["functionDeclarations", "function_declarations"]) {
            tools.extend(items_of(declared).iter().map(as_function));
        } else if let Some(spec) = first_of(&tool, &["toolSpec"]) {
            tools.push(with_schema(spec, &spec["inputSchema"]["json"]));
        } else if let Some(schema) = first_of(&tool, &["input_schema"]) {
            tools.push(with_schema(&tool, schema));
        } else {
            tools.push(tool);
        }
    }
    Ok(if tools.is_empty() { Value::Null } else { tools.into() })
}

fn with_schema(tool: &Value, schema: &Value) -> Value {
    let description = tool["description"].as_str().unwrap_or_default();
    as_function(&json!({ "name": tool["name"], "description": description, "parameters": schema }))
}

/// Wraps a function's definition, or a call of it, as OpenAI does.
pub(in crate::data) fn as_function(function: &Value) -> Value {
    json!({ "type": "function", "function": function })
}

/// Returns a call as `{"type": "function", "function": {"name", "arguments"}}`, with its `id` if it has one.
pub(super) fn read_tool_call(written: &Value) -> Result<Value, String> {
    let call = parse_structured(written)
        .map_err(|reason| format!("has a tool call that cannot be read: {reason}"))?;
    if call["function"]["name"].is_string() {
        return Ok(call);
    }
    if !call["name"].is_string() {
        return Err("has a tool call with no name".into());
    }
    let arguments = first_of(&call, &["arguments", "args", "input", "parameters"]).cloned();
    let mut converted =
        as_function(&json!({ "name": call["name"], "arguments": arguments.unwrap_or(json!({})) }));
    if let Some(id) = first_of(&call, &["id", "toolUseId"]) {
        converted["id"] = id.clone();
    }
    Ok(converted)
}

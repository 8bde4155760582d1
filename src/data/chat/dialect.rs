//! Adapts messages to what one chat template understands, which is found by asking the template itself.

use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use super::jinja::template::{ChatTemplate, RenderError};
use crate::data::rows::{Body, Message, as_function};

/// Roles that only some templates know, each with the usual role that means the same.
const RARE_ROLES: [(&str, &str); 4] =
    [("developer", "system"), ("function", "tool"), ("ipython", "tool"), ("environment", "tool")];

/// The form in which a template takes tools and their calls. It is found when a row first needs it.
#[derive(Default)]
pub(in crate::data) struct Dialect {
    calls: OnceLock<CallForm>,
    needs_wrapped_tools: OnceLock<bool>,
}

#[derive(Clone, Copy, Default)]
struct CallForm {
    /// Whether the arguments must be JSON text. transformers' convention is an object.
    arguments_as_text: bool,
    /// Whether a message that only calls tools must have a null content, in place of an empty one.
    null_content: bool,
}

impl Dialect {
    /// Rewrites a row's roles, tool calls and tools into the form that `template` prints.
    pub fn adapt(&self, template: &ChatTemplate, body: &mut Body, arguments: &mut Map<String, Value>) {
        for message in body.messages_mut() {
            if let Some((rare, usual)) = RARE_ROLES.iter().find(|(rare, _)| *rare == message.role())
                && !template.compares_role_with(rare)
            {
                message.0.insert("role".into(), (*usual).into());
            }
            if !message.tool_calls().is_empty() {
                self.calls.get_or_init(|| CallForm::of(template)).apply(message);
            }
        }
        for tool in arguments.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten() {
            if tool["name"].is_string()
                && *self.needs_wrapped_tools.get_or_init(|| needs_wrapped_tools(template))
            {
                *tool = as_function(tool);
            }
        }
    }
}

impl CallForm {
    /// Returns the first form in which the template prints a call with its arguments, or else the usual form.
    fn of(template: &ChatTemplate) -> Self {
        let mut call = Message::new("assistant", "");
        let function = json!({ "name": "probe_call", "arguments": { "probe_key": "probe_value" } });
        call.0.insert(
            "tool_calls".into(),
            json!([{ "type": "function", "id": "probe0001", "function": function }]),
        );
        let tools = [("tools".into(), json!([as_function(&probe_tool())]))].into_iter().collect();

        for (arguments_as_text, null_content) in [(false, false), (false, true), (true, false), (true, true)]
        {
            let form = Self { arguments_as_text, null_content };
            let mut messages = [Message::new("user", "Hello"), call.clone()];
            form.apply(&mut messages[1]);
            match template.render(&[&messages], &tools, false) {
                // A template that prints the object as Python would, in single quotes, expects JSON text.
                Ok(text) if text.contains("probe_value") && !text.contains("{'probe_key'") => return form,
                Err(RenderError::Template(_)) => break,
                _ => {}
            }
        }
        Self::default()
    }

    fn apply(self, message: &mut Message) {
        if message.content().is_empty() {
            message.0.insert("content".into(), if self.null_content { Value::Null } else { "".into() });
        }
        for function in message.called_functions() {
            let arguments = function.entry("arguments").or_insert(json!({}));
            match arguments.as_str() {
                None if self.arguments_as_text => {
                    *arguments = crate::data::chat::jinja::python::to_json(arguments).into()
                }
                Some(text) if !self.arguments_as_text => {
                    let text = if text.trim().is_empty() { "{}" } else { text };
                    if let Ok(object @ Value::Object(_)) = serde_json::from_str(text) {
                        *arguments = object;
                    }
                }
                _ => {}
            }
        }
    }
}

/// Returns whether the template prints a tool only inside OpenAI's `{"type": "function", "function": ...}`.
fn needs_wrapped_tools(template: &ChatTemplate) -> bool {
    let prints = |tool: Value| {
        let tools = [("tools".into(), json!([tool]))].into_iter().collect();
        template
            .render(&[&[Message::new("user", "Hello")]], &tools, true)
            .is_ok_and(|text| text.contains("probe_tool"))
    };
    !prints(probe_tool()) && prints(as_function(&probe_tool()))
}

fn probe_tool() -> Value {
    let properties = json!({ "probe_key": { "type": "string", "description": "A text" } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["probe_key"] });
    json!({ "name": "probe_tool", "description": "A tool", "parameters": parameters })
}

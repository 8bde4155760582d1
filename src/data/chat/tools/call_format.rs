//! Parses the tool calls in a model's turn. The format is learnt from the way in which the chat template prints a call.

use serde_json::{Deserializer, Map, Value, json};

use super::call_arguments::{Delimiters, FIRST_KEY, FIRST_VALUE, LAST_KEY, LAST_VALUE, split_name};
use crate::data::python_repr::parse_keyword_arguments;

pub(super) const PROBE_NAME: &str = "probe_call";
/// A shorter text that precedes two calls alike does so by chance.
const SHORTEST_OPENER: usize = 4;

/// One call that a model has written.
#[derive(Debug, PartialEq)]
pub(crate) struct ToolCall {
    /// The tool's name, which is empty if none can be read.
    pub name: String,
    /// The arguments, or else a message for the model that says why the call is malformed.
    pub arguments: Result<Map<String, Value>, String>,
}

/// The syntax of one template's calls.
pub(super) struct CallFormat {
    /// The text before a turn's first call, which ends with `opener`.
    first_opener: String,
    /// The text before each call, such as `<tool_call>`. It is empty if a turn is just the call, as in Llama 3.1.
    opener: String,
    body: CallBody,
}

enum CallBody {
    /// A call is a JSON object with these two keys, as in Qwen3.
    Object { name_key: String, arguments_key: String },
    /// A call is the name and then the arguments as JSON, as in gpt-oss and DeepSeek-V3.
    NameAndJson,
    /// One opener is followed by calls in Python's syntax, as in OLMo 3.
    Python,
    /// A call is the name and then each argument between delimiters, as in Qwen3.5, GLM and Gemma 4.
    Delimited(Delimiters),
}

pub(super) fn probe_arguments() -> Value {
    json!({ FIRST_KEY: FIRST_VALUE, LAST_KEY: LAST_VALUE })
}

impl CallFormat {
    /// `print` returns the turn in which the template calls `PROBE_NAME` once with each of these arguments. The result is
    /// `None` unless the format reads such turns back.
    pub fn learn(print: impl Fn(&[Value]) -> Option<String>) -> Option<Self> {
        let turn = print(&[probe_arguments()])?;
        let turn = &turn[end_of_reasoning(&turn)..];
        let (before_name, after_name) = turn.split_once(PROBE_NAME)?;
        let (start, body) = match enclosing_object(turn, before_name.len()) {
            Some((start, object)) => {
                let key_of = |value: Value| Some(object.iter().find(|(_, own)| **own == value)?.0.clone());
                let name_key = key_of(PROBE_NAME.into())?;
                (start, CallBody::Object { name_key, arguments_key: key_of(probe_arguments())? })
            }
            None if json_after_name(after_name).is_ok_and(|arguments| arguments == probe_arguments()) => {
                (before_name.len(), CallBody::NameAndJson)
            }
            None if after_name.starts_with('(') => (before_name.len(), CallBody::Python),
            None => {
                let after_name = |arguments| Some(print(&[arguments])?.split_once(PROBE_NAME)?.1.to_owned());
                (before_name.len(), CallBody::Delimited(Delimiters::learn(after_name)?))
            }
        };

        let mut first_opener = turn[..start].trim();
        if matches!(body, CallBody::Object { .. }) {
            // Mistral puts a turn's calls into one list.
            first_opener = first_opener.trim_end_matches('[').trim_end();
        }
        let two_calls = print(&[probe_arguments(), probe_arguments()]).unwrap_or_default();
        let before_second = two_calls.rsplit_once(&turn[start..before_name.len() + PROBE_NAME.len()]);
        let opener = shared_opener(first_opener, before_second.unwrap_or_default().0.trim_end());
        let format = Self { first_opener: first_opener.into(), opener: opener.into(), body };
        let awkward = json!({ FIRST_KEY: "a \"b\",\n{c}", LAST_KEY: [1, 2] });
        let reads_back = |arguments: &Value| {
            let expected = ToolCall { name: PROBE_NAME.into(), arguments: as_arguments(arguments.clone()) };
            print(std::slice::from_ref(arguments))
                .is_some_and(|turn| format.parse(&turn, &[]).1 == [expected])
        };
        [probe_arguments(), awkward, json!({})].iter().all(reads_back).then_some(format)
    }

    /// Returns whether a call has no marker before it, so that special tokens would only hide its start.
    pub fn is_unmarked(&self) -> bool {
        self.opener.is_empty()
    }

    /// Returns the texts with which a turn's calls may begin.
    pub fn openers(&self) -> [&str; 2] {
        [&self.first_opener, &self.opener]
    }

    /// Returns the text before a turn's calls, and the calls. `tools` are the schemas that give the arguments' types.
    pub fn parse<'turn>(&self, turn: &'turn str, tools: &[Value]) -> (&'turn str, Vec<ToolCall>) {
        let reasoning = end_of_reasoning(turn);
        let mut rest = &turn[reasoning..];
        let mut words = self.opener.split_whitespace();
        let Some(marker) = words.next() else {
            let is_call = matches!(&self.body, CallBody::Object { name_key, .. }
                if rest.trim_start().starts_with('{') && rest.contains(&json!(name_key).to_string()));
            return if is_call {
                (&turn[..reasoning], self.read_body(rest, tools).0)
            } else {
                (turn, Vec::new())
            };
        };

        let start = [&self.first_opener, marker].into_iter().filter_map(|opener| rest.find(opener)).min();
        let mut calls = Vec::new();
        while let Some((_, after_marker)) = rest.split_once(marker) {
            rest = after_marker;
            match words.clone().try_fold(rest, |text, word| text.trim_start().strip_prefix(word)) {
                Some(body) => {
                    let read;
                    (read, rest) = self.read_body(body, tools);
                    calls.extend(read);
                }
                None => calls.push(malformed("", &format!("it must begin with {}", self.opener))),
            }
        }
        (start.map_or(turn, |start| &turn[..reasoning + start]), calls)
    }

    /// Reads what follows an opener. Returns the calls, and the text in which to look for more.
    fn read_body<'turn>(&self, text: &'turn str, tools: &[Value]) -> (Vec<ToolCall>, &'turn str) {
        let (name, after_name) = split_name(text);
        let (arguments, rest) = match &self.body {
            CallBody::Object { name_key, arguments_key } => {
                let call_of = |object: &Value| call_in_object(object, name_key, arguments_key);
                return match leading_json(text) {
                    Ok((Value::Array(objects), rest)) => (objects.iter().map(call_of).collect(), rest),
                    Ok((object, rest)) => (vec![call_of(&object)], rest),
                    Err(reason) => (vec![malformed("", &reason)], text),
                };
            }
            CallBody::Python => return python_calls(text),
            _ if name.is_empty() => (Err("it has no name".into()), text),
            CallBody::NameAndJson => (json_after_name(after_name).and_then(as_arguments), after_name),
            CallBody::Delimited(delimiters) => {
                let tool = tools.iter().find(|tool| tool["function"]["name"] == name).unwrap_or_default();
                match delimiters.parse(after_name, &tool["function"]["parameters"]["properties"]) {
                    Some((arguments, rest)) => (Ok(arguments), rest),
                    None => (Err("its arguments cannot be read".into()), after_name),
                }
            }
        };
        (vec![checked(name, arguments)], rest)
    }
}

/// A call that the model only considers while it reasons is not made.
fn end_of_reasoning(turn: &str) -> usize {
    turn.rfind("</think>").map_or(0, |start| start + "</think>".len())
}

/// Returns the JSON object that holds the position `inside`, and where it starts.
fn enclosing_object(text: &str, inside: usize) -> Option<(usize, Map<String, Value>)> {
    text[..inside].rmatch_indices('{').find_map(|(start, _)| match leading_json(&text[start..]) {
        Ok((Value::Object(object), rest)) if text.len() - rest.len() > inside => Some((start, object)),
        _ => None,
    })
}

/// Returns the end of the first call's opener that precedes the second call too, or else all of it.
fn shared_opener<'text>(first: &'text str, before_second: &str) -> &'text str {
    let starts = first.match_indices(['<', '[']).map(|(start, _)| start);
    let mut endings = [0].into_iter().chain(starts).map(|start| &first[start..]);
    endings.find(|ending| ending.len() >= SHORTEST_OPENER && before_second.ends_with(ending)).unwrap_or(first)
}

/// Returns the JSON value with which `text` begins, and the text after it.
fn leading_json(text: &str) -> Result<(Value, &str), String> {
    let mut values = Deserializer::from_str(text).into_iter();
    match values.next() {
        Some(Ok(value)) => Ok((value, &text[values.byte_offset()..])),
        Some(Err(error)) => Err(format!("it is not valid JSON: {error}")),
        None => Err("it is empty".into()),
    }
}

fn json_after_name(text: &str) -> Result<Value, String> {
    let start = text.find('{').ok_or("it has no arguments")?;
    leading_json(&text[start..]).map(|(value, _)| value)
}

/// Reads calls such as `add(a=1, b=2)`, which commas or white space separate.
fn python_calls(mut text: &str) -> (Vec<ToolCall>, &str) {
    let mut calls = Vec::new();
    loop {
        let (name, after_name) = split_name(text);
        if name.is_empty() && !calls.is_empty() {
            return (calls, text);
        }
        match parse_keyword_arguments(after_name) {
            Ok((arguments, rest)) => {
                calls.push(checked(name, Ok(arguments)));
                text = rest.trim_start().trim_start_matches(',');
            }
            Err(reason) => {
                calls.push(malformed(name, &reason));
                return (calls, after_name);
            }
        }
    }
}

fn call_in_object(object: &Value, name_key: &str, arguments_key: &str) -> ToolCall {
    let Some(name) = object[name_key].as_str() else {
        return malformed("", &format!("it has no \"{name_key}\""));
    };
    checked(name, object.get(arguments_key).cloned().map_or(Ok(Map::new()), as_arguments))
}

fn as_arguments(value: Value) -> Result<Map<String, Value>, String> {
    match value {
        Value::Object(arguments) => Ok(arguments),
        _ => Err("its arguments are not an object".into()),
    }
}

fn checked(name: &str, arguments: Result<Map<String, Value>, String>) -> ToolCall {
    let arguments = arguments.map_err(|reason| format!("The tool call is malformed: {reason}."));
    ToolCall { name: name.into(), arguments }
}

fn malformed(name: &str, reason: &str) -> ToolCall {
    checked(name, Err(reason.into()))
}

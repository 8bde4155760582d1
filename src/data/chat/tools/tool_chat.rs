//! The chat template's part in an episode: it prints the tools, shows how calls are read, and wraps their results.

use serde_json::{Map, Value, json};

use super::call_arguments::{FIRST_KEY, LAST_KEY, LAST_VALUE};
use super::call_format::{CallFormat, PROBE_NAME, ToolCall, probe_arguments};
use crate::data::chat::{Renderer, Tokenizer};
use crate::data::prefix::shared_len;
use crate::data::rows::{Message, as_function};
use crate::error::{Error, Result, bad_input};

const PROBE_REPLY: &str = "zrlreplyx";
/// Mistral's templates demand an id of nine letters and digits.
const CALL_ID: &str = "call00001";

/// Reads a model's calls, and makes the tokens that follow them. The model's own tokens are never made again from text.
pub(crate) struct ToolChat<'model> {
    renderer: Renderer<'model>,
    tokenizer: &'model Tokenizer,
    format: CallFormat,
    /// The number of tokens from the probe's last argument to the end of the model's turn.
    tokens_to_end_of_turn: usize,
    /// The token with which the template ends a turn of calls, if it is one at which sampling stops.
    end_of_turn: Option<u32>,
}

impl<'model> ToolChat<'model> {
    /// `stops` says whether sampling ends with a token.
    pub fn new(
        renderer: Renderer<'model>,
        tokenizer: &'model Tokenizer,
        stops: impl Fn(u32) -> bool,
    ) -> Result<Self> {
        let print = |messages: Vec<Message>| print_after_question(&renderer, messages, Map::new()).ok();
        let answer = print(vec![Message::new("assistant", PROBE_REPLY)]).unwrap_or_default();
        let turn_of_calls = |arguments: &[Value]| {
            let text = print(vec![calls(PROBE_NAME, arguments)])?;
            // The list of tools comes before the turn, and is the same in both texts.
            Some(text[shared_len(&text, &answer)..].into())
        };
        let after_call = |results: Vec<Message>| {
            let text = print([calls(PROBE_NAME, &[probe_arguments()])].into_iter().chain(results).collect())?;
            Some(text.split_once(LAST_VALUE)?.1.to_owned())
        };
        let with_result = after_call(vec![result(PROBE_NAME, PROBE_REPLY)]).unwrap_or_default();
        let (Some(format), Some((before_result, _))) =
            (CallFormat::learn(turn_of_calls), with_result.split_once(PROBE_REPLY))
        else {
            bad_input!(
                "tools need a chat template that prints tool calls and their results in a form that zrl can read, and this \
                 one does not. Set data.template = \"chatml\", and teach the model its calls with `zrl sft`"
            );
        };

        let encode = |text: &str| tokenizer.encode(text).map_err(Error::Input);
        let before_result = encode(before_result)?;
        let is_end = |&token: &u32| stops(token) && tokenizer.decode_completion(&[token]).is_empty();
        let end = before_result
            .iter()
            .position(is_end)
            .or_else(|| before_result.iter().position(|&token| stops(token)));
        let tokens_to_end_of_turn = match end {
            Some(index) => index + 1,
            None => encode(after_call(Vec::new()).unwrap_or_default().trim_end())?.len(),
        };
        Ok(Self {
            renderer,
            tokenizer,
            format,
            tokens_to_end_of_turn,
            end_of_turn: end.map(|index| before_result[index]),
        })
    }

    /// Returns the text before a turn's calls, without special tokens, and the calls.
    pub fn parse(&self, turn: &[u32], tools: &[Value]) -> (String, Vec<ToolCall>) {
        let tokenizer = self.tokenizer;
        let text = if self.format.is_unmarked() {
            tokenizer.decode_completion(turn)
        } else {
            tokenizer.decode(turn)
        };
        let (content, calls) = self.format.parse(&text, tools);
        (tokenizer.decode_completion(&tokenizer.encode(content).unwrap_or_default()).trim().into(), calls)
    }

    /// Returns whether the `content` of an unfinished turn may turn out to be a call that has no marker before it.
    pub fn may_be_unmarked_call(&self, content: &str) -> bool {
        self.format.is_unmarked() && content.trim_start().starts_with('{')
    }

    /// Returns the texts with which a turn's calls may begin.
    pub fn openers(&self) -> [&str; 2] {
        self.format.openers()
    }

    /// Returns the tokens between a `turn` of calls and the model's next turn. `results` has each tool's name and output,
    /// and `variables` are the row's own for the template.
    pub fn tokens_after(
        &self,
        turn: &[u32],
        results: &[(&str, &str)],
        variables: Map<String, Value>,
    ) -> Result<Vec<u32>> {
        // Some templates print a result under the name of the call before it.
        let mut messages =
            vec![calls(results.first().map_or(PROBE_NAME, |(name, _)| name), &[probe_arguments()])];
        // A tool may return any text from outside, which must not be able to end its turn and begin another's.
        messages
            .extend(results.iter().map(|(name, content)| result(name, &self.tokenizer.with_breaks(content))));
        let text = print_after_question(&self.renderer, messages, variables)?;
        let after_arguments = text.split_once(LAST_VALUE).unwrap_or_default().1;
        let tokens = self.tokenizer.encode_between_breaks(after_arguments).map_err(Error::Input)?;

        // A turn that a stop string has ended still lacks its end.
        let is_text = |&token: &u32| !self.tokenizer.decode_completion(&[token]).is_empty();
        let missing_end =
            self.end_of_turn.filter(|end| turn.last().is_some_and(|last| last != end && is_text(last)));
        Ok(missing_end.into_iter().chain(tokens.into_iter().skip(self.tokens_to_end_of_turn)).collect())
    }
}

/// Prints a question and then `messages`. After a tool's result, the text also opens the model's next turn.
fn print_after_question(
    renderer: &Renderer,
    mut messages: Vec<Message>,
    mut variables: Map<String, Value>,
) -> Result<String> {
    let text = json!({ "type": "string", "description": "A text" });
    let parameters =
        json!({ "type": "object", "properties": { FIRST_KEY: text, LAST_KEY: text }, "required": [] });
    let tool = json!({ "name": PROBE_NAME, "description": "A tool", "parameters": parameters });
    variables.insert("tools".into(), json!([as_function(&tool)]));
    let opens_turn = messages.last().is_some_and(|last| !last.is_assistant());
    messages.insert(0, Message::new("user", "Hello"));
    renderer.print(messages, variables, opens_turn)
}

/// Returns a message that calls the tool `name` once with each of `arguments`.
fn calls(name: &str, arguments: &[Value]) -> Message {
    let call = |arguments| {
        let function = json!({ "name": name, "arguments": arguments });
        json!({ "type": "function", "id": CALL_ID, "function": function })
    };
    let mut message = Message::new("assistant", "");
    message.0.insert("tool_calls".into(), arguments.iter().map(call).collect());
    message
}

fn result(name: &str, content: &str) -> Message {
    let mut message = Message::new("tool", content);
    message.0.extend([("name".into(), name.into()), ("tool_call_id".into(), CALL_ID.into())]);
    message
}

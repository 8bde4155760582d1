//! Reads a record's prompt and completions, before any chat template or tokenizer is applied.

use serde_json::{Map, Value, json};

use super::cell::{Cell, parse_structured};
use super::finder::names_messages;
use super::kind::RowKind;
use super::{Message, RowLayout};
use crate::data::DataKind;
use crate::data::read::Fields;

/// One row of data, as text or messages.
pub(in crate::data) struct Sample {
    pub body: Body,
    /// The final assistant turn of a conversation that is used as a prompt. Reward functions get it as `answer`.
    reference_answer: Option<Message>,
    /// The variables for the chat template: `tools`, and any from `chat_template_kwargs`.
    pub arguments: Map<String, Value>,
}

pub(in crate::data) enum Body {
    /// A prompt and completions that are plain text. `implicit` is true if the prompt is only the prefix that two
    /// texts share.
    Plain { system: String, prompt: String, completions: Vec<String>, implicit: bool },
    /// A prompt and completions that are messages.
    Chat { prompt: Vec<Message>, completions: Vec<Vec<Message>> },
    /// A conversation, in which every assistant turn is a completion.
    Conversation(Vec<Message>),
    /// Plain text, all of which is scored.
    Text(String),
}

impl Sample {
    pub fn read(fields: &Fields, layout: &RowLayout, purpose: DataKind) -> Result<Self, String> {
        let mut row = RowReader { fields, tools: Value::Null };
        let mut body = match &layout.kind {
            RowKind::Pair { prompt, chosen, rejected } => {
                // SFT needs the rejected side only to find an implicit prompt.
                let rejected =
                    rejected.as_ref().filter(|_| purpose != DataKind::Completions || prompt.is_none());
                let completions = [chosen]
                    .into_iter()
                    .chain(rejected)
                    .map(|column| row.cell(column))
                    .collect::<Result<_, _>>()?;
                body_from_cells(
                    prompt.as_ref().map(|column| row.prompt(column, layout)).transpose()?,
                    completions,
                )?
            }
            RowKind::Completion { prompt: column, completion } => match row.prompt(column, layout)? {
                // Beside a finished conversation, a column such as `answer` only repeats or grades it.
                Cell::Messages(messages, _)
                    if names_messages(column) && messages.last().is_some_and(Message::is_assistant) =>
                {
                    Body::Conversation(messages)
                }
                prompt => body_from_cells(Some(prompt), vec![row.cell(completion)?])?,
            },
            RowKind::Translation { column, languages } => {
                let texts = row.parse_structured(&Some(column.clone()))?;
                let text_in = |language: &String| {
                    let text = texts[language].as_str().map(String::from);
                    text.ok_or_else(|| format!("the column `{column}` has no text for `{language}`"))
                };
                let [source, target] = languages;
                Body::Plain {
                    system: String::new(),
                    prompt: text_in(source)?,
                    completions: vec![text_in(target)?],
                    implicit: false,
                }
            }
            RowKind::Conversation { messages } => match row.cell(messages)? {
                Cell::Messages(messages, _) => Body::Conversation(messages),
                Cell::Text(text) if ["", "[]"].contains(&text.trim()) => Body::Conversation(Vec::new()),
                Cell::Text(_) => {
                    return Err(format!("the column `{messages}` holds text, not a list of messages"));
                }
            },
            RowKind::Prompt { prompt } => body_from_cells(Some(row.prompt(prompt, layout)?), Vec::new())?,
            RowKind::Text { text } => match row.cell(text)? {
                Cell::Text(text) => Body::Text(text),
                Cell::Messages(messages, _) => Body::Conversation(messages),
            },
        };

        body.add_system_prompt(&row.text(&layout.system)?);
        if purpose == DataKind::Completions {
            body.keep_first_completion();
        }
        let reference_answer = match &mut body {
            Body::Chat { prompt, .. } if purpose == DataKind::Prompts => {
                prompt.pop_if(|last| last.is_assistant())
            }
            _ => None,
        };
        Ok(Self { body, reference_answer, arguments: row.arguments(layout)? })
    }

    /// Returns a sample for a prompt that comes from no file. `prompt` is text or a list of messages, and `as_text`
    /// joins such messages into text.
    pub fn of_prompt(prompt: &Value, completion: Option<&str>, as_text: bool) -> Result<Self, String> {
        let prompt = match Cell::read(prompt).map_err(|reason| format!("the prompt {reason}"))? {
            Cell::Messages(messages, _) if as_text => Cell::Text(Message::joined(&messages)),
            prompt => prompt,
        };
        let body = body_from_cells(
            Some(prompt),
            completion.map(|text| Cell::Text(text.into())).into_iter().collect(),
        )?;
        Ok(Self {
            body,
            reference_answer: None,
            arguments: [("tools".into(), Value::Null)].into_iter().collect(),
        })
    }

    /// Returns the JSON object that reward functions get: the row's other columns, and the whole prompt as `prompt`.
    pub fn for_rewards(&self, fields: &Fields, layout: &RowLayout) -> String {
        let prompt = match &self.body {
            Body::Plain { system, prompt, .. } if system.is_empty() => json!(prompt),
            Body::Plain { system, prompt, .. } => {
                json!([Message::new("system", system).0, Message::new("user", prompt).0])
            }
            Body::Chat { prompt: messages, .. } | Body::Conversation(messages) => {
                messages.iter().map(|message| json!(message.0)).collect()
            }
            Body::Text(text) => json!(text),
        };
        let mut row = Map::new();
        if let Some(answer) = &self.reference_answer {
            row.insert("answer".into(), answer.content().into());
        }
        row.extend(layout.ignored.iter().filter_map(|name| Some((name.clone(), fields.get(name)?.clone()))));
        row.insert("prompt".into(), prompt);
        Value::Object(row).to_string()
    }

    /// Returns an unused column that looks like the prompt, if this sample is a pair of plain texts with no prompt
    /// column.
    pub fn overlooked_prompt<'layout>(
        &self,
        fields: &Fields,
        layout: &'layout RowLayout,
    ) -> Option<&'layout String> {
        let Body::Plain { prompt, implicit: true, .. } = &self.body else { return None };
        let is_question = |text: &str| text.split_whitespace().count() > 2 && !prompt.contains(text.trim());
        // A real implicit prompt is longer than the few words with which two completions happen to begin.
        let fits = |text: &str| is_question(text) && (prompt.len() < 2 * text.len());
        layout.ignored.iter().find(|column| fields.get(*column).and_then(Value::as_str).is_some_and(fits))
    }
}

impl Body {
    /// Puts `data.source_prefix` before the prompt. A blank prompt stays blank, so that its row is still dropped.
    pub fn prefix_prompt(&mut self, prefix: &str) -> Result<(), String> {
        match self {
            _ if prefix.is_empty() => {}
            Self::Plain { prompt, implicit: false, .. } if prompt.trim().is_empty() => {}
            Self::Plain { prompt, implicit: false, .. } => prompt.insert_str(0, prefix),
            _ => return Err("data.source_prefix needs a column of prompts that are plain text".into()),
        }
        Ok(())
    }

    /// Adds `text` as the system prompt, unless it is blank or the body has one already.
    fn add_system_prompt(&mut self, text: &str) {
        match self {
            _ if text.trim().is_empty() => {}
            Self::Plain { system, .. } => *system = text.into(),
            Self::Text(rest) if rest.contains(text) => {}
            Self::Text(rest) => *rest = format!("{text}\n\n{rest}"),
            Self::Chat { prompt: messages, .. } | Self::Conversation(messages) => {
                if messages.first().is_some_and(|first| first.role() != "system") {
                    messages.insert(0, Message::new("system", text));
                }
            }
        }
    }

    fn keep_first_completion(&mut self) {
        match self {
            Self::Plain { completions, .. } => completions.truncate(1),
            Self::Chat { completions, .. } => completions.truncate(1),
            Self::Conversation(_) | Self::Text(_) => {}
        }
    }
}

/// Reads the cells of one record, and names the column in any error.
struct RowReader<'record> {
    fields: &'record Fields,
    /// The tools that were found beside the messages of a cell, or null.
    tools: Value,
}

impl RowReader<'_> {
    fn cell(&mut self, column: &str) -> Result<Cell, String> {
        let value = self.fields.get(column).ok_or_else(|| format!("the row has no `{column}`"))?;
        let mut cell = Cell::read(value).map_err(|reason| format!("the column `{column}` {reason}"))?;
        if let Cell::Messages(_, tools @ Value::Array(_)) = &mut cell {
            self.tools = tools.take();
        }
        Ok(cell)
    }

    /// Returns an optional column's text, which is empty if the layout or the row has no such column.
    fn text(&mut self, column: &Option<String>) -> Result<String, String> {
        let Some(column) = column.as_ref().filter(|column| self.fields.contains_key(*column)) else {
            return Ok(String::new());
        };
        match self.cell(column)? {
            Cell::Text(text) => Ok(text),
            Cell::Messages(messages, _) if messages.len() <= 1 => {
                Ok(messages.iter().map(Message::content).collect())
            }
            Cell::Messages(..) => Err(format!("the column `{column}` holds several messages, not text")),
        }
    }

    /// Returns an optional column's list or dict, which is null if the layout or the row has no such column.
    fn parse_structured(&self, column: &Option<String>) -> Result<Value, String> {
        let Some((column, value)) = column.as_ref().and_then(|column| self.fields.get_key_value(column))
        else {
            return Ok(Value::Null);
        };
        parse_structured(value).map_err(|reason| format!("the column `{column}` is not JSON: {reason}"))
    }

    /// Returns the prompt, with Alpaca's input after it and its history before it.
    fn prompt(&mut self, column: &str, layout: &RowLayout) -> Result<Cell, String> {
        let mut text = match self.cell(column)? {
            Cell::Text(text) => text,
            messages => return Ok(messages),
        };
        let input = self.text(&layout.input)?;
        if !input.trim().is_empty() {
            text = if text.is_empty() { input } else { format!("{text}\n\n{input}") };
        }
        let mut messages = self.history(layout)?;
        if messages.is_empty() {
            return Ok(Cell::Text(text));
        }
        messages.push(Message::new("user", &text));
        Ok(Cell::Messages(messages, Value::Null))
    }

    fn history(&self, layout: &RowLayout) -> Result<Vec<Message>, String> {
        let history = self.parse_structured(&layout.history)?;
        if let Ok(Cell::Messages(messages, _)) = Cell::read(&history) {
            return Ok(messages);
        }
        let exchanges: Option<Vec<[String; 2]>> = serde_json::from_value(history)
            .map_err(|_| "the history is not a list of [question, answer] pairs")?;
        let turns = |[question, answer]: [String; 2]| {
            [Message::new("user", &question), Message::new("assistant", &answer)]
        };
        Ok(exchanges.into_iter().flatten().flat_map(turns).collect())
    }

    /// Returns the variables for the chat template.
    fn arguments(self, layout: &RowLayout) -> Result<Map<String, Value>, String> {
        let tools = match (self.parse_structured(&layout.tools)?, &self.tools) {
            (Value::Null, tools) => tools.clone(),
            (tools @ Value::Array(_), _) => tools,
            _ => return Err("the tools are not a list".into()),
        };
        // Some templates print their whole preamble on tools for an empty list.
        let tools = if tools.get(0).is_some() { tools } else { Value::Null };
        let mut arguments: Map<_, _> = [("tools".into(), tools)].into_iter().collect();
        match self.parse_structured(&layout.template_arguments)? {
            Value::Object(more) => arguments.extend(more),
            Value::Null => {}
            _ => return Err("chat_template_kwargs is not a dict".into()),
        }
        Ok(arguments)
    }
}

/// Builds a body from a prompt and its completions. The body is plain if all cells are text, and a chat otherwise.
fn body_from_cells(prompt: Option<Cell>, completions: Vec<Cell>) -> Result<Body, String> {
    let text_of = |cell: &Cell| if let Cell::Text(text) = cell { Some(text.clone()) } else { None };
    let texts: Option<Vec<_>> = completions.iter().map(text_of).collect();
    match (&prompt, texts) {
        (Some(Cell::Text(prompt)), Some(completions)) => {
            return Ok(Body::Plain {
                system: String::new(),
                prompt: prompt.clone(),
                completions,
                implicit: false,
            });
        }
        (None, Some(texts)) => {
            let shared = shared_text(&texts[0], &texts[texts.len() - 1]);
            let completions = texts.iter().map(|text| text[shared..].to_owned()).collect();
            return Ok(Body::Plain {
                system: String::new(),
                prompt: texts[0][..shared].into(),
                completions,
                implicit: true,
            });
        }
        _ => {}
    }

    let as_messages = |cell, role| match cell {
        Cell::Text(text) => vec![Message::new(role, &text)],
        Cell::Messages(messages, _) => messages,
    };
    let prompt_is_messages = matches!(prompt, Some(Cell::Messages(..)));
    let mut prompt = prompt.map(|prompt| as_messages(prompt, "user")).unwrap_or_default();
    let mut completions: Vec<_> =
        completions.into_iter().map(|completion| as_messages(completion, "assistant")).collect();

    // Completions that do not open with an assistant turn are whole conversations, whose shared turns become the
    // prompt. The exception is a completion that continues a prompt of messages.
    let question = |messages: &[Message]| messages.iter().find(|message| message.role() != "system").cloned();
    let is_whole = |completion: &&Vec<Message>| {
        completion.first().is_some_and(|first| !first.is_assistant())
            && (!prompt_is_messages || question(completion) == question(&prompt))
    };
    if let Some(whole) = completions.iter().find(is_whole).cloned() {
        let has_content = |completion: &&Vec<Message>| !completion.iter().all(Message::is_blank);
        let agreeing = |completion: &Vec<Message>| {
            completion.iter().zip(&whole).take_while(|(a, b)| a == b).count().min(completion.len() - 1)
        };
        let shared = completions.iter().filter(has_content).map(agreeing).min().unwrap_or(0);
        prompt.retain(|message| message.role() == "system" && whole[0].role() != "system");
        prompt.extend_from_slice(&whole[..shared]);
        for completion in &mut completions {
            completion.drain(..shared.min(completion.len()));
        }
        if completions.iter().any(|completion| completion.first().is_some_and(|first| !first.is_assistant()))
        {
            return Err("the conversations do not share a prompt that ends at an assistant turn".into());
        }
    }
    Ok(Body::Chat { prompt, completions })
}

/// Returns the length in bytes of the implicit prompt, as TRL finds it. A space before the first difference goes to
/// the completions, and so does at least one character.
fn shared_text(chosen: &str, rejected: &str) -> usize {
    let mut last = 0;
    for ((index, ours), theirs) in chosen.char_indices().zip(rejected.chars()) {
        if ours != theirs {
            return if chosen[..index].ends_with(' ') { index - 1 } else { index };
        }
        last = index;
    }
    last
}

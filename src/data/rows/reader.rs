//! Reads the cells of one record by their roles.

use serde_json::{Map, Value};

use super::cell::Cell;
use super::kind::RowKind;
use super::messages::parts::text_of_parts;
use super::messages::structured::parse_structured;
use super::messages::tools::read_tools;
use super::{Message, RowLayout};
use crate::data::read::Fields;
use crate::data::summary::{RowNotes, RowOutcome};

/// Reads the cells of one record, and names the column in any error.
pub(super) struct RowReader<'record> {
    fields: &'record Fields,
    pub notes: &'record mut RowNotes,
    /// The tools that were found beside the messages of a cell, or null.
    tools: Value,
    /// The prompt column's text, if it was read as plain text.
    prompt_text: String,
}

impl<'record> RowReader<'record> {
    pub fn new(fields: &'record Fields, notes: &'record mut RowNotes) -> Self {
        Self { fields, notes, tools: Value::Null, prompt_text: String::new() }
    }

    pub fn cell(&mut self, column: &str) -> Result<Cell, String> {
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

    /// Returns the system prompt. Gemini's is a turn whose role means nothing, and in a CSV file parts come as JSON text.
    pub fn system(&mut self, layout: &RowLayout) -> Result<String, String> {
        let value = layout.system.as_ref().and_then(|column| self.fields.get(column));
        let parsed = value
            .filter(|value| value.as_str().is_none_or(|text| text.starts_with(['[', '{'])))
            .and_then(|value| parse_structured(value).ok());
        match parsed.and_then(|parsed| text_of_parts(parsed.get("parts").unwrap_or(&parsed))) {
            Some(text) => Ok(text),
            None => self.text(&layout.system),
        }
    }

    /// Notes it if `messages`, which are the whole row, lack what the prompt, the input or the history column holds.
    pub fn note_unused_columns(&mut self, messages: &[&mut Message], layout: &RowLayout) {
        if messages.is_empty() {
            return;
        }
        let prompt = std::mem::take(&mut self.prompt_text);
        // An arena's prompt is a list with a question for each round.
        let is_of_rounds = matches!(layout.kind, RowKind::Contest { .. }) && prompt.starts_with('[');
        let rounds = is_of_rounds
            .then(|| serde_json::from_value(parse_structured(&prompt.as_str().into()).ok()?).ok())
            .flatten();
        let rounds: Vec<Option<String>> = rounds.unwrap_or(vec![Some(prompt)]);
        let mut texts: Vec<_> = rounds.into_iter().flatten().chain(self.text(&layout.input).ok()).collect();
        texts.extend(self.history(layout).unwrap_or_default().iter().map(|message| message.content().into()));
        let is_used = |text: &String| messages.iter().any(|message| message.content().contains(text.trim()));
        if !texts.iter().all(is_used) {
            self.notes.add(RowOutcome::InputLost);
        }
    }

    /// Returns an optional column's list or dict, which is null if the layout or the row has no such column.
    pub fn parse_structured(&self, column: &Option<String>) -> Result<Value, String> {
        let Some((column, value)) = column.as_ref().and_then(|column| self.fields.get_key_value(column))
        else {
            return Ok(Value::Null);
        };
        parse_structured(value).map_err(|reason| format!("the column `{column}` is not JSON: {reason}"))
    }

    /// Returns the prompt, with Alpaca's input after it and its history before it.
    pub fn prompt(&mut self, column: &str, layout: &RowLayout) -> Result<Cell, String> {
        let mut text = match self.cell(column)? {
            Cell::Text(text) => text,
            messages => return Ok(messages),
        };
        self.prompt_text.clone_from(&text);
        let input = self.input(&text, layout)?;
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

    /// Returns the text that is to follow `prompt`, which is empty if there is none.
    fn input(&mut self, prompt: &str, layout: &RowLayout) -> Result<String, String> {
        match self.text(&layout.input) {
            input if !layout.prompt_may_hold_input => input,
            Ok(input) if prompt.contains(input.trim()) => Ok(String::new()),
            Ok(input) => Ok(input),
            Err(_) => {
                self.notes.add(RowOutcome::InputLost);
                Ok(String::new())
            }
        }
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
    pub fn arguments(self, layout: &RowLayout) -> Result<Map<String, Value>, String> {
        let tools = match self.parse_structured(&layout.tools)? {
            Value::Null => read_tools(&self.tools)?,
            tools => read_tools(&tools)?,
        };
        let mut arguments: Map<_, _> = [("tools".into(), tools)].into_iter().collect();
        match self.parse_structured(&layout.template_arguments)? {
            Value::Object(more) => arguments.extend(more),
            Value::Null => {}
            _ => return Err("chat_template_kwargs is not a dict".into()),
        }
        Ok(arguments)
    }
}

//! Reads a record's prompt and completions, before any chat template or tokenizer is applied.

use serde_json::{Map, Value, json};

use super::body::{Body, body_from_cells};
use super::cell::Cell;
use super::finder::names_messages;
use super::kind::RowKind;
use super::media::{MediaColumns, WRITTEN_MARK, mark_images};
use super::reader::RowReader;
use super::{IMAGE_MARK, Message, RowLayout, pairs};
use crate::data::DataKind;
use crate::data::images::{ImageFolder, RowImage};
use crate::data::read::Fields;
use crate::data::summary::{RowNotes, RowOutcome};

/// One row of data, as text or messages.
#[derive(Clone)]
pub(in crate::data) struct Sample {
    pub body: Body,
    /// The final assistant turn of a conversation that is used as a prompt. Reward functions get it as `answer`.
    reference_answer: Option<Message>,
    /// The variables for the chat template: `tools`, and any from `chat_template_kwargs`.
    pub arguments: Map<String, Value>,
    /// The image of each mark in `body`, once those have been read.
    pub images: Vec<RowImage>,
}

impl Sample {
    /// Returns `None` for a pair that is tied.
    pub fn read(
        fields: &Fields,
        layout: &RowLayout,
        purpose: DataKind,
        keeps_old_tokens: bool,
        notes: &mut RowNotes,
    ) -> Result<Option<Self>, String> {
        let mut row = RowReader::new(fields, notes);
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
            RowKind::Contest { prompt, contest } => {
                let Some(winner) = contest.winner(fields)? else { return Ok(None) };
                let prompt = prompt.as_ref().map(|column| row.prompt(column, layout)).transpose()?;
                pairs::of_contest(
                    prompt,
                    [row.cell(&contest.sides[winner])?, row.cell(&contest.sides[1 - winner])?],
                    !keeps_old_tokens,
                )?
            }
            RowKind::LastTurnChosen { messages, rejected } => {
                pairs::of_last_turn(row.cell(messages)?, row.cell(rejected)?)?
            }
            RowKind::Ranked { prompt, completions } => {
                let Some(sides) = pairs::by_score(&row.parse_structured(&Some(completions.clone()))?)? else {
                    return Ok(None);
                };
                body_from_cells(Some(row.cell(prompt)?), sides.into())?
            }
            RowKind::Completion { prompt: column, completion } => match row.prompt(column, layout)? {
                // Beside a finished conversation, a column such as `answer` only repeats or grades it.
                Cell::Messages(messages, _)
                    if names_messages(column) && messages.last().is_some_and(Message::is_assistant) =>
                {
                    Body::Conversation(messages)
                }
                prompt => body_from_cells(
                    Some(prompt),
                    vec![with_sampled_reasoning(row.cell(completion)?, fields)],
                )?,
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
                Cell::Messages(messages, _) => pairs::of_candidates(messages)?,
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

        row.note_unused_columns(&body.messages_mut().collect::<Vec<_>>(), layout);
        if !body.add_system_prompt(&row.system(layout)?) {
            row.notes.add(RowOutcome::SystemLost);
        }
        if purpose == DataKind::Completions {
            body.keep_first_completion();
        }
        let reference_answer = match &mut body {
            Body::Chat { prompt, .. } if purpose == DataKind::Prompts => {
                prompt.pop_if(|last| last.is_assistant())
            }
            _ => None,
        };
        Ok(Some(Self { body, reference_answer, arguments: row.arguments(layout)?, images: Vec::new() }))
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
            images: Vec::new(),
            arguments: [("tools".into(), Value::Null)].into_iter().collect(),
        })
    }

    /// Returns the completion that is to be graded: the text in `column`, or else the conversation's final assistant turn.
    pub fn take_completion(&mut self, fields: &Fields, column: Option<&str>) -> Result<String, String> {
        let Some(column) = column else {
            let last_turn = self.reference_answer.take().map(|turn| turn.content().into());
            return last_turn
                .ok_or_else(|| "found no completion. Name its column in data.columns.completion".into());
        };
        match fields.get(column).ok_or_else(|| format!("the row has no `{column}`"))? {
            // A model may write anything, even text that looks like messages.
            Value::String(text) => Ok(text.clone()),
            other => match Cell::read(other).map_err(|reason| format!("the column `{column}` {reason}"))? {
                Cell::Text(text) => Ok(text),
                Cell::Messages(messages, _) => {
                    Ok(messages.last().map(|last| last.content().into()).unwrap_or_default())
                }
            },
        }
    }

    /// Marks the place of each image, and returns their references. `mark_images` explains the arguments.
    pub fn take_images(&mut self, listed: Vec<String>, expects_images: bool) -> Result<Vec<String>, String> {
        mark_images(&mut self.body, listed, expects_images)
    }

    /// Returns the prompt as text, or as a list of messages. It has `<image>` in each image's place.
    pub fn prompt(&self) -> Value {
        let written = |text: &str| json!(text.replace(IMAGE_MARK, WRITTEN_MARK));
        let as_json = |message: &Message| {
            let mut fields = json!(message.0);
            if message.images() > 0 {
                fields["content"] = written(message.content());
            }
            fields
        };
        match &self.body {
            Body::Plain { system, prompt, .. } if system.is_empty() => written(prompt),
            Body::Plain { system, prompt, .. } => {
                [Message::new("system", system), Message::new("user", prompt)].iter().map(as_json).collect()
            }
            Body::Chat { prompt: messages, .. } | Body::Conversation(messages) => {
                messages.iter().map(as_json).collect()
            }
            Body::Text(text) => json!(text),
        }
    }

    /// Returns the JSON object that reward functions get: the row's other columns, and the whole prompt as `prompt`.
    pub fn for_rewards(&self, fields: &Fields, layout: &RowLayout) -> Map<String, Value> {
        let mut row = Map::new();
        if let Some(answer) = &self.reference_answer {
            row.insert("answer".into(), answer.content().into());
        }
        let input = layout.input.iter().filter(|_| layout.prompt_may_hold_input);
        row.extend(
            layout
                .ignored
                .iter()
                .chain(input)
                .chain(&layout.tools)
                .chain(&layout.template_arguments)
                .filter_map(|name| Some((name.clone(), fields.get(name)?.clone()))),
        );
        row.insert("prompt".into(), self.prompt());
        row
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

/// Joins a completion that zrl has sampled with the reasoning that it has written beside it.
fn with_sampled_reasoning(completion: Cell, fields: &Fields) -> Cell {
    let reasoning =
        fields.get("reasoning_content").filter(|text| text.as_str().is_some_and(|text| !text.is_empty()));
    match (completion, reasoning.filter(|_| fields.contains_key("completion_ids"))) {
        (Cell::Text(text), Some(reasoning)) => {
            let mut turn = Message::new("assistant", &text);
            turn.set_reasoning(reasoning.clone());
            Cell::Messages(vec![turn], Value::Null)
        }
        (completion, _) => completion,
    }
}

/// Puts a row's images into the column `images` of `row`, in place of its own `media` columns. They then hold in any folder.
pub(in crate::data) fn list_images(
    row: &mut Map<String, Value>,
    references: &[String],
    media: &MediaColumns,
    folder: &ImageFolder,
) -> Result<(), String> {
    if !references.is_empty() {
        row.retain(|name, _| !media.images.contains(name));
        let portable = references.iter().map(|reference| folder.portable(reference));
        row.insert("images".into(), portable.collect::<Result<Vec<_>, _>>()?.into());
    }
    Ok(())
}

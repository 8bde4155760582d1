//! Checks that every part of a row reached the text that a chat template rendered, whatever the template is.
//!
//! A long part that stands in the text word for word has reached it. Any other part is tagged, and the row is rendered
//! once more: a part whose tag is missing from that text is one that the template does not print.

use serde_json::{Map, Value};

use super::images::expand_marks;
use super::{ChatTemplate, Rejection};
use crate::data::images::RowImage;
use crate::data::rows::Message;
use crate::data::summary::{RowNotes, RowOutcome};

/// A shorter part may stand in a text by chance.
const DISTINCTIVE_BYTES: usize = 16;
const END_OF_REASONING: &str = "</think>";

/// A chat template, with the variables of one row.
pub(super) struct RowTemplate<'row> {
    pub template: &'row ChatTemplate,
    pub arguments: &'row Map<String, Value>,
    pub images: &'row [RowImage],
    /// Whether a row that loses a message, a tool or a call is kept and reported, in place of being refused.
    pub keeps_lossy_rows: bool,
}

/// A text, and the messages that it was rendered from.
pub(super) struct Rendering<'row> {
    pub messages: &'row [&'row [Message]],
    pub has_generation_prompt: bool,
    pub text: &'row str,
    /// The number of leading messages that were checked in an earlier rendering. The tools go with the first one.
    pub checked: usize,
    /// The offset in `text` after which all belongs to the last message.
    pub last_turn_start: usize,
}

/// A part of a row that is not known to have been printed.
struct RowPart<'row> {
    place: Place,
    /// The index of the message that holds the part, or of the tool.
    index: usize,
    text: &'row str,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Content,
    /// The part is the text before `</think>` in a message's content.
    InlineReasoning,
    Reasoning,
    /// The part is the name and the arguments of the message's call with this index.
    Call(usize),
    Tool,
}

impl RowTemplate<'_> {
    pub fn render(&self, messages: &[&[Message]], add_generation_prompt: bool) -> Result<String, Rejection> {
        let text = self.template.render(messages, self.arguments, add_generation_prompt)?;
        match messages.iter().copied().flatten().map(Message::images).sum::<usize>().min(self.images.len()) {
            0 => Ok(text),
            count => Ok(expand_marks(&text, &self.images[..count])?),
        }
    }

    /// Notes each part that the rendering lacks, and refuses the row if it makes no sense without that part.
    pub fn check(&self, rendering: &Rendering, notes: &mut RowNotes) -> Result<(), Rejection> {
        let messages: Vec<_> = rendering.messages.iter().copied().flatten().collect();
        let mut doubtful = Vec::new();
        for (index, message) in messages.iter().enumerate().skip(rendering.checked) {
            self.note_unread_keys(message, rendering.text, notes);
            let own_text =
                rendering.text.get(rendering.last_turn_start..).filter(|_| index + 1 == messages.len());
            let is_printed = |part: &RowPart| match part.place {
                Place::Call(_) => false,
                _ if own_text.is_some_and(|own| own.contains(part.text)) => true,
                _ => part.text.len() >= DISTINCTIVE_BYTES && rendering.text.contains(part.text),
            };
            doubtful.extend(parts_of(message, index).filter(|part| !is_printed(part)));
        }
        if rendering.checked == 0 {
            let tools = self.arguments.get("tools").and_then(Value::as_array).into_iter().flatten();
            doubtful.extend(tools.enumerate().map(|(index, tool)| RowPart {
                place: Place::Tool,
                index,
                text: name_of(tool),
            }));
        }
        if doubtful.is_empty() {
            return Ok(());
        }

        let tagged = self.render_tagged(&messages, &doubtful, rendering.has_generation_prompt);
        for (number, part) in doubtful.iter().enumerate() {
            let has_words =
                rendering.text.contains(part.text) || has_words_in_order(rendering.text, part.text);
            // If the template objects to a tag, the words themselves must decide.
            if !tagged.as_ref().map_or(has_words, |tagged| has_tags(tagged, part.place, number)) {
                self.note_loss(part, &messages, notes)?;
            } else if !has_words {
                notes.add(RowOutcome::TextChanged);
            }
        }
        Ok(())
    }

    /// Renders the row with a tag of its own added to each of `parts`, in lower case.
    fn render_tagged(
        &self,
        messages: &[&Message],
        parts: &[RowPart],
        add_generation_prompt: bool,
    ) -> Option<String> {
        let mut messages: Vec<_> = messages.iter().copied().cloned().collect();
        let mut arguments = self.arguments.clone();
        for (number, &RowPart { place, index, .. }) in parts.iter().enumerate() {
            let tag = tag(number);
            match place {
                Place::Content => append(messages[index].0.get_mut("content")?, &tag),
                Place::InlineReasoning => {
                    let content = messages[index].content().replacen(
                        END_OF_REASONING,
                        &format!("{tag}{END_OF_REASONING}"),
                        1,
                    );
                    messages[index].0.insert("content".into(), content.into());
                }
                Place::Reasoning => {
                    let reasoning = format!("{}{tag}", messages[index].reasoning());
                    if let Some(also) = messages[index].0.get_mut("reasoning") {
                        append(also, &tag);
                    }
                    messages[index].set_reasoning(reasoning.into());
                }
                Place::Call(call) => {
                    let function = messages[index].called_functions().nth(call)?;
                    append(function.get_mut("name")?, &tag);
                    append(function.get_mut("arguments")?, &arguments_tag(number));
                }
                Place::Tool => {
                    let tool = arguments.get_mut("tools")?.get_mut(index)?;
                    let name = if tool["function"].is_object() { "/function/name" } else { "/name" };
                    append(tool.pointer_mut(name)?, &tag);
                }
            }
        }
        Some(self.template.render(&[&messages], &arguments, add_generation_prompt).ok()?.to_lowercase())
    }

    fn note_loss(
        &self,
        part: &RowPart,
        messages: &[&Message],
        notes: &mut RowNotes,
    ) -> Result<(), Rejection> {
        let number = part.index + 1;
        let refuse = |what: &str, notes| {
            refuse_loss(&format!("the chat template does not print {what}"), self.keeps_lossy_rows, notes)
        };
        let outcome = match part.place {
            Place::InlineReasoning | Place::Reasoning => RowOutcome::ReasoningLost,
            Place::Content if messages[part.index].is_system() => RowOutcome::SystemLost,
            Place::Content if !messages[part.index].tool_calls().is_empty() => RowOutcome::TextBesideCallLost,
            Place::Content => {
                return refuse(
                    &format!("message {number}, whose role is {}", messages[part.index].role()),
                    notes,
                );
            }
            Place::Call(_) => return refuse(&format!("a tool call of message {number}"), notes),
            Place::Tool => return refuse("the row's tools", notes),
        };
        notes.add(outcome);
        Ok(())
    }

    fn note_unread_keys(&self, message: &Message, text: &str, notes: &mut RowNotes) {
        for (key, value) in message.other_keys() {
            let is_read =
                self.template.mentions(key) && value.as_str().is_none_or(|value| text.contains(value.trim()));
            if !is_read {
                notes.unread_keys.insert(key.clone());
            }
        }
    }
}

/// Refuses a row that would be trained without an essential part, or only notes that if `keeps_lossy_rows` is set.
pub(super) fn refuse_loss(
    reason: &str,
    keeps_lossy_rows: bool,
    notes: &mut RowNotes,
) -> Result<(), Rejection> {
    if !keeps_lossy_rows {
        return Err(Rejection::Malformed(format!(
            "{reason}. Set data.template to one that prints it, such as \"chatml\""
        )));
    }
    notes.add(RowOutcome::PartLost);
    Ok(())
}

fn parts_of(message: &Message, index: usize) -> impl Iterator<Item = RowPart<'_>> {
    let inline = message.content().split_once(END_OF_REASONING).filter(|_| message.is_assistant());
    let (inline, content) = inline.unwrap_or(("", message.content()));
    let texts = [
        (Place::InlineReasoning, inline.trim_start().trim_start_matches("<think>")),
        (Place::Reasoning, message.reasoning()),
        (Place::Content, content),
    ];
    let texts =
        texts.into_iter().map(|(place, text)| (place, text.trim())).filter(|(_, text)| !text.is_empty());
    let calls =
        message.tool_calls().iter().enumerate().map(|(call, value)| (Place::Call(call), name_of(value)));
    texts.chain(calls).map(move |(place, text)| RowPart { place, index, text })
}

fn name_of(tool_or_call: &Value) -> &str {
    tool_or_call.get("function").unwrap_or(tool_or_call)["name"].as_str().unwrap_or_default()
}

/// Returns a word that no real text has, and that neither escaping nor trimming changes.
fn tag(number: usize) -> String {
    format!("zrltag{number}x")
}

fn arguments_tag(number: usize) -> String {
    format!("zrlarguments{number}x")
}

fn has_tags(text: &str, place: Place, number: usize) -> bool {
    text.contains(&tag(number)) && (!matches!(place, Place::Call(_)) || text.contains(&arguments_tag(number)))
}

/// Adds a tag to the end of a text, or as a further entry to an object.
fn append(value: &mut Value, tag: &str) {
    match value {
        Value::Object(entries) => drop(entries.insert(tag.into(), tag.into())),
        other => *other = format!("{}{tag}", other.as_str().unwrap_or_default()).into(),
    }
}

/// Returns whether the ASCII words of `part` all occur in `text`, in order. That holds even if a template has escaped
/// the part as JSON, or has changed its white space.
fn has_words_in_order(text: &str, part: &str) -> bool {
    let mut rest = text;
    part.split(|letter: char| !letter.is_ascii_alphanumeric()).all(|word| {
        let found = rest.split_once(word).map(|(_, after)| after);
        rest = found.unwrap_or(rest);
        found.is_some()
    })
}

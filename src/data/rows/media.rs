//! Finds a row's images, and marks their places in its messages. Video and audio are refused.

use serde_json::Value;

use super::body::Body;
use super::messages::message::{IMAGE_END, IMAGE_MARK, IMAGE_START};
use super::messages::parts::image_reference;
use super::messages::structured::{items_of, parse_structured};
use super::names::simplify;
use crate::data::read::Fields;
use crate::recipe::Columns;

/// LLaVA and LLaMA-Factory write this where an image belongs.
pub(super) const WRITTEN_MARK: &str = "<image>";
const IMAGE_COLUMNS: [&str; 2] = ["image", "images"];
const OTHER_MEDIA_COLUMNS: [&str; 4] = ["video", "videos", "audio", "audios"];

/// The columns of a file that hold something other than text.
#[derive(Default)]
pub(in crate::data) struct MediaColumns {
    pub images: Vec<String>,
    pub others: Vec<String>,
}

impl MediaColumns {
    /// Looks among those of `columns` that are not in `taken`, which have another role.
    pub fn find(columns: &[String], taken: &[String], given: &Columns) -> Self {
        let free = columns.iter().filter(|name| !taken.contains(name));
        let named =
            |names: &[&str]| free.clone().filter(|name| names.contains(&&*simplify(name))).cloned().collect();
        let images = match &given.images {
            Some(name) => free.clone().filter(|own| *own == name).cloned().collect(),
            None => named(&IMAGE_COLUMNS),
        };
        Self { images, others: named(&OTHER_MEDIA_COLUMNS) }
    }

    pub fn all(self) -> Vec<String> {
        [self.images, self.others].concat()
    }

    /// Returns the first of `columns` in which the row has something.
    pub fn first_filled<'names>(fields: &Fields, columns: &'names [String]) -> Option<&'names String> {
        columns.iter().find(|column| fields.get(*column).is_some_and(|value| !is_empty(value)))
    }

    /// Returns the path or the data URI of each image in the row's columns.
    pub fn images_in(&self, fields: &Fields) -> Result<Vec<String>, String> {
        let mut references = Vec::new();
        for (column, cell) in self.images.iter().filter_map(|column| fields.get_key_value(column)) {
            // A CSV file has a list as text.
            let is_list = cell.as_str().is_some_and(|text| text.trim_start().starts_with(['[', '{']));
            let parsed = is_list.then(|| parse_structured(cell).ok()).flatten();
            for item in items_of(parsed.as_ref().unwrap_or(cell)).iter().filter(|item| !is_empty(item)) {
                let reference = image_reference(item);
                references.push(
                    reference.ok_or(format!("the column `{column}` holds neither a path nor an image"))?,
                );
            }
        }
        Ok(references)
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => ["", "[]", "{}", "None", "null", "nan", "NaN"].contains(&text.trim()),
        Value::Array(items) => items.iter().all(is_empty),
        Value::Object(parts) => parts.values().all(is_empty),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Puts an `IMAGE_MARK` wherever the body has an image, and returns the reference of each in order. `listed` are the images of the
/// row's columns. Without any, `<image>` is ordinary text, unless `expects_images` is set.
pub(super) fn mark_images(
    body: &mut Body,
    listed: Vec<String>,
    expects_images: bool,
) -> Result<Vec<String>, String> {
    let (mut of_users, of_model) = texts_of(body);
    if of_model.iter().any(|text| text.contains(IMAGE_START)) {
        return Err(
            "an image stands in an assistant's turn or in a completion, which a model cannot write".into()
        );
    }
    let mut marks = Vec::new();
    for (_, text) in &mut of_users {
        if (expects_images || !listed.is_empty()) && text.contains(WRITTEN_MARK) {
            **text = text.replace(WRITTEN_MARK, IMAGE_MARK);
        }
        if text.contains(IMAGE_START) {
            **text = without_references(text, &mut marks);
        }
    }

    if marks.is_empty() && !listed.is_empty() {
        // As in TRL, images without marks go before the first question.
        let Some((_, text)) = of_users.iter_mut().find(|(is_question, _)| *is_question) else {
            return Err("the row has an image, but no prompt or user's message to go with it".into());
        };
        text.insert_str(0, &IMAGE_MARK.repeat(listed.len()));
        return Ok(listed);
    }
    let open = marks.iter().filter(|reference| reference.is_empty()).count();
    if open != listed.len() {
        return Err(format!(
            "the number of images is {}, but that of their places in the text is {open}. Each `{WRITTEN_MARK}` and each part of \
             the type \"image\" takes one from the column `images`",
            listed.len()
        ));
    }
    let mut listed = listed.into_iter();
    Ok(marks.into_iter().filter_map(|own| if own.is_empty() { listed.next() } else { Some(own) }).collect())
}

/// Moves the reference of each image in `text` to `references`. It is empty where a column is to supply the image.
fn without_references(text: &str, references: &mut Vec<String>) -> String {
    let mut pieces = text.split(IMAGE_START);
    let mut marked = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (reference, rest) = piece.split_once(IMAGE_END).unwrap_or(("", piece));
        references.push(reference.into());
        marked.extend([IMAGE_MARK, rest]);
    }
    marked
}

/// Returns the texts that may hold images, each with whether it is a user's, and then the texts that may not.
fn texts_of(body: &mut Body) -> (Vec<(bool, &mut String)>, Vec<&str>) {
    let (context, completions) = match body {
        Body::Plain { prompt, implicit: false, .. } => return (vec![(true, prompt)], Vec::new()),
        Body::Plain { .. } | Body::Text(_) => return Default::default(),
        Body::Chat { prompt, completions } => (prompt, &completions[..]),
        Body::Conversation(messages) => (messages, &[][..]),
    };
    let mut of_users = Vec::new();
    let mut of_model: Vec<_> = completions.iter().flatten().map(|message| message.content()).collect();
    for message in context {
        let (is_assistant, is_user) = (message.is_assistant(), message.role() == "user");
        let Some(Value::String(text)) = message.0.get_mut("content") else { continue };
        if is_assistant {
            of_model.push(text);
        } else {
            of_users.push((is_user, text));
        }
    }
    (of_users, of_model)
}

//! Finds columns of images, video or audio. zrl trains on text alone, which would be another task without them.

use serde_json::Value;

use super::names::simplify;
use crate::data::read::Fields;

const MEDIA_COLUMNS: [&str; 6] = ["image", "images", "video", "videos", "audio", "audios"];

pub(in crate::data) fn is_media_column(name: &str) -> bool {
    MEDIA_COLUMNS.contains(&simplify(name).as_str())
}

/// Returns the fault of a row that has something in one of the media `columns`.
pub(in crate::data) fn require_no_media(fields: &Fields, columns: &[String]) -> Result<(), String> {
    match columns.iter().find(|column| fields.get(*column).is_some_and(|value| !is_empty(value))) {
        Some(column) => Err(format!(
            "the column `{column}` is not empty, and zrl cannot train on images, video or audio. If the text is complete \
             without them, remove or rename that column"
        )),
        None => Ok(()),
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

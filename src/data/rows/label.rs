//! Reads the label that marks a completion as good or bad, for KTO, and the margin of a pair, for a reward model.

use serde_json::Value;

use crate::data::read::Fields;

/// The names of a label column, in order of preference.
pub(super) const LABEL: [&str; 5] = ["label", "ktotag", "desirable", "isgood", "labels"];
const GOOD: [&str; 10] = ["true", "1", "1.0", "+1", "yes", "good", "desirable", "chosen", "positive", "👍"];
const BAD: [&str; 11] =
    ["false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable", "rejected", "negative", "👎"];

/// Returns whether the label says good.
pub(in crate::data) fn read_label(fields: &Fields, column: &str) -> Result<bool, String> {
    match as_text(fields, column).as_str() {
        word if GOOD.contains(&word) => Ok(true),
        word if BAD.contains(&word) => Ok(false),
        word => Err(format!(
            "the column `{column}` holds {:?}, and a label is true or false, 1 or 0, or good or bad",
            word.chars().take(40).collect::<String>()
        )),
    }
}

/// Returns a pair's margin, which is 0 where the cell is empty.
pub(in crate::data) fn read_margin(fields: &Fields, column: &str) -> Result<f32, String> {
    let written = as_text(fields, column);
    let margin = if written.is_empty() {
        Some(0.0)
    } else {
        written.parse().ok().filter(|margin: &f32| margin.is_finite())
    };
    margin.ok_or_else(|| {
        format!(
            "the column `{column}` holds {:?}, and a margin is a number. To ignore the column, set data.columns.margin = \"\"",
            written.chars().take(40).collect::<String>()
        )
    })
}

fn as_text(fields: &Fields, column: &str) -> String {
    match fields.get(column) {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.trim().to_lowercase(),
        Some(other) => other.to_string(),
    }
}

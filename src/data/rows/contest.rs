//! Pairs as an arena records them: two completions in no order, and a verdict that names the winner.

use serde_json::Value;

use super::messages::message::as_flag;
use super::names::simplify;
use crate::data::read::Fields;

const TIES: [&str; 8] = ["draw", "both", "bothbad", "bothgood", "equal", "same", "neither", "none"];

/// The columns of a contest.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) struct Contest {
    pub sides: [String; 2],
    pub verdict: Verdict,
    /// The columns with the names of the models that wrote each side, by which a verdict may name the winner.
    pub models: Option<[String; 2]>,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) enum Verdict {
    /// One column names the winner.
    Winner(String),
    /// Each side has a column that is true if it won.
    Flags([String; 2]),
}

impl Contest {
    /// Returns the index of the side that won, or `None` for a tie.
    pub fn winner(&self, fields: &Fields) -> Result<Option<usize>, String> {
        let column = match &self.verdict {
            Verdict::Winner(column) => column,
            Verdict::Flags(columns) => {
                return match columns.each_ref().map(|column| fields.get(column).and_then(as_flag)) {
                    [Some(first), Some(second)] => Ok((first != second).then_some(usize::from(second))),
                    _ => Err(format!(
                        "the columns `{}` and `{}` must each hold 1 or 0",
                        columns[0], columns[1]
                    )),
                };
            }
        };
        let written = text_in(fields, column);
        // pandas writes whole numbers with a decimal point in a column that has gaps. A sign is never part of a name.
        let verdict =
            if written.starts_with('-') { written.clone() } else { simplify(written.trim_end_matches(".0")) };
        if verdict.starts_with("tie") || TIES.contains(&verdict.as_str()) {
            return Ok(None);
        }
        match [0, 1].map(|side| !verdict.is_empty() && self.names_of(side, fields).contains(&verdict)) {
            [true, false] => Ok(Some(0)),
            [false, true] => Ok(Some(1)),
            _ => Err(format!(
                "the column `{column}` holds {:?}, which names neither `{}` nor `{}`, nor a tie",
                written.chars().take(40).collect::<String>(),
                self.sides[0],
                self.sides[1]
            )),
        }
    }

    /// Returns the simplified words that stand for a side. A number counts only if the side's column ends in it,
    /// since 1 could otherwise mean either.
    fn names_of(&self, side: usize, fields: &Fields) -> Vec<String> {
        let column = simplify(&self.sides[side]);
        let number = column.chars().last().filter(char::is_ascii_digit);
        let mut names = Vec::new();
        for tag in number.into_iter().chain([['a', 'b'][side]]) {
            names.extend(["", "model", "response"].map(|noun| format!("{noun}{tag}")));
        }
        names.extend(self.models.as_ref().map(|models| simplify(&text_in(fields, &models[side]))));
        names.push(column);
        names
    }
}

fn text_in(fields: &Fields, column: &str) -> String {
    match fields.get(column) {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.trim().into(),
        Some(other) => other.to_string(),
    }
}

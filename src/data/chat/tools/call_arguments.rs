//! Reads the arguments of a tool call whose template puts each key and value between delimiters, and not into JSON.

use regex::Regex;
use serde_json::{Map, Value, json};

use crate::data::rows::parse_structured;

/// A template is shown these two arguments. Their keys are in alphabetical order, since some templates sort them.
pub(super) const FIRST_KEY: &str = "first_probe_key";
pub(super) const LAST_KEY: &str = "last_probe_key";
pub(super) const FIRST_VALUE: &str = "first_probe_value";
pub(super) const LAST_VALUE: &str = "last_probe_value";
const NUMBERS: [u32; 2] = [918_273, 564_738];

pub(super) struct Delimiters {
    /// Matches what follows the name in a call without arguments.
    no_arguments: Regex,
    before_first_key: Regex,
    text: ValueDelimiters,
    /// The delimiters of other values, and the quotation mark, if the template puts text in quotes.
    unquoted: Option<(ValueDelimiters, String)>,
    /// This pattern finds a dict's key that has no quotes.
    bare_key: Regex,
}

struct ValueDelimiters {
    /// Matches from a key's end to its value.
    start: Regex,
    /// Finds a value's end. Its first group matches if no argument follows.
    end: Regex,
}

impl Delimiters {
    /// `print` returns what the template writes after a tool's name, for these arguments.
    pub fn learn(print: impl Fn(Value) -> Option<String>) -> Option<Self> {
        let gaps_around = |first: Value, last: Value| {
            let plain = |value: &Value| value.as_str().map_or(value.to_string(), Into::into);
            let printed = print(json!({ FIRST_KEY: first, LAST_KEY: last }))?;
            let (before_key, rest) = printed.split_once(FIRST_KEY)?;
            let (before_value, rest) = rest.split_once(&plain(&first))?;
            let (between, rest) = rest.split_once(LAST_KEY)?;
            Some([before_key, before_value, between, rest.split_once(&plain(&last))?.1].map(String::from))
        };
        let [before_key, before_text, between_texts, after_texts] =
            gaps_around(FIRST_VALUE.into(), LAST_VALUE.into())?;
        let [_, before_number, between_numbers, after_numbers] =
            gaps_around(NUMBERS[0].into(), NUMBERS[1].into())?;
        let quote = before_text.strip_prefix(&before_number).filter(|quote| !quote.is_empty());
        let of_numbers = ValueDelimiters::new(&before_number, &between_numbers, &after_numbers)?;
        Some(Self {
            no_arguments: at_start(until_different(&print(json!({}))?, &before_key))?,
            before_first_key: at_start(&before_key)?,
            text: ValueDelimiters::new(&before_text, &between_texts, &after_texts)?,
            unquoted: quote.map(|quote| (of_numbers, quote.into())),
            bare_key: Regex::new(r"([{,])\s*(\w+):").ok()?,
        })
    }

    /// Reads the arguments that follow a tool's name, and returns them with the rest of the text. `properties` has the
    /// schema of each.
    pub fn parse<'turn>(
        &self,
        text: &'turn str,
        properties: &Value,
    ) -> Option<(Map<String, Value>, &'turn str)> {
        let mut arguments = Map::new();
        if let Some(rest) = after(&self.no_arguments, text) {
            return Some((arguments, rest));
        }
        let mut rest = after(&self.before_first_key, text)?;
        loop {
            let (key, after_key) = split_name(rest);
            let (value, end, after_start) = match (after(&self.text.start, after_key), &self.unquoted) {
                (Some(after_start), unquoted) => {
                    let end = self.text.end.captures(after_start)?;
                    let written = &after_start[..end.get(0)?.start()];
                    let schema = &properties[key];
                    let is_none = ["None", "null"].contains(&written.trim()) && allows(schema, "null");
                    let is_text = unquoted.is_some() || (allows(schema, "string") && !is_none);
                    (if is_text { written.into() } else { literal(written) }, end, after_start)
                }
                (None, Some((delimiters, quote))) => {
                    let after_start = after(&delimiters.start, after_key)?;
                    let before =
                        |end: &regex::Captures| &after_start[..end.get(0).map_or(0, |end| end.start())];
                    let end = delimiters
                        .end
                        .captures_iter(after_start)
                        .find(|end| is_closed(before(end), quote))?;
                    (literal(&with_json_quotes(before(&end), quote, &self.bare_key)), end, after_start)
                }
                (None, None) => return None,
            };
            arguments.insert(key.into(), as_declared(value, &properties[key]));
            rest = &after_start[end.get(0)?.end()..];
            if end.get(1).is_some() {
                return Some((arguments, rest));
            }
        }
    }
}

impl ValueDelimiters {
    fn new(before: &str, between: &str, after_last: &str) -> Option<Self> {
        let end = format!("({})|{}", pattern(until_different(after_last, between)), pattern(between));
        Some(Self { start: at_start(before)?, end: Regex::new(&end).ok()? })
    }
}

/// Splits off the name of a tool or of an argument, which is empty if `text` begins with none.
pub(super) fn split_name(text: &str) -> (&str, &str) {
    let text = text.trim_start();
    text.split_at(
        text.find(|letter: char| !letter.is_alphanumeric() && !"_-.".contains(letter)).unwrap_or(text.len()),
    )
}

/// Returns the shortest start of `text` that `other` does not have. The rest may vary, as a turn's last token does.
fn until_different<'text>(text: &'text str, other: &str) -> &'text str {
    let mut starts = text.char_indices().map(|(index, letter)| &text[..index + letter.len_utf8()]);
    starts.find(|start| !other.starts_with(start) && !start.trim().is_empty()).unwrap_or(text)
}

/// Returns a pattern for a delimiter, in which a model may vary the white space. That at its ends is matched only as the
/// template prints it, since any more belongs to a value.
fn pattern(delimiter: &str) -> String {
    let Some((leading, trailing)) =
        delimiter.split_once(delimiter.trim()).filter(|_| !delimiter.trim().is_empty())
    else {
        return regex::escape(delimiter);
    };
    let words: Vec<_> = delimiter.split_whitespace().map(regex::escape).collect();
    format!("(?:{leading})?{}(?:{trailing})?", words.join(r"\s*").replace("><", r">\s*<"))
}

fn at_start(delimiter: &str) -> Option<Regex> {
    Regex::new(&format!(r"^\s*{}", pattern(delimiter))).ok()
}

fn after<'text>(start: &Regex, text: &'text str) -> Option<&'text str> {
    start.find(text).map(|found| &text[found.end()..])
}

/// Returns whether a JSON schema allows the type `kind`. transformers writes an optional argument as `nullable`.
fn allows(schema: &Value, kind: &str) -> bool {
    let mut alternatives = [schema].into_iter().chain(schema["anyOf"].as_array().into_iter().flatten());
    (kind == "null" && schema["nullable"] == true)
        || alternatives.any(|own| {
            own["type"] == kind || own["type"].as_array().is_some_and(|all| all.contains(&json!(kind)))
        })
}

/// Turns a whole number such as 3.0 into an integer, if the schema asks for one.
fn as_declared(value: Value, schema: &Value) -> Value {
    let wants_integer = value.is_f64() && allows(schema, "integer") && !allows(schema, "number");
    match value.as_f64() {
        Some(number) if wants_integer && number == (number as i64) as f64 => (number as i64).into(),
        _ => value,
    }
}

/// Reads JSON or a Python literal. Anything else reaches the tool as text.
fn literal(written: &str) -> Value {
    parse_structured(&written.into()).unwrap_or_else(|_| written.into())
}

/// Returns whether all quotes and brackets in `written` are closed.
fn is_closed(written: &str, quote: &str) -> bool {
    let outside: String = written.split(quote).step_by(2).collect();
    written.matches(quote).count().is_multiple_of(2)
        && outside.matches(['[', '{']).count() == outside.matches([']', '}']).count()
}

/// Rewrites a list or a dict with the template's own quotes and bare keys as JSON.
fn with_json_quotes(written: &str, quote: &str, bare_key: &Regex) -> String {
    let convert = |(index, part): (usize, &str)| match index % 2 {
        0 => bare_key.replace_all(part, "$1\"$2\":").into_owned(),
        _ => json!(part).to_string(),
    };
    written.split(quote).enumerate().map(convert).collect()
}

//! Makes minijinja behave as Python's Jinja does, where chat templates depend on the difference.

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use minijinja_contrib::pycompat;

use super::limits::check_length;

/// The limit on the nesting of a value that is printed, which keeps recursion from overflowing the stack.
const MAX_DEPTH: usize = 256;

/// Adds Python's methods, filters, tests and formatting to the environment.
pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        check_length(value).and_then(|()| pycompat::unknown_method_callback(state, value, method, arguments))
    });
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", |value: &Value| python_str(value, 0));
    environment.set_formatter(|out, _, value| match value.as_str() {
        Some(text) => check_length(value).and_then(|()| Ok(out.write_str(text)?)),
        None => Ok(out.write_str(&python_str(value, 0))?),
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
}

/// Formats a value as Python's `str` does, which shows the items of a list or dict by their `repr`.
fn python_str(value: &Value, depth: usize) -> String {
    let inner = |item: Value| python_str(&item, depth + 1);
    let items = |show: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(show).collect::<Vec<_>>().join(", ")
    };
    match value.kind() {
        _ if depth > MAX_DEPTH => "...".into(),
        ValueKind::String if depth > 0 => python_repr(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map(python_float).unwrap_or_default()
        }
        ValueKind::Seq => format!("[{}]", items(&inner)),
        ValueKind::Map => {
            let entry = |key: Value| {
                format!("{}: {}", inner(key.clone()), inner(value.get_item(&key).unwrap_or_default()))
            };
            format!("{{{}}}", items(&entry))
        }
        _ => value.to_string(),
    }
}

/// Formats a string as Python's `repr` does.
fn python_repr(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |letter: char| match letter {
        '\\' | '\n' | '\r' | '\t' => letter.escape_default().to_string(),
        _ if letter == quote => format!("\\{quote}"),
        '\0'..' ' | '\x7f'..='\u{a0}' => format!("\\x{:02x}", letter as u32),
        _ => letter.into(),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

/// The options of Python's `json.dumps`.
struct JsonOptions {
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

/// Implements the `tojson` filter of transformers, which calls `json.dumps` and does not escape HTML.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?;
    let indent = indent.map(|indent| {
        indent.as_usize().map_or_else(|| indent.to_string(), |width| " ".repeat(width.min(64)))
    });
    let [item_separator, key_separator] =
        match options.get::<Option<Vec<String>>>("separators")?.map(<[_; 2]>::try_from) {
            Some(Ok(separators)) => separators,
            _ => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
        };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let dump = JsonOptions {
        ensure_ascii,
        indent,
        item_separator,
        key_separator,
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    dump.value(value, 0)
}

/// Returns `value` as Python's `json.dumps` writes it.
pub(in crate::data::chat) fn to_json(value: &serde_json::Value) -> String {
    let dump = JsonOptions {
        ensure_ascii: false,
        indent: None,
        item_separator: ", ".into(),
        key_separator: ": ".into(),
        sort_keys: false,
    };
    dump.value(&Value::from(Serde(value)), 0).unwrap_or_else(|_| value.to_string())
}

impl JsonOptions {
    fn value(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let unsupported =
            || Error::new(ErrorKind::InvalidOperation, format!("tojson cannot write this {}", value.kind()));
        Ok(match value.kind() {
            _ if depth > MAX_DEPTH => return Err(unsupported()),
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number if value.is_integer() => value.to_string(),
            ValueKind::Number => python_float(f64::try_from(value.clone())?),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.value(&item, depth + 1));
                self.enclose(['[', ']'], items.collect::<Result<_, _>>()?, depth)
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let inner = self.value(&value.get_item(key)?, depth + 1)?;
                    Ok(format!("{}{}{inner}", self.string(&key.to_string()), self.key_separator))
                };
                self.enclose(['{', '}'], keys.iter().map(entry).collect::<Result<_, Error>>()?, depth)
            }
            _ => return Err(unsupported()),
        })
    }

    /// Joins the items of a list or dict between brackets, indented for `depth`.
    fn enclose(&self, [open, close]: [char; 2], items: Vec<String>, depth: usize) -> String {
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let [outer, inner] = [depth, depth + 1]
            .map(|depth| indent.map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default());
        format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.item_separator)))
    }

    fn string(&self, text: &str) -> String {
        let json = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return json;
        }
        let escape =
            |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        json.encode_utf16().map(escape).collect()
    }
}

/// Formats a number as Python does, which uses an exponent of at least two digits outside 1e-4 to 1e16.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

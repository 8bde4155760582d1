//! The places where chat templates lean on Python, and minijinja would do otherwise.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use minijinja_contrib::pycompat;

const MAX_DEPTH: usize = 256;

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", |value: &Value| python_str(value, 0));
    environment.set_formatter(|out, _, value| match value.as_str() {
        Some(text) => Ok(out.write_str(text)?),
        None => Ok(out.write_str(&python_str(value, 0))?),
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
}

/// Python's `str`, which shows what is inside a list or dict by its `repr`.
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

/// The options of `json.dumps`.
struct JsonOptions {
    ensure_ascii: bool,
    indent: Option<String>,
    separators: [String; 2],
    sort_keys: bool,
}

fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?;
    let indent = indent.map(|indent| {
        indent.as_usize().map_or_else(|| indent.to_string(), |width| " ".repeat(width.min(64)))
    });
    let separators = match options.get::<Option<Vec<String>>>("separators")?.map(<[_; 2]>::try_from) {
        Some(Ok(separators)) => separators,
        _ => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let dump = JsonOptions {
        ensure_ascii,
        indent,
        separators,
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    dump.value(value, 0)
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
                    Ok(format!("{}{}{inner}", self.string(&key.to_string()), self.separators[1]))
                };
                self.enclose(['{', '}'], keys.iter().map(entry).collect::<Result<_, Error>>()?, depth)
            }
            _ => return Err(unsupported()),
        })
    }

    fn enclose(&self, [open, close]: [char; 2], items: Vec<String>, depth: usize) -> String {
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let [outer, inner] = [depth, depth + 1]
            .map(|depth| indent.map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default());
        format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.separators[0])))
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

/// As Python prints it: with an exponent of two digits outside 1e-4 to 1e16.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

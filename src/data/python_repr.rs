//! Reads Python's `repr` of lists and dicts, which is how pandas writes them into a CSV cell.

use serde_json::{Map, Value};

/// The limit on nesting, which equals serde_json's.
const MAX_DEPTH: usize = 128;

/// Returns the value that `text` spells, or the reason why it cannot be parsed. NaN and infinities become null.
pub(super) fn parse_repr(text: &str) -> Result<Value, String> {
    let mut parser = Parser { rest: text };
    let value = parser.value(0)?;
    if parser.rest.trim().is_empty() { Ok(value) } else { Err(parser.unexpected()) }
}

/// Reads `(name=value, ...)` at the start of `text`, and returns the arguments with the text after them.
pub(super) fn parse_keyword_arguments(text: &str) -> Result<(Map<String, Value>, &str), String> {
    let mut parser = Parser { rest: text };
    let mut arguments = Map::new();
    if !parser.eat("(") {
        return Err(parser.unexpected());
    }
    while !parser.eat(")") {
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
        };
        let split = parser.rest.split_once('=').filter(|(name, _)| is_name(name.trim_end()));
        let (name, rest) = split.ok_or("each argument must be written as name=value")?;
        parser.rest = rest;
        arguments.insert(name.trim_end().into(), parser.value(0)?);
        if !parser.eat(",") && !parser.rest.starts_with(')') {
            return Err(parser.unexpected());
        }
    }
    Ok((arguments, parser.rest))
}

/// A recursive-descent parser over the text that is still unread.
struct Parser<'text> {
    rest: &'text str,
}

impl Parser<'_> {
    fn value(&mut self, depth: usize) -> Result<Value, String> {
        if depth >= MAX_DEPTH {
            return Err(format!("it is nested deeper than the limit of {MAX_DEPTH} levels"));
        }
        if self.eat("[") {
            self.items("]", depth)
        } else if self.eat("(") {
            self.items(")", depth)
        } else if self.eat("{") {
            self.entries(depth)
        } else if self.eat("array(") {
            // pandas turns the lists of a Parquet file into NumPy arrays, which print as `array([...], dtype=...)`.
            let items = self.value(depth + 1)?;
            self.rest = self.rest.split_once(')').ok_or_else(|| self.unexpected())?.1;
            Ok(items)
        } else if self.rest.starts_with(['\'', '"']) {
            self.string().map(Value::String)
        } else {
            self.word()
        }
    }

    /// Parses the rest of a list or tuple, up to `closing`.
    fn items(&mut self, closing: &str, depth: usize) -> Result<Value, String> {
        let mut items = Vec::new();
        while !self.eat(closing) {
            items.push(self.value(depth + 1)?);
            // NumPy prints no commas between items.
            if !self.eat(",") && !self.rest.starts_with(closing) && !self.rest.starts_with('{') {
                return Err(self.unexpected());
            }
        }
        Ok(items.into())
    }

    /// Parses the rest of a dict.
    fn entries(&mut self, depth: usize) -> Result<Value, String> {
        let mut entries = Map::new();
        while !self.eat("}") {
            let key = match self.value(depth + 1)? {
                Value::String(key) => key,
                other => other.to_string(),
            };
            if !self.eat(":") {
                return Err(self.unexpected());
            }
            entries.insert(key, self.value(depth + 1)?);
            if !self.eat(",") && !self.rest.starts_with('}') {
                return Err(self.unexpected());
            }
        }
        Ok(entries.into())
    }

    /// Parses a number, or a constant such as `None`.
    fn word(&mut self) -> Result<Value, String> {
        let end = self.rest.find(|letter: char| !letter.is_ascii_alphanumeric() && !"+-.".contains(letter));
        let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        let value = match word {
            "None" | "null" | "nan" | "NaN" | "inf" | "-inf" | "Infinity" | "-Infinity" => Value::Null,
            "True" | "true" => true.into(),
            "False" | "false" => false.into(),
            number => Value::Number(number.parse().map_err(|_| self.unexpected())?),
        };
        self.rest = rest;
        Ok(value)
    }

    fn string(&mut self) -> Result<String, String> {
        let quote = self.next()?;
        let mut text = String::new();
        loop {
            match self.next()? {
                letter if letter == quote => return Ok(text),
                '\\' => self.escape(&mut text)?,
                letter => text.push(letter),
            }
        }
    }

    /// Parses what follows a backslash, and appends the character to `text`.
    fn escape(&mut self, text: &mut String) -> Result<(), String> {
        let code = match self.next()? {
            'n' => '\n' as u32,
            'r' => '\r' as u32,
            't' => '\t' as u32,
            'b' => 8,
            'f' => 12,
            'x' => self.hex(2)?,
            'U' => self.hex(8)?,
            'u' => match (self.hex(4)?, self.rest.strip_prefix("\\u")) {
                (high @ 0xd800..0xdc00, Some(rest)) => {
                    self.rest = rest;
                    0x10000 + ((high - 0xd800) << 10) + (self.hex(4)? & 0x3ff)
                }
                (code, _) => code,
            },
            letter @ ('\\' | '\'' | '"' | '/') => letter as u32,
            other => return Err(format!("`\\{other}` is not an escape")),
        };
        text.push(char::from_u32(code).ok_or("an escape is not a character")?);
        Ok(())
    }

    fn hex(&mut self, digits: usize) -> Result<u32, String> {
        let (digits, rest) = self.rest.split_at_checked(digits).ok_or_else(|| self.unexpected())?;
        let code = u32::from_str_radix(digits, 16).map_err(|_| self.unexpected())?;
        self.rest = rest;
        Ok(code)
    }

    fn next(&mut self) -> Result<char, String> {
        let letter = self.rest.chars().next().ok_or_else(|| self.unexpected())?;
        self.rest = &self.rest[letter.len_utf8()..];
        Ok(letter)
    }

    /// Skips white space, and then `token` if it comes next. Returns whether it did.
    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(token) else { return false };
        self.rest = rest;
        true
    }

    fn unexpected(&self) -> String {
        match self.rest {
            "" => "it ends too soon".into(),
            rest => format!("it goes wrong at `{}`", rest.chars().take(20).collect::<String>()),
        }
    }
}

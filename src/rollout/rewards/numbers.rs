//! Reads the number that a completion or a reference answer ends with, in plain text or in LaTeX.

use regex::{Captures, Match, Regex};

use crate::error::{Error, Result};

/// Matches a number or a fraction, with or without commas between thousands. A dash after a word or a digit is no sign.
const NUMBER: &str = r"(?<sign>\B-[$€£]?)?(?<digits>(?:(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?|\B\.[0-9]+)(?:[eE][-+]?[0-9]+\b)?)(?:/(?<divisor>[0-9]+(?:\.[0-9]+)?))?";
/// Matches a LaTeX fraction of two numbers, with the whole number before it if it is a mixed one.
const FRACTION: &str = r"(?<whole>\b[0-9]+ ?)?\\[dt]?frac *(?<top>\{ *-?[0-9.,]+ *\}|[0-9]) *(?<bottom>\{ *-?[0-9.,]+ *\}|[0-9])";
/// Notation that does not change a number, each with the text that replaces it.
const NOTATION: [(&str, &str); 8] = [
    ("[−–]", "-"),
    (r"\{,\}", ","),
    (r"\\([$%])", "$1"),
    (r"\\!|\^\{?\\circ\}?|\\left|\\right", ""),
    (r"\b\\,([0-9]{3})", ",$1"),
    (r"\\[,; ()\[\]]|~", " "),
    (r"\\(?:text|textbf|textrm|mathbf|mathrm|mbox) *\{([^{}]*)\}", " $1"),
    (r"\b([ckm]?m|ft|in|units?)\^\{?[23]\}?", "$1"),
];
/// Matches the end of the text before a number that is an operand, as in `2^`, `\sqrt{` or `x + `.
const OPERATOR_BEFORE: &str = r"(?:[\^√×/]|\w_|[\w^}]\{|\\(?:sqrt|times|cdot)|[\w)] *\+) *$";
/// Matches the start of the text after a number that is an operand or a coefficient, as in `\pi` or `x`.
const OPERATOR_AFTER: &str = r"^(?: *(?:[\^√π]|\\[a-z]|\}\{)|[abinxyz]\b|/(?:[^a-z]|[a-z]\b))";
/// An operator is looked for in this many bytes before a number.
const CONTEXT_BYTES: usize = 16;

/// A number that has been read.
pub(super) struct Number {
    pub value: f64,
    /// The digits, if it is written as an integer. An f64 cannot tell large ones apart.
    digits: Option<String>,
}

impl Number {
    pub fn is_other_integer_than(&self, other: &Self) -> bool {
        self.digits.as_ref().zip(other.digits.as_ref()).is_some_and(|(ours, theirs)| ours != theirs)
    }
}

pub(super) struct NumberReader {
    number: Regex,
    fraction: Regex,
    notation: Vec<(Regex, &'static str)>,
    operator_before: Regex,
    operator_after: Regex,
}

impl NumberReader {
    pub fn new() -> Result<Self> {
        let compile = |pattern| Regex::new(pattern).map_err(|error| Error::Failure(error.to_string()));
        let notation = NOTATION.iter().map(|(pattern, replacement)| Ok((compile(pattern)?, *replacement)));
        Ok(Self {
            number: compile(NUMBER)?,
            fraction: compile(FRACTION)?,
            notation: notation.collect::<Result<_>>()?,
            operator_before: compile(OPERATOR_BEFORE)?,
            operator_after: compile(OPERATOR_AFTER)?,
        })
    }

    /// Returns the number in a completion's last `\boxed{}`, or else its last number. An expression is no number.
    pub fn of_completion(&self, text: &str) -> Option<Number> {
        match last_box(text) {
            Some(boxed) => self.only_number(&self.plain(boxed)),
            None => self.last_number(&self.plain(text)),
        }
    }

    /// Returns a reference answer's number, or `None` if that could be misread. A worked solution ends with its number.
    pub fn of_reference(&self, text: &str) -> Option<Number> {
        let marked = last_box(text).or(text.rsplit_once("####").map(|(_, last)| last));
        let plain = self.plain(marked.unwrap_or(text));
        let is_word = |word: &str| word.len() > 1 && word.chars().all(char::is_alphabetic);
        let is_sentence = marked.is_none() && plain.split_whitespace().any(is_word);
        if is_sentence { self.last_number(&plain) } else { self.only_number(&plain) }
    }

    /// Rewrites LaTeX's notation for numbers as plain text.
    fn plain(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for (pattern, replacement) in &self.notation {
            text = pattern.replace_all(&text, *replacement).into();
        }
        let as_decimal = |found: &Captures| {
            let read =
                |name| found.name(name)?.as_str().replace(['{', '}', ' ', ','], "").parse::<f64>().ok();
            let value = read("top")
                .zip(read("bottom"))
                .map(|(top, bottom)| read("whole").unwrap_or(0.0) + top / bottom);
            value.map_or_else(|| found[0].to_owned(), |value| value.to_string())
        };
        self.fraction.replace_all(&text, as_decimal).into()
    }

    /// Returns the number that `text` consists of, after any `x =` and beside any unit.
    fn only_number(&self, text: &str) -> Option<Number> {
        let text = text.rsplit('=').next().unwrap_or_default();
        let rest = self.number.replace(text, "");
        let is_unit =
            |letter: char| letter.is_alphabetic() || letter.is_whitespace() || "$€£%°./*#:".contains(letter);
        self.last_number(text).filter(|_| rest.chars().all(is_unit))
    }

    fn last_number(&self, text: &str) -> Option<Number> {
        let found = self.number.captures_iter(text).last()?;
        let read = |part: Match| part.as_str().replace(',', "").parse::<f64>().ok();
        let whole = found.get(0)?;
        let before =
            &text[text.floor_char_boundary(whole.start().saturating_sub(CONTEXT_BYTES))..whole.start()];
        if self.operator_before.is_match(before) || self.operator_after.is_match(&text[whole.end()..]) {
            return None;
        }
        let size = read(found.name("digits")?)? / found.name("divisor").map_or(Some(1.0), read)?;
        let written = found["digits"].replace(',', "");
        let is_integer = found.name("divisor").is_none() && written.bytes().all(|byte| byte.is_ascii_digit());
        let digits = is_integer.then(|| written.trim_start_matches('0').into());
        size.is_finite()
            .then(|| Number { value: if found.name("sign").is_some() { -size } else { size }, digits })
    }
}

/// Returns the content of the last `\boxed{}` or `\fbox{}`, unless the text ends before that is closed.
fn last_box(text: &str) -> Option<&str> {
    let after_command = |command: &str| text.rfind(command).map(|start| start + command.len());
    let content =
        text[after_command(r"\boxed").max(after_command(r"\fbox"))?..].trim_start().strip_prefix('{')?;
    let mut depth = 1;
    let is_closed = |letter: char| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        depth == 0
    };
    Some(&content[..content.find(is_closed)?])
}

//! Bounds what a chat template can build, so that a broken one gives a message and cannot exhaust the memory or the stack.
//!
//! minijinja limits a rendering's instructions, but not the size of their values. So the source gets a checking filter
//! before each operator and filter that can grow a value, and on each assignment to a namespace, which is the only way
//! to carry a value from one round of a loop to the next.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};

/// The largest published templates have about 20 KiB, 300 tokens in a tag and 50 `elif`s. The parser recurses once for
/// each term of an expression and each `elif`.
const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_TOKENS_IN_A_TAG: usize = 2000;
const MAX_ELIFS: usize = 500;
/// A string or a list may be this long, which is several times the limit on a row.
const MAX_LENGTH: usize = 32 << 20;
const MAX_DEPTH: usize = 256;
const MAX_NESTED_VALUES: usize = 1 << 22;

const CHECK_LENGTH: &str = "zrl_check_length";
const CHECK_NESTING: &str = "zrl_check_nesting";
/// After one of these words, `+` is a sign and has no left operand.
const KEYWORDS: [&str; 8] = ["if", "elif", "else", "in", "not", "and", "or", "is"];
/// The start of the message of every error about a limit.
pub(super) const TOO_LARGE: &str = "it builds a value";

pub(super) fn install(environment: &mut Environment) {
    environment.add_filter(CHECK_LENGTH, |value: Value| check_length(&value).map(|()| value));
    environment.add_filter(CHECK_NESTING, |value: Value| check_nesting(&value, 0, &mut 0).map(|()| value));
}

/// Returns `source` with the checks in it, or the limit that the source itself exceeds.
pub(super) fn with_checks(source: &str, syntax: SyntaxConfig) -> Result<String, String> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(format!("it is longer than the limit of {} MiB", MAX_SOURCE_BYTES >> 20));
    }
    // The parser reports a fault in the syntax, with its line.
    let tokens: Vec<_> = tokenize(source, false, syntax).map_while(Result::ok).collect();
    if tokens.iter().filter(|(token, _)| matches!(token, Token::Ident("elif"))).count() > MAX_ELIFS {
        return Err(format!("it has more than the limit of {MAX_ELIFS} `elif`s"));
    }

    let mut insertions = Vec::new();
    for tag in tokens
        .split(|(token, _)| matches!(token, Token::BlockEnd | Token::VariableEnd | Token::TemplateData(_)))
    {
        if tag.len() > MAX_TOKENS_IN_A_TAG {
            return Err(format!(
                "a tag on its line {} has more than the limit of {MAX_TOKENS_IN_A_TAG} terms",
                tag[0].1.start_line
            ));
        }
        for ((before, span), (token, _)) in tag.iter().zip(tag.iter().skip(1)) {
            if matches!(token, Token::Plus | Token::Tilde | Token::Pipe) && ends_an_operand(before) {
                insertions.push((span.end_offset, format!("|{CHECK_LENGTH}")));
            }
        }
        if let [
            _,
            (Token::Ident("set"), _),
            (Token::Ident(_), _),
            (Token::Dot, _),
            _,
            (Token::Assign, equals),
            ..,
            (_, last),
        ] = tag
        {
            insertions
                .extend([(equals.end_offset, "(".into()), (last.end_offset, format!(")|{CHECK_NESTING}"))]);
        }
    }

    insertions.sort_by_key(|(offset, _)| *offset);
    let mut checked = String::new();
    let mut copied = 0;
    for (offset, text) in insertions {
        checked.extend([&source[copied..offset as usize], &text]);
        copied = offset as usize;
    }
    Ok(checked + &source[copied..])
}

/// Returns whether a token ends an operand that may be large, as a literal is not.
fn ends_an_operand(token: &Token) -> bool {
    match token {
        Token::Ident(word) => !KEYWORDS.contains(word),
        other => matches!(other, Token::ParenClose | Token::BracketClose),
    }
}

pub(super) fn check_length(value: &Value) -> Result<(), Error> {
    let length = match value.kind() {
        ValueKind::String => value.as_str().map(str::len),
        ValueKind::Seq => value.len(),
        _ => None,
    };
    if length.is_some_and(|length| length > MAX_LENGTH) {
        Err(too_large(&format!("longer than the limit of {MAX_LENGTH}")))
    } else {
        Ok(())
    }
}

fn check_nesting(value: &Value, depth: usize, seen: &mut usize) -> Result<(), Error> {
    *seen += 1;
    if depth > MAX_DEPTH {
        return Err(too_large(&format!("nested deeper than the limit of {MAX_DEPTH} levels")));
    }
    if *seen > MAX_NESTED_VALUES {
        return Err(too_large(&format!("with more than the limit of {MAX_NESTED_VALUES} items")));
    }
    check_length(value)?;
    // An iterable without a length may be one that can be read only once.
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable) && value.len().is_some()
    {
        for item in value.try_iter()? {
            let item = if value.kind() == ValueKind::Map { value.get_item(&item)? } else { item };
            check_nesting(&item, depth + 1, seen)?;
        }
    }
    Ok(())
}

fn too_large(how: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("{TOO_LARGE} {how}"))
}

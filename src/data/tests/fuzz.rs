//! Feeds damaged input to the parsers that zrl wrote itself. Each must return a value or an error, and never panic.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::data::python_repr::parse_repr;

const FILES: [(&str, &str); 6] = [
    ("rows.csv", "prompt,chosen,rejected\r\n\"Why, \"\"now\"\"?\",a,b\n[{'role': 'user'}],\"c\nd\",é\n"),
    ("rows.tsv", "title\n\nprompt\tcompletion\na\tb\n"),
    (
        "rows.json",
        "{\"data\": [{\"prompt\": \"a\\\"}\", \"completion\": \"b\", \"score\": NaN}], \"more\": 1}",
    ),
    (
        "rows.jsonl",
        "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}, {\"role\": \"assistant\", \"content\": \"b\"}]}\n",
    ),
    (
        "rows.csv",
        "messages\n\"[{'role': 'user', 'content': 'a\\u00e9'}, {'role': 'assistant', 'content': 'b'}]\"\n",
    ),
    ("rows.txt", "Some prose.\n\nAnd more of it, with € in it.\n"),
];
const REPR: &str = "[{'a': array([1, -2.5e3, None], dtype=object), \"b\\ud83d\\ude00\\x41\": (True, nan)}]";
const TEMPLATE: &str = "{%- set ns = namespace(t='é') -%}{% for m in messages %}{% set ns.t = ns.t ~ m['content']|trim + '.' %}\
    {% generation %}{{ m.role + (m.content if m.content else +1)|string }}{% endgeneration %}{% endfor %}{# c #}";
const MARKS: &[u8] = b"\"',;\t\r\n\\{}[]():%|~+-.=u0\x00\xff\xc3\xef";

/// Returns `original` after a few bytes have been replaced, inserted or removed, and perhaps cut short.
fn damaged(original: &'static str) -> impl Strategy<Value = Vec<u8>> {
    vec((any::<Index>(), 0..7, prop_oneof![select(MARKS), any::<u8>()]), 1..5).prop_map(|changes| {
        let mut bytes = original.as_bytes().to_vec();
        for (place, kind, byte) in changes {
            let place = place.index(bytes.len() + 1);
            let end = bytes.len().min(place + 1);
            match kind {
                0 | 1 => drop(bytes.splice(place..end, [byte])),
                2 | 3 => bytes.insert(place, byte),
                4 | 5 => drop(bytes.drain(place..end)),
                _ => bytes.truncate(place),
            }
        }
        bytes
    })
}

fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[test]
fn a_damaged_data_file_is_read_or_refused_as_bad_input() {
    let setup = Setup::new();
    for (name, original) in FILES {
        proptest!(config(300), |(bytes in damaged(original))| {
            prop_assert!(matches!(setup.read(name, bytes), Ok(_) | Err(Error::Input(_))));
        });
    }
}

#[test]
fn a_damaged_repr_that_is_accepted_is_a_json_value() {
    proptest!(config(20_000), |(bytes in damaged(REPR))| {
        if let Ok(value) = parse_repr(&String::from_utf8_lossy(&bytes)) {
            prop_assert_eq!(parse_repr(&value.to_string()), Ok(value));
        }
    });
}

#[test]
fn a_damaged_template_is_used_or_refused_as_bad_input() {
    let setup = std::cell::RefCell::new(Setup::new());
    proptest!(config(1000), |(bytes in damaged(TEMPLATE))| {
        let mut setup = setup.borrow_mut();
        setup.tokenizer.templates.insert("default".into(), String::from_utf8_lossy(&bytes).into());
        let outcome = setup.rows(json!([{ "messages": chat(&["a", "b"]) }]));
        prop_assert!(matches!(outcome, Ok(_) | Err(Error::Input(_))));
    });
}

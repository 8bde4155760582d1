//! Property tests of the CSV parser, the parser of Python's repr, and packing.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::data::python_repr::parse_repr;
use crate::data::read::{DataFile, RawBatch, Sink, read};

fn text(pieces: &'static [&'static str]) -> impl Strategy<Value = String> {
    vec(select(pieces), 0..6).prop_map(|pieces| pieces.concat())
}

const AWKWARD: &[&str] =
    &["a", "é", "€", " ", ",", ";", "\t", "|", "\"", "'", "\n", "\\", "null", "7.0", "[", "{", "text"];

/// A sink that keeps the cells of every record, and knows only the header of a file of pairs.
#[derive(Default)]
struct Cells(Vec<Vec<String>>);

impl Sink for Cells {
    fn uses(&self, columns: &[String]) -> Vec<String> {
        columns
            .iter()
            .filter(|name| ["prompt", "chosen", "rejected"].contains(&name.as_str()))
            .cloned()
            .collect()
    }

    fn assume(&mut self, _: &str) {}

    fn is_full(&self) -> bool {
        false
    }

    fn take(&mut self, batch: RawBatch) -> Result<()> {
        for record in batch.records {
            let fields = record.fields.map_err(Error::Input)?;
            self.0.push(fields.values().map(|cell| cell.as_str().unwrap().to_owned()).collect());
        }
        Ok(())
    }
}

fn read_cells(bytes: &[u8]) -> Result<Vec<Vec<String>>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut cells = Cells::default();
    fs::write(&file, bytes).unwrap();
    read(
        &DataFile { is_from_hub: false, name: "drawn.csv".into(), path: file.path().into() },
        crate::data::read::TextEncoding::Named(encoding_rs::UTF_8),
        &mut cells,
    )
    .map(|()| cells.0)
}

fn python_repr(value: &Value) -> String {
    let list = |items: Vec<String>| items.join(", ");
    match value {
        Value::Null => "None".into(),
        Value::Bool(truth) => if *truth { "True" } else { "False" }.into(),
        Value::Number(number) => number.to_string(),
        Value::Array(items) => format!("[{}]", list(items.iter().map(python_repr).collect())),
        Value::Object(entries) => {
            let entry = |(key, value): (&String, &Value)| {
                format!("{}: {}", python_repr(&json!(key)), python_repr(value))
            };
            format!("{{{}}}", list(entries.iter().map(entry).collect()))
        }
        Value::String(text) => {
            let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
            let escape = |letter: char| match letter {
                '\\' | '\n' | '\t' => letter.escape_default().to_string(),
                _ if letter == quote => format!("\\{quote}"),
                '\0'..'\x20' => format!("\\x{:02x}", letter as u32),
                '\u{e0001}' => "\\U000e0001".into(),
                _ => letter.into(),
            };
            format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
        }
    }
}

fn values() -> impl Strategy<Value = Value> {
    let strings =
        || text(&["a", "é", "😀", "'", "\"", "\\", "\n", "\t", "\x01", "\u{e0001}", "]", "}", ", ", "None"]);
    let leaves = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-1e30..1e30_f64).prop_map(Value::from),
        strings().prop_map(Value::from),
    ];
    leaves.prop_recursive(4, 40, 5, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..5).prop_map(Value::from),
            vec((strings(), inner), 0..5).prop_map(Value::from_iter)
        ]
    })
}

/// Generates batches with few distinct tokens, so that many prefixes are shared.
fn batches() -> impl Strategy<Value = Vec<Example>> {
    let tokens = || vec(0..3_u32, 1..7);
    let example = (tokens(), vec(tokens(), 1..3), 0..3_usize).prop_map(|(prompt, completions, context)| {
        let has_context = completions.len() == 1 && completions[0].len() > context + 1;
        Example {
            prompt,
            completions,
            unscored: has_context.then_some(1..1 + context).into_iter().collect(),
            ..Example::default()
        }
    });
    vec(example, 1..12)
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn csv_comes_back_as_it_was_written(
        rows in vec(vec(text(AWKWARD), 3), 1..8),
        delimiter in select(&[",", ";", "\t"]),
        line_end in select(&["\n", "\r\n", "\r"]),
        title in select(&["", "Results\n\n", "Made on; 1,2\t3\n"]),
        (quote_all, final_newline, encoding) in (any::<bool>(), any::<bool>(), 0..4),
    ) {
        let cell = |text: &String| if quote_all || text.contains(delimiter) || text.contains(['"', '\n']) {
            format!("\"{}\"", text.replace('"', "\"\""))
        } else {
            text.clone()
        };
        let header = ["prompt", "chosen", "rejected"].map(String::from).to_vec();
        let lines = [&header].into_iter().chain(&rows).map(|row| row.iter().map(cell).collect::<Vec<_>>().join(delimiter));
        let file = format!("{title}{}{}", lines.collect::<Vec<_>>().join(line_end), if final_newline { line_end } else { "" });
        let bytes = match encoding {
            0 => file.into_bytes(),
            1 => format!("\u{feff}{file}").into_bytes(),
            2 => format!("\u{feff}{file}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => format!("\u{feff}{file}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };
        let filled: Vec<_> = rows.into_iter().filter(|row| !row.concat().trim().is_empty()).collect();
        prop_assert_eq!(read_cells(&bytes).unwrap(), filled);
    }

    #[test]
    fn no_csv_gives_a_row_of_the_wrong_width(cells in vec(text(AWKWARD), 0..9)) {
        match read_cells(format!("prompt,chosen,rejected\n{}", cells.join(",")).as_bytes()) {
            Ok(rows) => prop_assert!(rows.iter().all(|row| row.len() == 3)),
            Err(error) => prop_assert!(matches!(error, Error::Input(_))),
        }
    }

    #[test]
    fn a_repr_comes_back_as_its_value_and_no_part_of_one_does(value in values(), cut in 0.0..1.0) {
        let value = json!([value]);
        let repr = python_repr(&value);
        prop_assert_eq!(parse_repr(&repr), Ok(value.clone()));
        prop_assert_eq!(parse_repr(&value.to_string()), Ok(value));
        prop_assert!(parse_repr(&repr[..repr.floor_char_boundary((cut * repr.len() as f64) as usize)]).is_err());
    }

    #[test]
    fn each_scored_token_is_scored_once_after_its_own_context(batch in batches(), budget in 1..40_usize, ranks in 1..4_usize) {
        let micro_batches: Vec<_> = (0..ranks).map(|rank| partition(&batch, 1, budget, |size| size.attended as u64, rank, ranks).unwrap()).collect();
        prop_assert!(micro_batches.iter().all(|own| own.len() == micro_batches[0].len()));
        let mut partitioned = Vec::new();
        for MicroBatch { pack, examples } in micro_batches.iter().flatten() {
            prop_assert!(pack.tokens.len() <= budget || examples.len() == 1);
            // The context of a token is every token that attention lets it see, each with its position.
            let context = |place: usize| {
                let segment = pack.segments.iter().find(|segment| segment.tokens.contains(&place)).unwrap();
                let keys = &pack.keys[segment.keys.start..segment.keys.end - (segment.tokens.end - 1 - place)];
                keys.iter().map(|&key| (pack.positions[key as usize], pack.tokens[key as usize])).collect::<Vec<_>>()
            };
            let mut expected = Vec::new();
            for example in examples.iter().map(|&index| &batch[index]) {
                for completion in &example.completions {
                    for index in (0..completion.len()).filter(|&index| example.is_scored(index)) {
                        let before = example.prompt.iter().chain(&completion[..index]).copied();
                        expected.push(((0..).zip(before).collect::<Vec<_>>(), completion[index]));
                    }
                }
            }
            let targets: Vec<_> = pack.targets.iter().map(|target| (context(target.after as usize), target.token)).collect();
            prop_assert_eq!(targets, expected);
            prop_assert!(pack.target_counts.iter().copied().eq(examples.iter().flat_map(|&index| batch[index].scored_counts())));
            let distinct: std::collections::BTreeSet<_> = (0..pack.tokens.len()).map(context).collect();
            prop_assert_eq!(distinct.len(), pack.tokens.len(), "a shared prefix was computed twice");
            partitioned.extend(examples.iter().copied());
        }
        partitioned.sort_unstable();
        prop_assert!(partitioned.into_iter().eq(0..batch.len()));
    }
}

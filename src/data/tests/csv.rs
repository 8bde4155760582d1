//! Tests of CSV dialects, encodings, headers and malformed rows.

use super::*;
use crate::storage::read_text;

const CLEAN: &str = "prompt,chosen,rejected\n\"Café, \"\"please\"\"\nnow\",5€; thanks,no\nb,it's,c\n";

fn plain() -> Setup {
    Setup::new().with("template = 'none'")
}

#[test]
fn every_way_of_saving_gives_the_clean_tokens() {
    let setup = plain();
    let clean = examples(setup.read("clean.csv", CLEAN));
    assert_eq!(
        setup.marked(setup.read("clean.csv", CLEAN))[0],
        "<s>Café, \"please\"\nnow⟦5€; thanks<|im_end|>⟧⟦no<|im_end|>⟧"
    );
    let utf16 = |mark: &str, bytes: fn(u16) -> [u8; 2]| {
        format!("{mark}{CLEAN}").encode_utf16().flat_map(bytes).collect()
    };
    let body = CLEAN.split_once('\n').unwrap().1;
    let variants: [Vec<u8>; _] = [
        "\u{feff}prompt;chosen;rejected\r\n\"Café, \"\"please\"\"\nnow\";\"5€; thanks\";no\r\nb;it's;c".into(),
        "prompt\tchosen\trejected\n\"Café, \"\"please\"\"\nnow\"\t5€; thanks\tno\nb\tit's\tc\n".into(),
        CLEAN.replace('\n', "\r\n").into(),
        CLEAN.replace('\n', "\r").into(),
        utf16("\u{feff}", u16::to_le_bytes),
        utf16("\u{feff}", u16::to_be_bytes),
        format!("Preferences, \"final\" cut\nExported today,,\n\n{CLEAN}\n,,\n  \n").into(),
        format!("sep=,\n PROMPT ,Chosen Response,response_rejected\n{body}").into(),
        format!("Prompt,Accepted_Completion,reject\n{body}").into(),
        CLEAN.replace("\nb,", "\n\nprompt,chosen,rejected\nb,").into(),
        "prompt, chosen, rejected\n\"Café, \"\"please\"\"\nnow\", \"5€; thanks\", no\nb, it's, c\n".into(),
        ",score_chosen,rejected,prompt,chosen\n0,9,no,\"Café, \"\"please\"\"\nnow\",5€; thanks\n1,8,c,b,it's\n".into(),
        "Unnamed: 0,prompt,chosen,rejected,,\n0,\"Café, \"\"please\"\"\nnow\",5€; thanks,no,,\n1,b,it's,c,,\n".into(),
    ];
    for variant in variants {
        assert_eq!(
            examples(setup.read("variant.csv", &variant)),
            clean,
            "{}",
            String::from_utf8_lossy(&variant)
        );
    }
}

#[test]
fn another_encoding_is_never_guessed_and_is_read_once_it_is_named() {
    let text = "prompt,completion\nQ:,A\nZażółć,gęślą jaźń\n";
    let clean = examples(plain().read("utf8.csv", text));
    let polish = encoding_rs::WINDOWS_1250.encode(text).0;
    assert_refused(plain().read("polish.csv", &polish), &["line 3", "data.encoding"]);
    assert_refused(
        plain().read("header.csv", b"prompt,completion,caf\xe9\na,b,c\n"),
        &["line 1", "data.encoding"],
    );
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_refused(plain().read("wide.csv", &utf16), &["data.encoding"]);

    let with_mark = format!("\u{feff}{text}");
    for (label, bytes) in
        [("windows-1250", &polish[..]), ("UTF-16LE", &utf16), ("cp1250", with_mark.as_bytes())]
    {
        let setup = Setup::new().with(&format!("template = 'none'\nencoding = '{label}'"));
        assert_eq!(examples(setup.read("named.csv", bytes)), clean, "{label}");
    }
}

#[test]
fn one_damaged_byte_does_not_garble_a_utf8_file() {
    let setup = Setup::new().with("skip_bad_rows = true");
    let damaged = [CLEAN.as_bytes(), b"a,caf\xe9,c\n"].concat();
    assert_eq!(examples(setup.read("damaged.csv", &damaged)), examples(setup.read("clean.csv", CLEAN)));
    assert_refused(read_text(&setup.write("damaged.jinja", &damaged)), &["damaged.jinja", "not UTF-8"]);
}

#[test]
fn every_cell_stays_the_text_that_was_written() {
    let setup = plain();
    for cell in [
        "null",
        "None",
        "NA",
        "007",
        "7.0",
        "true",
        "#1",
        " x ",
        "x^",
        "\u{feff}a",
        "a\"\"b",
        " 5\" disk ",
        "\"['a', 'b']\"",
        "[{'role': 'cook'}]",
    ] {
        let marked = setup.marked(setup.read("cells.csv", format!("prompt,completion\nQ:,{cell}\n")));
        let text = cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell);
        assert_eq!(marked, [format!("<s>Q:⟦{text}<|im_end|>⟧")]);
    }
}

#[test]
fn messages_in_a_cell_are_never_trained_on_as_text() {
    let setup = Setup::new();
    let expected = examples(setup.rows(json!([pair("It's", "a", "b")])));
    let read = |cell: &str| {
        setup.read("cells.csv", format!("prompt,chosen,rejected\n\"{}\",a,b\n", cell.replace('"', "\"\"")))
    };
    for cell in [r#"[{'role': 'user', 'content': "It's"}]"#, r#"[{"role": "user", "content": "It\u0027s"}]"#]
    {
        assert_eq!(examples(read(cell)), expected);
    }
    assert_refused(read(r#"[{'role': 'user', 'content': "It's cut sh"#), &["line 2", "`prompt`", "messages"]);
}

#[test]
fn headers_that_match_nothing_are_listed_with_the_line_to_add() {
    let file = "ask;good;bad\nq;a;b\n";
    let line = r#"data.columns = { prompt = "ask", chosen = "good", rejected = "bad" }"#;
    assert_refused(
        Setup::new().read("odd.csv", file),
        &[
            "odd.csv",
            "`ask`, `good`, `bad`",
            r#"data.columns = { prompt = "...", chosen = "...", rejected = "..." }"#,
        ],
    );
    let setup = Setup::new().with(line.trim_start_matches("data."));
    assert_eq!(
        examples(setup.read("odd.csv", file)),
        examples(Setup::new().rows(json!([pair("q", "a", "b")])))
    );
    assert_refused(setup.read("usual.csv", CLEAN), &["data.columns.prompt", "`ask`", "`chosen`"]);
    assert_refused(Setup::new().read("twice.csv", "prompt,chosen,chosen,rejected\na,b,c,d\n"), &["`chosen`"]);
}

#[test]
fn a_malformed_row_is_named_by_file_and_line_or_skipped() {
    let faults: [(&[u8], _); _] = [
        (b"a,b,c,d\n", "4 fields"),
        (b"a,b\n", "2 fields"),
        (b"\"a\" b,c,d\n", "closing quote"),
        (b"a,\xff,c\n", "UTF-8"),
        (b"a,b,\"c\n", "ends inside a quote"),
    ];
    for (row, reason) in faults {
        let file = [CLEAN.as_bytes(), row].concat();
        assert_refused(Setup::new().read("bad.csv", &file), &["bad.csv, line 5", reason, "skip_bad_rows"]);
        let summary = Setup::new().with("skip_bad_rows = true").read("bad.csv", &file).unwrap().summary;
        assert_eq!((summary.kept, summary.losses(9)[0].as_str()), (2, "1 row skipped as malformed (row 2)"));
    }
}

#[test]
fn a_quote_that_swallows_rows_is_never_skipped() {
    let setup = Setup::new().with("skip_bad_rows = true");
    for rest in ["d,e,f\ng,h,i\n", "d,e,f\n\"g\",h,i\n"] {
        assert_refused(
            setup.read("open.csv", format!("{CLEAN}\"a,b,c\n{rest}")),
            &["line 5", "cannot be skipped"],
        );
    }
}

#[test]
fn cut_off_messages_are_refused_and_other_json_is_text() {
    let setup = plain();
    let read = |cell: &str| setup.rows(json!([{ "prompt": "Q:", "completion": cell }]));
    for cell in ["[{'content': 'cut sh", "{'from': 'gpt', 'value': 'cut", r#"{"messages": [{"role": "us"#] {
        assert_refused(read(cell), &["messages that cannot be read"]);
    }
    for cell in [
        r#"{"from": "USD", "value": "9"}"#,
        r#"[{"from": "user", "value": 5}]"#,
        r#"{"role": "cook", "content": "x""#,
    ] {
        assert_eq!(setup.marked(read(cell)), [format!("<s>Q:⟦{cell}<|im_end|>⟧")]);
    }
}

#[test]
fn a_prompt_under_an_unknown_header_is_not_passed_over() {
    let file = "Task,chosen,rejected\nName the capital of Peru,The capital is Lima,The capital is Rome\n";
    assert_refused(
        Setup::new().read("none.csv", "chosen,rejected\nSix,Some\nYes,No\n1,2\n"),
        &["no prompt column"],
    );
    assert_refused(Setup::new().read("task.csv", file), &[r#"data.columns = { prompt = "Task" }"#]);
    assert_eq!(Setup::new().with("columns.chosen = 'chosen'").read("task.csv", file).unwrap().len(), 1);
}

#[test]
fn files_that_cannot_be_read_name_the_cause() {
    let russian = encoding_rs::WINDOWS_1251.encode("prompt,completion\nПривет,Здравствуйте\n").0;
    let huge = format!("prompt,completion\na,{}\n", "b".repeat(5 << 20));
    let utf32: Vec<_> = "\u{feff}prompt".chars().flat_map(|letter| u32::from(letter).to_le_bytes()).collect();
    let files: [(&[u8], _); _] = [
        (b"", "is empty"),
        (b"prompt,chosen,rejected\n", "no rows at all"),
        (b"PK\x03\x04", "workbook"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (&russian, "data.encoding"),
        (&utf32, "save it as UTF-8"),
        (huge.as_bytes(), "limit of 4 MiB"),
    ];
    for (content, cause) in files {
        assert_refused(Setup::new().read("data.csv", content), &["data.csv", cause]);
    }
}

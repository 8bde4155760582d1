//! Tests of truncation, and of the rows that are dropped.

use super::*;

/// Returns `count` copies of `letter`. Each letter that these tests use is one token.
fn run(letter: &str, count: usize) -> String {
    letter.repeat(count)
}

fn limited(more: &str) -> Setup {
    Setup::new().with(&format!("template = 'none'\nmax_length = 12\n{more}"))
}

#[test]
fn a_long_prompt_loses_its_start_and_keeps_bos() {
    let setup = limited("");
    let rows = json!([pair("1", "2", "3"), pair(&(run("#", 30) + "%%"), "^^", "@")]);
    assert_eq!(setup.marked(setup.rows(rows.clone()))[1], "<s>######%%⟦^^<|im_end|>⟧⟦@<|im_end|>⟧");
    let losses = |setup: Setup| setup.rows(rows.clone()).unwrap().summary.losses(9);
    assert_eq!(losses(setup), ["1 row truncated at the prompt's start to fit max_length (row 1)"]);
    assert_eq!(losses(limited("overlong = 'drop'")), ["1 row dropped as longer than max_length (row 1)"]);
}

#[test]
fn a_long_completion_leaves_the_minimum_of_the_prompt() {
    let rows = json!([pair("#####%", &run("^", 30), "@")]);
    for (setting, expected) in [("", "<s>#%⟦^^^^^^^^^⟧"), ("min_prompt_length = 5", "<s>###%⟦^^^^^^^⟧")]
    {
        let setup = limited(setting);
        assert_eq!(setup.marked(setup.rows(rows.clone())), [format!("{expected}⟦@<|im_end|>⟧")]);
        assert_eq!(setup.rows(rows.clone()).unwrap().summary.count(RowOutcome::CompletionTruncated), 1);
    }
}

#[test]
fn a_cut_conversation_ends_in_a_completion() {
    let template = "{% for message in messages %}{{ message.content }}{% endfor %}";
    let rows = json!([{ "messages": chat(&["##", "^^", "%%%%", "@@@"]) }]);
    for (limit, expected) in [(9, "##⟦^^⟧%%%%⟦@⟧"), (8, "##⟦^^⟧"), (6, "##⟦^^⟧"), (3, "##⟦^⟧")]
    {
        let setup =
            Setup::new().template(template).with(&format!("max_length = {limit}\nmin_prompt_length = 2"));
        assert_eq!(setup.marked(setup.rows(rows.clone())), [expected]);
    }
}

#[test]
fn a_turn_that_cannot_fit_costs_the_prompt_nothing() {
    let template = "{% for message in messages %}{{ message.content }}{% endfor %}";
    let setup = Setup::new().template(template).with("max_length = 12\nmin_prompt_length = 8");
    let rows = json!([{ "messages": chat(&[&run("#", 8), "^^", &run("%", 30), "@"]) }]);
    assert_eq!(setup.marked(setup.rows(rows)), ["########⟦^^⟧"]);
}

/// This template prints the tools, and marks each turn.
const MARKED_TURNS: &str = "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}{% for m in messages %}{{ m.role[0] }}{{ m.content }};{% endfor %}\
    {% if add_generation_prompt %}a{% endif %}";

fn agent_row(turns: &[&str]) -> Value {
    let mut messages = vec![json!({ "role": "system", "content": "%%" })];
    messages.extend(chat(turns).as_array().unwrap().iter().cloned());
    json!({ "prompt": messages, "chosen": "^", "rejected": "@", "tools": [{ "name": "T" }] })
}

#[test]
fn by_default_no_row_is_cut_and_one_beyond_the_context_is_dropped() {
    let mut setup = Setup::new().template(MARKED_TURNS);
    setup.tokenizer.context = Some(20_000);
    let dataset =
        setup.rows(json!([agent_row(&[&run("#", 16_000)]), agent_row(&[&run("#", 30_000)])])).unwrap();
    assert_eq!(dataset.summary.losses(9), ["1 row dropped as longer than the model's context (row 1)"]);
    assert_eq!(setup.marked(Ok(dataset)), [format!("Ts%%;u{};a⟦^;⟧⟦@;⟧", run("#", 16_000))]);
}

#[test]
fn a_conversation_loses_its_oldest_turns_and_then_a_middle_but_never_its_system_prompt() {
    let cut = |max_length: usize, turns: &[&str]| {
        let setup = Setup::new().template(MARKED_TURNS).with(&format!("max_length = {max_length}"));
        let dataset = setup.rows(json!([agent_row(turns)]))?;
        assert!(dataset.get(0).length() <= max_length);
        Ok(setup.marked(Ok(dataset)).remove(0))
    };
    let long = run("#", 200);
    assert_eq!(cut(30, &[&long, "^", "@@", "^^", "@@@"]).unwrap(), "Ts%%;u@@;a^^;u@@@;a⟦^;⟧⟦@;⟧");

    let text = cut(80, &["@", "^", &format!("^{long}@")]).unwrap();
    let (start, end) = text.split_once(" [...] ").unwrap();
    assert!(start.starts_with("Ts%%;u^####") && end.ends_with("####@;a⟦^;⟧⟦@;⟧"), "{text}");
    assert!(text.matches('#').count() > 50, "{text}");
    assert_refused(cut(12, &[&long]), &["the system prompt, the tools"]);
}

#[test]
fn rewards_get_the_prompt_that_the_model_sees() {
    let setup = Setup::new().template(MARKED_TURNS).with("max_length = 20").purpose(DataKind::Prompts);
    let dataset = setup.rows(json!([{ "prompt": chat(&[&run("#", 50), "^", "@"]) }])).unwrap();
    let columns = dataset.get(0).columns();
    assert_eq!(columns["prompt"], chat(&["@"]));
}

#[test]
fn an_imported_limit_keeps_a_rows_start_and_drops_a_prompt_that_fills_it_as_trl_does() {
    let setup = Setup::new().template(MARKED_TURNS).with("max_length = 8\nmin_prompt_length = 7");
    let rows = json!([pair("##", &run("^", 9), "@"), pair(&run("#", 9), "^", "@")]);
    assert_eq!(setup.marked(setup.rows(rows)), ["u##;a⟦^^^⟧⟦@;⟧"]);
}

#[test]
fn empty_and_equal_rows_are_dropped_and_named() {
    let long = run("^", 30);
    let rows = json!([
        pair("#", "^", "@"),
        pair("#", "", "@"),
        pair("#", " \n", "@"),
        pair("#", "^", ""),
        pair("", "^", "@"),
        pair("#", "^", "^"),
        pair("#", &format!("{long}1"), &format!("{long}2")),
    ]);
    let summary = limited("").rows(rows.clone()).unwrap().summary;
    let expected = [
        "1 row dropped for an empty prompt (row 4)",
        "2 rows dropped for an empty completion (rows 1-2)",
        "1 row dropped for an empty rejected completion (row 3)",
        "1 row dropped because chosen equals rejected (row 5)",
        "1 row dropped because chosen equals rejected once truncated (row 6)",
    ];
    assert_eq!((summary.kept, summary.losses(9)), (1, expected.map(String::from).into()));
    let kept = |purpose| {
        examples(limited("").purpose(purpose).rows(rows.clone()))
            .iter()
            .map(|example| example.row)
            .collect::<Vec<_>>()
    };
    assert_eq!(kept(DataKind::Scoring), [0, 5, 6]);
    assert_eq!(kept(DataKind::Completions), [0, 3, 5, 6]);
}

#[test]
fn a_column_that_is_always_empty_is_named() {
    let file = "prompt,chosen,reject\na,b,\nc,d,\n";
    assert_refused(
        Setup::new().purpose(DataKind::Pairs).read("half.csv", file),
        &["`reject` is empty in every row"],
    );
    assert_eq!(Setup::new().purpose(DataKind::Completions).read("half.csv", file).unwrap().len(), 2);
}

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
    assert_eq!(losses(setup), ["1 row cut at the prompt's start to fit max_length (row 1)"]);
    assert_eq!(losses(limited("overlong = 'drop'")), ["1 row dropped as longer than max_length (row 1)"]);
}

#[test]
fn a_long_completion_leaves_the_minimum_of_the_prompt() {
    let rows = json!([pair("#####%", &run("^", 30), "@")]);
    for (setting, expected) in [("", "<s>#%⟦^^^^^^^^^⟧"), ("min_prompt_length = 5", "<s>###%⟦^^^^^^^⟧")]
    {
        let setup = limited(setting);
        assert_eq!(setup.marked(setup.rows(rows.clone())), [format!("{expected}⟦@<|im_end|>⟧")]);
        assert_eq!(setup.rows(rows.clone()).unwrap().summary.count(RowOutcome::CompletionCut), 1);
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
    let setup = Setup::new().template(template).with("max_length = 12");
    let rows = json!([{ "messages": chat(&[&run("#", 8), "^^", &run("%", 30), "@"]) }]);
    assert_eq!(setup.marked(setup.rows(rows)), ["########⟦^^⟧"]);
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
        "1 row dropped because chosen equals rejected once cut (row 6)",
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

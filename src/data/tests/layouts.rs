//! Tests of layout detection, and of the held-out split.

use super::*;

const OPENING: &str =
    "<s><|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ\n\nI<|im_end|>\n<|im_start|>assistant\n";

fn said(from: &str, value: &str) -> Value {
    json!({ "from": from, "value": value })
}

fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

#[test]
fn each_layout_of_pairs_is_found_and_stated() {
    let prompt = json!([message("system", "S"), message("user", "Q\n\nI")]);
    let [chosen, rejected] = ["C", "R"].map(|text| json!([message("assistant", text)]));
    let [whole_chosen, whole_rejected] = ["C", "R"].map(|text| chat(&["Q\n\nI", text]));
    let sharegpt = json!([said("system", "S"), said("human", "Q\n\nI")]);
    for (row, layout) in [
        (json!({ "system": "S", "question": "Q\n\nI", "chosen": "C", "rejected": "R" }), "system = `system`"),
        (json!({ "prompt": prompt, "chosen": "C", "rejected": rejected }), "pairs"),
        (json!({ "system": "S", "chosen": whole_chosen, "rejected": whole_rejected }), "implicit prompt"),
        (
            json!({ "system": "S", "prompt": "Q", "chosen": whole_chosen, "rejected": whole_rejected }),
            "pairs",
        ),
        (
            json!({ "system": "S", "instruction": "Q", "input": "I", "output": "O", "chosen": "C", "rejected": "R" }),
            "Alpaca",
        ),
        (
            json!({ "conversations": sharegpt, "chosen": said("gpt", "C"), "rejected": said("gpt", "R") }),
            "ShareGPT",
        ),
        (
            json!({ "input": { "messages": prompt }, "preferred_output": chosen, "non_preferred_output": rejected }),
            "OpenAI",
        ),
    ] {
        let setup = Setup::new();
        assert!(setup.rows(json!([row])).unwrap().summary.layouts[0].contains(layout), "{row}");
        assert_eq!(
            setup.marked(setup.rows(json!([row]))),
            [format!("{OPENING}⟦C<|im_end|>\n⟧⟦R<|im_end|>\n⟧")],
            "{row}"
        );
        let setup = setup.purpose(DataKind::Completions);
        assert_eq!(setup.marked(setup.rows(json!([row]))), [format!("{OPENING}⟦C<|im_end|>\n⟧")], "{row}");
    }
}

#[test]
fn each_layout_of_single_completions_is_found() {
    let parts = json!({ "role": "user", "content": [{ "type": "text", "text": "Q\n\nI" }] });
    for row in [
        json!({ "system": "S", "prompt": "Q\n\nI", "completion": "C" }),
        json!({ "system": "S", "instruction": "Q", "input": "I", "output": "C", "history": [] }),
        json!({ "messages": [message("system", "S"), parts, message("assistant", "C"), message("user", "unanswered")] }),
        json!({ "id": 1, "system": "S", "conversations": [said("human", "Q\n\nI"), said("gpt", "C")] }),
    ] {
        let setup = Setup::new();
        assert_eq!(setup.marked(setup.rows(json!([row]))), [format!("{OPENING}⟦C<|im_end|>\n⟧")], "{row}");
        assert_refused(
            setup.purpose(DataKind::Pairs).rows(json!([row])),
            &["chosen and rejected", "data.columns"],
        );
    }
    let setup = Setup::new();
    assert_eq!(setup.marked(setup.rows(json!([{ "text": "All of it" }]))), ["<s>⟦All of it<|im_end|>⟧"]);
}

#[test]
fn an_optional_key_counts_wherever_it_first_appears() {
    let setup = Setup::new();
    let mut rows = vec![pair("a", "b", "c"); 5000];
    rows[4999]["system"] = "S".into();
    assert!(setup.marked(setup.rows(rows.into()))[4999].starts_with("<s><|im_start|>system\nS"));
}

#[test]
fn tool_calls_are_scored_and_their_results_are_not() {
    let call = r#"{"name": "add", "arguments": {"a": 1}}"#;
    let turns =
        [said("human", "Q"), said("function_call", call), said("observation", "2"), said("gpt", "Two")];
    let setup = Setup::new();
    let expected = format!(
        "<s><|im_start|>tools\n[{{\"name\": \"add\"}}]<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n\
         ⟦[{{\"type\": \"function\", \"function\": {call}}}]<|im_end|>\n⟧\
         <|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\n⟦Two<|im_end|>\n⟧"
    );
    assert_eq!(
        setup.marked(setup.rows(json!([{ "conversations": turns, "tools": "[{\"name\": \"add\"}]" }]))),
        [expected]
    );
}

#[test]
fn a_held_out_fraction_shares_no_prompt() {
    let rows: Vec<_> =
        (0..300).map(|row| pair(&format!("question {}", row % 100), &format!("{row}"), "no")).collect();
    let split =
        |rows: &[Value], seed| Split::whole(Setup::new().rows(rows.into()).unwrap()).hold_out(0.1, seed);
    let prompts = |split: &Split| {
        split.iter().map(|example| example.row % 100).collect::<std::collections::BTreeSet<_>>()
    };
    let (train, held_out) = split(&rows, 1).unwrap();
    assert_eq!((train.len(), held_out.len()), (270, 30));
    assert!(prompts(&train).is_disjoint(&prompts(&held_out)));
    assert_ne!(prompts(&held_out), prompts(&split(&rows, 2).unwrap().1));
    assert_refused(split(&[pair("a", "b", "c"), pair("a", "d", "e")], 1), &["same prompt"]);

    let conversations = json!([{ "messages": chat(&["a", "b"]) }, { "messages": chat(&["a", "c"]) }]);
    let all_scored = Setup::new().with("assistant_only_loss = false").rows(conversations).unwrap();
    assert_refused(Split::whole(all_scored).hold_out(0.1, 1), &["same prompt"]);
}

#[test]
fn a_completion_may_go_on_from_the_prompt_with_another_role() {
    let setup = Setup::new();
    let row = json!({ "prompt": chat(&["Q", "Calling"]), "completion": [message("tool", "2"), message("assistant", "Two")] });
    let text = setup.marked(setup.rows(json!([row]))).remove(0);
    assert!(
        text.starts_with("<s><|im_start|>user\nQ") && text.contains("Calling") && text.contains("Two"),
        "{text}"
    );
}

#[test]
fn a_conversation_wins_over_the_columns_that_it_was_made_from() {
    let setup = Setup::new();
    let messages = chat(&["Q", "Because 6 * 7"]);
    let expected = examples(setup.rows(json!([{ "messages": messages }])));
    for row in [
        json!({ "problem": "Q", "answer": "42", "messages": messages }),
        json!({ "answer": "42", "messages": messages }),
    ] {
        assert_eq!(examples(setup.rows(json!([row]))), expected);
    }
}

#[test]
fn implicit_prompts_count_as_one_however_their_completions_begin() {
    let row = |chosen, rejected| {
        let [chosen, rejected] =
            [chosen, rejected].map(|completion: &str| format!("\n\nHuman: Why?\n\nAssistant: {completion}"));
        json!({ "chosen": chosen, "rejected": rejected })
    };
    let both = examples(Setup::new().rows(json!([row("Well. I think", "Well. I guess"), row("Yes", "No")])));
    assert_eq!(both[0].prompt_key, both[1].prompt_key);
}

#[test]
fn a_system_column_is_not_added_to_a_prompt_with_markup() {
    let setup = Setup::new();
    let row = json!({ "system": "S", "prompt": "[INST] S Q [/INST]", "completion": "^" });
    assert_eq!(setup.marked(setup.rows(json!([row]))), ["<s>[INST] S Q [/INST]⟦^<|im_end|>⟧"]);
}

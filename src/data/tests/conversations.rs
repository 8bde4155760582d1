//! Tests that every part of a conversation is scored as its author meant, or is reported, or is refused.

use super::*;
use crate::data::chat::bundled_template_names;

/// Returns a setup with one of the templates that TRL ships.
fn with_template(name: &str) -> Setup {
    let golden = templates::golden();
    let template = golden["templates"].as_array().unwrap().iter().find(|template| template["name"] == name);
    Setup::new().with("max_length = 9000").template(template.unwrap()["source"].as_str().unwrap())
}

/// Returns the scored parts of a marked text.
fn scored(text: &str) -> Vec<&str> {
    text.split('⟦').skip(1).map(|part| part.split_once('⟧').unwrap().0).collect()
}

fn tool_use(arguments: Value) -> Value {
    let call = json!({ "type": "function", "function": { "name": "tides", "arguments": arguments } });
    json!({
        "tools": [{ "type": "function", "function": { "name": "tides", "parameters": { "type": "object" } } }],
        "messages": [
            { "role": "user", "content": "High tide?" },
            { "role": "assistant", "content": null, "tool_calls": [call] },
            { "role": "tool", "content": "14:05" },
            { "role": "assistant", "content": "Five past two." },
        ],
    })
}

#[test]
fn reasoning_that_a_template_removes_is_kept_and_reasoning_that_it_cannot_print_is_counted() {
    let inline = json!({ "messages": chat(&["Q", "<think>Let me see.</think>Yes."]) });
    let (text, losses) = with_template("deepseek_r1_distill").marked_with_losses(inline);
    assert!(text.contains("<think>\n⟦Let me see.</think>Yes.") && losses.is_empty(), "{text}\n{losses}");

    let mut beside = json!({ "messages": chat(&["Q", "Yes."]) });
    beside["messages"][1]["reasoning_content"] = "Let me see.".into();
    let (text, losses) = with_template("qwen2_5").marked_with_losses(beside);
    assert!(
        !text.contains("Let me see") && losses.contains("1 row trained without some reasoning"),
        "{text}\n{losses}"
    );
}

#[test]
fn the_reasoning_of_an_earlier_turn_is_scored_in_a_sequence_of_its_own() {
    let row = json!({ "messages": chat(&["Q", "<think>\nfirst\n</think>\n\nA", "P", "<think>\nsecond\n</think>\n\nB"]) });
    let setup = with_template("qwen3");
    let (text, losses) = setup.marked_with_losses(row.clone());
    assert_eq!(
        scored(&text),
        ["<think>\nfirst\n</think>\n\nA<|im_end|>\n", "<think>\nsecond\n</think>\n\nB<|im_end|>\n"]
    );
    assert_eq!((text.matches("first").count(), losses.as_str()), (1, ""));

    // The pack has the shared start once, and a loss sees one sequence.
    let example = examples(setup.rows(json!([row]))).remove(0);
    let mut pack = Pack::new();
    example.add_to(&mut pack).unwrap();
    let unshared: usize = example.with_later_sequences().map(|sequence| sequence.length() - 1).sum();
    assert_eq!(pack.tokens.len(), unshared - example.prompt.len());
    assert_eq!(pack.tokens.len(), example.cost());
    assert_eq!(pack.target_counts, example.scored_counts().collect::<Vec<_>>());
}

#[test]
fn a_split_conversation_is_cut_where_it_passes_max_length() {
    let turns = ["Q", "<think>\nhm\n</think>\n\nA"].repeat(30);
    let setup = with_template("qwen3").with("max_length = 120\nmin_prompt_length = 30");
    let dataset = setup.rows(json!([{ "messages": chat(&turns) }])).unwrap();
    assert_eq!(dataset.summary.count(RowOutcome::CompletionTruncated), 1);
    let example = dataset.get(0);
    assert!((2..29).contains(&example.later_sequences.len()));
    assert!(
        example
            .with_later_sequences()
            .all(|sequence| sequence.length() <= 120 && sequence.prompt.starts_with(&example.prompt))
    );
}

#[test]
fn a_call_and_the_answer_after_its_result_are_scored_with_arguments_as_an_object() {
    for template in ["qwen3", "qwen2_5"] {
        for arguments in [json!({ "port": "Dover" }), json!("{\"port\": \"Dover\"}")] {
            let (text, losses) = with_template(template).marked_with_losses(tool_use(arguments));
            let [call, answer] = scored(&text)[..] else { panic!("{text}") };
            assert!(call.contains(r#"{"name": "tides", "arguments": {"port": "Dover"}}"#), "{call}");
            assert!(
                answer.contains("Five past two.") && !answer.contains("14:05") && losses.is_empty(),
                "{text}\n{losses}"
            );
        }
    }
}

#[test]
fn tools_and_calls_that_a_template_does_not_print_are_refused() {
    let mut without_tools = tool_use(json!({}));
    without_tools["tools"] = Value::Null;
    let setup = with_template("smollm2");
    assert_refused(setup.rows(json!([tool_use(json!({}))])), &["does not print", "chatml"]);
    assert_refused(setup.rows(json!([without_tools])), &["does not print a tool call of message 2"]);
    let tools = &tool_use(json!({}))["tools"];
    let pair = json!([{ "prompt": "Q", "chosen": "A", "rejected": "B", "tools": tools }]);
    assert_refused(setup.rows(pair.clone()), &["does not print the row's tools"]);
    assert_refused(setup.purpose(DataKind::Prompts).rows(pair.clone()), &["does not print the row's tools"]);
    assert_refused(Setup::new().with("template = 'none'").rows(pair), &["tools", "no chat template"]);
}

#[test]
fn a_developer_message_becomes_the_system_prompt() {
    let messages =
        json!([{ "role": "developer", "content": "Be brief." }, chat(&["Q", "A"])[0], chat(&["Q", "A"])[1]]);
    let (text, losses) = with_template("qwen2_5").marked_with_losses(json!({ "messages": messages }));
    assert!(
        text.starts_with("<|im_start|>system\nBe brief.<|im_end|>") && losses.is_empty(),
        "{text}\n{losses}"
    );
}

#[test]
fn whatever_a_template_leaves_out_is_reported_or_refused() {
    let printing = |condition: &str, content: &str| {
        Setup::new().template(&format!(
            "{{% for m in messages if {condition} %}}{{{{ {content} }}}}<|im_end|>{{% endfor %}}"
        ))
    };
    let row = json!({ "system": "A", "messages": chat(&["Q", "first # A"]) });
    assert!(
        printing("m.role != 'system'", "m.content")
            .marked_with_losses(row.clone())
            .1
            .contains("without a system prompt")
    );
    assert!(
        printing("true", "m.content.split('#')[-1]")
            .marked_with_losses(row.clone())
            .1
            .contains("without some words")
    );
    assert_eq!(
        printing("true", "m.content | tojson")
            .marked_with_losses(json!({ "messages": chat(&["Q\n\"q\"", "A\nB"]) }))
            .1,
        ""
    );
    assert_refused(
        printing("m.role != 'user'", "m.content").rows(json!([row])),
        &["does not print message 2"],
    );

    let mut row = json!({ "system": "S", "messages": chat(&["Q", "A", "unanswered"]) });
    row["messages"][0]["name"] = "Ada".into();
    row["messages"][1]["weight"] = 0.5.into();
    let (_, losses) = Setup::new().marked_with_losses(row);
    assert!(
        ["`name`", "`weight`", "turns that follow"].iter().all(|words| losses.contains(words)),
        "{losses}"
    );
}

#[test]
fn a_column_that_has_no_place_in_a_row_is_reported() {
    let [chosen, rejected] = ["A", "B"].map(|text| chat(&["Q", text]));
    for row in [
        json!({ "prompt": "Q", "context": "A passage", "chosen": chosen, "rejected": rejected }),
        json!({ "messages": chosen, "history": [["Earlier", "Yes"]] }),
    ] {
        assert!(Setup::new().marked_with_losses(row).1.contains("without a prompt, input or history column"));
    }
}

#[test]
fn reasoning_is_found_under_any_key_and_data_with_a_text_field_stays_data() {
    let results = json!([{ "title": "T", "text": "x" }]);
    let turns = json!([
        { "from": "human", "value": "Q" },
        { "from": "function_call", "value": r#"{"name": "search"}"#, "thinking": "first" },
        { "from": "observation", "value": results },
        { "from": "gpt", "value": "A", "reasoning_content": "", "thinking": "second" },
    ]);
    let setup = Setup::new().with("template = 'chatml'");
    let (text, _) = setup.marked_with_losses(json!({ "conversations": turns }));
    assert!(
        ["<think>\nfirst", "<think>\nsecond", &results.to_string()].iter().all(|part| text.contains(part)),
        "{text}"
    );
    let (text, _) = setup
        .marked_with_losses(json!({ "instruction": "Sort", "input": r#"[{"text": "b"}]"#, "output": "A" }));
    assert!(text.contains(r#"[{"text": "b"}]"#), "{text}");
    assert_refused(setup.rows(json!([{ "prompt": "Q", "completion": results }])), &["not a message"]);
}

#[test]
fn a_masked_turn_is_context_only() {
    for (key, value) in
        [("loss", json!(false)), ("train", json!(false)), ("weight", json!(0)), ("loss", json!("False"))]
    {
        let mut messages = chat(&["Q", "wrong", "Again", "right"]);
        messages[1][key] = value;
        let in_two_columns =
            json!({ "prompt": [messages[0]], "completion": messages.as_array().unwrap()[1..] });
        for row in [json!({ "messages": messages }), in_two_columns] {
            let (text, losses) = Setup::new().marked_with_losses(row);
            assert_eq!((scored(&text), losses.as_str()), (vec!["right<|im_end|>\n"], ""), "{text}");
        }
    }
}

#[test]
fn sft_leaves_out_rows_that_are_labelled_bad() {
    let csv = "prompt,completion,label\nQ,good,true\nQ,bad,false\nQ,unjudged,\n";
    let setup = Setup::new().purpose(DataKind::Completions);
    let dataset = setup.read("rows.csv", csv).unwrap();
    assert_eq!(
        dataset.summary.losses(9),
        ["1 row dropped for a label that says bad, unless data.columns.label is \"\" (row 1)"]
    );
    assert_eq!(examples(Ok(dataset)).iter().map(|example| example.row).collect::<Vec<_>>(), [0, 2]);
    assert_eq!(
        examples(setup.read("classes.csv", "prompt,completion,label\nQ,a,0\nQ,b,1\nQ,c,2\n")).len(),
        3
    );
    assert_eq!(examples(setup.with("columns.label = ''").read("rows.csv", csv)).len(), 3);
}

#[test]
fn the_recipes_template_variables_hold_unless_a_row_has_its_own() {
    let setup = with_template("qwen3")
        .with("chat_template_kwargs.enable_thinking = false")
        .purpose(DataKind::Prompts);
    let rows =
        json!([{ "prompt": "Q" }, { "prompt": "Q", "chat_template_kwargs": { "enable_thinking": true } }]);
    let texts = setup.marked(setup.rows(rows));
    assert!(texts[0].ends_with("</think>\n\n") && texts[1].ends_with("assistant\n"), "{texts:?}");
}

#[test]
fn every_bundled_template_prints_all_and_keeps_a_conversation_in_one_sequence() {
    let mut row = tool_use(json!({ "port": "Dover" }));
    row["system"] = "Be brief.".into();
    row["messages"][1]["reasoning_content"] = "Look it up.".into();
    for name in bundled_template_names() {
        let (text, losses) = Setup::new()
            .with(&format!("template = '{name}'\nmax_length = 9000"))
            .marked_with_losses(row.clone());
        let [call, answer] = scored(&text)[..] else { panic!("{text}") };
        assert!(call.starts_with("<think>\nLook it up.\n</think>\n\n<tool_call>{\"name\": \"tides\", \"arguments\": {\"port\": \"Dover\"}}"), "{call}");
        assert!(
            answer.starts_with("Five past two.<") && !text.contains('¶') && losses.is_empty(),
            "{text}\n{losses}"
        );
    }
}

#[test]
fn two_keys_give_the_tokens_of_trls_defaults() {
    let setup = Setup::new().with("assistant_only_loss = false\nwrap_plain_prompts = false");
    let whole = setup.marked(setup.rows(json!([{ "messages": chat(&["Hi", "Hello"]) }])));
    assert_eq!(whole, ["<s>⟦<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n⟧"]);
    let plain = setup.marked(setup.rows(json!([{ "prompt": "One,", "completion": " two" }])));
    assert_eq!(plain, ["<s>One,⟦ two<|im_end|>⟧"]);
}

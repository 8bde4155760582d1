//! Tests of token ids, special tokens, and the split between prompt and completion.

use super::*;

const TURNS: &str =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";

/// Returns a setup with the tiny model's tokenizer, whose config has these keys changed.
fn configured(changes: Value) -> Setup {
    let folder = TempDir::new().unwrap();
    fs::copy(fixture("tied/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    let mut config: serde_json::Map<_, _> = read_json(&fixture("tied/tokenizer_config.json")).unwrap();
    config.extend(changes.as_object().unwrap().clone());
    fs::write(folder.path().join("tokenizer_config.json"), Value::from(config).to_string()).unwrap();
    Setup::of_model(folder.path())
}

#[test]
fn ids_are_trls() {
    for case in read_json::<Vec<Value>>(&fixture("tokens.json")).unwrap() {
        let mut setup = Setup::of_model(&fixture(case["model"].as_str().unwrap()));
        if case["layout"] == "text" {
            setup = setup.with("template = 'none'");
        }
        let ids = |example: &Example| json!({ "prompt_ids": example.prompt, "chosen_ids": example.completions[0], "rejected_ids": example.completions[1] });
        let ours: Value = examples(setup.rows(case["rows"].clone())).iter().map(ids).collect();
        assert_eq!(ours, case["ids"], "{} with {}", case["layout"], case["model"]);
    }
}

#[test]
fn a_space_that_fuses_on_one_side_goes_to_both_completions() {
    let setup = Setup::new().with("template = 'none'");
    let marked = setup.marked(setup.rows(json!([pair("Cost: ", "12", "$12")])));
    assert_eq!(marked, ["<s>Cost:⟦ 12<|im_end|>⟧⟦ $12<|im_end|>⟧"]);
}

#[test]
fn bos_and_eos_stand_once_and_eos_is_scored_though_it_is_also_pad() {
    let setup = Setup::new();
    assert_eq!(setup.tokenizer.named_tokens["pad_token"], setup.tokenizer.named_tokens["eos_token"]);
    let row = |prompt: &str, completion: &str| json!([{ "prompt": prompt, "completion": completion }]);
    let templated = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>\n⟧";
    assert_eq!(setup.marked(setup.rows(row("Q", "A"))), [format!("<s>{templated}")]);

    let without = configured(json!({ "bos_token": null, "model_max_length": 1e30 }))
        .template(&setup.tokenizer.templates["default"]);
    assert_eq!(without.marked(without.rows(row("Q", "A"))), [templated]);
    let setup = setup.with("template = 'none'");
    assert_eq!(setup.marked(setup.rows(row("<s>Q:", "A<|im_end|>"))), ["<s>Q:⟦A<|im_end|>⟧"]);
}

#[test]
fn both_completions_follow_a_generation_prompt_that_opens_the_reasoning() {
    let setup = Setup::new().template(&format!(
        "{TURNS}{{% if add_generation_prompt %}}<|im_start|>assistant\n<think>\n{{% endif %}}"
    ));
    let marked = setup.marked(setup.rows(json!([pair("Q", "<think>\nhm</think>A", "B")])));
    let expected = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\n⟦hm</think>A<|im_end|>\n⟧⟦</think>\n\nB<|im_end|>\n⟧";
    assert_eq!(marked, [expected]);
}

#[test]
fn a_template_that_renders_earlier_turns_anew_gives_a_sequence_for_each_turn() {
    let thinks_last = TURNS.replace(
        "{{ m.content }}",
        "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}",
    );
    let opens = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
    let rows = json!([{ "messages": chat(&["Q", "A", "P", "B"]) }]);
    let setup = Setup::new().template(&format!("{thinks_last}{opens}"));
    let expected = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n⟦<think></think>A<|im_end|>\n⟧¶\
        <|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n\
        <|im_start|>user\nP<|im_end|>\n<|im_start|>assistant\n⟦<think></think>B<|im_end|>\n⟧";
    assert_eq!(setup.marked(setup.rows(rows.clone())), [expected]);

    let forgets =
        Setup::new().template(&format!("{}{opens}", TURNS.replace("in messages", "in messages[-2:]")));
    let turn = |question, reply| {
        format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n⟦{reply}<|im_end|>\n⟧")
    };
    let text = forgets.marked(forgets.rows(rows)).remove(0);
    assert!(
        text.starts_with(&turn("Q", "A")) && text.ends_with("B<|im_end|>\n⟧") && !text.contains("⟦P"),
        "{text}"
    );
}

#[test]
fn a_templates_date_stays_as_it_first_was() {
    let mut setup = Setup::new().template(&format!("{{{{ strftime_now('%d %b %Y') }}}}{TURNS}"));
    let rows = json!([pair("Q", "A", "B")]);
    setup.pins.set("template date", "2020-02-03T10:00:00");
    assert!(setup.marked(setup.rows(rows.clone()))[0].starts_with("03 Feb 2020"));
    // A later run finds the cache, and a resume without one has its pins.
    setup.pins = Pins::default();
    assert!(setup.marked(setup.rows(rows.clone()))[0].starts_with("03 Feb 2020"));
    setup.folder = TempDir::new().unwrap();
    assert!(setup.marked(setup.rows(rows.clone()))[0].starts_with("03 Feb 2020"));
    setup.folder = TempDir::new().unwrap();
    setup.pins = Pins::default();
    assert!(!setup.marked(setup.rows(rows))[0].starts_with("03 Feb 2020"));
}

#[test]
fn prompts_with_chat_markup_are_not_wrapped_again() {
    let setup = Setup::new();
    for (prompt, is_wrapped) in [
        ("[INST] Hi [/INST]", false),
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", false),
        ("<|start_header_id|>user<|end_header_id|>\n\nHi", false),
        ("What does [INST] mean?", true),
    ] {
        let text = setup.marked(setup.rows(json!([pair(prompt, "^", "@")]))).remove(0);
        assert_eq!(!text.starts_with(&format!("<s>{prompt}")), is_wrapped, "{text}");
    }
}

#[test]
fn an_implicit_prompt_and_its_completions_rebuild_each_side() {
    let setup = Setup::new();
    let example = examples(setup.read("door.csv", "chosen,rejected\nThe door,The door is red\n")).remove(0);
    let whole = |side: usize| {
        setup.tokenizer.decode(&[example.prompt.clone(), example.completions[side].clone()].concat())
    };
    assert_eq!([whole(0), whole(1)], ["<s>The door<|im_end|>", "<s>The door is red<|im_end|>"]);
    assert!(setup.tokenizer.decode(&example.prompt).starts_with("<s>The"));
}

#[test]
fn messages_without_a_template_are_refused() {
    assert_refused(
        configured(json!({})).rows(json!([{ "messages": chat(&["Q", "A"]) }])),
        &["chat template", "data.template"],
    );
}

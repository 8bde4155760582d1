//! Tests of templates whose markers are special tokens: how a sampled turn is read, and how it is trained on.

use super::*;

/// Returns a setup with one of TRL's templates, in which `markers` are special tokens.
fn with_special_markers(name: &str, markers: &[&str]) -> Setup {
    let folder = TempDir::new().unwrap();
    let mut config: Value = read_json(&fixture("tied/tokenizer_config.json")).unwrap();
    config["extra_special_tokens"] = json!(markers);
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    fs::copy(fixture("tied/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    let golden = templates::golden();
    let template = golden["templates"].as_array().unwrap().iter().find(|template| template["name"] == name);
    Setup::of_model(folder.path()).template(template.unwrap()["source"].as_str().unwrap())
}

#[test]
fn a_sample_is_split_into_reasoning_and_content_and_its_line_gives_its_tokens_again() {
    let harmony = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>"];
    for (name, markers, opening, rest, plain) in [
        (
            "gptoss",
            &harmony[..],
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>Bergen<|return|>",
            "<|channel|>final<|message|>Bergen",
        ),
        (
            "gemma4_v10",
            &["<|channel>", "<channel|>", "<|turn>", "<turn|>"],
            "<|channel>thought\n",
            "\n<channel|>Bergen<turn|>",
            "Bergen",
        ),
        ("mistral_medium_3_5", &["[THINK]", "[/THINK]"], "[THINK]", "[/THINK]Bergen", "Bergen"),
    ] {
        let setup =
            with_special_markers(name, markers).with("chat_template_kwargs = { enable_thinking = true }");
        let Setup { tokenizer, settings, pins, .. } = &setup;
        let format = Templates::chosen(tokenizer, settings, pins, &Silent)
            .unwrap()
            .turn_format(tokenizer)
            .reasoning
            .unwrap();
        let split = |text: &str| format.split(&tokenizer.encode(text).unwrap(), tokenizer);
        let sampled = format!("{opening}Not Oslo.{rest}");
        assert_eq!(split(&sampled), ("Not Oslo.".into(), "Bergen".into()), "{name}");
        assert_eq!(split(&format!("{opening}Not Os")), ("Not Os".into(), String::new()), "{name}");
        assert_eq!(split(plain), (String::new(), "Bergen".into()), "{name}");

        let line = json!({ "prompt": "Where?", "completion": "Bergen", "reasoning_content": "Not Oslo.", "completion_ids": [] });
        let trained = examples(setup.rows(json!([line]))).remove(0).completions.remove(0);
        assert!(
            trained.starts_with(&tokenizer.encode(&sampled).unwrap()),
            "{name}: {}",
            tokenizer.decode(&trained)
        );
    }
}

#[test]
fn with_thinking_off_each_turn_is_trained_after_the_empty_thought_that_it_is_sampled_after() {
    for name in ["gemma4_v6", "gemma4_v7", "gemma4_v8", "gemma4_v9", "gemma4_v10"] {
        let setup = with_special_markers(name, &["<|channel>", "<channel|>", "<|turn>", "<turn|>"]);
        let opened = "<|turn>model\n<|channel>thought\n<channel|>";
        let (text, _) = setup.marked_with_losses(pair("Q", "A", "B"));
        assert!(text.ends_with(&format!("{opened}⟦A<turn|>\n⟧⟦B<turn|>\n⟧")), "{name}: {text}");
        let (text, _) = setup.marked_with_losses(json!({ "messages": chat(&["Q", "A", "R", "B"]) }));
        assert!(
            ["A", "B"].iter().all(|turn| text.contains(&format!("{opened}⟦{turn}<turn|>"))),
            "{name}: {text}"
        );
    }
}

#[test]
fn reasoning_is_set_apart_under_a_template_that_prints_it_only_beside_a_call() {
    let Setup { tokenizer, settings, pins, .. } =
        &with_special_markers("gemma4", &["<|channel>", "<channel|>"]);
    let format = Templates::chosen(tokenizer, settings, pins, &Silent)
        .unwrap()
        .turn_format(tokenizer)
        .reasoning
        .unwrap();
    let turn = tokenizer.encode("<|channel>thought\nNot Oslo.\n<channel|>Bergen").unwrap();
    assert_eq!(format.split(&turn, tokenizer), ("Not Oslo.".into(), "Bergen".into()));
}

#[test]
fn a_turn_that_ends_in_the_next_roles_marker_is_scored_with_it() {
    let setup = with_special_markers("glm4moe", &["<|user|>", "<|assistant|>", "<|observation|>"]);
    let Setup { tokenizer, settings, pins, .. } = &setup;
    let format = Templates::chosen(tokenizer, settings, pins, &Silent).unwrap().turn_format(tokenizer);
    assert_eq!(format.end, tokenizer.single_token("<|user|>"));

    let call = json!({ "type": "function", "function": { "name": "tides", "arguments": {} } });
    let mut messages = chat(&["Q", "A", "R", "", "", "B"]);
    messages[3]["tool_calls"] = json!([call]);
    messages[4] = json!({ "role": "tool", "content": "High" });
    let (text, _) = setup.marked_with_losses(json!({ "messages": messages }));
    assert!(
        ["A<|user|>⟧", "</tool_call><|observation|>⟧", "B<|user|>⟧"].iter().all(|end| text.contains(end)),
        "{text}"
    );
}

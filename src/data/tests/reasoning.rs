//! Tests of how a sampled turn is read, and that a turn is trained on as it is sampled.

use super::*;

/// Returns a setup with one of TRL's templates, in which `markers` are special tokens.
fn with_special_markers(name: &str, markers: &[&str]) -> Setup {
    let golden = templates::golden();
    let template = golden["templates"].as_array().unwrap().iter().find(|template| template["name"] == name);
    with_special_tokens(markers).template(template.unwrap()["source"].as_str().unwrap())
}

/// As in published vocabularies, two newlines are one token.
fn with_special_tokens(tokens: &[&str]) -> Setup {
    let folder = TempDir::new().unwrap();
    let mut config: Value = read_json(&fixture("tied/tokenizer_config.json")).unwrap();
    config["extra_special_tokens"] = json!(tokens);
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    fs::copy(fixture("tied/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    let mut setup = Setup::of_model(folder.path());
    setup.tokenizer.add_tokens(&["<think>".into(), "</think>".into(), "\n\n".into()]).unwrap();
    setup
}

impl Setup {
    fn templates(&self) -> Templates {
        Templates::chosen(&self.tokenizer, &self.settings, &self.pins, &Silent).unwrap()
    }

    fn turn_format(&self) -> TurnFormat {
        self.templates().turn_format(&self.tokenizer, &self.pins)
    }
}

/// Returns each of TRL's templates that zrl accepts, with its markers as tokens, with thinking on and off.
fn every_template() -> impl Iterator<Item = (String, Setup)> {
    let marker = regex::Regex::new(r"<[|｜][^\s<>]{1,40}>|<[a-z_]+\|>|\[/?[A-Z_]{3,}\]").unwrap();
    let golden = templates::golden();
    let templates = golden["templates"].as_array().unwrap().clone();
    let prints_text =
        |template: &Value| template["renderings"][1].as_str().is_some_and(|text| text.contains("It is 4"));
    templates.into_iter().filter(prints_text).flat_map(move |template| {
        let source = template["source"].as_str().unwrap();
        let markers: Vec<_> = marker.find_iter(source).map(|found| found.as_str()).collect();
        let switches: &[bool] = if source.contains("enable_thinking") { &[true, false] } else { &[true] };
        let with_thinking = |thinks: &bool| {
            let settings = format!("chat_template_kwargs = {{ enable_thinking = {thinks} }}");
            let setup = with_special_tokens(&markers).template(source).with(&settings);
            setup.pins.set("template date", golden["now"].as_str().unwrap());
            (format!("{} with thinking {thinks}", template["name"]), setup)
        };
        switches.iter().map(with_thinking).collect::<Vec<_>>()
    })
}

#[test]
fn under_every_template_a_completion_is_trained_after_the_tokens_that_it_is_sampled_after() {
    let mut history = chat(&["Q", "A", "R"]);
    history[1]["reasoning_content"] = "Why".into();
    let reply = |text| json!({ "role": "assistant", "content": text });
    let mut faults = Vec::new();
    let mut checked = 0;
    for (name, setup) in every_template() {
        let renderer = Renderer::new(&setup.tokenizer, &setup.templates(), &setup.pins).unwrap();
        for prompt in [chat(&["Q"]), history.clone()] {
            let sampled_after = renderer.render(&prompt, None).unwrap().prompt;
            let conversation = [&prompt.as_array().unwrap()[..], &[reply("B")]].concat();
            let pair = json!({ "prompt": prompt, "chosen": [reply("B")], "rejected": [reply("C")] });
            for row in [pair, json!({ "messages": conversation })] {
                let example = examples(setup.rows(json!([row]))).remove(0);
                let last = example.with_later_sequences().last().unwrap();
                let trained = [&last.prompt[..], &last.completions[0]].concat();
                if !trained.starts_with(&sampled_after) {
                    faults.push(format!(
                        "{name}: {:?}",
                        [&sampled_after, &trained].map(|ids| setup.tokenizer.decode(ids))
                    ));
                }
            }
        }
        checked += 1;
    }
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
    assert!(checked > 250, "only {checked} were checked");
}

/// The sample is the turn that the template prints for a message with reasoning. If it prints none, the sample has the tags that
/// the template names.
#[test]
fn under_every_template_a_sample_with_reasoning_gives_its_own_tokens_when_its_line_is_read() {
    let mut faults = Vec::new();
    let mut checked = 0;
    for (name, setup) in every_template() {
        let tokenizer = &setup.tokenizer;
        let renderer = Renderer::new(tokenizer, &setup.templates(), &setup.pins).unwrap();
        let print = |turns: Value, opens_turn| {
            let messages = crate::data::rows::read_messages(turns.as_array().unwrap()).unwrap();
            renderer.print(messages, Default::default(), opens_turn).unwrap()
        };
        let opened = print(chat(&["Where?"]), true);
        let mut turns = chat(&["Where?", "Bergen"]);
        turns[1]["reasoning_content"] = "Not Oslo.".into();
        let printed = print(turns, false);
        let source = tokenizer.default_template().unwrap();
        let sample = match printed.strip_prefix(&opened).filter(|turn| turn.contains("Not Oslo.")) {
            Some(turn) => turn.split_inclusive("Bergen").next().unwrap(),
            None if ["</think>", "<channel|>"].iter().any(|tag| opened.trim_end().ends_with(tag)) => continue,
            None if opened.trim_end().ends_with("<think>") => "Not Oslo.\n</think>\n\nBergen",
            None if source.contains("<channel|>") => "<|channel>thought\nNot Oslo.\n<channel|>Bergen",
            None if source.contains("</think>") => "<think>\nNot Oslo.\n</think>\n\nBergen",
            None => continue,
        };

        let sampled = tokenizer.encode(sample).unwrap();
        let (reasoning, completion) = setup.turn_format().read(&sampled, tokenizer);
        let is_split = completion.contains("</think>")
            || (reasoning.as_str(), completion.as_str()) == ("Not Oslo.", "Bergen");
        let line = json!({
            "prompt": "Where?", "completion": completion, "reasoning_content": reasoning, "completion_ids": sampled
        });
        let example = examples(setup.rows(json!([line]))).remove(0);
        if !is_split
            || example.prompt != tokenizer.encode(&opened).unwrap()
            || !example.completions[0].starts_with(&sampled)
        {
            faults.push(format!(
                "{name}: {sample:?} gives {line} and {:?}",
                tokenizer.decode(&example.completions[0])
            ));
        }
        checked += 1;
    }
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
    assert!(checked > 100, "only {checked} were checked");
}

#[test]
fn a_sample_that_ends_within_its_reasoning_has_no_content_and_one_without_reasoning_has_all() {
    let harmony = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>"];
    for (name, markers, opening, plain) in [
        ("gptoss", &harmony[..], "<|channel|>analysis<|message|>", "<|channel|>final<|message|>Bergen"),
        ("gemma4_v10", &["<|channel>", "<channel|>", "<|turn>", "<turn|>"], "<|channel>thought\n", "Bergen"),
        ("mistral_medium_3_5", &["[THINK]", "[/THINK]"], "[THINK]", "Bergen"),
    ] {
        let setup =
            with_special_markers(name, markers).with("chat_template_kwargs = { enable_thinking = true }");
        let read =
            |text: &str| setup.turn_format().read(&setup.tokenizer.encode(text).unwrap(), &setup.tokenizer);
        assert_eq!(read(&format!("{opening}Not Os")), ("Not Os".into(), String::new()), "{name}");
        assert_eq!(read(plain), (String::new(), "Bergen".into()), "{name}");
    }
}

#[test]
fn a_misspelt_variable_of_the_template_is_refused() {
    let setup = with_special_markers("qwen3", &[]).with("chat_template_kwargs = { enable_thinkin = false }");
    assert_refused(setup.rows(json!([pair("Q", "A", "B")])), &["`enable_thinkin`", "`enable_thinking`"]);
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
fn a_turn_that_ends_in_the_next_roles_marker_is_scored_with_it() {
    let setup = with_special_markers("glm4moe", &["<|user|>", "<|assistant|>", "<|observation|>"]);
    assert_eq!(setup.turn_format().end, setup.tokenizer.single_token("<|user|>"));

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

//! Tests of sampled turns whose reasoning is set apart by special tokens.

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

//! From a base model to a chat model that stops: templates, end tokens, added tokens and their rows.

use serde_json::{Value, json};
use tch::{IndexOp, Kind};

use crate::project::*;

const IM_END: u64 = 2;
/// These settings teach a tiny model one reply by heart.
const SFT: &str = "sft data.train=chat.csv train.max_steps=60 optimizer.lr=2e-2";

fn project() -> Project {
    let project = Project::new();
    project.write("chat.csv", "prompt,completion\nWhat is the capital of Portugal?,It is Lisbon.\n");
    project
}

fn generate(project: &Project, model: &str) -> Value {
    let mut command =
        project.command(&format!("generate {model} --temperature 0 --max-tokens 40 --precision fp32 --json"));
    let printed =
        Running::new(command.args(["--prompt", "What is the capital of Portugal?"])).ends_with(0, &[]).stdout;
    serde_json::from_str(&printed).unwrap()
}

/// Asserts that zrl and transformers both take `model` with its own template, score it alike, and stop at `end`.
#[track_caller]
fn assert_stops(project: &Project, model: &str, end: u64) -> Value {
    let ours = generate(project, model);
    assert_eq!(ours["completion"], "It is Lisbon.", "{ours}");
    assert_eq!(ours["completion_ids"].as_array().unwrap().last().unwrap(), end);

    let keys = format!("data.train=chat.csv model.path={}", model.trim_end_matches("/model"));
    project.write("rows.jsonl", project.run(&format!("data --json {keys}")).stdout);
    project.run(&format!("logprobs --output scores.jsonl {keys}"));
    let theirs: Value =
        serde_json::from_str(&project.python("tests/load_export.py", [model, "rows.jsonl"])).unwrap();
    assert_eq!(
        [&theirs["prompt_ids"], &theirs["completion_ids"]],
        [&ours["prompt_ids"], &ours["completion_ids"]]
    );
    let logprob = project.lines("scores.jsonl")[0]["ref_logps"].as_f64().unwrap();
    assert_close(&[logprob], &[theirs["logprobs"][0].as_f64().unwrap()], 1e-3);
    theirs
}

#[test]
fn a_base_model_learns_to_stop_at_its_templates_end_token() {
    let project = project();
    project.run(&format!("{SFT} model.path=fixtures/base data.template=chatml"));
    assert_eq!(project.json("run/model/generation_config.json")["eos_token_id"], json!([IM_END, 0]));
    assert_eq!(assert_stops(&project, "run/model", IM_END)["eos_token"], "<|im_end|>");

    // GRPO stops there too, although this model's configs do not list the token.
    project.copy("fixtures/base/generation_config.json", "run/model");
    project.copy("fixtures/base/tokenizer_config.json", "run/model");
    let rewards = r#"grpo.rewards=[{kind="regex",pattern="^It.is.Lisbon.$"}] generation.temperature=0.05"#;
    project.run(&format!(
        "grpo model.path=run data.train=chat.csv output.dir=on generation.max_tokens=30 {rewards}"
    ));
    assert_eq!(project.metric("on", "reward"), [1.0]);
}

#[test]
fn an_adapter_trains_the_templates_tokens_and_dpo_goes_on_with_its_template() {
    let project = project();
    project.run(&format!("{SFT} model.path=fixtures/base data.template=chatml lora.rank=8 --ranks 2"));
    assert_eq!(project.json("run/model/adapter_config.json")["trainable_token_indices"], json!([1, IM_END]));
    assert_stops(&project, "run/model", IM_END);
    project.run("export run/model --merge --output merged");
    assert_eq!(project.json("merged/generation_config.json")["eos_token_id"], json!([IM_END, 0]));
    assert_stops(&project, "merged", IM_END);

    let from_adapter = "model.path=fixtures/base model.adapter=run/model";
    let with_template = project.run("data --json model.path=fixtures/base data.template=chatml").stdout;
    assert_eq!(project.run(&format!("data --json {from_adapter}")).stdout, with_template);
    project.run(&format!("dpo {from_adapter} output.dir=on train.max_steps=2 optimizer.lr=1e-6"));
    assert_close(&project.metric("on", "loss")[..1], &[2_f64.ln()], 1e-6);
    assert_stops(&project, "on/model", IM_END);
}

#[test]
fn rows_of_zeros_are_trained_or_warned_of() {
    let project = project();
    let line = "sft data.train=chat.csv model.path=fixtures/base-zero-rows data.template=chatml lora.rank=2 --overwrite";
    project.run(line);
    let indices = &project.json("run/model/adapter_config.json")["trainable_token_indices"];
    assert_eq!(*indices, json!({ "embed_tokens": [1], "lm_head": [1] }));
    project.run("reward model.path=run train.max_steps=1 output.dir=judge");
    assert_eq!(
        project.json("judge/model/adapter_config.json")["trainable_token_indices"],
        json!({ "embed_tokens": [1] })
    );
    project
        .start(&format!("{line} lora.train_tokens=[]"))
        .ends_with(0, &["untrained tokens [\"<|im_start|>\"]"]);
    project.refuses(&format!(r#"{line} lora.train_tokens=["<|none|>"]"#), &["model.add_tokens"]);
}

#[test]
fn markers_outside_the_vocabulary_are_named_and_can_be_added() {
    let markers = r#"["<|start_header_id|>","<|end_header_id|>","<|eot_id|>"]"#;
    for (base, adapter) in
        [("base", ""), ("base", "lora.rank=8"), ("base-zero-rows", r#"lora.modules_to_save=["lm_head"]"#)]
    {
        let project = project();
        let line = format!("{SFT} model.path=fixtures/{base} data.template=llama3 {adapter}");
        let warning = format!("model.add_tokens = {}", markers.replace(',', ", "));
        project.refuses(&line, &[&warning]);
        assert!(!project.run(&format!("{line} model.add_tokens={markers}")).stderr.contains("add_tokens"));
        assert_stops(&project, "run/model", 703);
        if !adapter.is_empty() {
            project.run("export run --merge --output merged");
            assert_stops(&project, "merged", 703);
        }
    }
}

#[test]
fn new_rows_start_as_the_mean_row_on_any_ranks() {
    let project = project();
    for ranks in [1, 3] {
        let line = format!(
            r#"dpo model.path=fixtures/untied model.add_tokens=["<|plan|>","capital"] --ranks {ranks} --overwrite"#
        );
        project.run(&format!("{line} optimizer.lr=0 train.max_steps=1"));
        assert_close(&project.metric("run", "loss"), &[2_f64.ln()], 1e-6);
        let old = project.weights("fixtures/untied");
        let new = project.weights("run/model");
        for name in ["model.embed_tokens.weight", "lm_head.weight"] {
            let mean = old[name].mean_dim(0, true, Kind::Double).to_kind(Kind::Float);
            assert!(
                new[name].i(..701).equal(&old[name]) && new[name].i(701..).equal(&mean.repeat([2, 1])),
                "{name}"
            );
        }
    }
}

#[test]
fn a_saved_head_is_untied_as_in_peft() {
    for tokens in ["[]", "\"auto\""] {
        let project = project();
        let saved = format!(r#"lora.modules_to_save=["lm_head"] lora.train_tokens={tokens}"#);
        project.run(&format!("{SFT} model.path=fixtures/base data.template=chatml {saved}"));
        assert_stops(&project, "run/model", IM_END);
        project.run("export run/model --merge --output merged");
        assert_eq!(project.json("merged/config.json")["tie_word_embeddings"], false);
        assert_stops(&project, "merged", IM_END);
    }
}

#[test]
fn another_model_lends_its_template() {
    let project = project();
    let lent = project.run("data --json model.path=fixtures/base data.template=fixtures/tied").stdout;
    assert_eq!(lent, project.run("data --json").stdout);
    project.refuses("data data.template=fixtures/base", &["has no chat template"]);
    project.refuses("data data.template=chatlm", &["\"chatml\"", "no file chatlm"]);
}

#[test]
fn a_split_conversation_has_the_loss_of_its_turns_as_rows() {
    let project = Project::new();
    let forgets = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}\
        <|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
    project.write("forgets.jinja", forgets);
    let texts = ["Why?", "<think>Hm.</think>So.", "And?", "<think>Well.</think>No."];
    let turns: Vec<_> = texts
        .iter()
        .zip(["user", "assistant"].repeat(2))
        .map(|(text, role)| json!({ "role": role, "content": text }))
        .collect();
    project.write("whole.json", json!([{ "messages": turns }]).to_string());
    project.write(
        "turns.json",
        json!([1, 3].map(|turn| json!({ "prompt": turns[..turn], "completion": [turns[turn]] }))).to_string(),
    );
    for name in ["whole", "turns"] {
        project.run(&format!(
            "sft data.template=forgets.jinja data.train={name}.json output.dir={name} train.max_steps=3"
        ));
    }
    for metric in ["loss", "grad_norm"] {
        assert_close(&project.metric("whole", metric), &project.metric("turns", metric), 1e-5);
    }

    let line = "data data.template=forgets.jinja data.train=whole.json";
    let shown = project.run(line).stdout;
    assert!(
        ["2 of 2", "⟦<think>Hm.</think>So.<|im_end|>⟧", "⟦<think>Well.</think>No.<|im_end|>⟧"]
            .iter()
            .all(|text| shown.contains(text)),
        "{shown}"
    );
    assert_eq!(project.run(&format!("{line} --json")).stdout.matches("{\"row\":0,").count(), 2);
}

#[test]
fn a_regex_reward_sees_the_tag_that_the_template_opened() {
    let project = project();
    project.write("thinks.jinja", "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<think>\n{% endif %}");
    let rewards = r#"grpo.rewards=[{kind="regex",pattern="^<think>"}]"#;
    project.run(&format!(
        "grpo data.train=chat.csv data.template=thinks.jinja generation.max_tokens=4 {rewards}"
    ));
    assert_eq!(project.metric("run", "reward"), [1.0]);
}

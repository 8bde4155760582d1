//! What an export holds beside its weights, and the folders that can stand for a model.

use std::fs;

use serde_json::json;

use crate::project::*;

#[test]
fn only_the_trained_template_is_exported_and_no_remote_code_is_named() {
    let project = Project::on(TestDevice::Cpu);
    project.write("rows.jsonl", "");
    project.run("sft model.path=fixtures/old-style data.template=plain train.max_steps=1");
    assert!(project.json("fixtures/old-style/tokenizer_config.json")["chat_template"].is_string());
    let template = fs::read_to_string(project.path("run/model/chat_template.jinja")).unwrap();
    assert!(template.contains("### "));
    assert_eq!(project.json("run/model/tokenizer_config.json")["chat_template"], template);
    project.python("tests/load_export.py", ["run/model", "rows.jsonl"]);
}

#[test]
fn a_reward_model_whose_pad_token_has_no_row_loads_in_transformers() {
    let project = Project::on(TestDevice::Cpu);
    let line = "reward model.path=fixtures/old-style train.max_steps=1";
    project.start(line).ends_with(0, &["the pad token 701 has no row"]);
    project.run(&format!(r#"{line} model.add_tokens=["<|pad|>"] output.dir=grown"#));
    project.run(&format!("{line} lora.rank=2 output.dir=adapted"));
    project.run("export adapted --merge --output merged/model");
    let script = "import transformers as t
for run, pad in [('run', None), ('merged', None), ('grown', 701)]:
    assert t.AutoModelForSequenceClassification.from_pretrained(f'{run}/model').config.pad_token_id == pad";
    Running::new(project.program(repository(".venv/bin/python")).args(["-c", script])).ends_with(0, &[]);
}

#[test]
fn a_sentencepiece_model_and_additional_templates_reach_every_export() {
    let project = Project::on(TestDevice::Cpu);
    project.model_with("tied", json!({}));
    let files = ["spiece.model", "additional_chat_templates/rag.jinja"];
    for file in files {
        project.write(&format!("model/{file}"), file);
    }
    // The second run replaces the first, which it does only if it knows every file there as zrl's.
    for _ in 0..2 {
        project.run("sft model.path=model train.max_steps=1 --overwrite");
    }
    project.run("export run --output again");
    for file in files {
        for export in ["run/model", "again"] {
            assert_eq!(fs::read_to_string(project.path(&format!("{export}/{file}"))).unwrap(), file);
        }
    }
}

#[test]
fn an_adapter_with_another_trainers_notes_is_read() {
    let project = Project::on(TestDevice::Cpu);
    project.copy("fixtures/tied-adapter", "adapter");
    let mut config = project.json("adapter/adapter_config.json");
    config["unsloth_training_method"] = "qlora".into();
    project.write("adapter/adapter_config.json", config.to_string());
    project.run("sft model.adapter=adapter train.max_steps=1");
}

#[test]
fn a_run_or_a_checkpoint_stands_for_its_model() {
    for (adapter, export) in [("", "model.path=run/model"), ("lora.rank=2", "model.adapter=run/model")] {
        let project = Project::on(TestDevice::Cpu);
        project.run(&format!("sft train.max_steps=2 {adapter}"));
        let scores = |keys: &str| {
            project.run(&format!("logprobs --output scores.jsonl reference.cache=false {keys}"));
            project.lines("scores.jsonl")
        };
        let expected = scores(export);
        assert_ne!(expected, scores(""));
        for keys in ["model.path=run", "model.path=run/checkpoints/step-2", "reference.path=run"] {
            assert_eq!(scores(keys), expected, "{keys}");
        }
        fs::remove_dir_all(project.path("run/model")).unwrap();
        assert_eq!(scores("model.path=run"), expected);
        project.run("plan model.path=run");
        project.run("generate run --prompt Why --max-tokens 2");
        project.run("dpo model.path=run output.dir=on train.max_steps=1 --ranks 2");
        project.refuses("dpo model.path=run --overwrite", &["is an input of this run"]);
    }
}

#[test]
fn init_from_starts_a_new_run_with_the_weights_and_the_moments() {
    for adapter in ["", "lora.rank=2 model.path=fixtures/base data.template=chatml"] {
        let project = Project::on(TestDevice::Cpu);
        let line =
            format!("sft train.batch_size=23 data.shuffle=false optimizer.schedule=constant {adapter}");
        project.run(&format!("{line} train.max_steps=5 output.dir=unbroken"));
        project.run(&format!("{line} train.max_steps=2 output.dir=first --ranks 2"));
        let second = format!("{line} train.max_steps=3 train.init_from=first/checkpoints/step-2");
        project.refuses(&format!("{second} train.last_layers=1"), &["train.init_from"]);
        project.start(&format!("{second} train.max_time=1ms")).ends_with(75, &["optimizer state"]);

        // The new run resumes from its own checkpoint, whatever has become of the first run.
        fs::remove_dir_all(project.path("first")).unwrap();
        project.start(&second).ends_with(0, &["resuming after step 1"]);
        assert_close(&project.metric("run", "loss"), &project.metric("unbroken", "loss")[2..], 1e-5);
        assert!(project.distance("run/model", "unbroken/model") < 1e-4);
    }
}

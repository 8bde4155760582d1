//! Each family through the commands, and what only experts and encoder-decoders have.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::project::*;

#[test]
fn transformers_and_peft_load_what_each_family_exports() {
    let project = Project::new();
    let mut exports = Vec::new();
    for family in ["qwen2", "qwen3", "mistral", "gemma3", "phi3", "mixtral", "qwen3-moe", "t5", "flan-t5"] {
        let base = format!("model.path=fixtures/{family}");
        let adapter = format!("{family}-lora");
        let train = format!("dpo {base} train.max_steps=2 --overwrite");
        project.run(&format!("{train} --ranks 2 optimizer.offload=disk train.offload_activations=disk"));
        assert_close(&project.metric("run", "loss")[..1], &[2_f64.ln()], 1e-6);
        project.run(&format!("export run --output {family}"));
        assert_eq!(project.distance(family, "run/model"), 0.0);
        assert!(project.distance(family, &format!("fixtures/{family}")) > 1e-3);
        project.run(&format!("{train} lora.rank=3 model.offload=disk"));
        project.run(&format!("export run --output {adapter}"));
        for (name, model) in
            [(family, format!("model.path={family}")), (&adapter, format!("{base} model.adapter={adapter}"))]
        {
            project.write(&format!("{name}.rows"), project.run(&format!("data {model} --json")).stdout);
            project.run(&format!("logprobs {model} --output {name}.jsonl"));
            exports.push(name.to_owned());
        }
    }
    let errors: BTreeMap<String, f64> =
        serde_json::from_str(&project.python("tests/score_exports.py", &exports)).unwrap();
    assert!(errors.len() == exports.len() && errors.values().all(|error| *error < 1e-3), "{errors:?}");
}

fn assert_same_on_any_ranks(project: &Project, line: &str) {
    project.run(line);
    project.run(&format!("{line} output.dir=split --ranks 3 train.micro_tokens=50 train.recompute=true"));
    for name in ["loss", "grad_norm"] {
        assert_close(&project.metric("split", name), &project.metric("run", name), 1e-4);
    }
}

#[test]
fn the_balancing_loss_adds_to_the_objective_on_any_ranks_and_experts_can_be_quantised() {
    let project = Project::new();
    let line = "dpo model.path=fixtures/mixtral train.max_steps=2 train.router_aux_loss=0.5";
    assert_same_on_any_ranks(&project, line);
    let balancing = project.metric("run", "aux_loss")[0];
    // Two experts for each token make it 2 when all is even.
    assert!((2.0..3.0).contains(&balancing));
    assert_close(&project.metric("run", "loss")[..1], &[2_f64.ln() + 0.5 * balancing], 1e-6);
    project.run(&format!("{line} --overwrite lora.rank=2 model.quantize=nf4 --ranks 2"));
    assert!((1e-5..0.1).contains(&(project.metric("run", "aux_loss")[0] - balancing).abs()));
    project.refuses("dpo train.router_aux_loss=0.5", &["no mixture of experts"]);
}

#[test]
fn t5s_dropout_is_the_same_on_any_ranks_and_can_be_turned_off() {
    let project = Project::new();
    let line = "sft model.path=fixtures/t5 train.max_steps=2 lora.dropout=0.2";
    assert_same_on_any_ranks(&project, line);
    project.run(&format!("{line} output.dir=plain train.dropout=false"));
    assert!((project.metric("plain", "loss")[0] - project.metric("run", "loss")[0]).abs() > 1e-4);
}

#[test]
fn translations_become_sources_and_targets_that_are_cut_apart() {
    let project = Project::new();
    let tokens = |options: &str| -> Value {
        serde_json::from_str(&project.run(&format!("data model.path=fixtures/t5 --json {options}")).stdout)
            .unwrap()
    };
    project.write("plain.csv", "source,target\nGerman:^^^^,@@@@@@\n");
    project.write(
        "nested.jsonl",
        json!({ "translation": { "de": "@@@@@@", "en": "^^^^", "fr": "" } }).to_string(),
    );
    project.write("nested.csv", "id,translation\n1,\"{'en': '^^^^', 'de': '@@@@@@'}\"\n");
    let plain = tokens("data.train=plain.csv");
    for file in ["nested.jsonl", "nested.csv"] {
        assert_eq!(
            tokens(&format!("data.train={file} data.languages=['en','de'] data.source_prefix=German:")),
            plain
        );
    }
    let cut = tokens("data.train=plain.csv data.max_length=4");
    for part in ["prompt_ids", "completion_ids"] {
        let whole = plain[part].as_array().unwrap();
        assert_eq!(cut[part], json!([whole[0], whole[1], whole[2], 2]));
    }
    project.refuses("data data.train=nested.jsonl", &["data.languages"]);
    project.refuses("data data.train=nested.jsonl data.languages=['en','ro']", &["line 1", "`ro`"]);
    project.refuses("dpo model.path=fixtures/t5 reference.path=fixtures/tied", &["encoder"]);
}

#[test]
fn pickled_weights_get_a_way_to_convert_them() {
    let project = Project::new();
    project.model_with("tied", json!({}));
    std::fs::rename(project.path("model/model.safetensors"), project.path("model/pytorch_model.bin"))
        .unwrap();
    project.refuses("dpo model.path=model", &["pytorch_model.bin", "save_pretrained"]);
}

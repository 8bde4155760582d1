//! LoRA, QLoRA, freezing and parameter groups.

use serde_json::{Value, json};

use super::numbers::{assert_matches_trl, sums};
use crate::project::*;

#[test]
fn lora_dpo_gives_trls_metrics_and_adapter() {
    // The second adapter changes the model from the start, so the reference must have it too.
    for model in ["tied", "untied"] {
        let line = format!("dpo model.path=fixtures/{model} model.adapter=fixtures/{model}-adapter");
        assert_matches_trl(&format!("{model}-lora-dpo"), &line, &["rewards/chosen", "rewards/margins"]);
    }
}

#[test]
fn lora_sft_gives_trls_metrics_and_adapter() {
    assert_matches_trl("tied-lora-sft", "sft model.adapter=fixtures/tied-adapter lora.rank=5", &[]);
}

#[test]
fn freezing_and_groups_give_torchs_metrics_and_weights() {
    let groups = r#"optimizer.groups=[{params="lm_head",lr=1e-3},{params=["layers.*.mlp.*"],lr=6e-3,weight_decay=0.1}]"#;
    let line = format!("sft model.path=fixtures/untied train.last_layers=2 train.freeze=k_proj {groups}");
    assert_matches_trl("frozen-sft", &line, &[]);
}

fn error_in_python(project: &Project, model: &str, scores: &str) -> f64 {
    let printed = project.python("scripts/compare_logprobs.py", [model, "fixtures/pairs.csv", scores]);
    let errors: Value = serde_json::from_str(&printed).unwrap();
    errors[scores]["max_error"].as_f64().unwrap()
}

#[test]
fn peft_loads_a_new_adapter_and_the_merged_model_scores_alike() {
    let project = Project::new();
    project.run(
        r#"dpo --ranks 2 lora.rank=3 lora.rslora=true lora.targets=["q_proj","mlp"] train.last_layers=1"#,
    );
    assert_close(&project.metric("run", "loss")[..1], &[2_f64.ln()], 1e-7);
    let models = &project.json("run/run.json")["models"];
    assert_eq!(models["reference"]["shares_base"], true);
    assert_eq!(models["policy"]["trained_parameters"], 3 * (2 * 30 + 3 * (30 + 53)));

    project.run(
        r#"dpo model.adapter=run/model lora.targets=["q_proj","mlp"] train.last_layers=1 output.dir=on"#,
    );
    project.run("logprobs --output base.jsonl");
    project.run("logprobs model.adapter=run/model --output adapted.jsonl");
    assert!(
        sums(&project, "base.jsonl")
            .iter()
            .zip(sums(&project, "adapted.jsonl"))
            .any(|(base, ours)| (base - ours).abs() > 1.0)
    );
    project.run("logprobs model.adapter=run/model --output adapted.csv");
    project.run("export run/model --merge --output merged");
    for model in ["run/model", "merged"] {
        assert!(error_in_python(&project, model, "adapted.csv") < 1e-3);
    }
    project.run("export run --output again");
    assert_eq!(project.distance("again", "run/model"), 0.0);
    assert_eq!(project.json("again/adapter_config.json"), project.json("run/model/adapter_config.json"));
    project.run("export run --merge --output from-checkpoint");
    assert_eq!(project.distance("from-checkpoint", "merged"), 0.0);
}

#[test]
fn a_quantised_run_merges_into_the_model_that_was_trained() {
    let project = Project::new();
    project.run("sft --ranks 2 lora.rank=4 model.quantize=nf4");
    project.run("logprobs model.quantize=nf4 model.adapter=run/model --output adapted.jsonl");
    project
        .start("logprobs model.adapter=run/model --output plain.jsonl")
        .ends_with(0, &["trained with model.quantize"]);
    project
        .start("export run/model --merge --base fixtures/other --output other")
        .ends_with(0, &["on other weights"]);
    project.run("export run/model --merge --output merged");
    project.run("logprobs model.path=merged --output merged.jsonl");
    assert_close(&sums(&project, "merged.jsonl"), &sums(&project, "adapted.jsonl"), 1e-5);
}

#[test]
fn dropout_is_the_same_on_any_ranks_and_after_a_resume_and_is_off_in_dpo() {
    let project = Project::new();
    let line = "sft model.adapter=fixtures/untied-adapter model.path=fixtures/untied train.save_every=2";
    project.run(&format!("{line} output.dir=plain"));
    project.run(&format!("{line} lora.dropout=0.3"));
    assert!((project.metric("run", "loss")[0] - project.metric("plain", "loss")[0]).abs() > 1e-3);
    project.run(&format!(
        "{line} lora.dropout=0.3 output.dir=split --ranks 3 train.recompute=true train.micro_tokens=50"
    ));
    assert_close(&project.metric("split", "grad_norm"), &project.metric("run", "grad_norm"), 1e-4);

    project.copy("run", "resumed");
    for last in ["model", "checkpoints/step-4"] {
        std::fs::remove_dir_all(project.path(&format!("resumed/{last}"))).unwrap();
    }
    project
        .start(&format!("{line} lora.dropout=0.3 output.dir=resumed"))
        .ends_with(0, &["resuming after step 2"]);
    assert_eq!(project.distance("resumed/model", "run/model"), 0.0);

    project.run("dpo model.path=fixtures/untied model.adapter=run/model output.dir=dpo train.precision=bf16");
    assert_close(&project.metric("dpo", "loss")[..1], &[2_f64.ln()], 1e-7);
}

#[test]
fn a_checkpoint_takes_what_was_frozen_from_the_model_that_the_run_began_with() {
    let project = Project::new();
    project.copy("fixtures/untied", "base");
    project.run("sft model.path=base train.last_layers=1 --ranks 2");
    project.run(
        "sft model.path=base model.adapter=fixtures/untied-adapter train.freeze=lora_A output.dir=halves",
    );
    project.run("export halves --output adapter");
    assert_eq!(project.distance("adapter", "halves/model"), 0.0);

    std::fs::rename(project.path("base"), project.path("moved")).unwrap();
    project.refuses("export run --output whole", &["--base"]);
    project.refuses("export run --output whole --base fixtures/uniform", &["not the model"]);
    project.run("export run --output whole --base moved");
    assert_eq!(project.distance("whole", "run/model"), 0.0);
}

#[test]
fn mistakes_are_named() {
    let project = Project::new();
    project.run("dpo lora.rank=2 train.max_steps=1");
    let cases: [(&str, &[&str]); 13] = [
        ("dpo train.max_steps=1", &["another run", "lora"]),
        ("dpo train.max_steps=1 lora.rank=3", &["lora.rank is 2"]),
        ("dpo lora.r=2", &["`lora.rank`"]),
        ("dpo lora.targets=lm_head", &["`lm_head` in lora.targets"]),
        ("dpo model.quantize=nf4", &["[lora]"]),
        ("dpo train.freeze=layers.7", &["`layers.7` in train.freeze"]),
        ("dpo train.freeze=model", &["nothing to train"]),
        ("dpo train.last_layers=3", &["2 layers"]),
        ("dpo lora.rank=2 optimizer.groups=[{params='norm',lr=1.0}]", &["`norm` in optimizer.groups"]),
        ("dpo model.adapter=fixtures/untied-adapter", &["another model's"]),
        ("dpo model.adapter=fixtures/tied-adapter lora.rank=8", &["lora.rank", "which is 5"]),
        ("dpo model.path=run/model", &["model.adapter"]),
        ("export run/model --output again", &["--merge"]),
    ];
    cases.iter().for_each(|(line, words)| project.refuses(line, words));
    for (key, value) in
        [("use_dora", json!(true)), ("init_lora_weights", json!("pissa")), ("bias", json!("all"))]
    {
        let mut config = project.json("fixtures/tied-adapter/adapter_config.json");
        config[key] = value;
        project.write("odd/adapter_config.json", config.to_string());
        project.refuses("dpo model.adapter=odd", &[key, "not implemented"]);
    }
}

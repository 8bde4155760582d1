//! What default settings do with long rows, held-out rows and warnings.

use serde_json::json;

use crate::project::*;

/// Each `#` is one token.
fn write_rows(project: &Project, name: &str, lengths: impl IntoIterator<Item = usize>) {
    let rows: String = lengths.into_iter().map(|length| format!("{},Yes,No\n", "#".repeat(length))).collect();
    project.write(name, format!("prompt,chosen,rejected\n{rows}"));
}

#[test]
fn a_long_row_trains_whole_and_rows_beyond_the_context_are_dropped_up_to_a_twentieth() {
    let project = Project::new();
    write_rows(&project, "long.csv", [16_000]);
    let stretched = json!({ "rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 2048 });
    project.model_with("tied", json!({ "rope_parameters": stretched, "num_hidden_layers": 1 }));
    let line = "model.path=model model.init=random data.train=long.csv";
    assert!(!project.run(&format!("dpo {line}")).stderr.contains("warning"));
    let row: serde_json::Value =
        serde_json::from_str(&project.run(&format!("data --json {line}")).stdout).unwrap();
    assert!(row.to_string().matches(',').count() > 16_000);

    write_rows(&project, "few.csv", (1..20).chain([3000]));
    project
        .start("dpo data.train=few.csv --overwrite")
        .ends_with(0, &["1 row dropped as longer than the model's context"]);
    write_rows(&project, "many.csv", (1..19).chain([3000, 2500]));
    project.refuses(
        "dpo data.train=many.csv --overwrite",
        &["2 of 20 rows", "2048 tokens", "longest has 30", "data.max_length"],
    );
}

#[test]
fn a_prompt_stays_whole_beside_a_long_completion_and_for_a_reward_model() {
    let project = Project::new();
    write_rows(&project, "long.csv", [1200]);
    let line =
        "data.train=long.csv grpo.rewards=[{kind='model'}] reward_model.path=fixtures/judge grpo.samples=2";
    assert!(
        !project.run(&format!("data --json {line} generation.max_tokens=1000")).stderr.contains("warning")
    );

    project.run(&format!("grpo {line} generation.max_tokens=8 data.max_length=1250"));
    let samples = project.lines("run/samples.jsonl");
    let rows: String = samples
        .iter()
        .map(|line| format!("{}\n", json!({ "prompt": line["prompt"], "completion": line["completion"] })))
        .collect();
    project.write("sampled.jsonl", rows);
    project.run(&format!("score {line} data.train=sampled.jsonl data.max_length=50 --output scores.jsonl"));
    let rewards = |lines: Vec<serde_json::Value>| {
        lines.iter().map(|line| line["reward"].as_f64().unwrap()).collect::<Vec<_>>()
    };
    assert_close(&rewards(project.lines("scores.jsonl")), &rewards(samples), 1e-4);
}

#[test]
fn held_out_rows_with_a_trained_prompt_are_left_out_and_the_warning_is_stored_and_repeated() {
    let project = Project::new();
    write_rows(&project, "train.csv", 1..5);
    write_rows(&project, "held.csv", 3..8);
    write_rows(&project, "seen.csv", 1..3);
    let line = "dpo --ranks 2 data.train=train.csv --overwrite";
    let stderr = project.run(&format!("{line} data.eval=held.csv")).stderr;
    assert_eq!(project.metric("run", "eval_examples"), [3.0]);
    let text = "2 held-out rows have a prompt that is also trained on, and are left out";
    assert_eq!(
        project.json("run/run.json")["warnings"],
        json!([{ "code": "data", "text": text, "count": 1 }])
    );
    assert_eq!([stderr.matches(&format!("warning: {text}")).count(), stderr.matches(text).count()], [1, 2]);

    project.refuses(&format!("{line} data.eval=seen.csv"), &["every prompt", "data.keep_eval_overlap"]);
    project.run(&format!("{line} data.eval=held.csv data.keep_eval_overlap=true"));
    assert_eq!(project.metric("run", "eval_examples"), [5.0]);
}

#[test]
fn cispo_caps_no_ratio_of_an_unchanged_policy() {
    let project = Project::new();
    project.run("grpo grpo.loss=cispo grpo.rewards=[{kind='regex',pattern='^[a-m]'}] generation.max_tokens=4 train.max_steps=1");
    assert!(project.metric("run", "grad_norm")[0] > 0.0);
    assert_eq!(project.metric("run", "cispo_clip_ratio"), [0.0]);
}

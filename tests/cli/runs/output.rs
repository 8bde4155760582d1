//! What a run does about the folder that it finds, and what it leaves there.

use std::fs;

use crate::project::*;

#[test]
fn a_finished_run_is_left_alone_and_another_is_refused() {
    let project = Project::new();
    project.copy("fixtures/pairs.csv", "rows.csv");
    let line = "dpo data.train=rows.csv";
    project.run(line);
    let metrics = project.lines("run/metrics.jsonl");
    project.start(&format!("{line} --ranks 2 model.sharding=replicated")).ends_with(0, &["finished already"]);
    project.refuses(
        &format!("{line} optimizer.lr=0.5"),
        &["optimizer.lr is 0.003 there and 0.5 here", "--overwrite"],
    );
    project.refuses("sft data.train=rows.csv", &["command"]);
    project.refuses(&format!("{line} model.path=fixtures/other"), &["the content of model.path differs"]);
    project
        .write("rows.csv", fs::read_to_string(project.path("rows.csv")).unwrap().replace("Lisbon", "Porto"));
    project.refuses(line, &["the content of data.train differs"]);
    assert_eq!(project.lines("run/metrics.jsonl"), metrics);
}

#[test]
fn overwrite_removes_only_what_zrl_wrote_and_never_an_input() {
    let project = Project::new();
    project.write("run/notes.txt", "mine");
    project.refuses("sft", &["notes.txt"]);
    project.run("sft --overwrite");
    project.refuses("dpo model.path=run/model --overwrite", &["is an input"]);
    project.refuses("dpo data.train=nowhere.csv --overwrite", &["nowhere.csv"]);
    project.write("run/model/README.md", "mine too");
    project.refuses("dpo --overwrite", &["README.md"]);
    assert!(project.path("run/model/model.safetensors").exists());

    fs::remove_file(project.path("run/model/README.md")).unwrap();
    project.run("dpo --overwrite train.max_steps=2");
    assert_eq!(project.names("run/checkpoints"), ["step-2"]);
    assert_eq!((project.metric("run", "step").len(), project.path("run/notes.txt").exists()), (2, true));

    project.write("theirs/metrics.jsonl", "mine");
    project.refuses("dpo output.dir=theirs --overwrite", &["zrl did not write it"]);
}

#[test]
fn run_json_has_each_models_persistent_set_and_each_ranks_memory() {
    let project = Project::new();
    project.run("dpo --ranks 2 model.persist_budget=0 reference.persist_budget=1GiB reference.cache=false");
    let record = project.json("run/run.json");
    let policy = &record["models"]["policy"];
    let reference = &record["models"]["reference"];
    assert_eq!(policy["persistent_parameters"], 5 * 30);
    assert_eq!(reference["persistent_parameters"], reference["parameters"]);
    assert_eq!(reference["gathers"], 4);
    assert!(policy["gathers"].as_u64() > Some(20));
    assert!(record["peak_memory"][1]["host_bytes"].as_u64() > Some(1 << 20));
    assert_eq!(record["recipe"]["optimizer"]["schedule"], "linear");
}

#[test]
fn a_folder_that_cannot_hold_the_run_is_refused_at_the_start() {
    let project = Project::new();
    project.refuses("dpo output.dir=recipe.toml/run", &["output.dir"]);
    project.refuses(
        "dpo train.max_steps=1000000000000 train.save_every=1 train.keep_last=1000000000000",
        &["has room for"],
    );
    let _first = project.start("dpo train.max_steps=1000000");
    project.wait_for_steps("run", 1);
    project.refuses("dpo train.max_steps=1000000 --overwrite", &["another run is using"]);
}

#[test]
fn a_template_from_a_file_goes_with_the_export() {
    let project = Project::new();
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";
    project.write("own.jinja", template);
    project.run("sft data.template=own.jinja train.max_steps=1");
    assert_eq!(fs::read_to_string(project.path("run/model/chat_template.jinja")).unwrap(), template);
}

#[test]
fn data_shows_the_layout_the_lengths_and_the_scored_tokens_without_weights() {
    let project = Project::new();
    project.copy("fixtures/tied", "model");
    fs::remove_file(project.path("model/model.safetensors")).unwrap();
    project.write("rows.csv", "question,chosen,rejected,id\nWhy?,Because.,No.,1\nHow?,Same,Same,2\n");
    let shown = project.run("data model.path=model data.train=rows.csv").stdout;
    for words in [
        "prompt = `question`",
        "ignoring `id`",
        "chosen equals rejected (row 1)",
        "####",
        "⟦Because.<|im_end|>\\n⟧",
    ] {
        assert!(shown.contains(words), "{shown}");
    }
    let line: serde_json::Value =
        serde_json::from_str(&project.run("data data.train=rows.csv --for dpo --json").stdout).unwrap();
    assert!(line.as_object().unwrap().keys().eq(["row", "prompt_ids", "chosen_ids", "rejected_ids"]));
}

#[test]
fn a_profile_names_each_kind_of_work_and_threads_change_no_result() {
    let project = Project::new();
    let line = "dpo model.path=fixtures/deep reference.cache=false train.max_steps=2";
    project.start(&format!("{line} --profile")).ends_with(0, &["products", "attention", "optimizer"]);
    let profile = project.json("run/run.json")["profile"].as_object().unwrap().clone();
    assert!(
        profile.len() == 7 && profile.values().all(|seconds| seconds.as_f64().unwrap() > 0.0),
        "{profile:?}"
    );

    Running::new(project.command(&format!("{line} output.dir=threaded")).env("OMP_NUM_THREADS", "2"))
        .ends_with(0, &[]);
    for name in ["loss", "grad_norm"] {
        assert_close(&project.metric("threaded", name), &project.metric("run", name), 1e-5);
    }
}

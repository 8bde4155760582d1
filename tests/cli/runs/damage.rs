//! Saves that overlap with training, and files or weights that go bad.

use std::fs::{self, File};

use rustix::process::Signal;
use serde_json::Value;

use crate::project::*;
use crate::ranks::liveness::with_fault;

const ENDLESS: &str = "dpo train.max_steps=1000000 optimizer.lr=1e-5";

fn truncate(project: &Project, name: &str, length: u64) {
    File::options().write(true).open(project.path(name)).unwrap().set_len(length).unwrap();
}

#[test]
fn training_goes_on_during_a_save_which_holds_its_own_step_and_a_stop_waits_for_it() {
    let project = Project::new();
    let line = "sft train.max_steps=1000000 train.save_every=20 train.keep_last=3 --ranks 2";
    let slow_drive = ["held", "write", "1", "*/rank-00001.safetensors"];
    let running = Running::new(&mut with_fault(&project, line, slow_drive));
    project.wait_for_steps("run", 25);
    assert!(!project.path("run/checkpoints/step-20").exists());
    signal(running.id(), Signal::TERM);
    wait_until(|| running.stderr().contains("then saving"));
    // Removing the mark lets the save go on.
    fs::remove_file(project.path("mark")).unwrap();
    running.ends_with(75, &[]);

    let undelayed =
        "sft train.max_steps=1000000 train.save_every=20 train.keep_last=100 --ranks 2 output.dir=other";
    let running = project.start(undelayed);
    wait_until(|| project.path("other/checkpoints/step-20").exists());
    drop(running);
    assert_eq!(project.distance("run/checkpoints/step-20", "other/checkpoints/step-20"), 0.0);
}

#[test]
fn without_room_for_a_snapshot_training_waits_for_the_save() {
    let project = Project::new();
    let line = "model.path=fixtures/deep train.micro_tokens=64 train.recompute=true";
    let plan: Value =
        serde_json::from_str(&project.run(&format!("plan --for sft {line} --json")).stdout).unwrap();
    assert_eq!(
        plan["snapshot_host_bytes"],
        12 * plan["models"]["policy"]["trained_parameters"].as_u64().unwrap()
    );

    project.run(&format!("sft {line} train.max_steps=1 output.dir=sized"));
    let peak = &project.json("sized/run.json")["planned_memory"]["host_bytes"];
    let _running = project.start(&format!(
        "sft {line} train.max_steps=1000000 train.save_every=2 train.keep_last=100 train.memory={peak}"
    ));
    for step in [2, 4, 6] {
        project.wait_for_steps("run", step + 1);
        assert!(project.path(&format!("run/checkpoints/step-{step}")).exists());
    }
}

#[test]
fn a_save_that_fails_in_the_background_ends_the_run_with_its_reason() {
    let project = Project::new();
    let line = format!("{ENDLESS} train.save_every=100 --ranks 2");
    Running::new(&mut with_fault(&project, &line, ["full", "write", "1", "*/rank-00001.safetensors"]))
        .ends_with(1, &["the checkpoint of step 100 was not saved", "No space left"]);
    assert!(project.names("run/checkpoints").is_empty());
}

#[test]
fn a_flipped_bit_in_run_json_costs_no_checkpoint_even_with_overwrite() {
    let project = Project::new();
    let line = "dpo train.save_every=1 --overwrite";
    project.run(&format!("{line} output.dir=unbroken"));
    for (whole, flipped) in [("42", "43"), ("\"format\": 1", "\"format\": 3"), ("\"stopped\"", "\"stoqped\"")]
    {
        project.start(&format!("{line} train.max_time=1ms")).ends_with(75, &[]);
        let text = fs::read_to_string(project.path("run/run.json")).unwrap();
        assert!(text.contains(whole));
        project.write("run/run.json", text.replace(whole, flipped));
        project.start(line).ends_with(0, &["resuming after step 1"]);
        assert_eq!(project.distance("run/model", "unbroken/model"), 0.0);
    }
}

#[test]
fn weights_that_training_makes_infinite_are_neither_saved_nor_exported() {
    let project = Project::new();
    let line = "sft optimizer.lr=1e39 optimizer.warmup=1 train.keep_last=1 train.max_steps=2 --ranks 2";
    project.start(&format!("{line} train.save_every=1")).ends_with(1, &["not finite", "step 1 is intact"]);
    assert_eq!(project.names("run/checkpoints"), ["step-1"]);
    project.start(&format!("{line} train.save_every=never output.dir=unsaved")).ends_with(1, &["not finite"]);
    assert!(!project.path("run/model").exists() && !project.path("unsaved/model").exists());
}

#[test]
fn a_finished_run_whose_export_is_damaged_exports_it_again() {
    let project = Project::new();
    project.run("dpo");
    project.copy("run/model", "whole");
    for file in ["model.safetensors", "tokenizer.json"] {
        truncate(&project, &format!("run/model/{file}"), 1000);
        project.start("dpo").ends_with(0, &["the exported model is damaged", "resuming after step"]);
        assert_eq!(project.distance("run/model", "whole"), 0.0);
    }
    project.start("dpo").ends_with(0, &["finished already"]);

    fs::remove_dir_all(project.path("run/checkpoints")).unwrap();
    truncate(&project, "run/model/tokenizer.json", 1000);
    project.refuses("dpo", &["no checkpoint is left", "--overwrite"]);
    assert!(project.path("run/model/model.safetensors").exists());

    fs::rename(project.path("run/model"), project.path("moved")).unwrap();
    project.refuses("dpo", &["is gone", "--overwrite"]);
    assert!(!project.metric("run", "loss").is_empty());
}

#[test]
fn a_cache_that_is_truncated_during_a_run_gives_a_message_or_is_recomputed() {
    let project = Project::new();
    let files = |pattern: &str| {
        glob::glob(project.path(pattern).to_str().unwrap()).unwrap().flatten().collect::<Vec<_>>()
    };
    let running = project.start(&format!("{ENDLESS} output.cache_dir=cache train.save_every=10"));
    project.wait_for_steps("run", 25);
    for part in files("cache/logprobs/*/*.arrow") {
        truncate(&project, part.to_str().unwrap(), 0);
    }
    project.wait_for_steps("run", project.metric("run", "loss").len() + 10);

    truncate(&project, files("cache/tokens/*/tokens.arrow")[0].to_str().unwrap(), 0);
    running.ends_with(1, &["cached tokens"]);
    project
        .start(&format!("{ENDLESS} output.cache_dir=cache train.max_time=1ms"))
        .ends_with(75, &["resuming after step"]);
}

#[test]
fn log_probs_of_other_arithmetic_are_not_taken_from_the_cache() {
    let project = Project::on(TestDevice::Simulator);
    let is_cached = |options| {
        project.run(&format!("logprobs --output scores.csv {options}")).stderr.contains("in the cache")
    };
    assert_eq!(["", "", "train.kernels=libtorch"].map(is_cached), [false, true, false]);
}

#[test]
fn the_cache_is_pruned_to_its_limit_but_for_what_a_live_run_uses() {
    let project = Project::new();
    let kinds = |action: &str| {
        let listed: Value =
            serde_json::from_str(&project.run(&format!("cache {action} --dir cache --json")).stdout).unwrap();
        let mut kinds: Vec<_> =
            listed["entries"].as_array().unwrap().iter().map(|entry| entry["kind"].to_string()).collect();
        kinds.sort();
        kinds.concat().replace("\"\"", " ").replace('"', "")
    };
    project.run("dpo output.cache_dir=cache output.dir=earlier model.path=fixtures/other data.max_length=50");
    project.write("cache/tokens/notes.txt", "not zrl's");
    let running = project.start(&format!("{ENDLESS} output.cache_dir=cache train.save_every=1"));
    project.wait_for_steps("run", 6);
    assert_eq!(kinds("list"), "logprobs logprobs tokens tokens");
    assert_eq!(kinds("prune --keep 1GiB"), "logprobs logprobs tokens tokens");
    assert_eq!(kinds("prune"), "logprobs tokens");
    signal(running.id(), Signal::TERM);
    running.ends_with(75, &[]);

    // A run that resumes over the limit keeps its own log-probs, which it has not read yet.
    let parts = || glob::glob(project.path("cache/logprobs/*/*.arrow").to_str().unwrap()).unwrap().count();
    let over_the_limit =
        format!("{ENDLESS} output.cache_dir=cache output.cache_limit=1B train.save_every=1000000");
    let steps = project.metric("run", "loss").len();
    let running = project.start(&over_the_limit);
    project.wait_for_steps("run", steps + 1);
    assert!(parts() > 0);
    signal(running.id(), Signal::TERM);
    running.ends_with(75, &[]);

    project.run("sft output.cache_dir=cache output.cache_limit=1B output.dir=later");
    assert_eq!(kinds(""), "tokens");
    assert!(project.path("cache/tokens/notes.txt").exists());
}

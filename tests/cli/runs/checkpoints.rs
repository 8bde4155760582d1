//! Saving, resuming and exporting.

use std::fs;

use tch::Kind;

use crate::project::*;

/// Twelve steps over eight shuffled rows, all of them saved.
const EVERY_STEP: &str = "dpo data.train=eight.csv data.eval=fixtures/pairs.csv train.batch_size=2 train.epochs=3 \
    train.eval_every=3 train.save_every=1 train.keep_last=99 optimizer.warmup=2";

fn project() -> Project {
    let project = Project::new();
    let rows = fs::read_to_string(project.path("fixtures/pairs.csv")).unwrap();
    project.write("eight.csv", rows.split_inclusive('\n').take(9).collect::<String>());
    project
}

/// Makes the run look as if it had been killed some steps after its checkpoint of `step`.
fn rewind(project: &Project, step: usize) {
    fs::remove_dir_all(project.path("run/model")).unwrap();
    (step + 1..=12).for_each(|later| {
        fs::remove_dir_all(project.path(&format!("run/checkpoints/step-{later}"))).unwrap()
    });
    let mut record = project.json("run/run.json");
    record["status"] = "running".into();
    project.write("run/run.json", record.to_string());
}

#[test]
fn a_resumed_run_equals_an_unbroken_one_bit_for_bit() {
    for settings in [
        "--ranks 2 train.precision=bf16",
        "--ranks 2 model.sharding=replicated reference.cache=false",
        "",
        "--ranks 2 train.precision=bf16 optimizer.state=compact",
    ] {
        let project = project();
        let line = format!("{EVERY_STEP} {settings}");
        project.run(&line);
        project.copy("run", "unbroken");
        for step in [4, 6] {
            rewind(&project, step);
            project.start(&line).ends_with(0, &[&format!("resuming after step {step}")]);
            assert_eq!(project.history("run"), project.history("unbroken"));
            assert_eq!(project.distance("run/checkpoints/step-12", "unbroken/checkpoints/step-12"), 0.0);
            assert_eq!(project.distance("run/model", "unbroken/model"), 0.0);
        }
    }
}

#[test]
fn the_compact_state_is_the_same_anywhere_and_a_run_moves_to_it_and_back() {
    let project = project();
    // With one row in a step, no sum depends on the ranks. That of a tied weight would: one rank rounds each of its two terms.
    let line = "sft model.path=fixtures/untied data.train=eight.csv train.batch_size=1 train.max_steps=12 train.save_every=1 \
        train.keep_last=99 train.precision=bf16 optimizer.lr=1e-4 optimizer.clip=0 optimizer.weight_decay=0.1";
    let compact = format!("{line} optimizer.state=compact");
    project.run(&format!("{line} output.dir=fp32"));
    project.run(&compact);
    project.copy("run", "unbroken");
    for (step, settings) in
        [(3, "--ranks 3 model.persist_below=0"), (6, "optimizer.offload=cpu"), (9, "optimizer.offload=disk")]
    {
        rewind(&project, step);
        project.start(&format!("{compact} {settings}")).ends_with(0, &["resuming"]);
        assert_eq!(project.distance("run/model", "unbroken/model"), 0.0, "{settings}");
    }

    let change_in = |run: &str| {
        let masters = |step| {
            let mut saved = project.weights(&format!("{run}/checkpoints/step-{step}"));
            saved.retain(|name, _| name.starts_with("master/"));
            tch::Tensor::cat(&saved.into_values().collect::<Vec<_>>(), 0)
        };
        masters(12) - masters(1)
    };
    let cosine_with_fp32 =
        |run| tch::Tensor::cosine_similarity(&change_in(run), &change_in("fp32"), 0, 0.0).double_value(&[]);
    assert!((0.99..0.9999).contains(&cosine_with_fp32("unbroken")), "{}", cosine_with_fp32("unbroken"));
    for (step, next) in [(4, line), (8, &compact)] {
        rewind(&project, step);
        project.start(next).ends_with(0, &["resuming"]);
        assert!(cosine_with_fp32("run") > 0.99);
    }

    // The host updates offloaded shards, a synced reference reads the master weights, and replicas sum gradients in bf16.
    let line = "dpo --ranks 2 train.max_steps=3 train.precision=bf16 optimizer.lr=1e-4 reference.sync_every=1 --overwrite";
    project.run(&format!("{line} output.dir=fp32"));
    for settings in ["model.offload=cpu optimizer.offload=cpu", "model.shard_ranks=1"] {
        project.run(&format!("{line} optimizer.state=compact {settings}"));
        assert_close(&project.metric("run", "grad_norm"), &project.metric("fp32", "grad_norm"), 0.05);
    }
}

#[test]
fn a_run_moves_between_numbers_of_ranks_and_placements() {
    let project = project();
    let line = format!("{EVERY_STEP} reference.cache=false");
    project.run(&format!("{line} --ranks 2"));
    project.copy("run", "unbroken");
    for (step, settings) in
        [(3, "--ranks 3 model.persist_below=0"), (6, "--ranks 2 model.sharding=replicated"), (9, "")]
    {
        rewind(&project, step);
        project.start(&format!("{line} {settings}")).ends_with(0, &["resuming"]);
    }
    for name in ["loss", "grad_norm", "rewards/chosen", "eval_loss"] {
        assert_close(&project.metric("run", name), &project.metric("unbroken", name), 1e-4);
    }
}

#[test]
fn a_damaged_checkpoint_is_reported_and_the_one_before_is_used() {
    let project = project();
    let line = format!("{EVERY_STEP} --ranks 2");
    project.run(&line);
    project.copy("run", "unbroken");
    rewind(&project, 9);
    let edit = |file: &str, change: fn(&mut Vec<u8>)| {
        let file = format!("run/checkpoints/{file}");
        let mut bytes = fs::read(project.path(&file)).unwrap();
        change(&mut bytes);
        project.write(&file, bytes);
    };
    edit("step-9/rank-00001.safetensors", |bytes| *bytes.last_mut().unwrap() ^= 1);
    edit("step-8/manifest.json", |bytes| {
        *bytes = String::from_utf8_lossy(bytes).replace("\"updates\": 8", "\"updates\": 3").into()
    });
    fs::remove_file(project.path("run/checkpoints/step-7/rank-00000.safetensors")).unwrap();
    fs::remove_file(project.path("run/run.json")).unwrap();
    project.start("export run --output whole").ends_with(0, &["exported step 6"]);
    project.refuses("export run/checkpoints/step-9 --output out", &["rank-00001.safetensors", "checksum"]);
    project.start(&line).ends_with(
        0,
        &["step 9 is damaged", "step 8 is damaged", "step 7 is damaged", "resuming after step 6"],
    );
    assert_eq!(project.history("run"), project.history("unbroken"));

    rewind(&project, 1);
    edit("step-1/manifest.json", |bytes| {
        *bytes = String::from_utf8_lossy(bytes).replace("\"format\": 1", "\"format\": 2").into()
    });
    project.refuses(&line, &["newer zrl"]);
    edit("step-1/manifest.json", Vec::clear);
    project.refuses(&line, &["no earlier one is intact"]);
}

#[test]
fn the_last_checkpoints_and_the_best_are_kept() {
    let project = project();
    // The policy overfits at this rate, so its best comes early.
    project.run(&format!("{EVERY_STEP} train.eval_every=1 train.keep_last=2 train.keep_best=eval_logps/chosen optimizer.lr=0.05"));
    let values = project.metric("run", "eval_logps/chosen");
    let best = 1 + (0..12).rev().max_by(|&one, &other| values[one].total_cmp(&values[other])).unwrap();
    assert!(best < 10);
    assert_eq!(
        project.names("run/checkpoints").into_iter().collect::<std::collections::BTreeSet<_>>(),
        [best, 11, 12].map(|step| format!("step-{step}")).into()
    );
    assert_eq!(
        project.json("run/run.json")["best"],
        serde_json::json!({
            "metric": "eval_logps/chosen",
            "value": values[best - 1],
            "step": best,
            "checkpoint": format!("checkpoints/step-{best}"),
        })
    );
}

#[test]
fn the_count_of_trained_tokens_covers_the_steps_before_a_resume() {
    let project = project();
    project.start("dpo train.max_time=1ms --ranks 2").ends_with(75, &[]);
    project.run("dpo");
    let (speeds, seconds) = (project.metric("run", "tokens_per_second"), project.metric("run", "seconds"));
    let tokens: f64 = speeds.iter().zip(seconds).map(|(speed, seconds)| speed * seconds).sum();
    assert_eq!(project.json("run/run.json")["trained_tokens"], tokens.round() as u64);
}

#[test]
fn what_a_user_puts_among_the_checkpoints_is_neither_removed_nor_resumed() {
    let project = project();
    let line = "dpo train.save_every=1 train.keep_last=1 output.cache_dir=run/cache";
    project.start(&format!("{line} train.max_time=1ms")).ends_with(75, &[]);
    project.run("dpo output.dir=other optimizer.lr=0.1");
    project.copy("other/checkpoints/step-4", "run/checkpoints/step-4");
    project.refuses(line, &["step-4 belongs to another run"]);

    fs::rename(project.path("run/checkpoints/step-4"), project.path("run/checkpoints/step-4.bak")).unwrap();
    project.write("run/checkpoints/step-1/notes.txt", "mine");
    project.start(line).ends_with(0, &["step 1 is kept"]);
    assert_eq!(project.names("run/checkpoints"), ["step-1", "step-4", "step-4.bak"]);
    fs::remove_file(project.path("run/checkpoints/step-1/notes.txt")).unwrap();
    project.run("sft --overwrite train.save_every=never");
    assert_eq!(project.names("run/checkpoints"), ["step-4.bak"]);
}

#[test]
fn a_time_limit_stops_and_saves_and_time_alone_saves() {
    let project = project();
    project.run("dpo output.dir=unbroken train.save_every=1ns train.keep_last=9");
    assert_eq!(project.names("unbroken/checkpoints"), ["step-1", "step-2", "step-3", "step-4"]);
    for step in 1..=3 {
        // A job script has the same flags each time.
        project
            .start("dpo train.max_time=1ms --overwrite")
            .ends_with(75, &[&format!("stopped after step {step} of 4")]);
    }
    project.run("dpo");
    assert_eq!(project.history("run"), project.history("unbroken"));
}

#[test]
fn a_checkpoint_exports_in_each_type_and_in_shards() {
    let project = project();
    project.run("sft model.path=fixtures/untied train.max_steps=1 --ranks 3");
    for (dtype, kind) in [("fp32", Kind::Float), ("bf16", Kind::BFloat16), ("fp16", Kind::Half)] {
        project.run(&format!(
            "export run/checkpoints/step-1 --output {dtype} --dtype {dtype} --shard-size 30KB"
        ));
        let exported = project.weights(dtype);
        let index = project.json(&format!("{dtype}/model.safetensors.index.json"));
        for (name, exact) in project.weights("run/model") {
            assert!(exported[&name].kind() == kind && exported[&name].equal(&exact.to_kind(kind)));
            assert!(
                project
                    .weights(&format!("{dtype}/{}", index["weight_map"][&name].as_str().unwrap()))
                    .contains_key(&name)
            );
        }
    }
    project.refuses("export run --output fp32", &["exists already"]);
    project.refuses("export fixtures/tied --output out", &["not a checkpoint"]);
}

/// tests/fixtures/checkpoint-v1 must never be written again: it stands for what users have on disk.
#[test]
fn a_checkpoint_of_format_1_resumes_and_exports() {
    let project = Project::new();
    project.copy(repository("tests/fixtures/checkpoint-v1/."), ".");
    project.run("export run/checkpoints/step-2 --output exported");
    assert!(project.distance("exported", "model") > 1e-3);
    project.start("dpo").ends_with(0, &["resuming after step 2"]);
    for name in ["loss", "grad_norm", "learning_rate"] {
        assert_close(&project.metric("run", name), &project.metric("unbroken", name), 1e-4);
    }
}

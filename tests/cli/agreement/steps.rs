//! A step's result does not depend on how it is split, or on where the reference's values come from.

use std::f64::consts::LN_2;

use serde_json::json;

use crate::project::*;

fn loss_and_norm(project: &Project, line: &str) -> Vec<f64> {
    project.run(&format!("{line} --overwrite"));
    [project.metric("run", "loss"), project.metric("run", "grad_norm")].concat()
}

#[test]
fn short_and_long_answers_weigh_by_token_however_they_are_packed() {
    let project = Project::new();
    project.write("rows.csv", "prompt,completion\nOne:,<|im_end|>\nNine:,^@^@^@^@\n");
    let line = "sft data.train=rows.csv data.template=none";
    let together = loss_and_norm(&project, line);
    assert_close(&loss_and_norm(&project, &format!("{line} train.micro_tokens=1")), &together, 1e-5);
    assert_close(&loss_and_norm(&project, &format!("{line} --ranks 2")), &together, 1e-5);

    project.run("logprobs data.train=rows.csv data.template=none --output scores.jsonl");
    let scores = project.lines("scores.jsonl");
    assert_eq!([&scores[0]["completion_tokens"], &scores[1]["completion_tokens"]], [1, 9]);
    assert_close(
        &together[..1],
        &[-scores.iter().map(|row| row["ref_logps"].as_f64().unwrap()).sum::<f64>() / 10.0],
        1e-5,
    );
}

#[test]
fn a_last_short_batch_is_averaged_over_its_own_rows() {
    let project = Project::new();
    project.write("rows.csv", format!("prompt,chosen,rejected\n{}", "Why?,Because.,No.\n".repeat(5)));
    for command in ["dpo reference.path=fixtures/other", "sft"] {
        let values = loss_and_norm(
            &project,
            &format!("{command} data.train=rows.csv train.batch_size=2 optimizer.lr=0"),
        );
        assert_close(&values, &[[values[0]; 3], [values[3]; 3]].concat(), 1e-5);
    }
}

#[test]
fn one_row_on_three_ranks_matches_one_rank() {
    let project = Project::new();
    project.write("row.csv", "prompt,chosen,rejected\nWhy?,Because.,No.\n");
    let line = "dpo data.train=row.csv data.eval=row.csv train.epochs=3 reference.cache=false";
    assert_close(
        &loss_and_norm(&project, &format!("{line} --ranks 3")),
        &loss_and_norm(&project, line),
        1e-5,
    );
}

#[test]
fn the_first_bf16_loss_is_ln_2_live_cached_and_with_dropout() {
    let project = Project::new();
    project.model_with("tied", json!({ "attention_dropout": 0.5, "eos_token_id": [2, 1] }));
    project.run("logprobs train.precision=bf16 --output fills-the-cache.csv");
    for (settings, is_loaded) in [("reference.cache=false", true), ("", false), ("model.path=model", true)] {
        project.run(&format!("dpo train.precision=bf16 train.max_steps=2 --ranks 2 --overwrite {settings}"));
        let first = &project.lines("run/metrics.jsonl")[0];
        assert_close(&project.metric("run", "loss")[..1], &[LN_2], 1e-7);
        assert_eq!([&first["rewards/chosen"], &first["rewards/rejected"]], [0.0, 0.0]);
        assert_eq!(project.json("run/run.json")["models"]["reference"]["loaded"], is_loaded, "{settings}");
    }
}

#[test]
fn the_cache_changes_no_loss_and_spares_later_epochs_the_reference() {
    let project = Project::new();
    let line = "dpo model.persist_budget=0 reference.path=fixtures/other train.epochs=3 --ranks 2";
    let gathers = || project.json("run/run.json")["models"]["reference"]["gathers"].as_u64();
    let live = loss_and_norm(&project, &format!("{line} reference.cache=false"));
    let live_gathers = gathers().unwrap();
    assert_close(&loss_and_norm(&project, line), &live, 1e-4);
    assert!(gathers().unwrap() < live_gathers / 2);
    assert_close(&loss_and_norm(&project, line), &live, 1e-4);
    assert_eq!(gathers(), None);
    // Other weights must not be served these values.
    let other = loss_and_norm(&project, "dpo reference.path=fixtures/untied train.epochs=3");
    assert!((other[0] - live[0]).abs() > 1e-2);
}

#[test]
fn a_step_that_is_not_finite_is_skipped_and_several_stop_the_run() {
    let project = Project::new();
    let line = "sft model.path=fixtures/poisoned data.train=rows.csv data.shuffle=false train.batch_size=2 \
        optimizer.schedule=constant --ranks 2 --overwrite";
    project.write("rows.csv", "prompt,completion\na,b\nc,d\ne,f\n~,g\nh,i\nj,k\n");
    project.start(line).ends_with(0, &["step 2 is skipped", "rows 3\n"]);
    assert_eq!(project.lines("run/metrics.jsonl")[1]["skipped"], true);
    let with_skip = project.metric("run", "loss");
    project.write("rows.csv", "prompt,completion\na,b\nc,d\nh,i\nj,k\n");
    project.run(line);
    assert_eq!(project.metric("run", "loss"), with_skip);

    project.write("rows.csv", format!("prompt,completion\n{}", "~,a\n".repeat(20)));
    project.start(line).ends_with(1, &["step 5 is skipped", "5 in a row"]);
    assert_eq!(project.names("run/checkpoints"), ["step-5"]);
}

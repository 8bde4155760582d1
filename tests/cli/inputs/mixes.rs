//! Weighted mixes, limits, splits, named held-out sets, and the checks that `zrl data` shares with training.

use serde_json::Value;

use crate::project::*;

/// Makes a project with a.csv and b.csv, which have ten rows each.
fn project() -> Project {
    let project = Project::on(TestDevice::Cpu);
    for name in ["a", "b"] {
        let rows: String = (0..10).map(|row| format!("{name} {row}?,{}\n", name.repeat(row + 1))).collect();
        project.write(&format!("{name}.csv"), format!("prompt,completion\n{rows}"));
    }
    project
}

fn row_numbers(project: &Project, keys: &str) -> Vec<u64> {
    let lines = project.run(&format!("data --json {keys}")).stdout;
    lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["row"].as_u64().unwrap()).collect()
}

#[test]
fn a_weight_repeats_rows_and_a_limit_takes_the_first() {
    let project = project();
    let mix = r#"data.train=[{path="a.csv",weight=2.5},{path="b.csv",limit=3}]"#;
    let rows = row_numbers(&project, mix);
    let times = |row| rows.iter().filter(|&&other| other == row).count();
    assert!((0..10).all(|row| (2..=3).contains(&times(row))));
    assert_eq!(rows[25..], [10, 11, 12]);

    let held_out = row_numbers(&project, &format!("{mix} data.eval=0.3 --held-out"));
    assert_eq!(held_out.len(), 4);
    assert!(row_numbers(&project, &format!("{mix} data.eval=0.3")).iter().all(|row| !held_out.contains(row)));

    project.start(&format!("sft {mix} train.max_time=1ms")).ends_with(75, &[]);
    project.refuses(&format!("sft {}", mix.replace("2.5", "2")), &["data.train differs"]);
    project.run(&format!("sft {mix}"));
    assert_eq!(project.metric("run", "examples").iter().sum::<f64>(), 28.0);
    project.refuses(r#"data data.train={path="a.csv",weight=0}"#, &["weight of a.csv"]);
    project.refuses(r#"data data.train={path="a.csv",wieght=2}"#, &["wieght"]);
}

#[test]
fn named_held_out_sets_are_reported_apart_and_from_the_start() {
    let project = project();
    let line = "sft data.train=a.csv train.eval_on_start=true data.keep_eval_overlap=true";
    project.run(&format!(
        r#"{line} data.eval={{maths="b.csv",chat="a.csv"}} train.keep_best=eval_maths_loss --ranks 2"#
    ));
    let first = &project.lines("run/metrics.jsonl")[0];
    assert_eq!([&first["step"], &first["eval_examples"], &first["eval_maths_examples"]], [0, 20, 10]);
    for (name, file) in [("maths", "b.csv"), ("chat", "a.csv")] {
        project.run(&format!("{line} data.eval={file} output.dir={name}"));
        assert_eq!(project.metric(name, "eval_loss").len(), 2);
        assert_close(
            &project.metric("run", &format!("eval_{name}_loss")),
            &project.metric(name, "eval_loss"),
            1e-4,
        );
    }
    let untrained: Value =
        serde_json::from_str(&project.run("eval data.train=a.csv data.eval=b.csv --samples 0 --json").stdout)
            .unwrap();
    assert_close(
        &project.metric("maths", "eval_loss")[..1],
        &[untrained["eval_loss"].as_f64().unwrap()],
        1e-5,
    );
    project.refuses(line, &["train.eval_on_start needs data.eval"]);
}

#[test]
fn a_saved_data_sets_splits_are_chosen_by_name() {
    let project = project();
    let saved = "data.train=fixtures/tables/splits";
    assert_eq!(row_numbers(&project, &format!("{saved} data.split=test")).len(), 2);
    assert_eq!(
        row_numbers(
            &project,
            &format!("{saved} data.eval_split=test data.keep_eval_overlap=true --held-out")
        )
        .len(),
        2
    );
    project.refuses(&format!("data {saved} data.split=other"), &["train", "test"]);
    project.refuses("data data.train=a.csv data.eval_split=test", &["a.csv has no split"]);
}

#[test]
fn zrl_data_refuses_the_rows_that_the_rewards_could_not_grade() {
    let project = project();
    let keys = |column: &str| {
        format!(
            r#"data.train=fixtures/prompts/rows.parquet grpo.rewards=[{{kind="number",column="{column}"}}]"#
        )
    };
    for command in ["data", "grpo generation.max_tokens=2"] {
        project.refuses(
            &format!("{command} {}", keys("answer")),
            &["has no `answer`", "reward_model.ground_truth"],
        );
        project.run(&format!("{command} {}", keys("reward_model.ground_truth")));
    }
}

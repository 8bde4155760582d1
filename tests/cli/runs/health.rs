//! Runs that cannot learn, which must stop and say why.

use crate::project::*;

const FLAT: &str = "grpo grpo.rewards=[{kind='regex',pattern='never_written'}] generation.max_tokens=2";

#[test]
fn a_run_whose_rewards_are_always_equal_saves_and_stops_early_until_the_check_is_lifted() {
    let project = Project::new();
    let line = format!("{FLAT} --ranks 2 grpo.beta=0.1 train.batch_size=6 train.max_steps=80");
    project.start(&line).ends_with(1, &["has had a gradient", "equal or None", "train.health_check"]);
    assert!((50..80).contains(&project.metric("run", "loss").len()) && !project.path("run/model").exists());
    project
        .start(&format!("{line} train.health_check=false"))
        .ends_with(0, &["resuming after step", "learned nothing"]);
}

#[test]
fn a_short_run_without_a_gradient_exports_no_model_however_often_it_is_started() {
    let project = Project::new();
    for _ in 0..2 {
        project
            .start(&format!("{FLAT} train.max_steps=10"))
            .ends_with(1, &["none of 10 steps has had a gradient"]);
    }
    assert!(!project.path("run/model").exists());
}

#[test]
fn data_that_has_lost_most_of_its_rows_is_refused() {
    let project = Project::new();
    let rows: String =
        (0..30).map(|row| format!("Q{row},Yes,{}\n", if row < 20 { "Yes" } else { "No" })).collect();
    project.write("equal.csv", format!("prompt,chosen,rejected\n{rows}"));
    project
        .refuses("dpo data.train=equal.csv", &["of 30 rows, 20 are dropped because chosen equals rejected"]);
    project.run("dpo data.train=equal.csv train.health_check=false");
}

#[test]
fn a_template_from_which_no_model_can_learn_to_stop_is_refused() {
    let project = Project::new();
    project.write("endless.jinja", "{% for message in messages %}{{ message.content }} {% endfor %}");
    project.refuses("sft data.template=endless.jinja", &["cannot learn to stop", "train.health_check"]);
}

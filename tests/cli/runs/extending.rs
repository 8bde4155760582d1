//! Going on from a finished run: with more steps in its own folder, or as the start of the next stage.

use rustix::process::Signal;
use serde_json::json;

use crate::project::*;

const CONSTANT: &str = "dpo optimizer.schedule=constant optimizer.warmup=2 data.eval=0.2";

#[test]
fn an_extended_run_is_the_longer_run_and_keeps_its_earlier_model() {
    let project = Project::new();
    project.run(&format!("{CONSTANT} train.max_steps=3"));
    project.copy("run/model", "first");
    project.refuses(&format!("{CONSTANT} train.max_steps=2"), &["train.max_steps is 3 there"]);
    project.refuses(&format!("{CONSTANT} train.max_steps=9 optimizer.lr=1e-2"), &["optimizer.lr"]);

    // The extension is killed before it has a checkpoint of its own.
    let longer = format!("{CONSTANT} train.epochs=40");
    let killed = project.start(&longer);
    project.wait_for_steps("run", 5);
    signal(killed.id(), Signal::KILL);
    killed.end();
    project.start(&longer).ends_with(0, &["resuming after step 3"]);
    project.start(&longer).ends_with(0, &["finished already"]);

    project.run(&format!("{longer} output.dir=unbroken"));
    assert_close(&project.metric("run", "loss"), &project.metric("unbroken", "loss"), 1e-4);
    assert!(project.distance("run/model", "unbroken/model") < 1e-4);
    assert_eq!(project.distance("run/model-step-3", "first"), 0.0);
    assert_eq!(project.json("run/run.json")["extended_after"], json!([3]));
}

#[test]
fn an_extension_has_the_learning_rates_of_its_new_length_and_needs_a_checkpoint() {
    let project = Project::new();
    for steps in [2, 4, 5] {
        project.run(&format!("sft optimizer.lr=1e-2 train.max_steps={steps}"));
    }
    assert_close(&project.metric("run", "learning_rate"), &[1e-2, 5e-3, 5e-3, 2.5e-3, 2e-3], 1e-9);

    project.run("sft train.max_steps=1 train.save_every=never output.dir=unsaved");
    project
        .refuses("sft train.max_steps=2 output.dir=unsaved", &["cannot be extended", "model.path=unsaved"]);
    assert!(project.path("unsaved/model").exists());
}

#[test]
fn a_card_traces_the_stages_before_its_run() {
    let project = Project::new();
    project.run("sft lora.rank=4 output.dir=first");
    project.run("dpo model.path=first output.dir=second");
    project.run("kto model.path=second output.dir=third");
    let card = std::fs::read_to_string(project.path("third/model/README.md")).unwrap();
    let stages: Vec<_> = card.lines().filter(|line| line.starts_with("- Earlier stage")).collect();
    assert!(
        matches!(stages[..], [first, second] if first.contains("`zrl sft`") && second.contains("`zrl dpo`")),
        "{card}"
    );
}

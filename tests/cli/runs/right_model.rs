//! Each command hands over the model that the user has meant, and loses none on the way.

use std::fs;

use tch::{Kind, Tensor};

use crate::project::*;

#[test]
fn a_replaced_run_stays_whole_until_the_new_one_has_a_model() {
    let project = Project::new();
    project.run("dpo");
    project.copy("run", "finished");
    project.start("dpo --overwrite train.max_time=1ms").ends_with(75, &["replaces", "run/replaced-run"]);
    project.start("dpo --overwrite train.max_time=1ms optimizer.lr=1e-3").ends_with(75, &[]);
    assert_eq!(project.distance("run/replaced-run/model", "finished/model"), 0.0);
    assert_eq!(project.history("run/replaced-run"), project.history("finished"));
    project.run("export run/replaced-run --output again");
    project.refuses(
        "dpo --overwrite model.path=run/replaced-run/model lora.rank=2",
        &["is an input of this run"],
    );

    project.run("dpo --overwrite optimizer.lr=1e-3");
    assert_eq!(project.names("run"), project.names("finished"));
}

#[test]
fn an_edited_reward_program_is_another_run() {
    let project = Project::new();
    let line = "grpo grpo.rewards=[{kind='program',command=['sh','grade.sh']}] generation.max_tokens=2 train.max_steps=2";
    project.write("grade.sh", "awk '{ print NR % 2 }'");
    project.run(line);
    project.start(line).ends_with(0, &["finished already"]);
    project.write("grade.sh", "awk '{ print NR % 3 }'");
    project.refuses(line, &["holds another run", "grade.sh"]);
}

#[test]
fn a_runs_folder_exports_its_finished_model_whatever_its_last_checkpoint() {
    for adapter in ["", "lora.rank=2"] {
        let project = Project::new();
        let line = format!("sft train.save_every=never {adapter}");
        project.start(&format!("{line} train.max_time=1ms")).ends_with(75, &[]);
        project.run(&line);
        project.run("export run --output exported");
        assert_eq!(project.distance("exported", "run/model"), 0.0);
        project.refuses(&format!("{line} output.dtype=bf16"), &["zrl export run --dtype bf16"]);
    }
}

#[test]
fn a_finished_run_is_exported_again_in_another_dtype() {
    let project = Project::new();
    project.run("sft");
    let history = project.history("run");
    project.run("sft output.dtype=bf16");
    assert!(project.weights("run/model").values().all(|weights| weights.kind() == Kind::BFloat16));
    assert_eq!(project.history("run"), history);
    project.start("sft output.dtype=bf16").ends_with(0, &["finished already"]);
}

#[test]
fn a_merge_keeps_an_update_that_is_far_below_the_spacing_of_bf16() {
    let project = Project::new();
    project.model_with("tied", serde_json::json!({ "intermediate_size": 4096 }));
    project.run("sft model.path=model model.init=random train.max_steps=1 output.dtype=bf16 output.dir=base");
    project.run("sft model.path=base/model lora.rank=8 optimizer.lr=1e-5 train.max_steps=2");
    let base = project.weights("base/model");
    let change = |folder: &str| {
        let weights = project.weights(folder);
        let changes = weights
            .values()
            .zip(base.values())
            .map(|(new, old)| (new.to_kind(Kind::Double) - old).flatten(0, -1));
        Tensor::cat(&changes.collect::<Vec<_>>(), 0)
    };
    project.run("export run/model --merge --dtype fp32 --output exact");
    for (folder, flags, words) in [("auto", "", "in fp32"), ("bf16", "--dtype bf16", "stochastically")] {
        let stderr = project
            .start(&format!("export run/model --merge {flags} --output {folder}"))
            .ends_with(0, &[words])
            .stderr;
        let update = change("exact");
        let share = (change(folder).dot(&update) / update.dot(&update)).double_value(&[]);
        assert!(
            (0.95..1.05).contains(&share) && stderr.contains(&format!("keeps {:.1}%", 100.0 * share)),
            "{share}: {stderr}"
        );
    }
    assert!(project.weights("bf16").values().all(|weights| weights.kind() == Kind::BFloat16));
}

#[test]
fn an_adapter_is_refused_on_a_base_that_has_been_trained_again_unless_that_is_named() {
    let project = Project::new();
    project.run("sft train.max_steps=1 output.dir=base");
    project.run("sft model.path=base/model lora.rank=2 train.max_steps=1 output.dir=adapter");
    project.run("sft train.max_steps=2 output.dir=base --overwrite");
    for line in [
        "export adapter/model --merge --output merged",
        "generate adapter --prompt Why? --max-tokens 2",
        "eval model.path=adapter data.eval=0.2",
        "dpo model.path=adapter",
        "dpo model.path=adapter model.quantize=nf4",
        "reward model.path=adapter",
    ] {
        project.refuses(line, &["trained on other weights", "--base"]);
    }
    project
        .start("export adapter/model --merge --base base/model --output merged")
        .ends_with(0, &["warning"]);
    project
        .start("dpo model.path=base/model model.adapter=adapter train.max_steps=1")
        .ends_with(0, &["warning"]);
}

#[test]
fn an_adapter_on_a_checkpoint_outlives_the_cache_and_that_checkpoint() {
    let project = Project::new();
    project.run("sft train.max_steps=1 output.dir=first");
    project.run("sft model.path=first/checkpoints/step-1 lora.rank=2 train.max_steps=1 --ranks 2");
    project.run("cache prune --exports");
    fs::remove_dir_all(project.path("first")).unwrap();
    project.run("export run --merge --output merged");
    project.run("generate run --prompt Why? --max-tokens 2");
}

//! The objectives on given answers against TRL, a reference that follows the policy, and reward models.

use serde_json::Value;
use tch::Tensor;

use super::numbers::assert_matches_trl;
use crate::project::*;

/// After one update without clipping, the first moment is a tenth of the gradient.
fn gradient(project: &Project, name: &str) -> Tensor {
    let folder = "run/checkpoints/step-1";
    let parts = project.names(folder).into_iter().filter(|file| file.starts_with("rank-"));
    let pieces = parts.filter_map(|file| {
        project.weights(&format!("{folder}/{file}")).remove(&format!("first_moment/{name}"))
    });
    Tensor::cat(&pieces.collect::<Vec<_>>(), 0) * 10.0
}

fn assert_each_case_matches_trl(options: &str) {
    let cases = Project::new().json("fixtures/objectives.json");
    for case in cases.as_array().unwrap() {
        let project = Project::new();
        let keys: Vec<_> =
            case["keys"].as_object().unwrap().iter().map(|(key, value)| format!("{key}={value}")).collect();
        let command = case["command"].as_str().unwrap();
        let keys = keys.join(" ");
        project.run(&format!(
            "{command} reference.path=fixtures/other data.shuffle=false train.max_steps=1 optimizer.clip=0 {keys} {options}"
        ));
        let ours = project.lines("run/metrics.jsonl").remove(0);
        let of_step =
            [&["step", "grad_norm", "learning_rate", "epoch", "examples"][..], &TIMED_METRICS].concat();
        for (name, value) in
            ours.as_object().unwrap().iter().filter(|(name, _)| !of_step.contains(&name.as_str()))
        {
            let ours = value.as_f64().unwrap();
            let theirs = case["metrics"][name].as_f64().unwrap();
            assert!(
                (ours - theirs).abs() < 1e-4 * theirs.abs().max(1.0),
                "{keys}: {name} is {ours} and not {theirs}"
            );
        }
        let theirs = project.weights(&format!("fixtures/{}", case["gradients"].as_str().unwrap()));
        let ours: Vec<_> = theirs.keys().map(|name| gradient(&project, name)).collect();
        let theirs = Tensor::cat(&theirs.values().map(|values| values.view([-1])).collect::<Vec<_>>(), 0);
        let error = ((Tensor::cat(&ours, 0) - &theirs).norm() / theirs.norm()).double_value(&[]);
        assert!(error < 2e-4, "{keys}: the gradient is off by {error}");
    }
}

#[test]
fn each_loss_has_trls_metrics_and_gradient_on_one_rank() {
    assert_each_case_matches_trl("");
}

#[test]
fn each_loss_has_trls_metrics_and_gradient_on_three_ranks_with_small_packs() {
    assert_each_case_matches_trl("--ranks 3 train.micro_tokens=60");
}

#[test]
fn held_out_metrics_that_couple_rows_do_not_depend_on_ranks() {
    let project = Project::new();
    project.copy(repository("data/preferences.csv"), "many.csv");
    for method in ["--for dpo dpo.loss=['aot','sft']", "--for dpo dpo.loss=orpo", "--for kto"] {
        let [one, three] = [1, 3].map(|ranks| {
            let line = format!("eval {method} reference.path=fixtures/other data.eval=many.csv --samples 0 --json --ranks {ranks}");
            serde_json::from_str::<Value>(&project.run(&line).stdout).unwrap()["eval_loss"].as_f64().unwrap()
        });
        assert_close(&[three], &[one], 1e-5);
    }
}

#[test]
fn simpo_and_orpo_load_no_reference() {
    for loss in ["simpo", "orpo"] {
        let project = Project::new();
        project.run(&format!("dpo dpo.loss={loss} reference.path=nowhere train.max_steps=1"));
        assert!(project.json("run/run.json")["models"].get("reference").is_none());
    }
}

const FOLLOWING: &str = "dpo reference.path=fixtures/other reference.sync_every=3 reference.sync_alpha=0.4";

#[test]
fn a_reference_that_follows_the_policy_gives_trls_run() {
    assert_matches_trl("tr-dpo", &format!("{FOLLOWING} reference.persist_budget=1MB"), &["rewards/chosen"]);
}

#[test]
fn a_reference_that_has_moved_is_resumed_on_other_ranks() {
    let project = Project::new();
    let line =
        format!("{FOLLOWING} train.epochs=2 train.save_every=4 train.freeze=mlp reference.offload=disk");
    project.run(&format!("{line} --ranks 2"));
    project.copy("run", "whole");
    for path in ["run/model", "run/checkpoints/step-8"] {
        std::fs::remove_dir_all(project.path(path)).unwrap();
    }
    assert!(project.run(&format!("{line} --ranks 3")).stderr.contains("resuming after step 4"));
    assert_close(&project.metric("run", "loss"), &project.metric("whole", "loss"), 1e-4);
    project.refuses(&format!("{line} reference.sync_every=2"), &["reference.sync_every is 3 there"]);
}

#[test]
fn transformers_and_peft_load_reward_models_and_score_alike() {
    let project = Project::new();
    project.write("rows.jsonl", project.run("data --json").stdout);
    let mut models = Vec::new();
    let mut margins = Vec::new();
    for (name, options) in [
        ("tied", "--ranks 3 train.last_layers=1"),
        ("qwen2", "lora.rank=2 --ranks 2"),
        ("gemma3", ""),
        ("mixtral", "train.router_aux_loss=0.1"),
        ("phi3", ""),
    ] {
        project.run(&format!(
            "reward model.path=fixtures/{name} data.eval=fixtures/pairs.csv output.dir={name} {options}"
        ));
        let merges = if options.contains("lora") { "--merge" } else { "" };
        project.run(&format!("export {name} {merges} --output {name}-exported"));
        models.extend([format!("{name}/model"), format!("{name}-exported")]);
        margins.extend([project.metric(name, "eval_margin")[0]; 2]);
    }
    project.run("export qwen2/model --merge --output merged");
    assert!(project.distance("merged", "qwen2-exported") < 1e-6);
    let line = "eval model.path=fixtures/qwen2 model.adapter=qwen2/model data.eval=fixtures/pairs.csv --json";
    let evaluated: Value = serde_json::from_str(&project.run(line).stdout).unwrap();
    assert_close(
        &[evaluated["eval_margin"].as_f64().unwrap()],
        &project.metric("qwen2", "eval_margin"),
        1e-5,
    );

    let theirs: Vec<f64> = serde_json::from_str(&project.python("tests/score_rewards.py", &models)).unwrap();
    assert_close(&margins, &theirs, 1e-4);
    project.refuses("dpo model.path=tied/model", &["is a reward model"]);
    project.refuses("reward model.path=fixtures/t5", &["only a decoder"]);
}

#[test]
fn a_new_head_is_the_same_on_any_ranks_and_has_a_rate_of_its_own() {
    let project = Project::new();
    let line = "reward train.max_steps=2 optimizer.lr=0 reward.head_lr=0.1";
    project.run(line);
    project.run(&format!("{line} output.dir=split --ranks 3"));
    assert!(project.distance("run/model", "split/model") < 1e-4);
    let mut trained = project.weights("run/model");
    let start = project.weights("fixtures/tied");
    assert!(trained.remove("score.weight").unwrap().abs().max().double_value(&[]) > 0.1);
    assert!(trained.iter().all(|(name, values)| values.equal(&start[name])));
}

#[test]
fn labels_are_read_in_the_usual_spellings_and_pairs_count_as_one_of_each() {
    let project = Project::new();
    project.write("rows.csv", "question,answer,Label\nA?,a,TRUE\nB?,b,0\nC?,c, bad\nD?,d,1.0\n");
    let rows = project.run("data --for kto data.train=rows.csv --json").stdout;
    let labels =
        rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["label"].as_bool().unwrap());
    assert!(labels.eq([true, false, false, true]));
    project.write("rows.csv", "question,answer,label\nA?,a,true\nB?,b,maybe\n");
    project.refuses("kto data.train=rows.csv", &["line 3", "\"maybe\""]);
    project.write("rows.csv", "question,answer,verdict\nA?,a,true\n");
    project.refuses("kto data.train=rows.csv", &["label = \"verdict\""]);

    project.run("kto reference.path=fixtures/other train.max_steps=1");
    project.run("dpo reference.path=fixtures/other train.max_steps=1 output.dir=paired");
    for name in ["rewards/chosen", "rewards/rejected", "rewards/margins"] {
        assert_close(&project.metric("run", name), &project.metric("paired", name), 1e-5);
    }
}

#[test]
fn settings_that_cannot_work_together_are_refused() {
    let project = Project::new();
    for (line, words) in [
        ("dpo dpo.loss=sigmod", "`sigmoid`"),
        ("dpo dpo.loss=['sigmoid','ipo'] dpo.loss_weights=[1]", "one weight for each"),
        ("dpo dpo.loss=['sigmoid','simpo']", "no reference"),
        ("dpo dpo.loss=exo_pair", "label_smoothing"),
        ("dpo dpo.loss=aot dpo.use_weighting=true", "aot"),
        ("dpo reference.sync_every=2 lora.rank=2", "adapter"),
        ("dpo reference.sync_every=2 reference.sharding=replicated", "same sharding"),
        ("dpo reference.sync_every=2 reference.path=fixtures/untied", "same parameters"),
        ("sft reference.sync_every=2", "no reference"),
        ("kto train.batch_size=1", "at least 2"),
    ] {
        project.refuses(line, &[words]);
    }
    assert!(
        project
            .run("dpo dpo.label_smoothing=0.1 train.max_steps=1")
            .stderr
            .contains("changes only the losses")
    );
}

#[test]
fn a_reference_in_bf16_takes_a_share_too_small_for_that_precision() {
    let project = Project::new();
    project.run("dpo train.precision=bf16 train.last_layers=1 reference.sync_every=1 reference.sync_alpha=0.01 train.max_steps=1");
    let saved = |file: &str| project.weights(&format!("run/checkpoints/step-1/{file}.safetensors"));
    let name = "model.norm.weight";
    let start = project.weights("fixtures/tied");
    let [policy, reference] = ["rank-00000", "rank-00000-frozen"]
        .map(|file| &saved(file)[&format!("master/{name}")] - &start[name]);
    assert!(
        policy.abs().min().double_value(&[]) > 1e-3 && reference.allclose(&(policy * 0.01), 0.0, 3e-7, false)
    );
}

#[test]
fn ktos_held_out_margin_is_between_the_means_of_all_rows_even_if_they_are_sorted() {
    let project = Project::new();
    project.write("rows.csv", "prompt,completion,label\nA?,a,1\nB?,b,1\nC?,c,1\nD?,d,0\n");
    project
        .run("kto data.train=rows.csv data.eval=rows.csv train.batch_size=2 reference.path=fixtures/other");
    let [chosen, rejected, margin] = ["chosen", "rejected", "margins"]
        .map(|name| project.metric("run", &format!("eval_rewards/{name}"))[0]);
    assert_close(&[margin], &[chosen - rejected], 1e-12);
}

#[test]
fn a_margin_must_be_a_number_and_only_a_reward_model_reads_it() {
    let project = Project::on(TestDevice::Cpu);
    project.write("rows.csv", "prompt,chosen,rejected,Margin\nWhy?,So.,No.,1.5\nHow?,So.,No.,\n");
    let printed = project.run("data --json --for reward data.train=rows.csv").stdout;
    let margins: Vec<_> =
        printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["margin"].clone()).collect();
    assert_eq!(margins, [1.5, 0.0]);

    project.write("rows.csv", "prompt,chosen,rejected,margin\nWhy?,So.,No.,wide\n");
    project.refuses("data --for reward data.train=rows.csv", &["line 2", "a margin is a number"]);
    project.run("data --for reward data.train=rows.csv data.columns.margin=");
    project.run("data --for dpo data.train=rows.csv");
}

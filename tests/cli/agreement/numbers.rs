//! Whole runs against TRL, and scores against transformers.

use serde_json::Value;

use crate::project::*;

const AS_TRL: &str = "data.shuffle=false data.eval=fixtures/pairs.csv train.epochs=2 train.eval_every=3 \
    optimizer.warmup=2 optimizer.weight_decay=0.5";

const DPO: &str = "dpo reference.path=fixtures/other dpo.beta=0.05 optimizer.schedule=cosine";

pub fn assert_matches_trl(name: &str, line: &str, metrics: &[&str]) {
    for ranks in [
        "--ranks 1",
        "--ranks 2 train.micro_tokens=100 train.recompute=true",
        "--ranks 3 model.persist_budget=0",
    ] {
        let project = Project::new();
        project.run(&format!("{line} {AS_TRL} {ranks}"));
        assert_run_matches_trl(&project, name, metrics);
    }
}

fn assert_run_matches_trl(project: &Project, name: &str, metrics: &[&str]) {
    let trl = project.json(&format!("fixtures/{name}.json"));
    let theirs = |name: &str| {
        trl["steps"].as_array().unwrap().iter().map(|step| step[name].as_f64().unwrap()).collect::<Vec<_>>()
    };
    assert_close(&project.metric("run", "learning_rate"), &theirs("learning_rate"), 1e-12);
    for name in ["loss", "grad_norm"].iter().chain(metrics) {
        assert_close(&project.metric("run", name), &theirs(name), 1e-4);
    }
    assert_eq!(project.metric("run", "examples"), [7.0, 7.0, 7.0, 2.0].repeat(2));
    for name in ["loss"].iter().chain(metrics).map(|name| format!("eval_{name}")) {
        assert_close(&project.metric("run", &name)[2..], &[trl["evaluation"][&name].as_f64().unwrap()], 1e-4);
    }
    let ours = project.weights("run/model");
    for (name, theirs) in project.weights(&format!("fixtures/{name}.safetensors")) {
        assert!((&ours[&name] - theirs).abs().max().double_value(&[]) < 2e-4, "{name}");
    }
}

#[test]
fn dpo_gives_trls_metrics_and_weights() {
    let metrics = [
        "rewards/chosen",
        "rewards/rejected",
        "rewards/margins",
        "rewards/accuracies",
        "logps/chosen",
        "logps/rejected",
    ];
    assert_matches_trl("dpo", DPO, &metrics);
}

#[test]
fn four_ranks_in_groups_of_two_give_trls_run_and_save_one_copy_that_resumes_on_three() {
    let line = format!("{DPO} {AS_TRL} train.save_every=4 train.micro_tokens=100");
    for placement in ["model.persist_budget=auto", "model.offload=cpu reference.shard_ranks=node"] {
        let project = Project::new();
        project.run(&format!("{line} {placement} --ranks 4 model.shard_ranks=2"));
        assert_run_matches_trl(&project, "dpo", &["rewards/margins"]);
        let mut saved = 0;
        for file in project.names("run/checkpoints/step-4").iter().filter(|name| name.starts_with("rank-")) {
            let tensors =
                tch::Tensor::read_safetensors(project.path(&format!("run/checkpoints/step-4/{file}")));
            saved += tensors.unwrap().iter().map(|(_, tensor)| tensor.numel()).sum::<usize>();
        }
        assert_eq!(project.json("run/run.json")["models"]["policy"]["parameters"], saved / 3);

        for last in ["model", "checkpoints/step-8"] {
            std::fs::remove_dir_all(project.path(&format!("run/{last}"))).unwrap();
        }
        project.start(&format!("{line} --ranks 3")).ends_with(0, &["resuming after step 4"]);
        assert_run_matches_trl(&project, "dpo", &["rewards/margins"]);
    }
}

#[test]
fn sft_gives_trls_metrics_and_weights() {
    assert_matches_trl("sft", "sft model.path=fixtures/untied", &[]);
}

pub fn sums(project: &Project, file: &str) -> Vec<f64> {
    let sides =
        |line: &Value| ["ref_chosen_logps", "ref_rejected_logps"].map(|side| line[side].as_f64().unwrap());
    project.lines(file).iter().flat_map(sides).collect()
}

#[test]
fn logprobs_are_transformers_and_no_worse_in_bf16() {
    let project = Project::new();
    let theirs = project.json("fixtures/logprobs.json");
    let [exact, rounded]: [Vec<f64>; 2] =
        ["fp32", "bf16"].map(|key| serde_json::from_value(theirs[key].clone()).unwrap());
    project.run("logprobs reference.path=fixtures/untied --output exact.jsonl --ranks 2");
    assert_close(&sums(&project, "exact.jsonl"), &exact, 2e-6);
    project.run("logprobs reference.path=fixtures/untied --output rounded.jsonl train.precision=bf16");
    let error = |sums: &[f64]| sums.iter().zip(&exact).map(|(sum, exact)| (sum - exact).abs()).sum::<f64>();
    assert!((1e-2..1.25 * error(&rounded)).contains(&error(&sums(&project, "rounded.jsonl"))));
}

#[test]
fn a_uniform_model_scores_each_token_by_the_vocabulary_in_every_format() {
    let project = Project::new();
    project.write("rows.csv", "prompt,chosen,rejected\nWhy?,^,@\n,^,@\nA far longer prompt:,^,^\n");
    let line = "logprobs model.path=fixtures/uniform data.train=rows.csv data.template=none --output";
    for format in ["jsonl", "csv", "parquet", "arrow"] {
        project.run(&format!("{line} scores.{format}"));
    }
    assert_close(&sums(&project, "scores.jsonl"), &[-2.0 * 701_f64.ln(); 4], 1e-6);
    // pandas would give pyarrow a Python file, with which pyarrow's threads sometimes abort the interpreter's exit.
    let script = "import pandas as p, pyarrow.feather as f, pyarrow.parquet as q; \
        a = p.read_json('scores.jsonl', lines=True); print(*a.row, *a.chosen_tokens); \
        [p.testing.assert_frame_equal(a, b, check_dtype=False) \
        for b in (p.read_csv('scores.csv'), q.read_table('scores.parquet').to_pandas(), f.read_feather('scores.arrow'))]";
    let read =
        Running::new(project.program(repository(".venv/bin/python")).args(["-c", script])).ends_with(0, &[]);
    assert_eq!(read.stdout, "0 2 2 2\n");
}

#[test]
fn transformers_loads_a_tied_export_and_scores_it_alike() {
    let project = Project::new();
    project.run("dpo --ranks 2 train.max_steps=1");
    assert!(project.distance("run/model", "fixtures/tied") > 1e-3);
    project.run("export run --output shards --shard-size 40KB");
    project.run("logprobs model.path=run/model --output scores.csv");
    for model in ["run/model", "shards"] {
        let printed =
            project.python("scripts/compare_logprobs.py", [model, "fixtures/pairs.csv", "scores.csv"]);
        let errors: Value = serde_json::from_str(&printed).unwrap();
        assert!(errors["scores.csv"]["max_error"].as_f64().unwrap() < 1e-3, "{errors}");
    }
}

#[test]
fn eval_gives_the_metrics_that_the_run_ended_with() {
    let project = Project::new();
    let trained = project.run("dpo data.eval=0.3");
    assert!(trained.stdout.lines().last().unwrap().starts_with("eval_rewards/accuracies"));
    let line = "eval data.eval=0.3 model.path=run/model reference.path=fixtures/tied --json --ranks 2";
    let metrics: Value = serde_json::from_str(&project.run(line).stdout).unwrap();
    for name in ["eval_loss", "eval_rewards/margins", "eval_logps/chosen", "eval_examples"] {
        assert_close(&[metrics[name].as_f64().unwrap()], &project.metric("run", name), 1e-5);
    }
}

#[test]
fn gradients_that_are_reduced_in_bf16_differ_only_by_rounding() {
    let project = Project::new();
    for sharding in ["full", "replicated"] {
        let norm = |options: &str| {
            project.run(&format!("sft model.sharding={sharding} train.max_steps=1 {options} --overwrite"));
            project.metric("run", "grad_norm")[0]
        };
        let error = |ranks| {
            (norm(&format!("--ranks {ranks} train.reduce_dtype=bf16")) / norm(&format!("--ranks {ranks}"))
                - 1.0)
                .abs()
        };
        assert_eq!(error(1), 0.0);
        assert!((1e-7..4e-3).contains(&error(2)), "{sharding}");
    }
}

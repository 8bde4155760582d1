//! Expert and context parallelism in whole runs, and the planner's choice of them.

use serde_json::{Value, json};

use crate::inputs::recipes::{plan, with_recipe};
use crate::project::*;

const MIXTURE: &str =
    "model.path=fixtures/qwen3-moe train.batch_size=3 train.max_steps=2 train.save_every=never";
const BOTH: &str = "--ranks 2 model.expert_ranks=2 train.context_ranks=2";
const GRPO: &str = "grpo grpo.rewards=[{kind='regex',pattern='e'}] grpo.samples=3 generation.max_tokens=6";

/// Asserts that two runs have logged the same numbers, and have exported the same weights.
fn assert_same_run(project: &Project, one: &str, other: &str) {
    let [ours, theirs] = [one, other].map(|run| project.history(run));
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(&theirs) {
        for (name, value) in ours.as_object().unwrap().iter().filter(|(_, value)| value.is_number()) {
            let [ours, theirs] = [value, &theirs[name]].map(|value| value.as_f64().unwrap());
            assert!(
                (ours - theirs).abs() <= 1e-4 * theirs.abs().max(1.0),
                "{name} is {ours} in {one}, and {theirs} in {other}"
            );
        }
    }
    assert!(project.metric(one, "grad_norm")[0] > 0.0);
    assert!(project.distance(&format!("{one}/model"), &format!("{other}/model")) < 1e-4, "{one}");
}

fn assert_as_on_one_rank(project: &Project, line: &str, groups: &str) {
    // With so large an epsilon, an update is proportional to the gradient, and magnifies no rounding.
    let line = format!("{line} optimizer.epsilon=1 optimizer.lr=0.1 --overwrite");
    project.run(&format!("{line} output.dir=alone"));
    project.run(&format!("{line} {groups}"));
    assert_same_run(project, "run", "alone");
}

#[test]
fn objectives_on_rows_give_one_ranks_numbers() {
    let project = Project::new();
    for (objective, groups) in [
        (
            "dpo data.eval=0.2 dpo.use_weighting=true reference.cache=false",
            "--ranks 4 model.expert_ranks=4 train.context_ranks=2 reference.expert_ranks=2",
        ),
        ("dpo dpo.loss=aot reference.sync_every=1 reference.cache=false", BOTH),
        (
            "sft train.router_aux_loss=0.5 train.recompute=true",
            "--ranks 3 model.expert_ranks=3 train.context_ranks=3 train.tile_tokens=7",
        ),
        (
            "kto lora.rank=8 lora.target_parameters=experts",
            "--ranks 4 model.expert_ranks=2 model.shard_ranks=2 train.context_ranks=4",
        ),
        ("reward", BOTH),
    ] {
        assert_as_on_one_rank(&project, &format!("{objective} {MIXTURE}"), groups);
    }
}

#[test]
fn objectives_on_rollouts_give_one_ranks_numbers_and_sample_with_divided_experts() {
    let project = Project::new();
    for objective in [
        format!("{GRPO} generation.top_k=20 grpo.beta=0.1 data.eval=0.1"),
        "distill teacher.path=fixtures/mixtral generation.max_tokens=5".into(),
    ] {
        assert_as_on_one_rank(&project, &format!("{objective} {MIXTURE}"), BOTH);
        assert_eq!(project.json("run/run.json")["models"]["policy"]["expert_ranks"], 2);
    }
}

#[test]
fn a_checkpoint_resumes_under_any_other_arrangement() {
    let project = Project::new();
    let line =
        format!("dpo {MIXTURE} train.max_steps=4 train.save_every=1 optimizer.epsilon=1 optimizer.lr=0.1");
    project.run(&format!("{line} output.dir=unbroken"));
    for groups in [
        "--ranks 4 model.expert_ranks=2",
        "--ranks 3 model.expert_ranks=3 train.context_ranks=3",
        "--ranks 1",
    ] {
        project.start(&format!("{line} {groups} train.max_time=1ms")).ends_with(75, &[]);
    }
    project
        .start(&format!("{line} --ranks 4 model.expert_ranks=4 model.shard_ranks=2"))
        .ends_with(0, &["resuming after step 3", "experts divided among 4 ranks"]);
    assert_same_run(&project, "run", "unbroken");
}

#[test]
fn commands_without_a_plan_divide_experts_and_share_packs_too() {
    let project = Project::new();
    let sums = |run: &str| -> Vec<f64> {
        project.lines(run).iter().map(|line| line["ref_chosen_logps"].as_f64().unwrap()).collect()
    };
    for (file, groups) in [("alone", ""), ("together", BOTH)] {
        project.run(&format!("logprobs {MIXTURE} reference.cache=false --output {file}.jsonl {groups}"));
        project.run(&format!("generate fixtures/qwen3-moe --input fixtures/pairs.csv --max-tokens 6 --output {file}-samples.jsonl {groups}"));
    }
    assert_close(&sums("together.jsonl"), &sums("alone.jsonl"), 1e-5);
    assert_eq!(project.lines("together-samples.jsonl"), project.lines("alone-samples.jsonl"));
}

#[test]
fn groups_that_cannot_be_formed_are_refused() {
    let project = Project::new();
    for (options, words) in [
        ("--ranks 3 train.context_ranks=2", "Set context_ranks to a divisor of 3"),
        ("--ranks 3 model.expert_ranks=2", "Set expert_ranks to a divisor of 3"),
        ("--ranks 16 model.expert_ranks=16", "only 13 experts"),
        ("--ranks 6 model.expert_ranks=2 model.shard_ranks=3", "one of them must divide the other"),
        ("--ranks 2 train.context_ranks=2 model.path=fixtures/t5", "encoder-decoder"),
        ("train.context_ranks=0", "at least 1"),
        ("reference.expert_ranks=0", "at least 1"),
    ] {
        project.refuses(&format!("plan --device-memory 1GiB {MIXTURE} {options}"), &[words]);
    }
}

fn groups_of(plan: &Value) -> Value {
    assert_eq!(plan["fits"], true);
    json!([
        plan["models"]["policy"]["shard_ranks"],
        plan["models"]["policy"]["expert_ranks"],
        plan["context_ranks"]
    ])
}

#[test]
fn the_planner_shares_only_packs_whose_rows_need_it() {
    let project = with_recipe("llama8b-long");
    let groups = |length: u32| {
        groups_of(&plan(
            &project,
            &format!("--ranks 8 --gpu h100-80gb --host-memory 2TB data.max_length={length}"),
        ))
    };
    assert_eq!([groups(32_768), groups(1_000_000)], [json!([8, 1, 1]), json!([8, 1, 8])]);
}

#[test]
fn the_planner_divides_experts_and_shards_by_machine_where_that_is_faster_or_needed() {
    let project = with_recipe("deepseek-v3-lora");
    let on_h200s =
        |options: &str| plan(&project, &format!("--ranks 32 --gpu h200 train.batch_size=32 {options}"));
    let [chosen, plain] = ["", "model.shard_ranks=32 model.expert_ranks=1"].map(on_h200s);
    assert_eq!([&chosen, &plain].map(groups_of), [json!([8, 8, 1]), json!([32, 1, 1])]);
    assert!(chosen["seconds_per_step"].as_f64() < plain["seconds_per_step"].as_f64());

    let replicated =
        plan(&project, "--ranks 32 --device-memory 1TB train.batch_size=32 model.sharding=replicated");
    assert_eq!(groups_of(&replicated), json!([1, 1, 1]));

    // No rank has room for the whole policy, so the ranks must sample together.
    let grpo = "--for grpo grpo.rewards=[{kind='regex',pattern='e'}]";
    assert!(groups_of(&on_h200s(grpo))[1].as_u64() > Some(1));
    assert_eq!(on_h200s(&format!("{grpo} model.expert_ranks=1"))["fits"], false);
}

#[test]
fn divided_experts_move_under_a_third_of_the_bytes_in_packs_of_4096_tokens() {
    let project = with_recipe("llama8b-sft");
    let qwen3_30b_a3b = json!({
        "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    });
    project.write("model/config.json", qwen3_30b_a3b.to_string());
    let [chosen, gathered] = ["", "model.expert_ranks=1"].map(|options| {
        let line = "--for sft --ranks 8 --gpu h100-80gb data.max_length=4096 train.micro_tokens=4096 train.batch_size=64";
        let traffic = &plan(&project, &format!("{line} {options}"))["traffic"];
        ["gathered_bytes", "reduced_bytes", "exchanged_bytes"].iter().map(|name| traffic[name].as_u64().unwrap()).sum::<u64>()
    });
    assert!(3 * chosen < gathered, "{chosen} and {gathered}");
}

#[test]
fn the_gpus_kernels_in_bf16_give_one_ranks_gradient_from_a_share_of_heads_and_experts() {
    let project = Project::on(TestDevice::Simulator);
    // With these tiles, the pairs' long prompts are read in place.
    project.write(
        "long.csv",
        format!("prompt,chosen,rejected\n{0},%&^#@,|#|^\n|{0},^&,@@|\n", "^@#%".repeat(40)),
    );
    for family in ["qwen3-moe-wide", "gpt-oss-wide", "gemma2-aligned", "qwen4-moe", "nemotron-h"] {
        let line = format!(
            "dpo model.path=fixtures/{family} data.train=long.csv data.template=none train.precision=bf16 train.max_steps=1 \
            train.recompute=true train.tile_tokens=64 reference.cache=false --overwrite"
        );
        project.run(&format!("{line} output.dir=alone"));
        project.run(&format!("{line} --ranks 3 train.context_ranks=3 model.expert_ranks=3"));
        assert_close(&project.metric("run", "grad_norm"), &project.metric("alone", "grad_norm"), 5e-3);
    }
}

//! CUDA graphs and paged attention in decoding, on the simulated GPU.

use std::fs;

use serde_json::Value;

use crate::project::*;

const GRPO: &str = "grpo model.path=fixtures/aligned train.precision=bf16 train.batch_size=2 grpo.samples=3 \
    generation.max_tokens=6 grpo.rewards=[{kind='regex',pattern='[aeiou]'}] train.save_every=never --overwrite";

/// Returns a run's samples and its stderr.
fn run_with(project: &Project, options: &str, variables: &[(&str, &str)]) -> (Vec<Value>, String) {
    let mut command = project.command(&format!("{GRPO} {options}"));
    let ended = Running::new(
        command.env("SIM_TRACE", "trace.txt").env("SIM_STATE", ".").envs(variables.iter().copied()),
    )
    .ends_with(0, &[]);
    (project.lines("run/samples.jsonl"), ended.stderr)
}

fn replays(project: &Project) -> usize {
    fs::read_to_string(project.path("trace.txt")).unwrap().matches("\ngraph ").count()
}

#[test]
fn graphs_outlive_a_step_and_sample_from_its_updated_weights() {
    let project = Project::on(TestDevice::Simulator);
    for options in ["", "lora.rank=8 model.quantize=nf4", "lora.rank=8 --profile", "--ranks 2"] {
        let options = format!("{options} optimizer.lr=0.03 train.max_steps=8");
        let (_, stderr) = run_with(&project, &options, &[]);
        assert!(!stderr.contains("CUDA graphs"), "{stderr}");
        let gaps = project.metric("run", "sampling/sampling_logp_difference/mean");
        assert!(gaps.iter().all(|&gap| gap < 0.03), "{options}: {gaps:?}");
        assert!(replays(&project) >= 24, "{options}");
    }
    run_with(&project, "train.max_steps=8 train.batch_size=16", &[]);
    assert!(project.json("gpu0.captures").as_u64().unwrap() < 8);
}

#[test]
fn a_replay_that_differs_or_a_wrong_attention_kernel_costs_only_speed() {
    let project = Project::on(TestDevice::Simulator);
    let options = "train.max_steps=1 train.precision=fp32";
    let (sound, _) = run_with(&project, options, &[]);
    for (kernel, fault, words) in [
        (
            "gate",
            "in_graphs",
            "decoding runs without CUDA graphs, and so more slowly, because a replayed step has logits",
        ),
        ("merge_splits", "in_graphs", "the CUDA graphs fail the check of decoding"),
        ("paged_attention", "", "the paged attention kernels fail the check of decoding"),
    ] {
        let (samples, stderr) =
            run_with(&project, options, &[("SIM_WRONG_KERNEL", kernel), ("SIM_KERNEL_FAULT", fault)]);
        assert!(stderr.contains(words) && samples == sound, "{stderr}");
        assert!(project.json("run/run.json")["warnings"].to_string().contains(words));
    }
}

#[test]
fn experts_that_need_the_host_decode_without_a_capture_or_a_warning() {
    let project = Project::on(TestDevice::Simulator);
    for (capability, width, captures) in [("9", 24, true), ("8", 24, true), ("9", 20, false)] {
        project.model_with(
            "qwen3-moe",
            serde_json::json!({ "hidden_size": 64, "moe_intermediate_size": width }),
        );
        let options = "model.path=model model.init=random train.max_steps=1";
        let (_, stderr) = run_with(&project, options, &[("SIM_SM", capability)]);
        assert!(!stderr.contains("CUDA graphs") && (replays(&project) > 0) == captures, "{stderr}");
    }
}

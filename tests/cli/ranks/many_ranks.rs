//! What only a large job meets: long messages between ranks, and NCCL's ways of failing.

use super::launchers::{free_port, task, torchrun};
use crate::project::*;

#[test]
fn a_grpo_step_whose_samples_exceed_a_value_of_the_store_trains() {
    let project = Project::new();
    let sizes = serde_json::json!({ "num_hidden_layers": 1, "max_position_embeddings": 1024 });
    project.model_with("tied", sizes);
    let prompts: String = (0..224).map(|row| format!("Count to {row}.\n")).collect();
    project.write("prompts.csv", format!("prompt\n{prompts}"));
    project.run(
        "grpo --ranks 2 model.path=model model.init=random data.train=prompts.csv train.batch_size=224 train.max_steps=1 \
        grpo.samples=8 generation.max_tokens=512 generation.batch_size=896 train.save_every=never \
        grpo.rewards=[{kind=\"regex\",pattern=\"^[a-m]\"}]",
    );
    let samples = project.lines("run/samples.jsonl");
    assert_eq!(samples.len(), 224 * 8);
    assert!(project.metric("run", "completions/mean_length")[0] * samples.len() as f64 > 500_000.0);
    assert!(project.metric("run", "grad_norm")[0] > 0.0);
}

#[test]
fn a_failure_of_nccl_at_the_start_names_its_cause_and_its_remedy() {
    let project = Project::on(TestDevice::Simulator);
    for (cause, words) in [
        (
            "Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888)",
            ["nccl-a1", "--shm-size"],
        ),
        ("Bootstrap : no socket interface found", ["no socket interface", "NCCL_SOCKET_IFNAME"]),
        ("Failed to CUDA calloc 10485760 bytes", ["ran out of GPU memory", "could not allocate 10.0 MiB"]),
    ] {
        Running::new(project.command("sft --ranks 2").env("SIM_NCCL_ERROR", cause)).ends_with(1, &words);
    }

    let port = free_port();
    let on_gpu_zero =
        |rank| Running::new(task(&project, "sft", rank, &port).env("CUDA_VISIBLE_DEVICES", "0"));
    let [first, _second] = [0, 1].map(on_gpu_zero);
    first.ends_with(1, &["Duplicate GPU detected", "a GPU of its own"]);
}

#[test]
fn torchruns_restart_after_an_error_of_nccl_trains_on() {
    let project = Project::on(TestDevice::Simulator);
    let fails_once =
        format!("[ $TORCHELASTIC_RESTART_COUNT = 0 ] && export SIM_NCCL_ERROR=broken; exec {ZRL} \"$@\"");
    let mut torchrun = torchrun(&project);
    TestDevice::Simulator.select(&mut torchrun, 2);
    torchrun
        .args(["sh", "-c", &fails_once, "sh"])
        .args(arguments("sft train.max_steps=2 train.kernels=libtorch"));
    Running::new(&mut torchrun).ends_with(0, &["NCCL failed: broken"]);
    assert_eq!(project.metric("run", "loss").len(), 2);
}

#[test]
fn the_plan_sees_the_memory_that_every_group_of_hybrid_sharding_has_taken() {
    let project = Project::on(TestDevice::Simulator);
    let mut command = project.command("sft --ranks 4 model.shard_ranks=2 train.max_steps=1");
    command.env("SIM_NCCL_MEMORY", (1_u64 << 30).to_string());
    // Each rank is in three groups: that of all ranks, that of its shards, and that of its replicas.
    Running::new(&mut command).ends_with(0, &["sharded in groups of 2", "allows in 77.0 GiB"]);
}

#[test]
fn ranks_share_one_gpu_only_on_request_and_then_train_as_on_their_own() {
    let project = Project::on(TestDevice::Simulator);
    let line = "dpo --ranks 3 train.max_steps=2 reference.cache=false";
    project.run(&format!("{line} output.dir=apart"));
    let mut command = project.command(line);
    command.env("SIM_GPUS", "1");
    Running::new(&mut command).ends_with(2, &["3 ranks on this machine need a GPU each"]);
    Running::new(command.env("ZRL_SHARE_GPU", "1")).ends_with(0, &["on 3 x GPU", "allows in 26.7 GiB"]);
    assert_eq!(project.history("run"), project.history("apart"));
}

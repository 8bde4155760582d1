//! The fast paths of a GPU, on the simulated one: their fallbacks, their waits, and what a run reports of its speed.

use std::fs;

use crate::project::*;

const IN_BF16: &str = "dpo model.path=fixtures/aligned train.precision=bf16 train.max_steps=2 --overwrite";

fn run_with(project: &Project, line: &str, variables: &[(&str, &str)], words: &[&str]) -> Ended {
    Running::new(project.command(line).envs(variables.iter().copied())).ends_with(0, words)
}

fn fast_paths(project: &Project) -> Vec<String> {
    serde_json::from_value(project.json("run/run.json")["fast_paths"].clone()).unwrap()
}

/// Returns the number of times that the host waits for the device in a whole run.
fn waits(project: &Project, line: &str) -> usize {
    run_with(project, line, &[("SIM_TRACE", "trace.txt")], &[]);
    fs::read_to_string(project.path("trace.txt"))
        .unwrap()
        .lines()
        .filter(|line| line.starts_with("sync "))
        .count()
}

#[test]
fn a_kernel_that_is_wrong_on_one_rank_is_replaced_on_all() {
    let project = Project::on(TestDevice::Simulator);
    let line = "dpo --ranks 2 train.max_steps=2 reference.cache=false --overwrite";
    assert!(!project.run(&format!("{line} output.dir=sound")).stderr.contains("warning"));

    let variables = [("SIM_WRONG_KERNEL", "gate_backward"), ("SIM_TRACE", "trace.txt")];
    run_with(&project, line, &variables, &["warning: the SwiGLU and GeGLU kernels fail the check of SwiGLU"]);
    assert_close(&project.metric("run", "grad_norm"), &project.metric("sound", "grad_norm"), 1e-5);
    // Only the last GPU's kernel is wrong, and the trace is the first's.
    let trace = fs::read_to_string(project.path("trace.txt")).unwrap();
    let last_step = trace.rsplit_once("other rms_norm_fp32").unwrap().1;
    assert!(last_step.contains("silu_backward") && !last_step.contains("gate_backward"));
    assert!(last_step.contains("rms_norm_backward_fp32"));
}

/// Returns the names of the kernels in the files of a folder, each of which follows `before`.
fn kernels_in(folder: &str, before: &str, after: &str) -> Vec<String> {
    let files = fs::read_dir(repository(folder)).unwrap().map(|file| file.unwrap().path());
    let source: String =
        files.filter(|path| path.is_file()).map(|path| fs::read_to_string(path).unwrap()).collect();
    source.split(before).skip(1).map(|rest| rest.split_once(after).unwrap().0.into()).collect()
}

/// Spoils each kernel in turn. A kernel that only some models use is checked when one of those is loaded.
fn assert_caught_at_start_up(kernels: Vec<String>) {
    let project = Project::on(TestDevice::Simulator);
    let models = [
        (&["short_conv", "decay_gates", "gated_norm", "delta_rule", "chunk_", "_streams"][..], "qwen4"),
        (&["trie_attention", "query_gradients", "key_gradients"], "gemma2-aligned"),
        (&["expert_biases", "sum_by_expert", "clamped_gate"], "gpt-oss"),
    ];
    let mut counts = std::collections::HashMap::new();
    assert!(kernels.len() > 10);
    for kernel in kernels {
        let model = models.iter().find(|(parts, _)| parts.iter().any(|part| kernel.contains(part)));
        // Hopper multiplies experts' rows with libtorch, and Ampere has no FP8.
        let (capability, precision) = if kernel == "grouped_matmul" { ("8", "bf16") } else { ("9", "fp8") };
        let line = format!(
            "{IN_BF16} model.path=fixtures/{} train.matmul_precision={precision} train.max_steps=1",
            model.map_or("aligned", |(_, name)| name)
        );
        let all = *counts.entry(line.clone()).or_insert_with(|| {
            run_with(&project, &line, &[("SIM_SM", capability)], &[]);
            fast_paths(&project).len()
        });
        run_with(
            &project,
            &line,
            &[("SIM_WRONG_KERNEL", &kernel), ("SIM_SM", capability)],
            &["fail the check of"],
        );
        assert_eq!(fast_paths(&project).len(), all - 1, "{kernel}");
    }
}

#[test]
fn the_start_up_check_catches_every_cuda_kernel() {
    assert_caught_at_start_up(kernels_in("src/ops/device/cuda/kernels", "\nKERNEL(", ","));
}

#[test]
fn the_start_up_check_catches_every_triton_kernel() {
    let folder = "src/ops/device/triton/kernels";
    // A kernel returns nothing, as only `store_tile` does of the functions that kernels call.
    let definitions = kernels_in(folder, "@triton.jit\ndef ", ":\n");
    let kernels = definitions
        .iter()
        .filter(|definition| definition.ends_with("-> None") && !definition.starts_with("store_tile"));
    assert_caught_at_start_up(
        kernels.map(|definition| definition.split_once('(').unwrap().0.into()).collect(),
    );
}

#[test]
fn a_kernel_that_poisons_crashes_or_hangs_the_device_costs_only_its_speed_and_is_remembered() {
    let project = Project::on(TestDevice::Simulator);
    let line = "dpo --ranks 2 train.max_steps=2 reference.cache=false --overwrite";
    project.run(&format!("{line} output.dir=sound"));
    let all = project.json("sound/run.json")["fast_paths"].as_array().unwrap().len();

    for (fault, kernel, keys, words) in [
        ("illegal_address", "rms_norm_backward", "", "the RMSNorm kernels fail the check of norm"),
        (
            "crash",
            "adamw",
            "",
            "the AdamW kernels fail the check of AdamW: it crashed with SIGABRT on rank 1",
        ),
        ("hang", "gate", "train.timeout=10s", "the check of SwiGLU: it hung for 10s on rank 1"),
    ] {
        let variables = [("SIM_WRONG_KERNEL", kernel), ("SIM_KERNEL_FAULT", fault)];
        let ended = run_with(&project, &format!("{line} {keys}"), &variables, &[words]);
        assert_eq!(ended.stderr.matches("warning: ").count(), 1, "{}", ended.stderr);
        assert_eq!(fast_paths(&project).len(), all - 1);
        assert_close(&project.metric("run", "grad_norm"), &project.metric("sound", "grad_norm"), 1e-5);

        // The next start reads the verdict, and checks nothing.
        let file = ended.stderr.split_once("To check again, delete ").unwrap().1.lines().next().unwrap();
        if fault == "hang" {
            fs::write(file, fs::read_to_string(file).unwrap().replace("it hung", "it is remembered to hang"))
                .unwrap();
            run_with(&project, line, &variables, &["it is remembered to hang"]);
        }
        fs::remove_file(file).unwrap();
    }
}

#[test]
fn a_gpu_that_nvrtc_cannot_compile_for_trains_with_libtorch_and_fails_the_doctor() {
    let project = Project::on(TestDevice::Simulator);
    run_with(
        &project,
        IN_BF16,
        &[("SIM_SM", "99")],
        &["warning: zrl's fused kernels are not available", "NVRTC"],
    );
    assert!(fast_paths(&project).is_empty());
    let doctor = project.command("doctor --model fixtures/aligned").env("SIM_SM", "99").output().unwrap();
    assert_eq!(doctor.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&doctor.stdout).contains("FAILED compiling the fused kernels"));
}

#[test]
fn a_step_waits_once_for_its_metrics_and_once_for_each_frozen_model() {
    let project = Project::on(TestDevice::Simulator);
    for (command, expected) in [("sft", 1), ("dpo", 2)] {
        // These packs make many passes of each step.
        let line = format!(
            "{command} model.path=fixtures/aligned train.precision=bf16 train.micro_tokens=1 --overwrite"
        );
        let line = format!("{line} train.save_every=never reference.cache=false train.max_steps=");
        assert_eq!(
            waits(&project, &format!("{line}3")) - waits(&project, &format!("{line}2")),
            expected,
            "{command}"
        );
    }
}

#[test]
fn experts_get_the_same_gradients_with_and_without_a_grouped_matmul() {
    let project = Project::on(TestDevice::Simulator);
    let config = serde_json::json!({ "hidden_size": 64, "moe_intermediate_size": 24 });
    project.model_with("qwen3-moe", config);
    let line = "sft model.path=model model.init=random train.precision=bf16 train.router_aux_loss=0.1 train.max_steps=1 \
        train.freeze=[\"*.experts.1.up_proj.*\"] optimizer.clip=0 --overwrite";
    let mut norms = Vec::new();
    for (capability, options) in [("9", ""), ("8", ""), ("9", "train.kernels=libtorch")] {
        let variables = [("SIM_SM", capability), ("SIM_TRACE", "trace.txt")];
        run_with(&project, &format!("{line} {options}"), &variables, &[]);
        let trace = fs::read_to_string(project.path("trace.txt")).unwrap();
        let last_layer = trace.rsplit_once("_forward ").unwrap().1;
        assert_eq!(last_layer.contains("_grouped_mm"), norms.is_empty());
        norms.extend(project.metric("run", "grad_norm"));
    }
    assert_close(&norms[..2], &[norms[2]; 2], 1e-2);
}

#[test]
fn the_logs_give_tokens_per_second_and_mfu_and_a_profile_waits_once_a_step() {
    let project = Project::on(TestDevice::Simulator);
    project.write("rows.csv", "prompt,chosen,rejected\n^@#,%&,|\n");
    let line =
        "dpo data.train=rows.csv data.template=none train.max_steps=2 reference.cache=false --overwrite";
    let plain = waits(&project, line);
    let step = project.lines("run/metrics.jsonl").remove(0);
    let times_seconds = |name: &str| step[name].as_f64().unwrap() * step["seconds"].as_f64().unwrap();
    assert_close(&[times_seconds("tokens_per_second")], &[(4.0 + 3.0) + (4.0 + 2.0)], 1e-9);

    // The pack has the prompt once, and neither end token. Four of its seven tokens predict a target.
    let config = project.json("fixtures/tied/config.json");
    let size = |key: &str| config[key].as_f64().unwrap();
    let matrices =
        project.weights("fixtures/tied").into_iter().filter(|(name, _)| name.ends_with("proj.weight"));
    let of_layers = 7.0 * matrices.map(|(_, matrix)| matrix.numel() as f64).sum::<f64>();
    let keys_seen = f64::from(1 + 2 + 3 + 4 + 5 + 6 + 5);
    let attention =
        2.0 * keys_seen * size("num_hidden_layers") * size("num_attention_heads") * size("head_dim");
    let forward = 2.0 * (of_layers + attention + 4.0 * size("vocab_size") * size("hidden_size"));
    assert_close(&[times_seconds("mfu") * 989e12], &[4.0 * forward], 1e-9);

    assert_eq!(waits(&project, &format!("{line} --profile")), plain + 1);
    assert!(project.json("run/run.json")["profile"]["products"].as_f64().unwrap() > 0.0);
}

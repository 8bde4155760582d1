//! What only happens on GPUs, on the simulated one: running out of memory, NCCL's life, and loading CUDA.

use std::fs;

use serde_json::Value;

use crate::inputs::recipes::config_for;
use crate::project::*;

fn project() -> Project {
    let project = Project::on(TestDevice::Simulator);
    fs::create_dir(project.path("state")).unwrap();
    project
}

fn start(project: &Project, line: &str, variables: &[(&str, &str)]) -> Running {
    Running::new(project.command(line).env("SIM_STATE", "state").envs(variables.iter().copied()))
}

fn state(project: &Project, name: &str) -> String {
    fs::read_to_string(project.path(&format!("state/{name}"))).unwrap()
}

#[test]
fn a_rank_that_fails_alone_reports_and_aborts_and_the_run_resumes() {
    let project = project();
    let line = "dpo --ranks 2 train.save_every=1 reference.cache=false";
    start(&project, &format!("{line} output.dir=unbroken"), &[]).ends_with(0, &[]);
    assert_eq!([0, 1].map(|gpu| state(&project, &format!("gpu{gpu}.communicator"))), ["shut down"; 2]);

    for gpu in ["0", "1"] {
        let allocations: usize = state(&project, &format!("gpu{gpu}.allocations")).parse().unwrap();
        let late = (allocations * 3 / 4).to_string();
        let line = format!("{line} output.dir=failed-{gpu}");
        let running = start(&project, &line, &[("SIM_OOM_AT", &late), ("SIM_OOM_GPU", gpu)]);
        let rank = format!("rank {gpu} ran out of GPU memory in the ");
        running.ends_with(1, &[&rank, " of step ", "could not allocate ", "It would fit with --set "]);
        assert_eq!(state(&project, &format!("gpu{gpu}.communicator")), "aborted");

        assert!(project.run(&line).stderr.contains("resuming after step"));
        assert_eq!(project.distance(&format!("failed-{gpu}/model"), "unbroken/model"), 0.0);
        start(&project, &format!("{line} --overwrite"), &[]).ends_with(0, &[]);
    }
}

#[test]
fn the_settings_that_a_full_gpu_advises_do_fit() {
    let project = project();
    // The recipe overstates the GPU's memory, so that the plan does not refuse the run.
    let line = "dpo model.path=fixtures/deep train.memory=80GiB train.max_steps=1 train.precision=bf16";
    for memory in [120 << 20, 90 << 20].map(|bytes: u64| bytes.to_string()) {
        let small = [("SIM_MEMORY", memory.as_str())];
        let line = format!("{line} output.dir={memory}");
        let failure = start(&project, &line, &small).ends_with(1, &["rank 0 ran out of GPU memory"]);
        let advice = failure.stderr.split_once("It would fit with ").unwrap().1.replace("--set", "");
        start(&project, &format!("{line} {advice}"), &small).ends_with(0, &[]);
    }
}

#[test]
fn commands_without_a_plan_report_a_full_gpu_too() {
    let project = project();
    for (line, phase) in [
        ("generate fixtures/tied --prompt Why? --max-tokens 8", "the sampling"),
        ("logprobs --output scores.csv reference.cache=false", "the forward pass"),
    ] {
        start(&project, line, &[]).ends_with(0, &[]);
        let late = (state(&project, "gpu0.allocations").parse::<usize>().unwrap() - 20).to_string();
        start(&project, line, &[("SIM_OOM_AT", &late)])
            .ends_with(1, &["rank 0 ran out of GPU memory in", phase]);
    }
}

#[test]
fn automatic_choices_start_from_free_memory_and_leave_a_twentieth() {
    let project = project();
    project.copy(repository("recipes/llama8b.toml"), "recipe.toml");
    project.write("model/config.json", config_for("llama8b").0.to_string());
    let plan = |in_use: u64| {
        let variables =
            [("SIM_MEMORY", &*(79_u64 << 30).to_string()), ("SIM_MEMORY_IN_USE", &in_use.to_string())];
        let line = "plan model.path=model optimizer.offload=none --ranks 3 --json";
        serde_json::from_str::<Value>(&start(&project, line, &variables).ends_with(0, &[]).stdout).unwrap()
    };
    for in_use in [0, 12 << 30] {
        let plan = plan(in_use);
        let free = (79 << 30) - in_use;
        assert_eq!((&plan["fits"], &plan["machine"]["device_bytes"]), (&true.into(), &free.into()));
        assert!(plan["peak_device_bytes"].as_u64().unwrap() <= free / 20 * 19, "{plan}");
    }
}

#[test]
fn expandable_segments_are_on_unless_the_user_has_configured_the_allocator() {
    let project = project();
    for (variables, expected) in [
        (&[][..], "true"),
        (&[("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512")], "false"),
        (&[("PYTORCH_ALLOC_CONF", "expandable_segments:False")], "false"),
    ] {
        start(&project, "sft train.max_steps=1 --overwrite", variables).ends_with(0, &[]);
        assert_eq!(state(&project, "gpu0.expandable_segments"), expected);
    }
}

#[test]
fn the_trace_has_a_line_for_each_launch_and_copy() {
    let project = project();
    let line =
        "dpo model.path=fixtures/aligned train.precision=bf16 train.max_steps=1 model.offload=cpu --ranks 2";
    start(&project, line, &[("SIM_TRACE", "trace.txt")]).ends_with(0, &[]);
    let trace = fs::read_to_string(project.path("trace.txt")).unwrap();
    let lines: Vec<Vec<_>> = trace.lines().map(|line| line.split(' ').collect()).collect();
    assert!(lines.iter().all(|line| line.len() == 3 && line[2].parse::<u64>().is_ok()));
    let kinds: std::collections::BTreeSet<_> = lines.iter().map(|line| line[0]).collect();
    assert!(kinds.into_iter().eq([
        "attention",
        "collective",
        "download",
        "other",
        "pin",
        "product",
        "sync",
        "upload"
    ]));
    // SwiGLU's backward reads three tensors of the size of its output, and writes two. Its forward moves three.
    let bytes_of =
        |trace: &str, name| trace.lines().find_map(|line| line.strip_prefix(name)?.parse::<usize>().ok());
    let of_output = bytes_of(&trace, "other gate_backward_bf16 ").unwrap() / 5;
    assert!(trace.contains(&format!("other gate_bf16 {}\n", 3 * of_output)));

    start(&project, &format!("{line} train.kernels=libtorch --overwrite"), &[("SIM_TRACE", "trace.txt")])
        .ends_with(0, &[]);
    let trace = fs::read_to_string(project.path("trace.txt")).unwrap();
    assert_eq!(bytes_of(&trace, "other silu_backward "), Some(3 * of_output));
    assert!(!trace.contains("_bf16 ") && !trace.contains("addmm.dtype"));
}

#[test]
fn the_doctor_checks_a_models_widths_and_measures_rates() {
    let project = project();
    let report: Value =
        serde_json::from_str(&project.run("doctor --ranks 2 --model fixtures/aligned --json").stdout)
            .unwrap();
    assert_eq!((&report["passed"], &report["device"]), (&true.into(), &"cuda".into()));
    let section = &report["precisions"]["bf16"];
    let names: Vec<_> = section["checks"].as_array().unwrap().iter().map(|check| &check["name"]).collect();
    for name in ["experts", "T5's cross attention", "decoding with a KV cache", "sampling", "head, width 30"]
    {
        assert!(names.contains(&&name.into()), "{names:?}");
    }
    for rate in ["matmul_flops", "all_gather_bytes", "upload_bytes", "download_bytes"] {
        assert!(section["per_second"][rate].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn a_gpu_without_bf16_trains_in_fp32() {
    let project = project();
    let line = "sft model.path=fixtures/aligned train.precision=auto train.max_steps=1";
    start(&project, line, &[("SIM_SM", "7")]).ends_with(0, &["in fp32 on 1 x GPU"]);
    start(&project, &format!("{line} train.precision=bf16 --overwrite"), &[("SIM_SM", "7")])
        .ends_with(0, &[]);
}

#[test]
fn the_program_starts_without_libtorchs_cuda_part_and_says_why_gpus_are_of_no_use() {
    let project = Project::on(TestDevice::Cpu);
    let linked = Running::new(project.program("readelf").args(["--dynamic", ZRL])).ends_with(0, &[]).stdout;
    assert!(linked.contains("libtorch_cpu.so") && !linked.contains("_cuda.so"), "{linked}");

    // With a driver but no real GPU, the real CUDA part and zrl's NCCL library both load.
    let mut command = project.command("dpo");
    command.env("LD_LIBRARY_PATH", repository("target/sim/driver-only"));
    Running::new(&mut command).ends_with(2, &["may be built for a newer CUDA"]);

    // zrl looks for the CUDA part beside libc10.
    fs::create_dir_all(project.path("torch/lib")).unwrap();
    project.copy(repository(".venv/libtorch/lib/libc10.so"), "torch/lib");
    command.env("LD_PRELOAD", project.path("torch/lib/libc10.so"));
    Running::new(&mut command).ends_with(2, &["is a build for CPUs", "train.device"]);
    Running::new(command.args(["--set", "train.device=cpu"])).ends_with(0, &[]);
}

#[test]
fn a_chrome_trace_holds_the_last_steps_operators() {
    let project = project();
    project.run("dpo --ranks 2 train.max_steps=2 train.trace=trace.json train.kernels=libtorch");
    let trace = project.json("trace.json");
    let count = |name: &str| {
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == name).count()
    };
    assert!(count("aten::mm") > 0 && count("aten::_fused_adamw_") > 0);
}

//! Work that is stuck, slow or suspended, and files that are not what they should be.

use std::fs;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;

use crate::project::*;

const ENDLESS: &str = "dpo train.max_steps=1000000 optimizer.lr=1e-5";
const OFFLOADED_GRPO: &str = "grpo --ranks 2 grpo.rewards=[{kind='regex',pattern='e'}] generation.max_tokens=2 \
    lora.rank=2 model.offload=disk model.persist_below=0 optimizer.offload=none output.offload_dir=offload";

/// Returns a command in which a fault of this `kind` begins at the first of a rank's `calls` on a matching file.
pub fn with_fault(project: &Project, line: &str, [kind, calls, rank, pattern]: [&str; 4]) -> Command {
    let source = repository("tests/campaigns/fault_injection/inject.c");
    Running::new(project.program("cc").args(["-shared", "-fPIC", "-o", "inject.so"]).arg(source))
        .ends_with(0, &[]);
    let _ = fs::remove_file(project.path("mark"));
    let mut command = project.command(line);
    command.envs([
        ("FAULT_KIND", kind),
        ("FAULT_CALLS", calls),
        ("FAULT_RANK", rank),
        ("FAULT_PATTERN", pattern),
    ]);
    command.envs([("FAULT_AT", "1"), ("FAULT_MARK", "mark"), ("LD_PRELOAD", "./inject.so")]);
    command
}

#[test]
fn a_rank_that_blocks_in_a_load_or_a_save_is_named_with_its_file() {
    for (ranks, fault, phase, file) in [
        (1, ["stuck", "read", "0", "*/pairs.csv"], "the reading of inputs", "pairs.csv"),
        (3, ["stuck", "read", "2", "*/model.safetensors"], "the reading of inputs", "model.safetensors"),
        (2, ["stuck", "write", "0", "*/metrics.jsonl"], "the writing of logs", "metrics.jsonl"),
        // Training goes on while this save is stuck.
        (
            2,
            ["stuck", "write", "1", "*/rank-00001.safetensors"],
            "the saving of step 50",
            "rank-00001.safetensors",
        ),
    ] {
        let project = Project::new();
        let line = format!("{ENDLESS} --ranks {ranks} train.timeout=5s train.save_every=50");
        let named = format!("rank {} has made no progress in {phase} for 5s", fault[2]);
        let ended = Running::new(&mut with_fault(&project, &line, fault)).ends_with(1, &[&named]);
        assert!(ended.stderr.trim_end().ends_with(file), "{}", ended.stderr);
    }
}

#[test]
fn a_rank_that_blocks_on_its_offloaded_weights_is_named_in_a_load_and_in_a_rollout() {
    for (calls, phase) in [("write", "the loading of weights"), ("read", "the sampling")] {
        let project = Project::new();
        let line = format!("{OFFLOADED_GRPO} train.timeout=5s");
        Running::new(&mut with_fault(&project, &line, ["stuck", calls, "1", "*/offload/*"]))
            .ends_with(1, &["rank 1 has made no progress", phase, "offload"]);
    }
}

#[test]
fn a_stop_while_another_rank_still_loads_stops_all_ranks() {
    let project = Project::new();
    let running =
        Running::new(&mut with_fault(&project, OFFLOADED_GRPO, ["held", "write", "1", "*/offload/*"]));
    wait_until(|| project.path("mark").exists());
    signal(running.id(), Signal::TERM);
    // Rank 0 is given time to notice the stop before rank 1 goes on. The outcome must be the same if it does not.
    std::thread::sleep(Duration::from_secs(1));
    fs::remove_file(project.path("mark")).unwrap();
    running.ends_with(75, &["before the first step"]);
}

#[test]
fn a_drive_that_is_slow_but_advances_does_not_end_the_job() {
    let project = Project::on(TestDevice::Simulator);
    let line = "sft --ranks 2 train.max_steps=1 train.timeout=5s";
    Running::new(&mut with_fault(&project, line, ["slow", "write", "1", "*/rank-00001.safetensors"]))
        .ends_with(0, &[]);
    // Each slow call takes at least half a second on any machine.
    let slow_calls = fs::read(project.path("mark.slow")).unwrap().len();
    assert!(slow_calls > 20, "{slow_calls} calls do not outlast twice the timeout");
}

#[test]
fn a_fifo_in_place_of_any_file_of_a_run_is_refused_or_replaced() {
    let project = Project::new();
    project.copy("fixtures/tied", "model");
    project.copy("fixtures/pairs.csv", "pairs.csv");
    let line = "dpo model.path=model data.train=pairs.csv output.cache_dir=cache train.save_every=1 train.trace=trace.json";
    project.start(&format!("{line} train.max_time=1ms")).ends_with(75, &[]);
    project.write("trace.json", "");
    fs::create_dir(project.path("original")).unwrap();
    let names = ["model", "pairs.csv", "recipe.toml", "trace.json", "cache", "run"];
    Running::new(project.program("cp").arg("-r").args(names).arg("original")).ends_with(0, &[]);

    let files =
        Running::new(project.program("find").args(names).args(["-type", "f"])).ends_with(0, &[]).stdout;
    assert!(files.lines().count() > 20);
    for file in files.lines() {
        let restore =
            format!("rm -r {} && cp -r original/* . && rm \"$0\" && mkfifo \"$0\"", names.join(" "));
        Running::new(project.program("sh").args(["-c", &restore, file])).ends_with(0, &[]);
        // The timeout is the usual five minutes, so a run that waited for the FIFO would outlast this test's patience.
        let (status, stderr) = project.start(line).end();
        let name = file.rsplit('/').next().unwrap();
        assert!(
            status == Some(0) || (matches!(status, Some(1 | 2)) && stderr.contains(name)),
            "{file}: {stderr}"
        );
    }
}

#[test]
fn a_job_that_is_suspended_for_longer_than_the_timeout_goes_on() {
    let project = Project::new();
    let running = project.start(&format!("{ENDLESS} --ranks 2 train.timeout=4s"));
    project.wait_for_steps("run", 2);
    let processes = [vec![running.id()], running.ranks()].concat();
    processes.iter().for_each(|&process| signal(process, Signal::STOP));
    std::thread::sleep(Duration::from_secs(10));
    let before = project.metric("run", "loss").len();
    processes.iter().for_each(|&process| signal(process, Signal::CONT));
    project.wait_for_steps("run", before + 50);
    signal(running.id(), Signal::TERM);
    running.ends_with(75, &[]);
}

#[test]
fn a_frozen_launcher_is_reported_at_once_and_its_ranks_end_after_the_timeout() {
    let project = Project::new();
    let running = project.start(&format!("{ENDLESS} --ranks 2 train.timeout=6s"));
    project.wait_for_steps("run", 2);
    let ranks = running.ranks();
    signal(running.id(), Signal::STOP);
    wait_until(|| !ranks.iter().copied().any(is_alive));
    signal(running.id(), Signal::CONT);
    running.ends_with(1, &["waiting for the launcher", "serves the ranks' store, does not answer"]);
}

#[test]
fn a_suspended_holder_of_the_caches_lock_is_reported_and_then_passed() {
    let project = Project::new();
    project.run("data output.cache_dir=cache");
    let lock = project.names("cache/tokens").into_iter().find(|name| name.ends_with(".lock")).unwrap();
    let held = fs::File::open(project.path(&format!("cache/tokens/{lock}"))).unwrap();
    held.lock().unwrap();
    project
        .start("data output.cache_dir=cache")
        .ends_with(0, &["waiting for another process", "going on without"]);
}

#[test]
fn a_hang_up_saves_and_stops_unless_it_is_ignored() {
    let project = Project::new();
    let mut nohup = project.program("nohup");
    nohup.arg(ZRL).args(arguments(&format!("{ENDLESS} --ranks 2")));
    // The tests may run under `nohup` themselves, and an ignored signal is inherited.
    let mut plain = project.program("env");
    plain.args(["--default-signal=HUP", ZRL]).args(arguments(&format!("{ENDLESS} --ranks 2")));
    for (mut command, is_ignored) in [(plain, false), (nohup, true)] {
        let steps = || project.metric("run", "loss").len();
        let before = steps();
        let running = Running::new(&mut command);
        project.wait_for_steps("run", before + 2);
        [running.id()].into_iter().chain(running.ranks()).for_each(|process| signal(process, Signal::HUP));
        if is_ignored {
            project.wait_for_steps("run", steps() + 50);
            signal(running.id(), Signal::TERM);
        }
        running.ends_with(75, &["The same command resumes"]);
        assert!(project.path(&format!("run/checkpoints/step-{}", steps())).exists());
    }
}

#[test]
fn a_stop_while_data_is_read_does_not_wait_for_the_rest() {
    let project = Project::new();
    // At four reads of 64 KiB a second, this file takes minutes.
    project.write("rows.csv", format!("prompt,completion\n{}", "A question?,An answer.\n".repeat(2_000_000)));
    let running = Running::new(&mut with_fault(
        &project,
        "sft data.train=rows.csv --ranks 2",
        ["slow", "read", "0", "*/rows.csv"],
    ));
    wait_until(|| project.path("mark").exists());
    signal(running.id(), Signal::TERM);
    running.ends_with(75, &["nothing changed"]);
}

#[test]
fn a_reward_program_ends_when_zrl_is_killed() {
    let project = Project::new();
    project.write("reward.sh", "sleep 1000 & echo $! > helper; echo $$ > program; wait");
    let running = project
        .start("grpo grpo.rewards=[{kind='program',command=['sh','reward.sh']}] generation.max_tokens=2");
    wait_until(|| fs::read_to_string(project.path("program")).is_ok_and(|id| id.ends_with('\n')));
    signal(running.id(), Signal::KILL);
    for name in ["program", "helper"] {
        wait_until(|| !is_alive(project.json(name).as_u64().unwrap() as u32));
    }
}

//! Ranks that something other than zrl has started.

use std::net::TcpListener;
use std::process::Command;

use rustix::process::Signal;

use crate::project::*;

/// Below the ports that the system hands out, so that no other test gets it before it is used.
fn free_port() -> String {
    let mut drawn = std::iter::repeat_with(|| 10_000 + (getrandom::u32().unwrap() % 20_000) as u16);
    drawn.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap().to_string()
}

/// One of two tasks, as srun describes it.
fn task(project: &Project, line: &str, rank: usize, port: &str) -> Command {
    let mut command = project.command(line);
    command.envs([("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_STEP_TASKS_PER_NODE", "2"), ("SLURM_NODEID", "0")]);
    command
        .env("SLURM_PROCID", rank.to_string())
        .env("SLURM_LOCALID", rank.to_string())
        .env("MASTER_PORT", port);
    command
}

#[test]
fn torchrun_restarts_a_killed_run_where_it_was() {
    let project = Project::new();
    let line = "dpo train.max_steps=200 train.save_every=2";
    project.run(&format!("{line} --ranks 2 output.dir=unbroken"));
    let mut torchrun = project.program(repository(".venv/bin/python"));
    torchrun.args([
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
    ]);
    let running = Running::new(
        torchrun.args(["--master-port", &free_port(), "--no-python", ZRL]).args(arguments(line)),
    );
    project.wait_for_steps("run", 5);
    signal(running.ranks()[1], Signal::KILL);
    running.ends_with(0, &["resuming after step"]);
    assert_eq!(project.history("run"), project.history("unbroken"));
}

#[test]
fn ranks_that_differ_are_refused() {
    let project = Project::new();
    project.write("other.csv", "prompt,chosen,rejected\na,b,c\n");
    for (line, words) in [
        ("dpo train.seed=1", "train.seed is 42 on rank 0 and 1 on rank 1"),
        ("sft", "command"),
        ("dpo data.train=other.csv", "the content of data.train differs"),
        ("dpo data.train=nowhere.csv", "nowhere.csv"),
        ("dpo output.dir=elsewhere", "rank 1 does not see rank 0's output folder"),
    ] {
        let port = free_port();
        let _second = Running::new(&mut task(&project, line, 1, &port));
        Running::new(&mut task(&project, "dpo", 0, &port)).ends_with(2, &[words]);
    }
}

#[test]
fn a_rank_that_never_comes_or_dies_is_named() {
    let project = Project::new();
    let port = free_port();
    Running::new(&mut task(&project, "dpo train.timeout=1s", 0, &port))
        .ends_with(1, &["rank 1 did not arrive"]);
    for victim in [0, 1] {
        let port = free_port();
        let line = format!("dpo train.max_steps=1000000 output.dir=run{victim}");
        let [dying, surviving] =
            [victim, 1 - victim].map(|rank| Running::new(&mut task(&project, &line, rank, &port)));
        project.wait_for_steps(&format!("run{victim}"), 1);
        signal(dying.id(), Signal::KILL);
        surviving.ends_with(1, &[&format!("rank {victim} has died")]);
    }
}

#[test]
fn a_local_run_listens_on_loopback_only() {
    let project = Project::new();
    let running = project.start("dpo train.max_steps=1000000 --ranks 2");
    project.wait_for_steps("run", 1);
    let descriptors = running
        .ranks()
        .into_iter()
        .chain([running.id()])
        .flat_map(|id| std::fs::read_dir(format!("/proc/{id}/fd")).unwrap());
    let open: Vec<_> = descriptors
        .filter_map(|entry| Some(entry.ok()?.path().read_link().ok()?.display().to_string()))
        .collect();
    let tables = ["tcp", "tcp6"]
        .map(|table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default())
        .concat();
    let sockets = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let listening: Vec<_> = sockets
        .filter(|socket| socket[3] == "0A" && open.contains(&format!("socket:[{}]", socket[9])))
        .collect();
    assert!(
        listening.len() >= 3 && listening.iter().all(|socket| socket[1].starts_with("0100007F:")),
        "{listening:?}"
    );
}

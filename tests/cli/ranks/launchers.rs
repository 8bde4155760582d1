//! Ranks that something other than zrl has started.

use std::net::TcpListener;
use std::process::Command;

use rustix::process::Signal;

use crate::project::*;

/// Below the ports that the system hands out, so that no other test gets it before it is used.
pub fn free_port() -> String {
    let mut drawn = std::iter::repeat_with(|| 10_000 + (getrandom::u32().unwrap() % 20_000) as u16);
    drawn.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap().to_string()
}

/// One of two tasks, as srun describes it.
pub fn task(project: &Project, line: &str, rank: usize, port: &str) -> Command {
    let mut command = project.command(line);
    command.envs([("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_STEP_TASKS_PER_NODE", "2"), ("SLURM_NODEID", "0")]);
    command
        .env("SLURM_PROCID", rank.to_string())
        .env("SLURM_LOCALID", rank.to_string())
        .env("MASTER_PORT", port);
    command
}

/// Returns torchrun for two ranks and one restart. The ranks' program is to be its next argument.
pub fn torchrun(project: &Project) -> Command {
    let mut torchrun = project.program(repository(".venv/bin/python"));
    torchrun.args(["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]);
    torchrun.args(["--master-addr=127.0.0.1", "--master-port", &free_port(), "--no-python"]);
    torchrun
}

#[test]
fn torchrun_restarts_a_killed_run_where_it_was() {
    let project = Project::new();
    let line = "dpo train.max_steps=200 train.save_every=2";
    project.run(&format!("{line} --ranks 2 output.dir=unbroken"));
    let running = Running::new(torchrun(&project).arg(ZRL).args(arguments(line)));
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

#[test]
fn a_rank_may_see_only_its_own_gpu_and_idle_gpus_are_warned_of() {
    let project = Project::on(TestDevice::Simulator);
    let line = "sft train.max_steps=1 --overwrite";
    let port = free_port();
    let bound = |rank: usize| {
        Running::new(task(&project, line, rank, &port).env("CUDA_VISIBLE_DEVICES", rank.to_string()))
    };
    let [first, _second] = [0, 1].map(bound);
    assert!(!first.ends_with(0, &["on 2 x GPU"]).stderr.contains("idle"));

    let port = free_port();
    let on_own_machine = |rank: usize| {
        let mut command = task(&project, line, rank, &port);
        command.envs([
            ("SLURM_STEP_TASKS_PER_NODE", "1(x2)"),
            ("SLURM_LOCALID", "0"),
            ("MASTER_ADDR", "127.0.0.1"),
        ]);
        Running::new(command.env("SLURM_NODEID", rank.to_string()).env("SIM_GPUS", "8"))
    };
    let [first, _second] = [0, 1].map(on_own_machine);
    first.ends_with(0, &["warning: 7 of this machine's 8 GPUs are idle"]);

    // enroot's hook sets these for `srun -n1` too.
    let only_task = [("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "1"), ("SIM_GPUS", "3")];
    Running::new(project.command(line).envs(only_task)).ends_with(0, &["GPUs are idle: cuda:1, cuda:2"]);
}

/// Makes every name fail to resolve until the file `resolves` exists, and from then on mean loopback.
const LATE_NAME: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <unistd.h>
int getaddrinfo(const char* name, const char* service, const struct addrinfo* hints, struct addrinfo** found) {
  if (access("resolves", F_OK) != 0) return EAI_NONAME;
  return ((__typeof__(&getaddrinfo))dlsym(RTLD_NEXT, "getaddrinfo"))("127.0.0.1", service, hints, found);
}
"#;

#[test]
fn crays_mpiexec_is_recognised_and_a_name_that_resolves_late_is_retried() {
    let project = Project::new();
    project.write("late.c", LATE_NAME);
    Running::new(project.program("cc").args(["-shared", "-fPIC", "late.c", "-o", "late.so"]))
        .ends_with(0, &[]);
    let port = free_port();
    let start = |rank: usize| {
        let mut command = project.command("sft train.max_steps=1 train.device=cpu");
        command.envs(["PMI_RANK", "PMI_LOCAL_RANK", "PALS_RANKID"].map(|name| (name, rank.to_string())));
        command.envs([
            ("PMI_SIZE", "2"),
            ("PALS_LOCAL_SIZE", "2"),
            ("MASTER_ADDR", "pod-0"),
            ("MASTER_PORT", &port),
        ]);
        Running::new(command.env("LD_PRELOAD", "./late.so"))
    };
    let [first, _second] = [0, 1].map(start);
    wait_until(|| first.stderr().contains("waiting for the name pod-0"));
    project.write("resolves", "");
    first.ends_with(0, &["on 2 x"]);
}

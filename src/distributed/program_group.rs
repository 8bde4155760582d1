//! Starts a user's program: it does not take itself for one of zrl's ranks, and it does not outlive zrl.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use super::RankInfo;
use crate::torch::LAUNCHER_PID;

/// The variables by which zrl, torch.distributed, accelerate or MPI would take a process for a rank of this job.
const RANK_VARIABLES: [&str; 16] = [
    "RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "ROLE_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_WORLD_SIZE",
    "ROLE_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_STEP_NUM_TASKS",
    "MPI_LOCALRANKID",
    "MPI_LOCALNRANKS",
    LAUNCHER_PID,
];
const RANK_PREFIXES: [&str; 5] = ["TORCHELASTIC_", "OMPI_", "PMI_", "PMIX_", "PALS_"];

/// The Unix process group of a user's program. It is not zrl's, so that a Ctrl-C that is meant to save the run does not
/// reach the program. Dropping it kills the program, with all processes that it has started.
///
/// Its leader is a shell that kills the group when its input closes, which happens even if zrl is killed itself.
pub(crate) struct ProgramGroup(Child);

impl ProgramGroup {
    pub fn start() -> io::Result<Self> {
        let mut leader = Command::new("/bin/sh");
        leader
            .args(["-c", "trap '' HUP INT TERM; read line; kill -KILL 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        leader.process_group(0).spawn().map(Self)
    }

    /// Starts `program` without the launcher's variables. It finds its rank under names that no library reads.
    pub fn spawn(&self, program: &mut Command) -> io::Result<Child> {
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            if RANK_VARIABLES.contains(&&*text) || RANK_PREFIXES.iter().any(|prefix| text.starts_with(prefix))
            {
                program.env_remove(&name);
            }
        }
        let RankInfo { rank, local_rank, .. } =
            RankInfo::from_env().ok().flatten().unwrap_or_else(RankInfo::alone);
        program.env("ZRL_RANK", rank.to_string()).env("ZRL_LOCAL_RANK", local_rank.to_string());
        program.process_group(self.0.id() as i32).spawn()
    }
}

impl Drop for ProgramGroup {
    fn drop(&mut self) {
        // The leader is reaped only afterwards, so its id cannot have passed to another process.
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

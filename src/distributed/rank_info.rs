//! A process's place in a job, as torchrun, mpirun or srun describes it.

use std::net::Ipv4Addr;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result, bad_input};

/// Ports that are derived from a job's id lie here, below those that the kernel hands out.
const DERIVED_PORTS: std::ops::Range<u64> = 20_000..30_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RankInfo {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
    pub host: String,
    pub port: u16,
    /// The launcher serves the store; otherwise rank 0 does.
    pub launcher_has_store: bool,
}

impl RankInfo {
    pub fn alone() -> Self {
        let host = Ipv4Addr::LOCALHOST.to_string();
        Self { rank: 0, size: 1, local_rank: 0, local_size: 1, host, port: 0, launcher_has_store: false }
    }

    /// Returns whether all ranks of the job are on this machine.
    pub(super) fn is_single_machine(&self) -> bool {
        self.local_size == self.size
    }

    /// The seat that a launcher gave this process, if one did.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(&|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn from_variables(text: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let has = |name| text(name).is_some();
        let number = |name: &str| {
            let number = text(name).and_then(|value| value.parse::<usize>().ok());
            number.ok_or_else(|| {
                Error::Input(format!("a launcher started this rank, but {name} is not a number"))
            })
        };
        let all = |[rank, size, local_rank, local_size]: [&str; 4]| -> Result<_> {
            Ok([number(rank)?, number(size)?, number(local_rank)?, number(local_size)?])
        };
        // mpirun may itself run under srun. An sbatch script has a task count too, but no step.
        let [rank, size, local_rank, local_size] = if has("RANK") {
            let (rank, size) = (number("RANK")?, number("WORLD_SIZE")?);
            // Unless told, ranks that meet on loopback share a machine, and others each have one.
            let is_local = text("MASTER_ADDR")
                .is_none_or(|host| host == "localhost" || host == "::1" || host.starts_with("127."));
            let local_rank = number("LOCAL_RANK").unwrap_or(if is_local { rank } else { 0 });
            let likely_size = if is_local { size } else { local_rank.saturating_add(1) };
            [rank, size, local_rank, number("LOCAL_WORLD_SIZE").unwrap_or(likely_size)]
        } else if has("OMPI_COMM_WORLD_RANK") {
            all([
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_LOCAL_RANK",
                "OMPI_COMM_WORLD_LOCAL_SIZE",
            ])?
        } else if has("MPI_LOCALRANKID") {
            all(["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"])?
        } else if number("SLURM_STEP_NUM_TASKS").is_ok_and(|tasks| tasks > 1) && !has("SLURM_PTY_PORT") {
            let counts = text("SLURM_STEP_TASKS_PER_NODE").unwrap_or_default();
            let Some(local_size) = tasks_on_node(&counts, number("SLURM_NODEID")?) else {
                bad_input!("SLURM_STEP_TASKS_PER_NODE is `{counts}`, which has no count for this node");
            };
            [number("SLURM_PROCID")?, number("SLURM_STEP_NUM_TASKS")?, number("SLURM_LOCALID")?, local_size]
        } else {
            return Ok(None);
        };
        if rank >= size || local_rank >= local_size || local_size > size {
            bad_input!(
                "the launcher made this rank {rank} of {size}, and {local_rank} of {local_size} on its machine"
            );
        }

        let first_pbs_node =
            || std::fs::read_to_string(text("PBS_NODEFILE")?).ok()?.split_whitespace().next().map(Into::into);
        let host = text("MASTER_ADDR")
            .or_else(|| (local_size == size).then(|| Self::alone().host))
            .or_else(first_pbs_node)
            .or_else(|| {
                text("SLURM_JOB_NODELIST")
                    .filter(|_| has("OMPI_COMM_WORLD_RANK"))
                    .or(text("SLURM_STEP_NODELIST"))
                    .map(|nodes| first_node(&nodes))
            });
        let Some(host) = host else {
            bad_input!("the ranks are on several machines: set MASTER_ADDR to rank 0's")
        };
        let port = match text("MASTER_PORT") {
            Some(port) => port
                .parse()
                .map_err(|_| Error::Input(format!("MASTER_PORT is `{port}`, which is no port")))?,
            None => {
                let names: &[_] = if has("PMIX_NAMESPACE") {
                    &["PMIX_NAMESPACE"]
                } else {
                    &["PBS_JOBID", "SLURM_JOB_ID", "SLURM_STEP_ID"]
                };
                let job: String = names.iter().filter_map(|name| text(name)).collect();
                (DERIVED_PORTS.start + xxh3_64(job.as_bytes()) % (DERIVED_PORTS.end - DERIVED_PORTS.start))
                    as u16
            }
        };
        let launcher_has_store = text("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True");
        Ok(Some(Self { rank, size, local_rank, local_size, host, port, launcher_has_store }))
    }
}

/// SLURM writes 8, 8, 8, 4 as `8(x3),4`.
fn tasks_on_node(counts: &str, mut node: usize) -> Option<usize> {
    for entry in counts.split(',') {
        let (tasks, nodes) = entry.trim_end_matches(')').split_once("(x").unwrap_or((entry, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(further) => node = further,
            None => return tasks.parse().ok(),
        }
    }
    None
}

/// `gpu[03-05,9],login` begins with `gpu03`.
fn first_node(nodes: &str) -> String {
    let (mut name, mut in_brackets, mut past_first) = (String::new(), false, false);
    for letter in nodes.chars() {
        match letter {
            '[' | ']' => (in_brackets, past_first) = (letter == '[', false),
            ',' | '-' if in_brackets => past_first = true,
            ',' => break,
            _ if past_first => {}
            _ => name.push(letter),
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank_info(variables: &str) -> Result<Option<RankInfo>> {
        let value = |name: &str| {
            variables.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        };
        RankInfo::from_variables(&|name| value(name).map(Into::into))
    }

    const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=6 SLURM_LOCALID=0 \
        SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=r[1-2]-gpu[03-05,9],login";

    #[test]
    fn srun_gives_the_rank_and_the_first_node() {
        let RankInfo { rank, size, local_size, host, port, .. } = rank_info(SRUN).unwrap().unwrap();
        assert_eq!((rank, size, local_size, host.as_str()), (6, 7, 1, "r1-gpu03"));
        assert_ne!(port, rank_info(&SRUN.replace("JOB_ID=77", "JOB_ID=78")).unwrap().unwrap().port);
    }

    #[test]
    fn an_sbatch_script_is_not_a_rank() {
        assert_eq!(rank_info("SLURM_JOB_ID=77 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0").unwrap(), None);
    }

    #[test]
    fn the_rank_variable_overrides_slurm() {
        let rank_info = rank_info(&format!("RANK=1 WORLD_SIZE=2 MASTER_PORT=1234 {SRUN}")).unwrap().unwrap();
        assert_eq!(
            (rank_info.rank, rank_info.size, rank_info.port, rank_info.host.as_str()),
            (1, 2, 1234, "127.0.0.1")
        );
    }

    #[test]
    fn mpirun_under_pbs_uses_the_first_listed_node_as_master() {
        let nodes = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&nodes, "node7\nnode7\nnode9\nnode9\n").unwrap();
        let mpi = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
        assert_eq!(
            rank_info(&format!("{mpi} PBS_NODEFILE={}", nodes.path().display())).unwrap().unwrap().host,
            "node7"
        );
        assert!(rank_info(mpi).unwrap_err().to_string().contains("MASTER_ADDR"));
    }
}

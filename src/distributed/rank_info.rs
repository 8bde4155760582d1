//! Reads a process's rank, and the address of the store, from the environment that torchrun, mpirun or srun sets.

use std::net::Ipv4Addr;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result, bad_input};
use crate::storage::read_string;

/// The range of ports that are derived from a job's id. It lies below the kernel's ephemeral ports.
const DERIVED_PORTS: std::ops::Range<u64> = 20_000..30_000;

/// A process's position in a job. The fields match torchrun's `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `LOCAL_WORLD_SIZE`,
/// `MASTER_ADDR` and `MASTER_PORT`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RankInfo {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
    pub host: String,
    pub port: u16,
    /// Whether the launcher serves the store. Otherwise rank 0 does.
    pub launcher_has_store: bool,
}

impl RankInfo {
    /// Returns the position of a process that is its job's only rank.
    pub fn alone() -> Self {
        let host = Ipv4Addr::LOCALHOST.to_string();
        Self { rank: 0, size: 1, local_rank: 0, local_size: 1, host, port: 0, launcher_has_store: false }
    }

    /// Returns whether all ranks of the job are on this machine.
    pub(super) fn is_single_machine(&self) -> bool {
        self.local_size == self.size
    }

    /// Returns the position that a launcher gave this process, or `None` if no launcher started it.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(&|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn from_variables(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let env = Environment(lookup);
        let Some(Position { rank, size, local_rank, local_size }) = env.position()? else { return Ok(None) };
        if rank >= size || local_rank >= local_size || local_size > size {
            bad_input!(
                "the launcher made this rank {rank} of {size}, and {local_rank} of {local_size} on its machine"
            );
        }

        let Some(host) = env.master_host(local_size == size) else {
            bad_input!(
                "the ranks are on several machines: set MASTER_ADDR to the address of rank 0's machine"
            )
        };
        let port = env.master_port()?;
        let launcher_has_store = env.get("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True");
        Ok(Some(Self { rank, size, local_rank, local_size, host, port, launcher_has_store }))
    }
}

/// The four numbers that every launcher provides, each under names of its own.
struct Position {
    rank: usize,
    size: usize,
    local_rank: usize,
    local_size: usize,
}

/// The environment variables, behind a function so that tests can supply their own.
struct Environment<'lookup>(&'lookup dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    fn get(&self, name: &str) -> Option<String> {
        self.0(name)
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn number(&self, name: &str) -> Result<usize> {
        let number = self.get(name).and_then(|value| value.parse().ok());
        number
            .ok_or_else(|| Error::Input(format!("a launcher started this rank, but {name} is not a number")))
    }

    /// Detects the launcher, and reads its variables. SLURM comes last, because torchrun and mpirun may themselves
    /// run under srun.
    fn position(&self) -> Result<Option<Position>> {
        let position = if self.has("RANK") {
            self.torchrun_position()?
        } else if self.has("OMPI_COMM_WORLD_RANK") {
            Position {
                rank: self.number("OMPI_COMM_WORLD_RANK")?,
                size: self.number("OMPI_COMM_WORLD_SIZE")?,
                local_rank: self.number("OMPI_COMM_WORLD_LOCAL_RANK")?,
                local_size: self.number("OMPI_COMM_WORLD_LOCAL_SIZE")?,
            }
        } else if self.has("MPI_LOCALRANKID") {
            Position {
                rank: self.number("PMI_RANK")?,
                size: self.number("PMI_SIZE")?,
                local_rank: self.number("MPI_LOCALRANKID")?,
                local_size: self.number("MPI_LOCALNRANKS")?,
            }
        } else if self.is_srun_task() && !self.has("PALS_RANKID") {
            self.srun_position()?
        } else if self.has("PALS_RANKID") || self.has("PMI_LOCAL_RANK") {
            self.pals_position()?
        } else {
            return Ok(None);
        };
        Ok(Some(position))
    }

    fn torchrun_position(&self) -> Result<Position> {
        let rank = self.number("RANK")?;
        let size = self.number("WORLD_SIZE")?;
        let mut local_rank = self.number("LOCAL_RANK");
        let mut local_size = self.number("LOCAL_WORLD_SIZE");
        // enroot's hook and many job scripts copy only some of srun's numbers into torchrun's names.
        if let Ok(task) = self.srun_position()
            && (task.rank, task.size) == (rank, size)
        {
            local_rank = local_rank.or(Ok(task.local_rank));
            local_size = local_size.or(Ok(task.local_size));
        }
        Ok(self.with_local_position(rank, size, local_rank, local_size))
    }

    /// Reads the variables of Cray's mpiexec, which sets those of PMI, those of PALS, or both.
    fn pals_position(&self) -> Result<Position> {
        let either = |first, second| self.number(first).or_else(|error| self.number(second).or(Err(error)));
        let Ok(size) = either("PMI_SIZE", "WORLD_SIZE") else {
            bad_input!("mpiexec started this rank without PMI_SIZE: set WORLD_SIZE to the number of ranks");
        };
        let local_rank = either("PMI_LOCAL_RANK", "PALS_LOCAL_RANKID");
        let local_size = either("PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE");
        Ok(self.with_local_position(either("PMI_RANK", "PALS_RANKID")?, size, local_rank, local_size))
    }

    /// If the local numbers are missing, ranks with a loopback `MASTER_ADDR` are assumed to share one machine, and other
    /// ranks to have a machine each.
    fn with_local_position(
        &self,
        rank: usize,
        size: usize,
        local_rank: Result<usize>,
        local_size: Result<usize>,
    ) -> Position {
        let is_local = self
            .get("MASTER_ADDR")
            .is_none_or(|host| host == "localhost" || host == "::1" || host.starts_with("127."));
        let local_rank = local_rank.unwrap_or(if is_local { rank } else { 0 });
        let likely_size = if is_local { size } else { local_rank.saturating_add(1) };
        Position { rank, size, local_rank, local_size: local_size.unwrap_or(likely_size) }
    }

    /// Returns whether srun started this process as one of several tasks. An sbatch script has a task count too, but
    /// no step, and an interactive shell from `srun --pty` is not a rank either.
    fn is_srun_task(&self) -> bool {
        self.number("SLURM_STEP_NUM_TASKS").is_ok_and(|tasks| tasks > 1) && !self.has("SLURM_PTY_PORT")
    }

    fn srun_position(&self) -> Result<Position> {
        let counts = self.get("SLURM_STEP_TASKS_PER_NODE").unwrap_or_default();
        let Some(local_size) = tasks_on_node(&counts, self.number("SLURM_NODEID")?) else {
            bad_input!("SLURM_STEP_TASKS_PER_NODE is `{counts}`, which has no count for this node");
        };
        Ok(Position {
            rank: self.number("SLURM_PROCID")?,
            size: self.number("SLURM_STEP_NUM_TASKS")?,
            local_rank: self.number("SLURM_LOCALID")?,
            local_size,
        })
    }

    /// Returns the host of the store: `MASTER_ADDR`, or else loopback on one machine, or else the job's first node.
    fn master_host(&self, is_single_machine: bool) -> Option<String> {
        self.get("MASTER_ADDR")
            .or_else(|| is_single_machine.then(|| Ipv4Addr::LOCALHOST.to_string()))
            .or_else(|| self.first_pbs_node())
            .or_else(|| self.first_slurm_node())
    }

    fn first_pbs_node(&self) -> Option<String> {
        let nodes = read_string(self.get("PBS_NODEFILE")?.as_ref()).ok()?;
        nodes.split_whitespace().next().map(Into::into)
    }

    /// Returns the first node of the whole job under Open MPI, and otherwise the first node of srun's step.
    fn first_slurm_node(&self) -> Option<String> {
        let job_nodes = self.get("SLURM_JOB_NODELIST").filter(|_| self.has("OMPI_COMM_WORLD_RANK"));
        let nodes = job_nodes.or_else(|| self.get("SLURM_STEP_NODELIST"))?;
        Some(first_node(&nodes))
    }

    /// Returns `MASTER_PORT`, or else a port derived from the job's id, so that jobs on one machine rarely collide.
    fn master_port(&self) -> Result<u16> {
        if let Some(port) = self.get("MASTER_PORT") {
            return port
                .parse()
                .map_err(|_| Error::Input(format!("MASTER_PORT is `{port}`, which is not a port number")));
        }
        let id_variables: &[_] = if self.has("PMIX_NAMESPACE") {
            &["PMIX_NAMESPACE"]
        } else {
            &["PALS_APID", "PBS_JOBID", "SLURM_JOB_ID", "SLURM_STEP_ID"]
        };
        let job_id: String = id_variables.iter().filter_map(|name| self.get(name)).collect();
        let offset = xxh3_64(job_id.as_bytes()) % (DERIVED_PORTS.end - DERIVED_PORTS.start);
        Ok((DERIVED_PORTS.start + offset) as u16)
    }
}

/// Returns the number of tasks on the node with index `node`. SLURM writes the counts 8, 8, 8, 4 as `8(x3),4`.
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

/// Returns the first name in a SLURM node list. For example, `gpu[03-05,9],login` begins with `gpu03`.
fn first_node(nodes: &str) -> String {
    let mut name = String::new();
    let mut in_brackets = false;
    let mut past_first = false;
    for letter in nodes.chars() {
        match letter {
            '[' | ']' => {
                in_brackets = letter == '[';
                past_first = false;
            }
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
    fn slurms_variables_fill_in_what_enroots_hook_leaves_out() {
        let srun = "SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=8(x2)";
        let found = rank_info(&format!("RANK=9 LOCAL_RANK=1 WORLD_SIZE=16 MASTER_ADDR=node7 {srun}"))
            .unwrap()
            .unwrap();
        assert_eq!((found.rank, found.size, found.local_rank, found.local_size), (9, 16, 1, 8));
    }

    #[test]
    fn crays_mpiexec_is_recognised_by_either_family_of_variables() {
        for variables in [
            "PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=4 PALS_RANKID=5",
            "PALS_RANKID=5 WORLD_SIZE=8 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4",
        ] {
            let found = rank_info(&format!("{variables} MASTER_ADDR=node7")).unwrap().unwrap();
            assert_eq!((found.rank, found.size, found.local_rank, found.local_size), (5, 8, 1, 4));
        }
        assert!(rank_info("PALS_RANKID=0").unwrap_err().to_string().contains("set WORLD_SIZE"));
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

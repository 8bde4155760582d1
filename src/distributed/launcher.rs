//! zrl's own launcher, behind `--ranks N`. It starts this program N times on loopback, with the environment that
//! torchrun would set, and makes sure that all ranks end together.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal};

use super::World;
use super::session::has_joined;
use crate::activity::Stopwatch;
use crate::error::{Error, Result};
use crate::torch::{LAUNCHER_PID, Store, shares_gpus, usable_cores};

const POLL: Duration = Duration::from_millis(10);
/// How long the other ranks have to report and exit after one has failed, before they are killed.
const GRACE_PERIOD: Duration = Duration::from_secs(3);

/// Returns whether this process is a rank that zrl's launcher started.
pub(crate) fn started_this_process() -> bool {
    std::env::var_os(LAUNCHER_PID).is_some()
}

/// Asks the kernel to kill this process when the one that started it dies, even if that is killed itself.
pub(crate) fn die_with_launcher() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(|error| Error::Failure(error.to_string()))
}

/// Returns whether the launcher is gone. The kernel sends no signal for one that died before `die_with_launcher`.
pub(crate) fn has_died() -> bool {
    let parent = getppid().map(|parent| parent.as_raw_nonzero().to_string());
    parent != std::env::var(LAUNCHER_PID).ok()
}

/// The ranks' processes. Dropping this kills any that still run, and waits for them.
struct RankProcesses(Vec<Child>);

impl Drop for RankProcesses {
    fn drop(&mut self) {
        for rank in &mut self.0 {
            let _ = rank.kill();
        }
        // A process that is blocked in the kernel, as on a lost network drive, may never end.
        let mut waited = Stopwatch::start();
        while self.0.iter_mut().any(|rank| matches!(rank.try_wait(), Ok(None)))
            && waited.elapsed() < GRACE_PERIOD
        {
            std::thread::sleep(POLL);
        }
    }
}

/// Starts a job's ranks as child processes, with this program's own arguments.
pub(crate) struct Launcher {
    pub ranks: usize,
    /// The timeout of the store that the launcher serves.
    pub timeout: Duration,
    /// Setting this flag asks the ranks to save and stop.
    pub stop: Arc<AtomicBool>,
    /// The exit status of a rank that has finished its work.
    pub done_status: u8,
    /// The exit status of a rank that stopped on request. Any status but these two is a failure.
    pub stopped_status: u8,
}

impl Launcher {
    /// Runs the ranks once, and returns the job's exit status. A rank that fails has printed the reason itself.
    pub fn run(&self) -> Result<u8> {
        let (store, port) = serve_store(self.timeout)?;
        self.run_ranks(&store, port, None)
    }

    /// Runs a server's ranks, and restarts them whenever they fail after having been ready.
    ///
    /// The listener outlives the ranks, so clients wait through a restart and are not refused. `on_restart` is
    /// called before each restart, with the error unless a rank has printed it already.
    pub fn supervise(&self, listener: &TcpListener, on_restart: impl Fn(Option<Error>)) -> Result<u8> {
        loop {
            let (store, port) = serve_store(self.timeout)?;
            match self.run_ranks(&store, port, Some(listener)) {
                Ok(status) if !self.is_failure(status) => return Ok(self.done_status),
                outcome if self.is_stopping() || !World::was_ready(&store) => return outcome,
                outcome => on_restart(outcome.err()),
            }
        }
    }

    fn is_failure(&self, status: u8) -> bool {
        status != self.done_status && status != self.stopped_status
    }

    fn is_stopping(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    fn run_ranks(&self, store: &Store, port: u16, listener: Option<&TcpListener>) -> Result<u8> {
        let mut children = RankProcesses(Vec::new());
        for rank in 0..self.ranks {
            let stdin = match listener {
                Some(listener) if rank == 0 => {
                    OwnedFd::from(listener.try_clone().map_err(launch_error)?).into()
                }
                _ => Stdio::null(),
            };
            children.0.push(spawn(rank, self.ranks, port, stdin).map_err(launch_error)?);
        }
        self.wait_for(&mut children.0, store)
    }

    /// Polls the ranks until the job has ended, and returns its exit status.
    fn wait_for(&self, children: &mut [Child], store: &Store) -> Result<u8> {
        let mut has_forwarded_stop = false;
        let mut first_failure: Option<(u8, Instant)> = None;
        let mut first_exit = None;
        loop {
            let exits: Vec<_> =
                children.iter_mut().map(Child::try_wait).collect::<io::Result<_>>().map_err(launch_error)?;

            let signalled =
                exits.iter().enumerate().find_map(|(rank, exit)| Some((rank, (*exit)?.signal()?)));
            if let Some((rank, signal)) = signalled {
                // Ctrl-C kills a rank that is still starting, but such a rank has nothing to save.
                if self.is_stopping() && !has_joined(store, rank) {
                    return Ok(self.stopped_status);
                }
                return Err(killed_error(rank, signal));
            }

            let statuses: Vec<_> =
                exits.iter().flatten().filter_map(ExitStatus::code).map(|status| status as u8).collect();
            let all_exited = statuses.len() == self.ranks;
            if first_failure.is_none() {
                let failed = statuses.iter().find(|&&status| self.is_failure(status));
                first_failure = failed.map(|&status| (status, Instant::now()));
            }
            match first_failure {
                Some((status, since)) if all_exited || since.elapsed() > GRACE_PERIOD => return Ok(status),
                None if all_exited => return Ok(statuses[0]),
                // No rank exits before all have finished, so one that lingers has been frozen since.
                None if !statuses.is_empty()
                    && first_exit.get_or_insert_with(Stopwatch::start).elapsed() > self.timeout =>
                {
                    return Ok(statuses[0]);
                }
                _ => std::thread::sleep(POLL),
            }

            // Signalling rank 0 stops every rank. A rank has installed its signal handler by the time that it joins.
            if !has_forwarded_stop && self.is_stopping() && exits[0].is_none() && has_joined(store, 0) {
                has_forwarded_stop = kill_process(Pid::from_child(&children[0]), Signal::USR1).is_ok();
            }
        }
    }
}

/// Returns the server's listening socket, which the launcher passes to rank 0 as its standard input.
pub(crate) fn inherited_listener() -> Result<TcpListener> {
    io::stdin().as_fd().try_clone_to_owned().map(TcpListener::from).map_err(launch_error)
}

/// Serves a new store on a free port of loopback, and returns it with that port.
fn serve_store(timeout: Duration) -> Result<(Store, u16)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(launch_error)?;
    let port = listener.local_addr().map_err(launch_error)?.port();
    Ok((Store::serve(listener, timeout)?, port))
}

fn launch_error(error: io::Error) -> Error {
    Error::Failure(format!("cannot run the ranks: {error}"))
}

/// Returns the path by which this program can be started again.
pub(crate) fn this_program() -> io::Result<PathBuf> {
    // An upgrade may have replaced the file while a server runs. The kernel still has the running one.
    Ok(Some(std::env::current_exe()?).filter(|program| program.exists()).unwrap_or("/proc/self/exe".into()))
}

/// Starts one rank, as this program with the same arguments.
fn spawn(rank: usize, count: usize, port: u16, stdin: Stdio) -> io::Result<Child> {
    let mut command = Command::new(this_program()?);
    command.args(std::env::args_os().skip(1)).stdin(stdin);

    for (name, number) in
        [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", count), ("LOCAL_WORLD_SIZE", count)]
    {
        command.env(name, number.to_string());
    }
    command.env("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()).env("MASTER_PORT", port.to_string());
    command.env("TORCHELASTIC_USE_AGENT_STORE", "True").env(LAUNCHER_PID, std::process::id().to_string());

    // These two are only defaults, which the user's own environment overrides.
    let threads = (usable_cores() / count).max(1).to_string();
    for (name, value) in [("OMP_NUM_THREADS", threads.as_str()), ("NCCL_SOCKET_IFNAME", "lo")] {
        if std::env::var_os(name).is_none() {
            command.env(name, value);
        }
    }
    if shares_gpus() {
        command.envs(nccl_settings_on_a_shared_gpu(rank));
    }
    command.spawn()
}

/// NCCL refuses two ranks on one GPU unless it takes them to be on different hosts. They then talk over loopback.
pub(crate) fn nccl_settings_on_a_shared_gpu(rank: usize) -> [(&'static str, String); 4] {
    [
        ("NCCL_HOSTID", format!("zrl-rank-{rank}")),
        ("NCCL_SOCKET_IFNAME", "lo".into()),
        ("NCCL_IB_DISABLE", "1".into()),
        // Each supposed host would otherwise serve NCCL's diagnostics on the same port.
        ("NCCL_RAS_ENABLE", "0".into()),
    ]
}

fn killed_error(rank: usize, signal: i32) -> Error {
    let name = signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), Into::into);
    let hint = if signal == Signal::KILL.as_raw() { ", perhaps because memory ran out" } else { "" };
    Error::Failure(format!("rank {rank} was killed by {name}{hint}"))
}

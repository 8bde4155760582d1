//! `--ranks N`: starts this program N times on loopback, and sees that all of them end together.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal};

use super::console::{print_error, print_line};
use super::{DONE, STOPPED, signals};
use crate::distributed::World;
use crate::error::{Error, Result};
use crate::torch::{Store, usable_cores};

/// Holds the launcher's process id.
const LAUNCHER: &str = "ZRL_LAUNCHER";
const POLL: Duration = Duration::from_millis(10);
/// After one rank has failed, the others have this long to say why.
const GRACE: Duration = Duration::from_secs(3);

pub(super) fn started_this_process() -> bool {
    std::env::var_os(LAUNCHER).is_some()
}

/// Has the kernel kill this rank when the launcher dies, however it does.
pub(super) fn die_with_launcher() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(|error| Error::Failure(error.to_string()))?;
    let parent = getppid().map(|parent| parent.as_raw_nonzero().to_string());
    if parent != std::env::var(LAUNCHER).ok() {
        // It died before the kernel was asked.
        super::exit(1);
    }
    Ok(())
}

struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|rank| drop(rank.kill()));
        self.0.iter_mut().for_each(|rank| drop(rank.wait()));
    }
}

/// Returns the job's exit status. A rank that fails has printed the reason itself.
pub(super) fn launch(count: usize, timeout: Duration, can_stop: bool) -> Result<u8> {
    let stop = Arc::new(AtomicBool::new(false));
    if can_stop {
        signals::listen(stop.clone(), true)?;
    }
    let (store, port) = rendezvous(timeout)?;
    run_ranks(count, &store, port, None, &stop)
}

/// Runs a server's ranks, and starts them again whenever they fail after having started well.
///
/// The listener outlives them, so clients wait through a restart and are not refused.
pub(super) fn supervise(count: usize, timeout: Duration, listener: TcpListener) -> Result<u8> {
    let stop = Arc::new(AtomicBool::new(false));
    signals::listen(stop.clone(), true)?;
    loop {
        let (store, port) = rendezvous(timeout)?;
        match run_ranks(count, &store, port, Some(&listener), &stop) {
            Ok(DONE | STOPPED) => return Ok(DONE),
            ended if stop.load(Ordering::Relaxed) || !World::was_ready(&store) => return ended,
            ended => drop(ended.map_err(|error| print_error(&error))),
        }
        print_line("starting the ranks again");
    }
}

/// Rank 0 gets the launcher's listener as its standard input.
pub(super) fn inherited_listener() -> Result<TcpListener> {
    io::stdin().as_fd().try_clone_to_owned().map(TcpListener::from).map_err(failure)
}

fn rendezvous(timeout: Duration) -> Result<(Store, u16)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(failure)?;
    let port = listener.local_addr().map_err(failure)?.port();
    Ok((Store::serve(listener, timeout)?, port))
}

fn failure(error: io::Error) -> Error {
    Error::Failure(format!("cannot run the ranks: {error}"))
}

fn run_ranks(
    count: usize,
    store: &Store,
    port: u16,
    listener: Option<&TcpListener>,
    stop: &AtomicBool,
) -> Result<u8> {
    let mut ranks = Ranks(Vec::new());
    for rank in 0..count {
        let listener =
            listener.filter(|_| rank == 0).map(TcpListener::try_clone).transpose().map_err(failure)?;
        let input = listener.map_or(Stdio::null(), |listener| OwnedFd::from(listener).into());
        ranks.0.push(spawn(rank, count, port, input).map_err(failure)?);
    }

    let (mut told, mut failed) = (false, None);
    loop {
        let ends: Vec<_> =
            ranks.0.iter_mut().map(Child::try_wait).collect::<io::Result<_>>().map_err(failure)?;
        if let Some((rank, signal)) =
            ends.iter().enumerate().find_map(|(rank, end)| Some((rank, (*end)?.signal()?)))
        {
            // Ctrl-C reaches ranks that are still starting, and have nothing to save.
            return if stop.load(Ordering::Relaxed) && !World::has_joined(store, rank) {
                Ok(STOPPED)
            } else {
                Err(killed(rank, signal))
            };
        }
        let statuses: Vec<_> =
            ends.iter().flatten().filter_map(ExitStatus::code).map(|status| status as u8).collect();
        let first_failure = statuses.iter().find(|status| ![DONE, STOPPED].contains(status));
        failed = failed.or(first_failure.map(|&status| (status, Instant::now())));
        match failed {
            Some((status, since)) if statuses.len() == count || since.elapsed() > GRACE => return Ok(status),
            None if statuses.len() == count => return Ok(statuses[0]),
            _ => std::thread::sleep(POLL),
        }
        // One rank's wish to stop reaches them all. It catches signals by the time that it has joined.
        if !told && stop.load(Ordering::Relaxed) && ends[0].is_none() && World::has_joined(store, 0) {
            told = kill_process(Pid::from_child(&ranks.0[0]), Signal::USR1).is_ok();
        }
    }
}

fn spawn(rank: usize, count: usize, port: u16, input: Stdio) -> io::Result<Child> {
    // An upgrade may have replaced the file while a server runs.
    let mut command = Command::new(
        Some(std::env::current_exe()?).filter(|path| path.exists()).unwrap_or("/proc/self/exe".into()),
    );
    command.args(std::env::args_os().skip(1)).stdin(input);
    for (name, number) in
        [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", count), ("LOCAL_WORLD_SIZE", count)]
    {
        command.env(name, number.to_string());
    }
    command.env("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()).env("MASTER_PORT", port.to_string());
    command.env("TORCHELASTIC_USE_AGENT_STORE", "True").env(LAUNCHER, std::process::id().to_string());
    let threads = (usable_cores() / count).max(1).to_string();
    for (name, value) in [("OMP_NUM_THREADS", threads.as_str()), ("NCCL_SOCKET_IFNAME", "lo")] {
        if std::env::var_os(name).is_none() {
            command.env(name, value);
        }
    }
    command.spawn()
}

fn killed(rank: usize, signal: i32) -> Error {
    let name = signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), Into::into);
    let hint = if signal == Signal::KILL.as_raw() { ", perhaps for want of memory" } else { "" };
    Error::Failure(format!("rank {rank} was killed by {name}{hint}"))
}

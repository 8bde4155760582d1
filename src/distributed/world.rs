//! The ranks of a job, and how they meet.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::Device;

use super::rendezvous::{POLL, Rendezvous, did_not_arrive};
use super::retired_groups::RetiredGroups;
use super::{ProcessGroup, RankInfo};
use crate::error::{Error, Result};
use crate::torch::{BackendOptions, Store, catch_out_of_memory};

const READY_KEY: &str = "zrl/ready";

/// The processes that train together. Any number of engines may be made from it, one after another or side by
/// side, as long as every rank makes them in the same order.
pub struct World {
    pub(crate) rank_info: RankInfo,
    rendezvous: Rc<Rendezvous>,
    /// Where the other ranks can reach this one, if that is known.
    address: Option<IpAddr>,
    timeout: Duration,
    phase: Rc<Cell<Phase>>,
}

/// What this rank is doing, for the message if it fails.
#[derive(Clone, Copy, Default)]
struct Phase {
    activity: Option<&'static str>,
    step: Option<u64>,
}

impl World {
    /// Just this process.
    pub fn alone() -> Self {
        Self {
            rank_info: RankInfo::alone(),
            rendezvous: Rc::default(),
            address: None,
            timeout: Duration::MAX,
            phase: Rc::default(),
        }
    }

    /// Another handle to the same ranks, for an engine to keep.
    pub(crate) fn handle(&self) -> Self {
        Self {
            rank_info: self.rank_info.clone(),
            rendezvous: self.rendezvous.clone(),
            phase: self.phase.clone(),
            ..*self
        }
    }

    /// Meets the ranks that a launcher such as torchrun started, or stands alone if none did. A rank that does
    /// not arrive within `timeout` is an error, as is a collective that takes twice as long.
    ///
    /// On GPUs, the ranks shut NCCL down together when the world and its engines have been dropped. A rank that gets
    /// there alone waits five seconds for the others, and then aborts its communicators.
    pub fn from_env(timeout: Duration) -> Result<Self> {
        Self::join(RankInfo::from_env()?.unwrap_or_else(RankInfo::alone), timeout)
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank_info.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.rank_info.size
    }

    pub(crate) fn join(rank_info: RankInfo, timeout: Duration) -> Result<Self> {
        if rank_info.size == 1 && !rank_info.launcher_has_store {
            return Ok(Self::alone());
        }
        let master = resolve(&rank_info)?;
        let store = if rank_info.rank == 0 && !rank_info.launcher_has_store {
            Store::serve(listen(&rank_info, master)?, timeout)?
        } else {
            wait_for_server(master, timeout)?;
            Store::connect(&master.ip().to_string(), rank_info.port, timeout)?
        };
        let address =
            address_towards(master).filter(|ip| !ip.is_loopback() || rank_info.local_size == rank_info.size);
        let session = open_session(&store, &rank_info, timeout)?;
        let rendezvous = Rc::new(Rendezvous::new(store, rank_info.rank, rank_info.size, session));
        let mut world = Self { rank_info, rendezvous, address, timeout, phase: Rc::default() };
        // Where a host's own name means loopback, its ranks learn their address from those who reached it.
        let reached = world.rendezvous.all_gather(&master.ip(), Some(timeout))?;
        let from_outside = reached.into_iter().find(|ip| !ip.is_loopback());
        world.address = address.or(from_outside.filter(|_| master.ip().is_loopback()));
        Ok(world)
    }

    /// Whether `rank` has come as far as joining the world that meets at `store`.
    pub(crate) fn has_joined(store: &Store, rank: usize) -> bool {
        matches!(store.get(&hello_key(rank)), Ok(Some(_)))
    }

    /// Every rank's value, or the first rank's error. It waits without limit, since the work may be a long download.
    pub(crate) fn all_gather_object<T: Serialize + DeserializeOwned>(
        &self,
        outcome: Result<T>,
    ) -> Result<Vec<T>> {
        let outcome = outcome.map_err(|error| self.locate(error));
        self.rendezvous.all_gather(&outcome, None)?.into_iter().collect()
    }

    /// Lets every rank go on with its own value, or fails them all with the first rank's error.
    pub(crate) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.all_gather_object(outcome.as_ref().map(drop).map_err(Clone::clone)).and(outcome)
    }

    /// Holds the other ranks outside any collective until rank 0, which writes the logs, has come this far.
    pub(crate) fn wait_for_first_rank(&self) -> Result<()> {
        self.rendezvous.wait_for_first_rank()
    }

    /// Notes what this rank does from now on, as in "the backward pass".
    pub(crate) fn enter(&self, activity: &'static str) {
        self.phase.set(Phase { activity: Some(activity), ..self.phase.get() });
    }

    /// Notes the training step that is under way, or that none is.
    pub(crate) fn set_step(&self, step: Option<u64>) {
        self.phase.set(Phase { step, ..self.phase.get() });
    }

    /// Runs a command's work. If memory runs out in it, the result is an error that names the rank and the phase.
    pub(crate) fn run_task<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.phase.take();
        let outcome = catch_out_of_memory(work).map_err(|error| self.locate(error));
        self.phase.set(before);
        outcome
    }

    /// Adds this rank and its phase to a failed allocation that does not name a rank yet.
    fn locate(&self, mut error: Error) -> Error {
        if let Error::OutOfMemory(details) = &mut error {
            let Phase { activity, step } = self.phase.get();
            let step_suffix = step.map(|step| format!(" of step {step}")).unwrap_or_default();
            details
                .place
                .get_or_insert((self.rank(), format!("{}{step_suffix}", activity.unwrap_or("the start"))));
        }
        error
    }

    /// Rank 0 does the work, and every rank gets its outcome.
    pub(crate) fn on_first_rank<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        // A list, because JSON cannot tell an absent value from one that is null.
        let own: Result<Vec<T>> = (self.rank() == 0).then(work).into_iter().collect();
        self.all_gather_object(own)?
            .into_iter()
            .flatten()
            .next()
            .ok_or_else(|| Error::Link("rank 0 sent no answer".into()))
    }

    /// Brings the ranks together after work that may have left them at different meetings. `name` is used once.
    pub(crate) fn regroup<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: T,
        timeout: Option<Duration>,
    ) -> Result<Vec<T>> {
        self.rendezvous.regroup(name, value, timeout)
    }

    /// Tells a launcher that restarts ranks that these have started well.
    pub(crate) fn announce_ready(&self) -> Result<()> {
        self.rendezvous.store.iter().try_for_each(|store| store.set(READY_KEY, ""))
    }

    pub(crate) fn was_ready(store: &Store) -> bool {
        matches!(store.get(READY_KEY), Ok(Some(_)))
    }

    /// Where rank 0 can be reached, and the address on which it should listen.
    pub(crate) fn first_rank_addresses(&self) -> Result<(IpAddr, IpAddr)> {
        let master = resolve(&self.rank_info)?;
        Ok((master.ip(), listening_address(&self.rank_info, master)))
    }

    pub(crate) fn new_group(&self, device: Device) -> Result<ProcessGroup> {
        let Some(store) = self.rendezvous.store.as_ref().filter(|_| self.size() > 1) else {
            return Ok(ProcessGroup::alone(device));
        };
        let retired = &self.rendezvous.retired;
        retired.shut_down(&self.rendezvous.all_gather(&retired.idle_names(), Some(self.timeout))?);

        let user_chose = std::env::var_os("GLOO_SOCKET_IFNAME").is_some();
        let address = self.address.filter(|ip| ip.is_loopback() || !user_chose);
        let options = BackendOptions {
            name: self.rendezvous.next_name(),
            rank: self.rank(),
            size: self.size(),
            device,
            address,
            timeout: self.timeout.saturating_mul(2),
        };
        ProcessGroup::connect(store, options, retired)
    }

    /// Collective. Shuts down the NCCL communicators of engines that have been dropped, as dropping the world would.
    pub(crate) fn close(&self) {
        self.rendezvous.close(self.timeout);
    }

    pub(crate) fn retired_groups(&self) -> RetiredGroups {
        self.rendezvous.retired.clone()
    }
}

fn hello_key(rank: usize) -> String {
    format!("zrl/hello/{rank}")
}

/// Each rank posts a new random word, and rank 0 answers every word with its own, which names the session. Words
/// left by ranks that have since been restarted get an answer that nobody reads.
fn open_session(store: &Store, rank_info: &RankInfo, timeout: Duration) -> Result<String> {
    let (nonce, began) = (format!("{:016x}", RandomState::new().hash_one(Instant::now())), Instant::now());
    store.set(&hello_key(rank_info.rank), &nonce)?;
    let mut missing: Vec<usize> = if rank_info.rank == 0 { (1..rank_info.size).collect() } else { vec![0] };
    while began.elapsed() < timeout {
        if rank_info.rank == 0 {
            for rank in std::mem::take(&mut missing) {
                if store.get(&format!("zrl/{nonce}/here/{rank}"))?.is_none() {
                    missing.push(rank);
                    if let Some(theirs) = store.get(&hello_key(rank))? {
                        store.set(&format!("zrl/answer/{theirs}"), &nonce)?;
                    }
                }
            }
            if missing.is_empty() {
                return Ok(nonce);
            }
        } else if let Some(session) = store.get(&format!("zrl/answer/{nonce}"))? {
            store.set(&format!("zrl/{session}/here/{}", rank_info.rank), "")?;
            return Ok(session);
        }
        std::thread::sleep(POLL);
    }
    Err(did_not_arrive(missing.into_iter(), timeout))
}

fn resolve(rank_info: &RankInfo) -> Result<SocketAddr> {
    let found = (rank_info.host.as_str(), rank_info.port).to_socket_addrs().into_iter().flatten();
    let address = found.min_by_key(SocketAddr::is_ipv6);
    address.ok_or_else(|| {
        Error::Input(format!("cannot find the address of {}, where the ranks meet", rank_info.host))
    })
}

fn listening_address(rank_info: &RankInfo, master: SocketAddr) -> IpAddr {
    // A host's own name may resolve to loopback there, and to its real address on the other machines.
    if rank_info.local_size == rank_info.size { master.ip() } else { any_address(master) }
}

fn listen(rank_info: &RankInfo, master: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind((listening_address(rank_info, master), rank_info.port)).map_err(|error| {
        Error::Input(format!("cannot listen on port {}: {error}. Set MASTER_PORT", rank_info.port))
    })
}

/// c10d would retry as well, but slowly and without saying who is missing.
fn wait_for_server(master: SocketAddr, timeout: Duration) -> Result<()> {
    let began = Instant::now();
    while let Err(error) = TcpStream::connect_timeout(&master, timeout) {
        if began.elapsed() > timeout {
            let waited = humantime::format_duration(timeout);
            return Err(Error::Link(format!("rank 0 did not arrive at {master} within {waited}: {error}")));
        }
        std::thread::sleep(5 * POLL);
    }
    Ok(())
}

/// This machine's address on the route to `peer`. Connecting a UDP socket sends nothing.
fn address_towards(peer: SocketAddr) -> Option<IpAddr> {
    let probe = UdpSocket::bind((any_address(peer), 0)).ok()?;
    probe.connect(peer).ok()?;
    Some(probe.local_addr().ok()?.ip())
}

fn any_address(like: SocketAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

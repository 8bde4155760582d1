//! `World`: the ranks of a job, and the host-side operations that they run together.

use std::cell::{Cell, OnceCell};
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::{Device, Tensor};

use super::exchange::{decode, encode};
use super::network::{address_towards, listen, listening_address, resolve_master, wait_for_server};
use super::rendezvous::Rendezvous;
use super::retired_groups::RetiredGroups;
use super::session::open_session;
use super::{Exchange, ProcessGroup, RankInfo};
use crate::activity::{self, Blocker, blocked_on};
use crate::error::{Error, Result};
use crate::torch::{BackendOptions, Store, bytes_of, catch_out_of_memory};

/// c10d counts milliseconds in 32 bits in places, which holds 24 days.
const NEVER: Duration = Duration::from_secs(20 * 24 * 3600);
const READY_KEY: &str = "zrl/ready";
/// Rank 0 relays the messages of one all-gather through the store as long as they add up to about this much.
const RELAYED_BYTES: usize = 256 << 10;
/// A message of this size is relayed however many ranks there are, since connecting each to each costs more.
const ALWAYS_RELAYED_BYTES: usize = 4 << 10;
/// This letter, which begins no JSON text, and a length stand in for a message that is too long to be relayed.
const SENT_DIRECTLY: char = '#';

/// The processes that train together. Any number of engines may be made from it, one after another or side by
/// side, as long as every rank makes them in the same order.
pub struct World {
    pub(crate) rank_info: RankInfo,
    /// The message of the last error that a collective has given to every rank.
    pub(super) shared_error: Arc<Mutex<String>>,
    /// The Gloo group that carries long messages, on GPUs too. It is connected when the first one is sent.
    host_group: Rc<OnceCell<ProcessGroup>>,
    rendezvous: Rc<Rendezvous>,
    /// The address at which the other ranks can reach this one, if that is known.
    address: Option<IpAddr>,
    timeout: Duration,
    /// The time after which a collective or a call to the store fails.
    call_timeout: Duration,
    /// Whether this process is the `zrl` program, and not a program that uses zrl as a library.
    is_zrl_program: bool,
    phase: Rc<Cell<Phase>>,
}

/// The work that this rank is doing, which the heartbeat and an out-of-memory error name.
#[derive(Clone, Copy, Default)]
struct Phase {
    activity: Option<&'static str>,
    step: Option<u64>,
}

impl Display for Phase {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.activity.unwrap_or("the start"))?;
        self.step.map_or(Ok(()), |step| write!(out, " of step {step}"))
    }
}

impl World {
    /// Returns a world in which this process is the only rank.
    pub fn alone() -> Self {
        Self {
            rank_info: RankInfo::alone(),
            shared_error: Arc::default(),
            host_group: Rc::default(),
            rendezvous: Rc::default(),
            address: None,
            timeout: Duration::MAX,
            call_timeout: Duration::MAX,
            is_zrl_program: false,
            phase: Rc::default(),
        }
    }

    /// Returns another handle to the same ranks, for an engine to keep.
    pub(crate) fn handle(&self) -> Self {
        Self {
            rank_info: self.rank_info.clone(),
            shared_error: self.shared_error.clone(),
            host_group: self.host_group.clone(),
            rendezvous: self.rendezvous.clone(),
            phase: self.phase.clone(),
            ..*self
        }
    }

    /// Joins the ranks that a launcher such as torchrun started, or runs as the only rank if none did. A rank that
    /// does not arrive within `timeout` is an error, as is a collective that takes twice as long.
    ///
    /// On GPUs, the ranks shut NCCL down together when the world and its engines have been dropped. A rank that gets
    /// there alone waits five seconds for the others, and then aborts its communicators.
    pub fn from_env(timeout: Duration) -> Result<Self> {
        Self::join(RankInfo::from_env()?.unwrap_or_else(RankInfo::alone), timeout, timeout.saturating_mul(2))
    }

    /// Returns this process's rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.rank_info.rank
    }

    /// Returns the number of ranks.
    pub fn size(&self) -> usize {
        self.rank_info.size
    }

    /// Joins the ranks of a job whose heartbeat watches them. Calls then need no timeout of their own, which would end a
    /// job that is only slow, or that has been suspended.
    pub(crate) fn watched(rank_info: RankInfo, timeout: Duration) -> Result<Self> {
        Ok(Self { timeout, is_zrl_program: true, ..Self::join(rank_info, timeout, NEVER)? })
    }

    /// Returns how long a rank may go without progress.
    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Returns how long a helper may stand still, which is this program started again. Only `zrl` itself can be.
    pub(crate) fn time_limit_of_a_helper(&self) -> Option<Duration> {
        self.is_zrl_program.then_some(self.timeout)
    }

    /// Connects to the store, which rank 0 serves unless the launcher does, and waits for all ranks.
    fn join(rank_info: RankInfo, timeout: Duration, call_timeout: Duration) -> Result<Self> {
        if rank_info.size == 1 && !rank_info.launcher_has_store {
            return Ok(Self::alone());
        }
        let master = resolve_master(&rank_info, timeout)?;
        let store = if rank_info.rank == 0 && !rank_info.launcher_has_store {
            Store::serve(listen(&rank_info, master)?, call_timeout)?
        } else {
            wait_for_server(master, timeout)?;
            Store::connect(&master.ip().to_string(), rank_info.port, call_timeout)?
        };

        let address = address_towards(master).filter(|ip| !ip.is_loopback() || rank_info.is_single_machine());
        let session = open_session(&store, &rank_info, timeout)?;
        let rendezvous = Rc::new(Rendezvous::new(store, rank_info.rank, rank_info.size, session));
        let mut world = Self { rank_info, rendezvous, address, timeout, call_timeout, ..Self::alone() };

        // On rank 0's machine, the host's name may resolve to loopback. The ranks there learn their real address
        // from the ranks that reached it from other machines.
        let _joining = blocked_on(Blocker::Unwatched);
        let master_addresses = world.rendezvous.all_gather(&master.ip(), Some(timeout))?;
        if world.address.is_none() && master.ip().is_loopback() {
            world.address = master_addresses.into_iter().find(|ip| !ip.is_loopback());
        }
        Ok(world)
    }

    /// Returns every rank's value in rank order, or the error of the lowest rank that failed. The wait has no
    /// timeout, since another rank may be busy with a long download.
    ///
    /// Short values pass through the store. For a long one, such as a step's samples, the store carries only its length,
    /// and the ranks then send it to each other directly.
    pub(crate) fn all_gather_object<T: Serialize + DeserializeOwned>(
        &self,
        outcome: Result<T>,
    ) -> Result<Vec<T>> {
        self.exchange_outcomes(outcome).inspect_err(|error| {
            if !matches!(error, Error::Link(_))
                && let Ok(mut shared) = self.shared_error.lock()
            {
                *shared = error.to_string();
            }
        })
    }

    fn exchange_outcomes<T: Serialize + DeserializeOwned>(&self, outcome: Result<T>) -> Result<Vec<T>> {
        let outcome = outcome.map_err(|error| self.with_rank_and_phase(error));
        if self.size() == 1 {
            return Ok(vec![outcome?]);
        }
        let message = encode(&outcome)?;
        drop(outcome);
        let (relayed, direct) = if message.len() <= ALWAYS_RELAYED_BYTES.max(RELAYED_BYTES / self.size()) {
            (message, String::new())
        } else {
            (format!("{SENT_DIRECTLY}{}", message.len()), message)
        };
        let relayed = self.rendezvous.all_gather_text(relayed)?;
        let length = |message: &String| message.strip_prefix(SENT_DIRECTLY).map_or(Ok(0), decode);
        let lengths: Vec<usize> = relayed.iter().map(length).collect::<Result<_>>()?;
        if lengths.iter().all(|&length| length == 0) {
            return relayed.iter().map(|message| decode(message)?).collect();
        }

        let received = self.host_group()?.all_gather_bytes(direct.as_bytes(), &lengths)?;
        drop(direct);
        let value_of = |(relayed, received): (String, Tensor)| match received.numel() {
            0 => decode(relayed)?,
            _ => bytes_of(&received, |bytes| decode(bytes))?,
        };
        relayed.into_iter().zip(received).map(value_of).collect()
    }

    fn host_group(&self) -> Result<&ProcessGroup> {
        if let Some(group) = self.host_group.get() {
            return Ok(group);
        }
        let group = self.new_group(Device::Cpu)?;
        Ok(self.host_group.get_or_init(|| group))
    }

    /// Returns this rank's own value if all ranks succeeded, and otherwise the error of the lowest rank that failed.
    pub(crate) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.all_gather_object(outcome.as_ref().map(drop).map_err(Clone::clone))?;
        outcome
    }

    /// Blocks the other ranks, outside any collective, until rank 0 has made the same call. Rank 0 writes the logs,
    /// and a slow file system must not make a collective time out.
    pub(crate) fn wait_for_first_rank(&self) -> Result<()> {
        self.rendezvous.wait_for_first_rank()
    }

    /// Records what this rank does from now on, such as "the backward pass".
    pub(crate) fn enter(&self, activity: &'static str) {
        self.set_phase(Phase { activity: Some(activity), ..self.phase.get() });
    }

    /// Records the current training step, or that there is none.
    pub(crate) fn set_step(&self, step: Option<u64>) {
        self.set_phase(Phase { step, ..self.phase.get() });
    }

    fn set_phase(&self, phase: Phase) {
        self.phase.set(phase);
        activity::set_phase(phase.to_string());
    }

    /// Returns an exchange for a thread in the background. Every rank must call this.
    pub(crate) fn background_exchange(&self) -> Exchange {
        self.rendezvous.background_exchange()
    }

    /// Runs a command's work. If memory runs out in it, the result is an error that names the rank and the phase.
    pub(crate) fn run_task<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.phase.take();
        let outcome = catch_out_of_memory(work).map_err(|error| self.with_rank_and_phase(error));
        self.set_phase(before);
        outcome
    }

    /// Adds this rank and its phase to a failed allocation that does not name a rank yet.
    fn with_rank_and_phase(&self, mut error: Error) -> Error {
        if let Error::OutOfMemory(details) = &mut error {
            details.place.get_or_insert((self.rank(), self.phase.get().to_string()));
        }
        error
    }

    /// Runs `work` on rank 0 only, and broadcasts its result or its error to every rank.
    pub(crate) fn on_first_rank<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        // The value travels in a list, because JSON cannot tell an absent value from one that is null.
        let own: Result<Vec<T>> = (self.rank() == 0).then(work).into_iter().collect();
        self.all_gather_object(own)?
            .into_iter()
            .flatten()
            .next()
            .ok_or_else(|| Error::Link("rank 0 sent no result".into()))
    }

    /// All-gathers `value` after work that may have left the ranks at different barriers, as a failed task can.
    /// `name` must be the same on every rank, and must not be used again.
    pub(crate) fn regroup<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: T,
        timeout: Option<Duration>,
    ) -> Result<Vec<T>> {
        self.rendezvous.regroup(name, value, timeout)
    }

    /// Tells zrl's launcher that the ranks have started successfully, so that it restarts them if they fail later.
    pub(crate) fn announce_ready(&self) -> Result<()> {
        if let Some(store) = &self.rendezvous.store {
            store.set(READY_KEY, "")?;
        }
        Ok(())
    }

    /// Returns whether the ranks that used `store` got as far as [`World::announce_ready`].
    pub(super) fn was_ready(store: &Store) -> bool {
        matches!(store.get(READY_KEY), Ok(Some(_)))
    }

    /// Returns the address at which rank 0 can be reached, and the address on which it should listen.
    pub(super) fn first_rank_addresses(&self) -> Result<(IpAddr, IpAddr)> {
        let master = resolve_master(&self.rank_info, self.timeout)?;
        Ok((master.ip(), listening_address(&self.rank_info, master)))
    }

    /// Collective. Returns the number of ranks on each machine, if all machines have as many, with consecutive numbers.
    pub(crate) fn ranks_per_machine(&self) -> Result<Option<usize>> {
        let RankInfo { rank, local_rank, local_size, .. } = self.rank_info;
        let all = self.all_gather_object(Ok((rank % local_size == local_rank).then_some(local_size)))?;
        Ok(all[0].filter(|_| all.iter().all(|own| *own == all[0])))
    }

    /// Creates a process group of all ranks on `device`. Every rank must call this.
    pub(crate) fn new_group(&self, device: Device) -> Result<ProcessGroup> {
        self.split(device, |_| 0)
    }

    /// Splits the ranks into process groups, and returns this rank's. Ranks of the same `color` share a group, as in
    /// MPI. Every rank must call this.
    pub(crate) fn split(&self, device: Device, color: impl Fn(usize) -> usize) -> Result<ProcessGroup> {
        let Some(store) = self.rendezvous.store.as_ref().filter(|_| self.size() > 1) else {
            return Ok(ProcessGroup::alone(device));
        };

        // All ranks are here together, so they can shut down the NCCL communicators of engines that were dropped.
        let retired = &self.rendezvous.retired;
        let idle_by_rank = self.rendezvous.all_gather(&retired.idle_names(), Some(self.call_timeout))?;
        retired.shut_down(&idle_by_rank);

        let user_chose_interface = std::env::var_os("GLOO_SOCKET_IFNAME").is_some();
        let address = self.address.filter(|ip| ip.is_loopback() || !user_chose_interface);
        let name = self.rendezvous.next_name();
        let own_color = color(self.rank());
        let members_below = |end: usize| (0..end).filter(|&rank| color(rank) == own_color).count();
        let options = BackendOptions {
            name: format!("{name}/{own_color}"),
            rank: members_below(self.rank()),
            size: members_below(self.size()),
            device,
            address,
            timeout: self.call_timeout,
        };
        let _waiting = blocked_on(Blocker::Peers);
        ProcessGroup::connect(store, options, name, retired)
    }

    /// Shuts down the NCCL communicators of engines that have been dropped, as dropping the world would. Every rank
    /// must call this.
    pub(crate) fn close(&self) {
        self.rendezvous.close(self.timeout);
    }

    pub(super) fn retired_groups(&self) -> RetiredGroups {
        self.rendezvous.retired.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{TestDevice, on_ranks_of};

    #[test]
    fn long_and_short_values_arrive_in_order_and_only_long_ones_bypass_the_store() {
        on_ranks_of(TestDevice::Cpu, &[3], |world, _| {
            assert_eq!(world.all_gather_object(Ok(world.rank())).unwrap(), [0, 1, 2]);
            assert!(world.host_group.get().is_none());

            let tokens = |rank: usize| vec![rank as u32 + 100_000; [1_500_000, 3, 40_000][rank]];
            assert!(world.all_gather_object(Ok(tokens(world.rank()))).unwrap() == [0, 1, 2].map(tokens));
            assert!(world.host_group.get().is_some_and(ProcessGroup::is_idle));
            assert!(world.on_first_rank(|| Ok(tokens(0))).unwrap() == tokens(0));

            let failed = if world.rank() == 1 { Err(Error::Input("no".into())) } else { Ok(tokens(0)) };
            assert_eq!(world.all_gather_object(failed).unwrap_err().to_string(), "no");
        });
    }
}

//! The ranks of a job, and how they meet.

use std::cell::Cell;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::Device;

use super::network::{address_towards, listen, listening_address, resolve_master, wait_for_server};
use super::rendezvous::Rendezvous;
use super::retired_groups::RetiredGroups;
use super::session::open_session;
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
        let master = resolve_master(&rank_info)?;
        let store = if rank_info.rank == 0 && !rank_info.launcher_has_store {
            Store::serve(listen(&rank_info, master)?, timeout)?
        } else {
            wait_for_server(master, timeout)?;
            Store::connect(&master.ip().to_string(), rank_info.port, timeout)?
        };
        let address = address_towards(master).filter(|ip| !ip.is_loopback() || rank_info.is_single_machine());
        let session = open_session(&store, &rank_info, timeout)?;
        let rendezvous = Rc::new(Rendezvous::new(store, rank_info.rank, rank_info.size, session));
        let mut world = Self { rank_info, rendezvous, address, timeout, phase: Rc::default() };
        // Where a host's own name means loopback, its ranks learn their address from those who reached it.
        let reached = world.rendezvous.all_gather(&master.ip(), Some(timeout))?;
        let from_outside = reached.into_iter().find(|ip| !ip.is_loopback());
        world.address = address.or(from_outside.filter(|_| master.ip().is_loopback()));
        Ok(world)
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
        let master = resolve_master(&self.rank_info)?;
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

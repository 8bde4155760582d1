//! The ranks of a job, and how they meet.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::Device;

use super::group::garbled;
use super::{Group, Seat, Store};
use crate::error::{Error, Result};

const POLL: Duration = Duration::from_millis(10);
const READY: &str = "zrl/ready";

/// The processes that train together. Any number of engines may be made from it, one after another or side by
/// side, as long as every rank makes them in the same order.
pub struct World {
    pub(crate) seat: Seat,
    store: Option<Store>,
    /// Where the other ranks can reach this one, if that is known.
    address: Option<IpAddr>,
    timeout: Duration,
    /// Unique to this world, since a launcher's store outlives the ranks that it restarts.
    session: String,
    /// Names each meeting and group, so that none finds another's keys in the store.
    meetings: Cell<usize>,
    /// Where this rank's words of the last meeting are.
    last_key: Cell<Option<String>>,
}

impl World {
    /// Just this process.
    pub fn alone() -> Self {
        let (store, address, session, meetings, last_key) = Default::default();
        Self { seat: Seat::alone(), store, address, timeout: Duration::MAX, session, meetings, last_key }
    }

    /// Meets the ranks that a launcher such as torchrun started, or stands alone if none did. A rank that does
    /// not arrive within `timeout` is an error, as is a collective that takes twice as long.
    pub fn from_env(timeout: Duration) -> Result<Self> {
        Self::join(Seat::from_env()?.unwrap_or_else(Seat::alone), timeout)
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.seat.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.seat.size
    }

    pub(crate) fn join(seat: Seat, timeout: Duration) -> Result<Self> {
        if seat.size == 1 && !seat.launcher_has_store {
            return Ok(Self::alone());
        }
        let master = resolve(&seat)?;
        let store = if seat.rank == 0 && !seat.launcher_has_store {
            Store::serve(listen(&seat, master)?, timeout)?
        } else {
            wait_for_server(master, timeout)?;
            Store::connect(&master.ip().to_string(), seat.port, timeout)?
        };
        let address = address_towards(master).filter(|ip| !ip.is_loopback() || seat.local_size == seat.size);
        let session = open_session(&store, &seat, timeout)?;
        let mut world = Self { seat, store: Some(store), address, timeout, session, ..Self::alone() };
        // Where a host's own name means loopback, its ranks learn their address from those who reached it.
        let reached = world.meet(&master.ip().to_string(), Some(timeout))?;
        let from_outside =
            reached.iter().filter_map(|ip| ip.parse::<IpAddr>().ok()).find(|ip| !ip.is_loopback());
        world.address = address.or(from_outside.filter(|_| master.ip().is_loopback()));
        Ok(world)
    }

    /// Whether `rank` has come as far as joining the world that meets at `store`.
    pub(crate) fn has_joined(store: &Store, rank: usize) -> bool {
        matches!(store.get(&hello_key(rank)), Ok(Some(_)))
    }

    /// Every rank's value, or the first rank's error. It waits without limit, since the work may be a long download.
    pub(crate) fn share<T: Serialize + DeserializeOwned>(&self, outcome: Result<T>) -> Result<Vec<T>> {
        let said = self.meet(&serde_json::to_string(&outcome).map_err(garbled)?, None)?;
        said.iter().map(|words| serde_json::from_str::<Result<T>>(words).map_err(garbled)?).collect()
    }

    /// Rank 0 does the work, and every rank gets its outcome.
    pub(crate) fn on_first_rank<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        // A list, because JSON cannot tell an absent value from one that is null.
        let own: Result<Vec<T>> = (self.rank() == 0).then(work).into_iter().collect();
        self.share(own)?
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
        patience: Option<Duration>,
    ) -> Result<Vec<T>> {
        let say = serde_json::to_string(&(self.meetings.get(), value)).map_err(garbled)?;
        let said = self.meet_at(&format!("zrl/{}/{name}", self.session), &say, patience)?;
        let said = said.iter().map(|words| serde_json::from_str::<(usize, T)>(words).map_err(garbled));
        let (meetings, values): (Vec<_>, _) = said.collect::<Result<_>>()?;
        self.meetings.set(meetings.into_iter().max().unwrap_or(0));
        Ok(values)
    }

    /// Tells a launcher that restarts ranks that these have started well.
    pub(crate) fn announce_ready(&self) -> Result<()> {
        self.store.iter().try_for_each(|store| store.set(READY, ""))
    }

    pub(crate) fn was_ready(store: &Store) -> bool {
        matches!(store.get(READY), Ok(Some(_)))
    }

    /// Waits until every rank has come, and returns what each one said.
    fn meet(&self, say: &str, patience: Option<Duration>) -> Result<Vec<String>> {
        self.meet_at(&self.next_name(), say, patience)
    }

    fn meet_at(&self, meeting: &str, say: &str, patience: Option<Duration>) -> Result<Vec<String>> {
        let Some(store) = &self.store else { return Ok(vec![say.to_owned()]) };
        let (own_key, began) = (format!("{meeting}/{}", self.seat.rank), Instant::now());
        let said_by = |rank: usize| store.get(&format!("{meeting}/{rank}"));
        store.set(&own_key, say)?;
        let mut heard = Vec::new();
        while heard.len() < self.seat.size {
            match (said_by(heard.len())?, patience) {
                (Some(words), _) => heard.push(words),
                (None, Some(patience)) if began.elapsed() > patience => {
                    let missing = (0..self.seat.size).filter(|&rank| !matches!(said_by(rank), Ok(Some(_))));
                    return Err(did_not_arrive(missing, patience));
                }
                (None, _) => std::thread::sleep(POLL),
            }
        }
        // All have come this far, so nobody still reads the meeting before.
        self.last_key.replace(Some(own_key)).iter().try_for_each(|key| store.remove(key))?;
        Ok(heard)
    }

    /// Where rank 0 can be reached, and the address on which it should listen.
    pub(crate) fn first_rank_addresses(&self) -> Result<(IpAddr, IpAddr)> {
        let master = resolve(&self.seat)?;
        Ok((master.ip(), listening_address(&self.seat, master)))
    }

    pub(crate) fn new_group(&self, device: Device) -> Result<Group> {
        let Some(store) = self.store.as_ref().filter(|_| self.size() > 1) else {
            return Ok(Group::alone(device));
        };
        self.meet("", Some(self.timeout))?;
        let user_chose = std::env::var_os("GLOO_SOCKET_IFNAME").is_some();
        let address = self.address.filter(|ip| ip.is_loopback() || !user_chose);
        Group::connect(store, &self.next_name(), &self.seat, device, address, self.timeout.saturating_mul(2))
    }

    fn next_name(&self) -> String {
        format!("zrl/{}/{}", self.session, self.meetings.replace(self.meetings.get() + 1))
    }
}

fn hello_key(rank: usize) -> String {
    format!("zrl/hello/{rank}")
}

/// Each rank posts a new random word, and rank 0 answers every word with its own, which names the session. Words
/// left by ranks that have since been restarted get an answer that nobody reads.
fn open_session(store: &Store, seat: &Seat, patience: Duration) -> Result<String> {
    let (word, began) = (format!("{:016x}", RandomState::new().hash_one(Instant::now())), Instant::now());
    store.set(&hello_key(seat.rank), &word)?;
    let mut missing: Vec<usize> = if seat.rank == 0 { (1..seat.size).collect() } else { vec![0] };
    while began.elapsed() < patience {
        if seat.rank == 0 {
            for rank in std::mem::take(&mut missing) {
                if store.get(&format!("zrl/{word}/here/{rank}"))?.is_none() {
                    missing.push(rank);
                    if let Some(theirs) = store.get(&hello_key(rank))? {
                        store.set(&format!("zrl/answer/{theirs}"), &word)?;
                    }
                }
            }
            if missing.is_empty() {
                return Ok(word);
            }
        } else if let Some(session) = store.get(&format!("zrl/answer/{word}"))? {
            store.set(&format!("zrl/{session}/here/{}", seat.rank), "")?;
            return Ok(session);
        }
        std::thread::sleep(POLL);
    }
    Err(did_not_arrive(missing.into_iter(), patience))
}

fn did_not_arrive(ranks: impl Iterator<Item = usize>, patience: Duration) -> Error {
    let ranks: Vec<_> = ranks.map(|rank| format!("rank {rank}")).collect();
    Error::Link(format!(
        "{} did not arrive within {}",
        ranks.join(", "),
        humantime::format_duration(patience)
    ))
}

fn resolve(seat: &Seat) -> Result<SocketAddr> {
    let found = (seat.host.as_str(), seat.port).to_socket_addrs().into_iter().flatten();
    let address = found.min_by_key(SocketAddr::is_ipv6);
    address.ok_or_else(|| {
        Error::Input(format!("cannot find the address of {}, where the ranks meet", seat.host))
    })
}

fn listening_address(seat: &Seat, master: SocketAddr) -> IpAddr {
    // A host's own name may resolve to loopback there, and to its real address on the other machines.
    if seat.local_size == seat.size { master.ip() } else { any_address(master) }
}

fn listen(seat: &Seat, master: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind((listening_address(seat, master), seat.port)).map_err(|error| {
        Error::Input(format!("cannot listen on port {}: {error}. Set MASTER_PORT", seat.port))
    })
}

/// c10d would retry as well, but slowly and without saying who is missing.
fn wait_for_server(master: SocketAddr, patience: Duration) -> Result<()> {
    let began = Instant::now();
    while let Err(error) = TcpStream::connect_timeout(&master, patience) {
        if began.elapsed() > patience {
            let waited = humantime::format_duration(patience);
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

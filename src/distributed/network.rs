//! Finds and opens the network addresses through which ranks reach each other.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use super::RankInfo;
use crate::activity::{self, Blocker, Stopwatch, blocked_on};
use crate::error::{Error, Result};

const CONNECT_INTERVAL: Duration = Duration::from_millis(50);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const LOOKUP_INTERVAL: Duration = Duration::from_millis(500);

/// Resolves `MASTER_ADDR` and `MASTER_PORT`, and prefers IPv4. It keeps trying for `timeout`, since the name of a
/// Kubernetes pod resolves only once that pod is up.
pub(super) fn resolve_master(rank_info: &RankInfo, timeout: Duration) -> Result<SocketAddr> {
    let _waiting = blocked_on(Blocker::Unwatched);
    let host = rank_info.host.as_str();
    // One lookup can take seconds, which a `Stopwatch` would take for a suspension.
    let began = Instant::now();
    for attempt in 0.. {
        let found = (host, rank_info.port).to_socket_addrs().into_iter().flatten();
        if let Some(address) = found.min_by_key(SocketAddr::is_ipv6) {
            return Ok(address);
        }
        if began.elapsed() > timeout {
            break;
        }
        if attempt == 0 && rank_info.local_rank == 0 {
            activity::notify(&format!("waiting for the name {host}, which is rank 0's host, to resolve"));
        }
        std::thread::sleep(LOOKUP_INTERVAL);
    }
    let waited = humantime::format_duration(timeout);
    Err(Error::Input(format!(
        "cannot find the address of {host}, which is rank 0's host, within {waited} (train.timeout)"
    )))
}

/// Returns the address on which rank 0 listens. In a job on several machines that is every interface, because the
/// host's name may resolve to loopback on the host itself, and to its real address on the other machines.
pub(super) fn listening_address(rank_info: &RankInfo, master: SocketAddr) -> IpAddr {
    if rank_info.is_single_machine() { master.ip() } else { unspecified_address(master) }
}

/// Opens the socket on which rank 0 serves the store.
pub(super) fn listen(rank_info: &RankInfo, master: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind((listening_address(rank_info, master), rank_info.port)).map_err(|error| {
        Error::Input(format!("cannot listen on port {}: {error}. Set MASTER_PORT", rank_info.port))
    })
}

/// Waits until the store's server accepts connections. c10d would retry as well, but slowly, and without saying
/// which rank is missing.
pub(super) fn wait_for_server(master: SocketAddr, timeout: Duration) -> Result<()> {
    let _waiting = blocked_on(Blocker::Unwatched);
    let mut waited = Stopwatch::start();
    while let Err(error) = TcpStream::connect_timeout(&master, CONNECT_TIMEOUT) {
        if waited.elapsed() > timeout {
            let waited = humantime::format_duration(timeout);
            return Err(Error::Link(format!("rank 0 did not arrive at {master} within {waited}: {error}")));
        }
        std::thread::sleep(CONNECT_INTERVAL);
    }
    Ok(())
}

/// Returns this machine's address on the route to `peer`. Connecting a UDP socket finds the route and sends nothing.
pub(super) fn address_towards(peer: SocketAddr) -> Option<IpAddr> {
    let probe = UdpSocket::bind((unspecified_address(peer), 0)).ok()?;
    probe.connect(peer).ok()?;
    Some(probe.local_addr().ok()?.ip())
}

/// Returns the address that means every interface, in the IP version of `like`.
fn unspecified_address(like: SocketAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

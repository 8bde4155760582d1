//! Opens the TCP connections between rank 0 and the other ranks, which carry the heartbeats.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::Duration;

use super::World;
use crate::activity::{Blocker, Stopwatch, blocked_on};
use crate::error::{Error, Result};

const POLL: Duration = Duration::from_millis(5);
const WRITE_TIMEOUT: Duration = Duration::from_millis(500);

/// A connection, with the rank at its other end.
pub(super) struct Peer {
    pub rank: usize,
    pub stream: TcpStream,
}

/// Connects every other rank to a free port of rank 0, and returns this rank's peers.
pub(super) fn connect(world: &World, timeout: Duration) -> Result<Vec<Peer>> {
    let (rank_zero_address, listening_address) = world.first_rank_addresses()?;
    let mut listener = None;
    let port = world.on_first_rank(|| {
        let bound = TcpListener::bind((listening_address, 0)).map_err(connection_error)?;
        Ok(listener.insert(bound).local_addr().map_err(connection_error)?.port())
    })?;
    let _waiting = blocked_on(Blocker::Unwatched);
    let peers = match listener {
        Some(listener) => accept_peers(&listener, world.size(), timeout),
        None => connect_to_rank_zero((rank_zero_address, port).into(), world.rank(), timeout)
            .map(|peer| vec![peer]),
    };
    peers.map_err(connection_error)
}

/// Opens a connection to rank 0, and sends this rank's number as its first four bytes.
fn connect_to_rank_zero(address: SocketAddr, own_rank: usize, timeout: Duration) -> io::Result<Peer> {
    let mut stream = TcpStream::connect_timeout(&address, timeout)?;
    configure(&stream)?;
    stream.write_all(&(own_rank as u32).to_le_bytes())?;
    Ok(Peer { rank: 0, stream })
}

/// Accepts a connection from every other rank. A connection that does not begin with a valid rank is dropped.
fn accept_peers(listener: &TcpListener, size: usize, timeout: Duration) -> io::Result<Vec<Peer>> {
    listener.set_nonblocking(true)?;
    let mut waited = Stopwatch::start();
    let mut peers = Vec::new();
    while peers.len() < size - 1 {
        match listener.accept() {
            Ok((stream, _)) => {
                if let Ok(peer) = identify(stream, timeout)
                    && (1..size).contains(&peer.rank)
                {
                    peers.push(peer);
                }
            }
            Err(error) if waited.elapsed() > timeout => return Err(error),
            Err(_) => sleep(POLL),
        }
    }
    Ok(peers)
}

/// Reads the rank with which a new connection begins.
fn identify(mut stream: TcpStream, timeout: Duration) -> io::Result<Peer> {
    configure(&stream)?;
    let mut rank = [0; 4];
    stream.set_read_timeout(Some(timeout))?;
    stream.read_exact(&mut rank)?;
    stream.set_read_timeout(None)?;
    Ok(Peer { rank: u32::from_le_bytes(rank) as usize, stream })
}

fn configure(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_write_timeout(Some(WRITE_TIMEOUT))
}

pub(super) fn connection_error(error: io::Error) -> Error {
    Error::Link(format!("cannot open a heartbeat connection between rank 0 and the other ranks: {error}"))
}

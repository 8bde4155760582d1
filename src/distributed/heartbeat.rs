//! Detects a rank that has failed, died or frozen, and ends all other ranks with one message that names it.
//!
//! Collectives cannot do this: they notice a lost rank only when next called, and do not say which one it is. So each
//! rank keeps a TCP connection to rank 0, served by background threads. It carries heartbeats and errors, and never
//! a tensor.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::retired_groups::RetiredGroups;
use super::{RankInfo, World, launcher};
use crate::error::{Error, Result};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(5);
const WRITE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a failing rank waits for another rank's error, which may name the real cause and end this process.
const WAIT_FOR_OTHER_RANKS: Duration = Duration::from_secs(2);
/// How long a rank waits for zrl's launcher to report a dead rank.
const WAIT_FOR_LAUNCHER: Duration = Duration::from_millis(500);
/// How long a message is given to reach the other ranks and be printed.
const WAIT_FOR_DELIVERY: Duration = Duration::from_millis(100);

/// A message between rank 0 and another rank, sent as one line of JSON.
#[derive(Serialize, Deserialize)]
enum HeartbeatMessage {
    Alive,
    /// The sender has finished its work, so its silence from now on is not a fault.
    Finished,
    /// The job has failed. `lost_rank` is the rank that died or froze, if that is the cause.
    Failed {
        error: Error,
        lost_rank: Option<usize>,
    },
}

/// The functions with which the program reports a failed job and ends its process.
pub(crate) struct FailureHandler {
    /// Prints the error. It is called on one rank of each machine.
    pub print: fn(&Error),
    /// Ends the process. It is called on every rank, after NCCL has been aborted.
    pub exit: fn(&Error) -> !,
}

/// A handle to this rank's heartbeat threads, which run until the process exits.
#[derive(Clone)]
pub(crate) struct Heartbeat(Arc<HeartbeatState>);

struct HeartbeatState {
    rank_info: RankInfo,
    /// Rank 0 has a stream to every other rank, and every other rank has one stream, to rank 0.
    streams: Vec<Mutex<TcpStream>>,
    /// The number of peers that have sent `HeartbeatMessage::Finished`.
    finished_peers: AtomicUsize,
    /// Whether some thread has begun to end the process.
    is_ending: AtomicBool,
    retired: RetiredGroups,
    on_failure: FailureHandler,
}

/// A connection, with the rank at its other end.
struct Peer {
    rank: usize,
    stream: TcpStream,
}

impl Heartbeat {
    /// Connects the ranks and starts the threads. A peer that is silent for `timeout` counts as frozen. Every rank
    /// must call this. A single rank needs no heartbeat, and gets `None`.
    pub fn start(world: &World, timeout: Duration, on_failure: FailureHandler) -> Result<Option<Self>> {
        if world.size() == 1 {
            return Ok(None);
        }
        let peers = connect(world, timeout)?;
        let streams =
            peers.iter().map(|peer| peer.stream.try_clone().map(Mutex::new)).collect::<io::Result<_>>();
        let heartbeat = Self(Arc::new(HeartbeatState {
            rank_info: world.rank_info.clone(),
            streams: streams.map_err(connection_error)?,
            finished_peers: AtomicUsize::new(0),
            is_ending: AtomicBool::new(false),
            retired: world.retired_groups(),
            on_failure,
        }));

        for peer in peers {
            let watcher = heartbeat.clone();
            spawn(move || watcher.watch_peer(peer, timeout));
        }
        let sender = heartbeat.clone();
        spawn(move || {
            loop {
                sender.send(&HeartbeatMessage::Alive);
                sleep(HEARTBEAT_INTERVAL);
            }
        });
        Ok(Some(heartbeat))
    }

    /// Reports that this rank has finished, and waits until all ranks have. No rank may exit earlier: rank 0 may be
    /// serving the store, and a launcher may kill every rank when one exits.
    pub fn leave(self) {
        let is_rank_zero = self.0.rank_info.rank == 0;
        if !is_rank_zero {
            self.send(&HeartbeatMessage::Finished);
        }
        while self.0.finished_peers.load(Ordering::SeqCst) < self.0.streams.len() {
            sleep(POLL);
        }
        if is_rank_zero {
            self.send(&HeartbeatMessage::Finished);
        }
    }

    /// Ends every rank because of this rank's error.
    pub fn fail(self, error: Error) -> ! {
        if matches!(error, Error::Link(_)) {
            // Lost contact is a symptom of another rank's failure, whose own error should arrive soon.
            sleep(WAIT_FOR_OTHER_RANKS);
        }
        let rank = self.0.rank_info.rank;
        if rank != 0 {
            // If all ranks have the same error, rank 0 should report it first, without naming a rank.
            sleep(WAIT_FOR_DELIVERY);
            self.send(&HeartbeatMessage::Failed { error: with_rank(&error, rank), lost_rank: None });
            // Rank 0's reply ends this process during the sleep, unless rank 0 is frozen.
            sleep(WAIT_FOR_OTHER_RANKS);
        }
        self.end_job(&error, None)
    }

    /// Reads a peer's messages until it has finished. Ends the job if the peer fails, dies or falls silent.
    fn watch_peer(&self, Peer { rank, stream }: Peer, timeout: Duration) {
        let mut lines = BufReader::new(stream).lines();
        let problem = loop {
            let line = match lines.next() {
                Some(Ok(line)) => line,
                Some(Err(error)) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                    let waited = humantime::format_duration(timeout);
                    break format!(
                        "has been silent for {waited} (train.timeout): it is frozen, or the link to it is cut"
                    );
                }
                Some(Err(_)) | None => break "has died".into(),
            };
            match serde_json::from_str(&line) {
                Ok(HeartbeatMessage::Alive) => {}
                Ok(HeartbeatMessage::Finished) => {
                    self.0.finished_peers.fetch_add(1, Ordering::SeqCst);
                    return;
                }
                Ok(HeartbeatMessage::Failed { error, lost_rank }) => self.end_job(&error, lost_rank),
                Err(_) => break "has died".into(),
            }
        };

        if launcher::started_this_process() {
            // The launcher knows which signal killed the rank, so its message is the better one.
            sleep(WAIT_FOR_LAUNCHER);
        }
        self.end_job(&Error::Failure(format!("rank {rank} {problem}")), Some(rank));
    }

    /// Prints the error once on each machine, passes it on from rank 0 to the other ranks, and ends this process.
    fn end_job(&self, error: &Error, lost_rank: Option<usize>) -> ! {
        let HeartbeatState { rank_info, is_ending, retired, on_failure, .. } = &*self.0;
        // Only the first thread to get here reports. Any other sleeps until the process has exited.
        while is_ending.swap(true, Ordering::SeqCst) {
            sleep(WAIT_FOR_OTHER_RANKS);
        }

        // Each machine's first rank prints, or its second if the first is the one that was lost.
        let first_on_machine = rank_info.rank - rank_info.local_rank;
        let printing_local_rank = if lost_rank == Some(first_on_machine) { 1 } else { 0 };
        if rank_info.local_rank == printing_local_rank {
            (on_failure.print)(error);
        }
        if rank_info.rank == 0 {
            self.send(&HeartbeatMessage::Failed { error: error.clone(), lost_rank });
        }

        // Exiting at once could reset the connections before the message is read, or get the printing rank killed.
        sleep(WAIT_FOR_DELIVERY);
        retired.abort();
        (on_failure.exit)(error)
    }

    /// Sends a message to all of this rank's peers.
    fn send(&self, message: &HeartbeatMessage) {
        let line = serde_json::to_string(message).unwrap_or_default() + "\n";
        for mut stream in self.0.streams.iter().filter_map(|stream| stream.lock().ok()) {
            // The thread that reads a broken connection reports it.
            let _ = stream.write_all(line.as_bytes());
        }
    }
}

/// Prefixes an error with the rank that it happened on, unless it begins with a rank already. Bad input stays bad
/// input, so that it keeps its exit status.
fn with_rank(error: &Error, rank: usize) -> Error {
    let mut text = error.to_string();
    if !text.starts_with("rank ") {
        text = format!("on rank {rank}: {text}");
    }
    if matches!(error, Error::Input(_)) { Error::Input(text) } else { Error::Failure(text) }
}

/// Connects every other rank to a free port of rank 0, and returns this rank's peers.
fn connect(world: &World, timeout: Duration) -> Result<Vec<Peer>> {
    let (rank_zero_address, listening_address) = world.first_rank_addresses()?;
    let mut listener = None;
    let port = world.on_first_rank(|| {
        let bound = TcpListener::bind((listening_address, 0)).map_err(connection_error)?;
        Ok(listener.insert(bound).local_addr().map_err(connection_error)?.port())
    })?;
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
    configure(&stream, timeout)?;
    stream.write_all(&(own_rank as u32).to_le_bytes())?;
    Ok(Peer { rank: 0, stream })
}

/// Accepts a connection from every other rank. A connection that does not begin with a valid rank is dropped.
fn accept_peers(listener: &TcpListener, size: usize, timeout: Duration) -> io::Result<Vec<Peer>> {
    listener.set_nonblocking(true)?;
    let began = Instant::now();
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
            Err(error) if began.elapsed() > timeout => return Err(error),
            Err(_) => sleep(POLL),
        }
    }
    Ok(peers)
}

/// Reads the rank with which a new connection begins.
fn identify(mut stream: TcpStream, timeout: Duration) -> io::Result<Peer> {
    configure(&stream, timeout)?;
    let mut rank = [0; 4];
    stream.read_exact(&mut rank)?;
    Ok(Peer { rank: u32::from_le_bytes(rank) as usize, stream })
}

fn configure(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_write_timeout(Some(WRITE_TIMEOUT))?;
    stream.set_read_timeout(Some(timeout))
}

fn connection_error(error: io::Error) -> Error {
    Error::Link(format!("cannot open a heartbeat connection between rank 0 and the other ranks: {error}"))
}

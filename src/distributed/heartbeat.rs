//! Notices a rank that has failed, died or frozen, and ends every other with one message that names it.
//!
//! Collectives cannot do this: they notice only when next called, and do not say who is missing. So each rank keeps
//! a line to rank 0, on threads of its own, over which go heartbeats and last words and never any tensor.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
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
/// Time for a better account of a failure to arrive, or for another rank to print its own.
const SETTLE_TIME: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
enum Message {
    Alive,
    /// The sender has finished, so its silence means nothing.
    Finished,
    /// `lost_rank` is the rank that cannot speak for itself, if there is one.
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

#[derive(Clone)]
pub(crate) struct Heartbeat(Arc<HeartbeatState>);

struct HeartbeatState {
    rank_info: RankInfo,
    /// Rank 0 has one to every other rank.
    streams: Vec<Mutex<TcpStream>>,
    finished_peers: AtomicUsize,
    is_ending: AtomicBool,
    retired: RetiredGroups,
    on_failure: FailureHandler,
}

impl Heartbeat {
    /// Collective. A rank that is alone needs none.
    pub fn start(world: &World, timeout: Duration, on_failure: FailureHandler) -> Result<Option<Self>> {
        if world.size() == 1 {
            return Ok(None);
        }
        let peers = connect(world, timeout)?;
        let streams =
            peers.iter().map(|(_, stream)| stream.try_clone().map(Mutex::new)).collect::<io::Result<_>>();
        let (finished_peers, is_ending) = Default::default();
        let heartbeat = Self(Arc::new(HeartbeatState {
            rank_info: world.rank_info.clone(),
            streams: streams.map_err(connection_error)?,
            finished_peers,
            is_ending,
            retired: world.retired_groups(),
            on_failure,
        }));
        for (rank, stream) in peers {
            let heartbeat = heartbeat.clone();
            spawn(move || heartbeat.watch_peer(rank, stream, timeout));
        }
        let sender = heartbeat.clone();
        spawn(move || {
            loop {
                sender.send(&Message::Alive);
                sleep(HEARTBEAT_INTERVAL);
            }
        });
        Ok(Some(heartbeat))
    }

    /// Waits for the other end to finish too: rank 0 may hold the store, and a launcher may kill all when one exits.
    pub fn leave(self) {
        let is_first = self.0.rank_info.rank == 0;
        if !is_first {
            self.send(&Message::Finished);
        }
        while self.0.finished_peers.load(Ordering::SeqCst) < self.0.streams.len() {
            sleep(POLL);
        }
        if is_first {
            self.send(&Message::Finished);
        }
    }

    /// Ends every rank over this rank's error.
    pub fn fail(self, error: Error) -> ! {
        if matches!(error, Error::Link(_)) {
            // This is a symptom. The cause is on its way.
            sleep(4 * SETTLE_TIME);
        }
        if self.0.rank_info.rank != 0 {
            // Ranks that agreed on an error all have it, and rank 0's own account comes first.
            sleep(SETTLE_TIME / 5);
            let named = |text: String| {
                if text.starts_with("rank ") {
                    text
                } else {
                    format!("on rank {}: {text}", self.0.rank_info.rank)
                }
            };
            let error = if let Error::Input(text) = &error {
                Error::Input(named(text.clone()))
            } else {
                Error::Failure(named(error.to_string()))
            };
            self.send(&Message::Failed { error, lost_rank: None });
            // Rank 0's answer ends this process, unless rank 0 is frozen.
            sleep(4 * SETTLE_TIME);
        }
        self.end_job(&error, None)
    }

    fn watch_peer(&self, rank: usize, stream: TcpStream, timeout: Duration) {
        let mut lines = BufReader::new(stream).lines();
        let outcome = loop {
            match lines.next().map(|line| line.map(|line| serde_json::from_str(&line))) {
                Some(Ok(Ok(Message::Alive))) => {}
                Some(Ok(Ok(Message::Finished))) => {
                    self.0.finished_peers.fetch_add(1, Ordering::SeqCst);
                    return;
                }
                Some(Ok(Ok(Message::Failed { error, lost_rank }))) => self.end_job(&error, lost_rank),
                Some(Err(error)) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                    let waited = humantime::format_duration(timeout);
                    break format!(
                        "has been silent for {waited} (train.timeout): it is frozen, or the link to it is cut"
                    );
                }
                _ => break "has died".into(),
            }
        };
        if launcher::started_this_process() {
            // The launcher knows which signal it was, and says so first.
            sleep(SETTLE_TIME);
        }
        self.end_job(&Error::Failure(format!("rank {rank} {outcome}")), Some(rank));
    }

    /// The first rank of each machine prints, or the second if the first is the one that was lost.
    fn end_job(&self, error: &Error, lost_rank: Option<usize>) -> ! {
        let HeartbeatState { rank_info, is_ending, .. } = &*self.0;
        while is_ending.swap(true, Ordering::SeqCst) {
            sleep(SETTLE_TIME);
        }
        if rank_info.local_rank == usize::from(lost_rank == Some(rank_info.rank - rank_info.local_rank)) {
            (self.0.on_failure.print)(error);
        }
        if rank_info.rank == 0 {
            self.send(&Message::Failed { error: error.clone(), lost_rank });
        }
        // Closing at once could reset the lines before the verdict is read, or get the printing rank killed.
        sleep(SETTLE_TIME / 5);
        self.0.retired.abort();
        (self.0.on_failure.exit)(error)
    }

    fn send(&self, message: &Message) {
        let line = serde_json::to_string(message).unwrap_or_default() + "\n";
        for mut stream in self.0.streams.iter().filter_map(|stream| stream.lock().ok()) {
            // A broken line is for its listener to report.
            let _ = stream.write_all(line.as_bytes());
        }
    }
}

/// This rank's lines, each with the rank at its other end.
fn connect(world: &World, timeout: Duration) -> Result<Vec<(usize, TcpStream)>> {
    let (first_rank, listening) = world.first_rank_addresses()?;
    let mut listener = None;
    let port = world.on_first_rank(|| {
        let bound = TcpListener::bind((listening, 0)).and_then(|bound| listener.insert(bound).local_addr());
        Ok(bound.map_err(connection_error)?.port())
    })?;
    let set_up = |stream: &TcpStream| {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(SETTLE_TIME))?;
        stream.set_read_timeout(Some(timeout))
    };
    let Some(listener) = listener else {
        let mut stream =
            TcpStream::connect_timeout(&(first_rank, port).into(), timeout).map_err(connection_error)?;
        set_up(&stream)
            .and_then(|()| stream.write_all(&(world.rank() as u32).to_le_bytes()))
            .map_err(connection_error)?;
        return Ok(vec![(0, stream)]);
    };
    listener.set_nonblocking(true).map_err(connection_error)?;
    let (mut peers, began) = (Vec::new(), Instant::now());
    while peers.len() < world.size() - 1 {
        match listener.accept() {
            Ok((mut stream, _)) => {
                let mut rank = [0; 4];
                let rank = set_up(&stream)
                    .and_then(|()| stream.read_exact(&mut rank))
                    .map(|()| u32::from_le_bytes(rank) as usize);
                peers.extend(
                    rank.ok().filter(|rank| (1..world.size()).contains(rank)).map(|rank| (rank, stream)),
                );
            }
            Err(error) if began.elapsed() > timeout => return Err(connection_error(error)),
            Err(_) => sleep(POLL),
        }
    }
    Ok(peers)
}

fn connection_error(error: io::Error) -> Error {
    Error::Link(format!("cannot open a line between rank 0 and the other ranks: {error}"))
}

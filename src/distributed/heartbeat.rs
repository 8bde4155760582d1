//! Detects a rank that has failed, died, frozen or got stuck, and ends all ranks with one message that names it.
//!
//! Collectives cannot do this: they notice a lost rank only when next called, and do not say which one it is. So each
//! rank keeps a TCP connection to rank 0, served by background threads. It carries errors, and heartbeats with the
//! rank's phase and its count of work, which rank 0 judges. A single rank judges itself.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{sleep, spawn};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::liveness::{Liveness, Verdict};
use super::peers::{Peer, connect, connection_error};
use super::retired_groups::RetiredGroups;
use super::{RankInfo, World, launcher};
use crate::activity::{Activity, Blocker, Status, Stopwatch, blocked_on};
use crate::error::{Error, Result};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(5);
/// How long a failing rank waits for another rank's error, which may name the real cause and end this process.
const WAIT_FOR_OTHER_RANKS: Duration = Duration::from_secs(2);
/// How long a rank waits for zrl's launcher to report a dead rank.
const WAIT_FOR_LAUNCHER: Duration = Duration::from_millis(500);
/// How long a message is given to reach the other ranks and be printed.
const WAIT_FOR_DELIVERY: Duration = Duration::from_millis(100);
/// How long a rank may take to report and to abort NCCL, since either can block too.
const LONGEST_ENDING: Duration = Duration::from_secs(4);

/// A message between rank 0 and another rank, sent as one line of JSON.
#[derive(Serialize, Deserialize)]
enum HeartbeatMessage {
    /// The sender is running, and its activities have these statuses.
    Alive(Vec<Status>),
    /// The sender has finished its work, so its silence from now on is not a fault.
    Finished,
    /// The job has failed. `lost_rank` is the rank that died or froze, if that is the cause.
    Failed { error: Error, lost_rank: Option<usize> },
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
    /// This is set once the ranks have found each other.
    links: OnceLock<Links>,
    liveness: Mutex<(Liveness, Stopwatch)>,
    /// The number of peers that have sent `HeartbeatMessage::Finished`.
    finished_peers: AtomicUsize,
    /// Whether some thread has begun to end the process.
    is_ending: AtomicBool,
    on_failure: FailureHandler,
}

struct Links {
    /// Rank 0 has a stream to every other rank, and every other rank has one stream, to rank 0.
    streams: Vec<Mutex<TcpStream>>,
    retired: RetiredGroups,
    shared_error: Arc<Mutex<String>>,
}

impl Heartbeat {
    /// Starts to watch this rank's `activity`, which must advance within each `timeout`.
    pub fn start(
        rank_info: RankInfo,
        activity: Activity,
        timeout: Duration,
        on_failure: FailureHandler,
    ) -> Self {
        let heartbeat = Self(Arc::new(HeartbeatState {
            rank_info,
            links: OnceLock::new(),
            liveness: Mutex::new((Liveness::new(timeout), Stopwatch::start())),
            finished_peers: AtomicUsize::new(0),
            is_ending: AtomicBool::new(false),
            on_failure,
        }));
        let own = heartbeat.clone();
        spawn(move || own.beat(&activity));
        heartbeat
    }

    /// Connects the ranks, so that rank 0 watches them all. Every rank must call this.
    pub fn connect(&self, world: &World, timeout: Duration) -> Result<()> {
        let peers = if world.size() > 1 { connect(world, timeout)? } else { Vec::new() };
        let streams =
            peers.iter().map(|peer| peer.stream.try_clone().map(Mutex::new)).collect::<io::Result<_>>();
        let _ = self.0.links.set(Links {
            streams: streams.map_err(connection_error)?,
            retired: world.retired_groups(),
            shared_error: world.shared_error.clone(),
        });
        for peer in peers {
            self.hear(peer.rank, Vec::new());
            let watcher = self.clone();
            spawn(move || watcher.watch_peer(peer));
        }
        Ok(())
    }

    /// Sends this rank's heartbeats, and ends the job once a rank is silent or stuck.
    fn beat(&self, activity: &Activity) -> ! {
        let rank = self.0.rank_info.rank;
        let mut store_was_slow = false;
        loop {
            // A rank judges itself until rank 0 can, which also sees whom the others wait for.
            let is_judge = rank == 0 || self.streams().is_empty();
            let (judged, sent) =
                if is_judge { (activity.statuses(), Vec::new()) } else { (Vec::new(), activity.statuses()) };
            self.send(&HeartbeatMessage::Alive(sent));
            self.hear(rank, judged);

            let (verdict, store_is_slow) = {
                let (liveness, clock) = &mut *self.liveness();
                let now = clock.elapsed();
                (liveness.verdict(now), liveness.store_is_slow(now))
            };
            match verdict {
                Some(Verdict::Silent { rank, message }) => self.end_job(&Error::Failure(message), Some(rank)),
                Some(Verdict::Stuck(message)) => self.end_job(&Error::Failure(message), None),
                None if store_is_slow && !store_was_slow => {
                    let server = if self.0.rank_info.launcher_has_store { "the launcher" } else { "rank 0" };
                    activity.notify(&format!(
                        "waiting for {server}, which serves the ranks' store and may be suspended"
                    ));
                }
                None => {}
            }
            store_was_slow = store_is_slow;
            sleep(HEARTBEAT_INTERVAL);
        }
    }

    fn hear(&self, rank: usize, statuses: Vec<Status>) {
        let (liveness, clock) = &mut *self.liveness();
        liveness.hear(rank, statuses, clock.elapsed());
    }

    fn liveness(&self) -> MutexGuard<'_, (Liveness, Stopwatch)> {
        self.0.liveness.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn streams(&self) -> &[Mutex<TcpStream>] {
        self.0.links.get().map_or(&[], |links| &links.streams)
    }

    /// Reports that this rank has finished, and waits until all ranks have. No rank may exit earlier: rank 0 may be
    /// serving the store, and a launcher may kill every rank when one exits.
    pub fn leave(self) {
        let _waiting = blocked_on(Blocker::Peers);
        let is_rank_zero = self.0.rank_info.rank == 0;
        if !is_rank_zero {
            self.send(&HeartbeatMessage::Finished);
        }
        while self.0.finished_peers.load(Ordering::SeqCst) < self.streams().len() {
            sleep(POLL);
        }
        if is_rank_zero {
            self.send(&HeartbeatMessage::Finished);
        }
    }

    /// Ends every rank because of this rank's error.
    pub fn fail(self, error: Error) -> ! {
        let _ending = blocked_on(Blocker::Unwatched);
        if self.streams().is_empty() {
            self.end_job(&error, None)
        }
        if matches!(error, Error::Link(_)) {
            // Lost contact is a symptom of another rank's failure, whose own error should arrive soon.
            sleep(WAIT_FOR_OTHER_RANKS);
        }
        let rank = self.0.rank_info.rank;
        if rank != 0 {
            // If all ranks have the same error, no rank is named. Rank 0 usually reports it first, but may be slow to get here.
            let shared =
                self.0.links.get().and_then(|links| links.shared_error.lock().ok().map(|text| text.clone()));
            let is_shared = shared == Some(error.to_string());
            sleep(WAIT_FOR_DELIVERY);
            let reported = if is_shared { error.clone() } else { with_rank(&error, rank) };
            self.send(&HeartbeatMessage::Failed { error: reported, lost_rank: None });
            // Rank 0's reply ends this process during the sleep, unless rank 0 is frozen.
            sleep(WAIT_FOR_OTHER_RANKS);
        } else if matches!(error, Error::Link(_)) {
            // No other rank has reported a cause, so the collective has failed here.
            self.end_job(&with_rank(&error, rank), None)
        }
        self.end_job(&error, None)
    }

    /// Reads a peer's messages. Ends the job if the peer fails, or dies before the job has finished.
    fn watch_peer(&self, Peer { rank, stream }: Peer) {
        for line in BufReader::new(stream).lines().map_while(io::Result::ok) {
            match serde_json::from_str(&line) {
                Ok(HeartbeatMessage::Alive(statuses)) => self.hear(rank, statuses),
                Ok(HeartbeatMessage::Finished) => {
                    let (liveness, clock) = &mut *self.liveness();
                    liveness.forget(rank, clock.elapsed());
                    self.0.finished_peers.fetch_add(1, Ordering::SeqCst);
                    return;
                }
                Ok(HeartbeatMessage::Failed { error, lost_rank }) => self.end_job(&error, lost_rank),
                Err(_) => break,
            }
        }

        if launcher::started_this_process() {
            // The launcher knows which signal killed the rank, so its message is the better one.
            sleep(WAIT_FOR_LAUNCHER);
        }
        self.end_job(&Error::Failure(format!("rank {rank} has died")), Some(rank));
    }

    /// Prints the error once on each machine, passes it on from rank 0 to the other ranks, and ends this process.
    fn end_job(&self, error: &Error, lost_rank: Option<usize>) -> ! {
        let HeartbeatState { rank_info, is_ending, links, on_failure, .. } = &*self.0;
        // Only the first thread to get here reports. Any other sleeps until the process has exited.
        while is_ending.swap(true, Ordering::SeqCst) {
            sleep(WAIT_FOR_OTHER_RANKS);
        }

        let (exit, reason) = (on_failure.exit, error.clone());
        spawn(move || {
            sleep(LONGEST_ENDING);
            exit(&reason)
        });

        // Each machine's first rank prints, or its second if the first is the one that was lost.
        let first_on_machine = rank_info.rank - rank_info.local_rank;
        let printing_local_rank = if lost_rank == Some(first_on_machine) { 1 } else { 0 };
        if rank_info.local_rank == printing_local_rank || self.streams().is_empty() {
            (on_failure.print)(error);
        }
        if rank_info.rank == 0 {
            self.send(&HeartbeatMessage::Failed { error: error.clone(), lost_rank });
        }

        // Exiting at once could reset the connections before the message is read, or get the printing rank killed.
        if let Some(links) = links.get().filter(|links| !links.streams.is_empty()) {
            sleep(WAIT_FOR_DELIVERY);
            links.retired.abort();
        }
        (on_failure.exit)(error)
    }

    /// Sends a message to all of this rank's peers.
    fn send(&self, message: &HeartbeatMessage) {
        let line = serde_json::to_string(message).unwrap_or_default() + "\n";
        for mut stream in self.streams().iter().filter_map(|stream| stream.lock().ok()) {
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

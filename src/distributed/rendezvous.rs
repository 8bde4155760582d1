//! Barriers and small messages between ranks, through the key-value store.
//!
//! A collective has a timeout, after which NCCL's watchdog ends the job. Ranks may wait here for as long as a slow
//! drive or a download takes, so every wait for work on the host goes through the store.

use std::cell::Cell;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::retired_groups::RetiredGroups;
use crate::error::{Error, Result};
use crate::torch::Store;

/// The longest pause between two polls of the store. Pauses start at `FIRST_POLL` and double, since most waits are
/// short.
pub(super) const POLL: Duration = Duration::from_millis(10);
const FIRST_POLL: Duration = Duration::from_micros(100);
/// How long a rank that drops its world waits for the others, before it assumes that it has failed alone.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// One rank's connection to the store, with the counters that keep its keys in step with the other ranks'.
#[derive(Default)]
pub(super) struct Rendezvous {
    /// A job with a single rank needs no store.
    pub store: Option<Store>,
    pub retired: RetiredGroups,
    rank: usize,
    size: usize,
    /// The session's name is unique to this start of the ranks, since a launcher's store outlives ranks that it
    /// restarts.
    session: String,
    /// The number of barriers and groups so far. Each is named by its number, so that none finds another's keys.
    names_used: Cell<usize>,
    /// The key of this rank's message at the last barrier.
    last_key: Cell<Option<String>>,
    calls_to_wait_for_first_rank: Cell<u64>,
}

/// A rank's counters, which the ranks exchange to get back in step.
#[derive(Serialize, Deserialize)]
struct Counters {
    names_used: usize,
    calls_to_wait_for_first_rank: u64,
}

impl Rendezvous {
    pub fn new(store: Store, rank: usize, size: usize, session: String) -> Self {
        Self {
            store: Some(store),
            retired: RetiredGroups::default(),
            rank,
            size,
            session,
            names_used: Cell::new(0),
            last_key: Cell::new(None),
            calls_to_wait_for_first_rank: Cell::new(0),
        }
    }

    /// Waits for every rank, and returns their values in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        timeout: Option<Duration>,
    ) -> Result<Vec<T>> {
        self.all_gather_at(&self.next_name(), value, timeout)
    }

    /// All-gathers `value` after work that may have left the ranks at different barriers, and moves every rank's
    /// counters up to the highest. `name` must not be used again.
    pub fn regroup<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: T,
        timeout: Option<Duration>,
    ) -> Result<Vec<T>> {
        let own = Counters {
            names_used: self.names_used.get(),
            calls_to_wait_for_first_rank: self.calls_to_wait_for_first_rank.get(),
        };
        let messages = self.all_gather_at(&format!("zrl/{}/{name}", self.session), &(own, value), timeout)?;

        let mut values = Vec::new();
        for (counters, value) in messages {
            self.names_used.update(|own| own.max(counters.names_used));
            self.calls_to_wait_for_first_rank.update(|own| own.max(counters.calls_to_wait_for_first_rank));
            values.push(value);
        }
        Ok(values)
    }

    /// Blocks the other ranks until rank 0 has made the same call. Rank 0 only writes one key, and does not wait.
    pub fn wait_for_first_rank(&self) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let key = format!("zrl/{}/first-rank", self.session);
        let calls = self.calls_to_wait_for_first_rank.get() + 1;
        self.calls_to_wait_for_first_rank.set(calls);
        if self.rank == 0 {
            return store.set(&key, &calls.to_string());
        }
        let mut pause = FIRST_POLL;
        while store.get(&key)?.and_then(|text| text.parse().ok()).unwrap_or(0) < calls {
            back_off(&mut pause);
        }
        Ok(())
    }

    /// Shuts the retired NCCL communicators down together with the other ranks, or aborts them if some rank does not
    /// arrive within `timeout`.
    pub fn close(&self, timeout: Duration) {
        let idle = self.retired.idle_names();
        if !idle.is_empty()
            && let Ok(idle_by_rank) = self.regroup("closing", idle, Some(timeout))
        {
            self.retired.shut_down(&idle_by_rank);
        }
        self.retired.abort();
    }

    /// Returns a new key prefix for a barrier or a process group. Ranks that are in step get the same one.
    pub fn next_name(&self) -> String {
        format!("zrl/{}/{}", self.session, self.names_used.replace(self.names_used.get() + 1))
    }

    fn all_gather_at<T: Serialize + DeserializeOwned>(
        &self,
        barrier: &str,
        value: &T,
        timeout: Option<Duration>,
    ) -> Result<Vec<T>> {
        let invalid_message = |error| Error::Failure(format!("a message between ranks is garbled: {error}"));
        let own = serde_json::to_string(value).map_err(invalid_message)?;
        let messages = match &self.store {
            Some(store) => self.exchange(store, barrier, &own, timeout)?,
            None => vec![own],
        };
        messages.iter().map(|message| serde_json::from_str(message).map_err(invalid_message)).collect()
    }

    /// Posts this rank's message under `barrier`, and polls until it has read the message of every rank.
    fn exchange(
        &self,
        store: &Store,
        barrier: &str,
        own: &str,
        timeout: Option<Duration>,
    ) -> Result<Vec<String>> {
        let key_of = |rank: usize| format!("{barrier}/{rank}");
        store.set(&key_of(self.rank), own)?;

        let began = Instant::now();
        let mut pause = FIRST_POLL;
        let mut messages = Vec::new();
        while messages.len() < self.size {
            match (store.get(&key_of(messages.len()))?, timeout) {
                (Some(message), _) => messages.push(message),
                (None, Some(timeout)) if began.elapsed() > timeout => {
                    let missing =
                        (0..self.size).filter(|&rank| !matches!(store.get(&key_of(rank)), Ok(Some(_))));
                    return Err(did_not_arrive(missing, timeout));
                }
                (None, _) => back_off(&mut pause),
            }
        }

        // Every rank has reached this barrier, so none still reads the keys of the previous one.
        if let Some(key) = self.last_key.replace(Some(key_of(self.rank))) {
            store.remove(&key)?;
        }
        Ok(messages)
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        self.close(SHUTDOWN_TIMEOUT);
    }
}

/// Sleeps for `pause`, and doubles it for the next time, up to `POLL`.
fn back_off(pause: &mut Duration) {
    std::thread::sleep(*pause);
    *pause = POLL.min(*pause * 2);
}

pub(super) fn did_not_arrive(ranks: impl IntoIterator<Item = usize>, timeout: Duration) -> Error {
    let ranks: Vec<_> = ranks.into_iter().map(|rank| format!("rank {rank}")).collect();
    Error::Link(format!("{} did not arrive within {}", ranks.join(", "), humantime::format_duration(timeout)))
}

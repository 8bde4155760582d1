//! Barriers and small messages between ranks, through the key-value store.
//!
//! A collective has a timeout, after which NCCL's watchdog ends the job. Ranks may wait here for as long as a slow
//! drive or a download takes, so every wait for work on the host goes through the store.

use std::cell::Cell;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::retired_groups::RetiredGroups;
use crate::error::{Error, Result};
use crate::torch::Store;

/// Polling starts fast, since most waits are short, and slows down to this.
pub(super) const POLL: Duration = Duration::from_millis(10);
const FIRST_POLL: Duration = Duration::from_micros(100);
/// How long a rank that leaves waits for the others, before it takes itself to have failed alone.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Rendezvous {
    /// A rank that is alone has no store.
    pub store: Option<Store>,
    pub retired: RetiredGroups,
    rank: usize,
    size: usize,
    /// A name unique to this start of the ranks, since a launcher's store outlives the ranks that it restarts.
    session: String,
    /// The number of barriers and groups so far. It names each, so that none finds another's keys in the store.
    names_used: Cell<usize>,
    /// The key of this rank's message at the last barrier.
    last_key: Cell<Option<String>>,
    calls_to_wait_for_first_rank: Cell<u64>,
}

impl Rendezvous {
    pub fn new(store: Store, rank: usize, size: usize, session: String) -> Self {
        let mut rendezvous = Self::default();
        (rendezvous.store, rendezvous.rank, rendezvous.size) = (Some(store), rank, size);
        rendezvous.session = session;
        rendezvous
    }

    /// Waits for every rank, and returns their values in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        timeout: Option<Duration>,
    ) -> Result<Vec<T>> {
        self.all_gather_at(&self.next_name(), value, timeout)
    }

    /// Like `all_gather`, after work that may have left the ranks at different barriers. `name` is used once.
    pub fn regroup<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: T,
        timeout: Option<Duration>,
    ) -> Result<Vec<T>> {
        let own = ([self.names_used.get() as u64, self.calls_to_wait_for_first_rank.get()], value);
        let all = self.all_gather_at(&format!("zrl/{}/{name}", self.session), &own, timeout)?;
        let most = |counter: usize| all.iter().map(|(counters, _)| counters[counter]).max().unwrap_or(0);
        self.names_used.set(most(0) as usize);
        self.calls_to_wait_for_first_rank.set(most(1));
        Ok(all.into_iter().map(|(_, value)| value).collect())
    }

    /// Holds the other ranks until rank 0 has made the same call. It costs rank 0 one write, and no wait.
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

    /// Collective. Shuts the retired NCCL communicators down together, or aborts them if some rank stays away.
    pub fn close(&self, timeout: Duration) {
        let idle = self.retired.idle_names();
        if !idle.is_empty()
            && let Ok(idle_by_rank) = self.regroup("closing", idle, Some(timeout))
        {
            self.retired.shut_down(&idle_by_rank);
        }
        self.retired.abort();
    }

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

        // All ranks have come this far, so none still reads the barrier before.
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

fn back_off(pause: &mut Duration) {
    std::thread::sleep(*pause);
    *pause = POLL.min(*pause * 2);
}

pub(super) fn did_not_arrive(ranks: impl IntoIterator<Item = usize>, timeout: Duration) -> Error {
    let ranks: Vec<_> = ranks.into_iter().map(|rank| format!("rank {rank}")).collect();
    Error::Link(format!("{} did not arrive within {}", ranks.join(", "), humantime::format_duration(timeout)))
}

//! Barriers and small messages between ranks, through the key-value store.
//!
//! A collective has a timeout, after which NCCL's watchdog ends the job. Ranks may wait here for as long as a slow
//! drive or a download takes, so every wait for work on the host goes through the store.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::exchange::{Exchange, poll};
use super::retired_groups::RetiredGroups;
use crate::error::Result;
use crate::torch::Store;

/// How long a rank that drops its world waits for the others, before it assumes that it has failed alone.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// One rank's connection to the store, with the counters that keep its keys in step with the other ranks'.
#[derive(Default)]
pub(super) struct Rendezvous {
    /// A job with a single rank needs no store.
    pub store: Option<Arc<Store>>,
    pub retired: RetiredGroups,
    rank: usize,
    size: usize,
    /// The session's name is unique to this start of the ranks, since a launcher's store outlives ranks that it
    /// restarts.
    session: String,
    /// The number of barriers and groups so far. Each is named by its number, so that none finds another's keys.
    names_used: Cell<usize>,
    /// The names of the latest exchanges, whose replies are still in the store.
    last_exchange: Cell<Option<String>>,
    last_background_exchange: Cell<Option<String>>,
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
            store: Some(Arc::new(store)),
            retired: RetiredGroups::default(),
            rank,
            size,
            session,
            names_used: Cell::new(0),
            last_exchange: Cell::new(None),
            last_background_exchange: Cell::new(None),
            calls_to_wait_for_first_rank: Cell::new(0),
        }
    }

    /// Waits for every rank, and returns their values in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        timeout: Option<Duration>,
    ) -> Result<Vec<T>> {
        self.exchange(self.next_name(), &self.last_exchange, timeout).all_gather(value)
    }

    /// Waits for every rank without a timeout, and returns their messages in rank order.
    pub fn all_gather_text(&self, message: String) -> Result<Vec<String>> {
        self.exchange(self.next_name(), &self.last_exchange, None).all_gather_text(message)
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
        let messages = self
            .exchange(format!("zrl/{}/{name}", self.session), &self.last_exchange, timeout)
            .all_gather(&(own, value))?;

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
        poll(|| {
            Ok(store
                .get(&key)?
                .and_then(|text| text.parse::<u64>().ok())
                .filter(|&done| done >= calls)
                .map(drop))
        })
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

    /// Returns an exchange for another thread to carry out. It must have ended before this is called again.
    pub fn background_exchange(&self) -> Exchange {
        self.exchange(self.next_name(), &self.last_background_exchange, None)
    }

    fn exchange(&self, name: String, last: &Cell<Option<String>>, timeout: Option<Duration>) -> Exchange {
        let earlier = last.replace(Some(name.clone()));
        Exchange { store: self.store.clone(), rank: self.rank, size: self.size, name, earlier, timeout }
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        self.close(SHUTDOWN_TIMEOUT);
    }
}

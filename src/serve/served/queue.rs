//! Rank 0's queue of completions, which passes prompts to the ranks and tokens back to the requests.
//!
//! The queue has every token of an unfinished completion. So the ranks can drop their batch at the end of a turn, and a later turn
//! goes on where that one ended.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};

use serde::{Deserialize, Serialize};

use crate::engine::{Stream, StreamedToken};
use crate::error::{Error, Result};
use crate::serve::api_error::ApiError;

/// The weights that a completion is sampled from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(in crate::serve) enum ServedWeights {
    Base,
    /// The base with the adapter in this folder.
    Adapter(PathBuf),
    /// Another model, which a trainer has exported to this folder.
    Whole(PathBuf),
}

/// A token, or the reason why there will be no more, after the index of its choice.
pub(in crate::serve) type Delivery = (usize, Result<StreamedToken>);

#[derive(Default)]
pub(in crate::serve) struct StreamQueue(Mutex<QueueState>);

#[derive(Default)]
struct QueueState {
    /// The ids count up, so the first entry is the oldest.
    entries: BTreeMap<usize, Entry>,
    next_id: usize,
    /// The streams that their requests have given up while a rank had them.
    cancelled: Vec<usize>,
    turns: u64,
}

struct Entry {
    weights: ServedWeights,
    stream: Stream,
    choice: usize,
    deliveries: mpsc::Sender<Delivery>,
    /// The rank in whose batch the stream is.
    rank: Option<usize>,
    /// The number of turns that had ended when the stream came, or when it last had one.
    waits_since: u64,
}

/// The changes to the ranks' batches since the last orders.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::serve) struct Orders {
    pub new: Vec<Assignment>,
    pub cancelled: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::serve) struct Assignment {
    pub id: usize,
    pub rank: usize,
    pub stream: Stream,
}

/// The streams of one request. Dropping this cancels those that have not ended.
pub(in crate::serve) struct Ticket<'queue> {
    queue: &'queue StreamQueue,
    ids: Vec<usize>,
    pub deliveries: mpsc::Receiver<Delivery>,
}

impl StreamQueue {
    fn state(&self) -> MutexGuard<'_, QueueState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues one stream for each choice of a request, unless that would make more than `limit` in all.
    pub fn add(
        &self,
        weights: &ServedWeights,
        streams: Vec<Stream>,
        limit: usize,
    ) -> Result<Ticket<'_>, ApiError> {
        let mut state = self.state();
        if state.entries.len() + streams.len() > limit {
            return Err(ApiError::busy(format!(
                "at most {limit} completions may be in progress at once (serve.max_completions)"
            )));
        }
        let (sender, deliveries) = mpsc::channel();
        let ids: Vec<_> = (state.next_id..).take(streams.len()).collect();
        state.next_id += streams.len();
        let waits_since = state.turns;
        for (choice, (&id, stream)) in ids.iter().zip(streams).enumerate() {
            let weights = weights.clone();
            let entry =
                Entry { weights, stream, choice, deliveries: sender.clone(), rank: None, waits_since };
            state.entries.insert(id, entry);
        }
        Ok(Ticket { queue: self, ids, deliveries })
    }

    /// Returns the weights of the stream that has waited longest for a turn.
    pub fn next_weights(&self) -> Option<ServedWeights> {
        self.state().entries.values().min_by_key(|entry| entry.waits_since).map(|entry| entry.weights.clone())
    }

    /// Returns whether any stream is for `weights`, and whether any is for others.
    pub fn demand(&self, weights: &ServedWeights) -> (bool, bool) {
        let state = self.state();
        let own = state.entries.values().filter(|entry| entry.weights == *weights).count();
        (own > 0, own < state.entries.len())
    }

    /// Gives each new stream for `weights` to the one of so many `ranks` that has the fewest.
    pub fn take_orders(&self, weights: &ServedWeights, ranks: usize) -> Orders {
        let mut state = self.state();
        let mut loads = vec![0; ranks];
        state.entries.values().filter_map(|entry| entry.rank).for_each(|rank| loads[rank] += 1);
        let mut new = Vec::new();
        for (&id, entry) in &mut state.entries {
            if entry.rank.is_none() && entry.weights == *weights {
                let rank = (0..ranks).min_by_key(|&rank| loads[rank]).unwrap_or(0);
                loads[rank] += 1;
                entry.rank = Some(rank);
                new.push(Assignment { id, rank, stream: entry.stream.clone() });
            }
        }
        Orders { new, cancelled: std::mem::take(&mut state.cancelled) }
    }

    /// Passes the tokens and the errors of streams on to their requests.
    pub fn deliver(&self, results: impl Iterator<Item = (usize, Result<StreamedToken>)>) {
        let mut state = self.state();
        for (id, result) in results {
            let Some(entry) = state.entries.get_mut(&id) else { continue };
            entry.stream.completion.extend(result.iter().map(|token| token.sampled.token));
            let goes_on = result.as_ref().is_ok_and(|token| !token.is_last);
            let (choice, deliveries) = (entry.choice, entry.deliveries.clone());
            // The place is free before the client learns of the end, and sends its next request.
            if !goes_on {
                state.entries.remove(&id);
            }
            let _ = deliveries.send((choice, result));
        }
    }

    /// Takes all streams back from the ranks. With an `error`, those for `weights` fail.
    pub fn end_turn(&self, weights: &ServedWeights, error: Option<&Error>) {
        let mut state = self.state();
        state.turns += 1;
        state.cancelled.clear();
        // A stream that has just had a turn goes behind all that are waiting.
        let waits_since = state.turns;
        state.entries.retain(|_, entry| {
            if entry.weights != *weights {
                return true;
            }
            (entry.rank, entry.waits_since) = (None, waits_since);
            error.inspect(|&error| drop(entry.deliveries.send((entry.choice, Err(error.clone()))))).is_none()
        });
    }
}

impl Ticket<'_> {
    /// Ends the stream of one choice, as after a stop string.
    pub fn cancel(&self, choice: usize) {
        let mut state = self.queue.state();
        let id = self.ids[choice];
        if state.entries.remove(&id).is_some_and(|entry| entry.rank.is_some()) {
            state.cancelled.push(id);
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        (0..self.ids.len()).for_each(|choice| self.cancel(choice));
    }
}

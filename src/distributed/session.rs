//! The handshake in which the ranks agree on a session: a random prefix for all their keys in the store.
//!
//! A launcher's store outlives the ranks that it restarts, so without a new prefix they would read stale keys. Each
//! rank posts a random nonce. Rank 0 replies to every nonce with its own, which becomes the session's name, until
//! all ranks have confirmed it. A nonce left by an earlier start gets a reply that nobody reads.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::RankInfo;
use super::exchange::{POLL, did_not_arrive};
use crate::activity::{Blocker, Stopwatch, blocked_on};
use crate::error::Result;
use crate::torch::Store;

/// After an error, libtorch's NCCL watchdog sets this key outside any prefix. Every later process group that finds it takes
/// the error for its own, and aborts the process some minutes later.
const NCCL_ERROR_KEY: &str = "exception_dump";

/// Runs the handshake, and returns the session's name. Every rank must call this.
pub(super) fn open_session(store: &Store, rank_info: &RankInfo, timeout: Duration) -> Result<String> {
    let _waiting = blocked_on(Blocker::Unwatched);
    let nonce = format!("{:016x}", RandomState::new().hash_one(Instant::now()));
    store.set(&hello_key(rank_info.rank), &nonce)?;
    if rank_info.rank == 0 {
        offer_session(store, &nonce, rank_info.size, timeout)?;
        // Every rank has been restarted by now, so none of the earlier ones can set the key again.
        store.remove(NCCL_ERROR_KEY)?;
        Ok(nonce)
    } else {
        accept_session(store, &nonce, rank_info.rank, timeout)
    }
}

/// Returns whether `rank` has begun the handshake at `store`.
pub(super) fn has_joined(store: &Store, rank: usize) -> bool {
    matches!(store.get(&hello_key(rank)), Ok(Some(_)))
}

/// Runs rank 0's side: replies to the other ranks' nonces until each of them has confirmed `session`.
fn offer_session(store: &Store, session: &str, size: usize, timeout: Duration) -> Result<()> {
    let mut waited = Stopwatch::start();
    let mut missing: Vec<usize> = (1..size).collect();
    while waited.elapsed() < timeout {
        for rank in std::mem::take(&mut missing) {
            if store.get(&confirmation_key(session, rank))?.is_some() {
                continue;
            }
            missing.push(rank);
            if let Some(nonce) = store.get(&hello_key(rank))? {
                store.set(&reply_key(&nonce), session)?;
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        std::thread::sleep(POLL);
    }
    Err(did_not_arrive(missing, timeout))
}

/// Runs another rank's side: waits for the reply to `nonce`, and confirms the session that the reply names.
fn accept_session(store: &Store, nonce: &str, rank: usize, timeout: Duration) -> Result<String> {
    let mut waited = Stopwatch::start();
    while waited.elapsed() < timeout {
        if let Some(session) = store.get(&reply_key(nonce))? {
            store.set(&confirmation_key(&session, rank), "")?;
            return Ok(session);
        }
        std::thread::sleep(POLL);
    }
    Err(did_not_arrive([0], timeout))
}

fn hello_key(rank: usize) -> String {
    format!("zrl/hello/{rank}")
}

fn reply_key(nonce: &str) -> String {
    format!("zrl/answer/{nonce}")
}

fn confirmation_key(session: &str, rank: usize) -> String {
    format!("zrl/{session}/here/{rank}")
}

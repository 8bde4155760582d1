//! One exchange of messages through the store. Each rank posts to rank 0 and reads one reply, so the number of
//! calls grows with the number of ranks, and not with its square.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::activity::{Blocker, Stopwatch, blocked_on};
use crate::error::{Error, Result};
use crate::torch::Store;

/// Pauses between two polls start at `FIRST_POLL` and double up to `POLL`, since most waits are short.
pub(super) const POLL: Duration = Duration::from_millis(10);
const FIRST_POLL: Duration = Duration::from_micros(100);
/// c10d's store drops a client that sets a value of over 8 MiB, so a longer message is stored in parts of this size.
const PART_BYTES: usize = 4 << 20;

/// One rank's side of an exchange, which any thread may carry out.
pub(crate) struct Exchange {
    /// A job with a single rank needs no store.
    pub(super) store: Option<Arc<Store>>,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// The prefix of the exchange's keys, which no other exchange has.
    pub(super) name: String,
    /// The name of an earlier exchange that every rank has left by the time that it joins this one.
    pub(super) earlier: Option<String>,
    pub(super) timeout: Option<Duration>,
}

impl Exchange {
    /// Gives every rank's value to `reply` on rank 0, in rank order, and returns its result on every rank.
    pub fn gather_and_reply<T, Reply>(self, value: T, reply: impl FnOnce(Vec<T>) -> Reply) -> Result<Reply>
    where
        T: Serialize + DeserializeOwned,
        Reply: Serialize + DeserializeOwned,
    {
        let Some(store) = &self.store else { return Ok(reply(vec![value])) };
        let mut waited = Stopwatch::start();
        post(store, &self.key_of(self.rank), &encode(&value)?)?;
        if self.rank != 0 {
            return decode(self.wait_for(store, &self.name, &mut waited)?);
        }

        let mut values = vec![value];
        for rank in 1..self.size {
            values.push(decode(self.wait_for(store, &self.key_of(rank), &mut waited)?)?);
        }
        let reply = reply(values);
        post(store, &self.name, &encode(&reply)?)?;
        for key in (0..self.size).map(|rank| self.key_of(rank)).chain(self.earlier.clone()) {
            remove(store, &key)?;
        }
        Ok(reply)
    }

    /// Returns every rank's value in rank order.
    pub(super) fn all_gather<T: Serialize + DeserializeOwned>(self, value: &T) -> Result<Vec<T>> {
        self.all_gather_text(encode(value)?)?.iter().map(decode).collect()
    }

    /// Returns every rank's message in rank order.
    pub(super) fn all_gather_text(self, message: String) -> Result<Vec<String>> {
        // Nearly all ranks usually send the same, so the reply has each run of equal messages once.
        let runs: Vec<(String, usize)> = self.gather_and_reply(message, |messages| {
            messages.chunk_by(|one, other| one == other).map(|run| (run[0].clone(), run.len())).collect()
        })?;
        Ok(runs.into_iter().flat_map(|(message, count)| std::iter::repeat_n(message, count)).collect())
    }

    fn key_of(&self, rank: usize) -> String {
        format!("{}/{rank}", self.name)
    }

    fn wait_for(&self, store: &Store, key: &str, waited: &mut Stopwatch) -> Result<String> {
        poll(|| match (fetch(store, key)?, self.timeout) {
            (None, Some(timeout)) if waited.elapsed() > timeout => {
                let missing =
                    (0..self.size).filter(|&rank| !matches!(store.get(&self.key_of(rank)), Ok(Some(_))));
                Err(did_not_arrive(missing, timeout))
            }
            (message, _) => Ok(message),
        })
    }
}

/// Stores a message of any length. Its first part is set last, so a reader that finds it finds the others too.
fn post(store: &Store, key: &str, message: &str) -> Result<()> {
    let (first, mut rest) = message.split_at(message.floor_char_boundary(PART_BYTES));
    let mut further_parts = 0;
    while !rest.is_empty() {
        let part;
        (part, rest) = rest.split_at(rest.floor_char_boundary(PART_BYTES));
        further_parts += 1;
        store.set(&part_key(key, further_parts), part)?;
    }
    store.set(key, &format!("{further_parts} {first}"))
}

/// Returns the message that `post` has stored, or `None` if there is none yet.
fn fetch(store: &Store, key: &str) -> Result<Option<String>> {
    let Some(stored) = store.get(key)? else { return Ok(None) };
    let (further_parts, first) = stored.split_once(' ').unwrap_or_default();
    let mut message = first.to_owned();
    for part in 1..=decode(further_parts)? {
        message += &store.get(&part_key(key, part))?.unwrap_or_default();
    }
    Ok(Some(message))
}

fn remove(store: &Store, key: &str) -> Result<()> {
    store.remove(key)?;
    let mut part = 1;
    while store.remove(&part_key(key, part))? {
        part += 1;
    }
    Ok(())
}

fn part_key(key: &str, part: usize) -> String {
    format!("{key}#{part}")
}

/// Waits for other ranks, until `attempt` returns a value.
pub(super) fn poll<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let _waiting = blocked_on(Blocker::Peers);
    let mut pause = FIRST_POLL;
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        std::thread::sleep(pause);
        pause = POLL.min(pause * 2);
    }
}

pub(super) fn did_not_arrive(ranks: impl IntoIterator<Item = usize>, timeout: Duration) -> Error {
    let ranks: Vec<_> = ranks.into_iter().map(|rank| format!("rank {rank}")).collect();
    Error::Link(format!("{} did not arrive within {}", ranks.join(", "), humantime::format_duration(timeout)))
}

pub(super) fn encode(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(garbled)
}

pub(super) fn decode<T: DeserializeOwned>(message: impl AsRef<[u8]>) -> Result<T> {
    serde_json::from_slice(message.as_ref()).map_err(garbled)
}

fn garbled(error: serde_json::Error) -> Error {
    Error::Failure(format!("a message between ranks is garbled: {error}"))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;
    use crate::activity::Activity;
    use crate::testing::{TestDevice, on_ranks_of};

    /// Returns the number of calls to the store in an all-gather whose ranks arrive in turn, rank 0 first.
    fn calls_of_an_all_gather(size: usize) -> u64 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let store = Arc::new(Store::serve(listener, Duration::from_secs(60)).unwrap());
        let exchange = |rank| Exchange {
            store: Some(store.clone()),
            rank,
            size,
            name: "test".into(),
            earlier: None,
            timeout: None,
        };
        // Posting the other ranks' messages first leaves nobody anything to poll for.
        for rank in 1..size {
            post(&store, &exchange(rank).key_of(rank), &encode(&encode(&(rank / 3)).unwrap()).unwrap())
                .unwrap();
        }
        let activity = Activity::new("a test", |_| {});
        activity.enter();
        for rank in 0..size {
            assert!(
                exchange(rank)
                    .all_gather(&(rank / 3))
                    .unwrap()
                    .into_iter()
                    .eq((0..size).map(|rank| rank / 3))
            );
        }
        activity.statuses()[0].calls
    }

    #[test]
    fn a_manifest_of_any_size_reaches_rank_zero_and_leaves_nothing_in_the_store() {
        on_ranks_of(TestDevice::Cpu, &[3], |world, _| {
            // Letters of three bytes straddle the ends of the parts.
            let manifest = |rank: usize| format!("{rank}{}", "€".repeat(3_500_000));
            let exchange = world.background_exchange();
            let (store, key) = (exchange.store.clone().unwrap(), exchange.key_of(1));
            let reply = exchange.gather_and_reply(manifest(world.rank()), |all| all.concat()).unwrap();
            assert!(reply == [0, 1, 2].map(manifest).concat());
            world.agree(Ok(())).unwrap();
            assert!([key.clone(), part_key(&key, 2)].iter().all(|key| store.get(key).unwrap().is_none()));
        });
    }

    #[test]
    fn the_calls_to_the_store_grow_linearly_with_the_ranks() {
        let [few, more, most] = [8, 16, 24].map(calls_of_an_all_gather);
        assert!(few > 8 && most - more == more - few, "{few}, {more} and {most} calls");
    }
}

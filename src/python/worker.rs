//! One rank's connection to Python, for the whole of a run.

use std::cell::{Cell, RefCell};
use std::io;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::caller;
use super::channel::{Channel, Reply};
use super::process::WorkerProcess;
use crate::activity::{Blocker, Stopwatch, advance, blocked_on, is_interrupted};
use crate::error::{Error, Result};

const POLL: Duration = Duration::from_millis(100);
/// Python enforces time limits itself, so that it can show a traceback. A rank gives up only this much later.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// Runs the user's Python code. It connects at its first call, so a rank that has nothing to ask starts no process.
#[derive(Default)]
pub(crate) struct Worker {
    connection: RefCell<Option<Connection>>,
    /// The replies that came while another was awaited, as a tool's may during a loss.
    unclaimed: RefCell<Vec<Reply>>,
    /// Whether the calls are about images. Those go to a process of their own, whose end frees the tower's memory.
    is_for_images: bool,
    /// Reward functions get this state as their argument `trainer_state`.
    pub trainer_state: Cell<TrainerState>,
}

/// The run's progress, under the names that transformers' `TrainerState` gives its fields.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct TrainerState {
    pub global_step: u64,
    pub max_steps: u64,
    pub epoch: f64,
    pub num_train_epochs: u64,
}

struct Connection {
    // The channel is dropped first, which tells the process to exit.
    channel: Channel,
    process: Option<WorkerProcess>,
}

impl Worker {
    pub fn for_images() -> Self {
        Self { is_for_images: true, ..Self::default() }
    }

    /// Returns how long a rank waits for a call that Python limits to `timeout`. One Python process may serve all
    /// `ranks` in turn.
    pub fn patience(timeout: Duration, ranks: usize) -> Duration {
        timeout.saturating_mul(ranks as u32).saturating_add(GRACE_PERIOD)
    }

    /// Ends the connection, and its process if it has one. The next call connects again.
    pub fn close(&self) {
        self.connection.take();
    }

    /// Makes a call, and waits at most `patience` for its result.
    pub fn call<T: DeserializeOwned>(&self, name: &str, arguments: Value, patience: Duration) -> Result<T> {
        let id = self.send(name, arguments)?;
        Ok(self.next_result(|other| other == id, patience)?.1)
    }

    /// Starts a call, and returns the id under which `next_result` will give its result.
    pub fn send(&self, name: &str, arguments: Value) -> Result<u64> {
        self.with_channel(|channel| channel.send(name, arguments))
    }

    /// Waits at most `patience` for any of the calls whose ids are wanted to end.
    pub fn next_result<T: DeserializeOwned>(
        &self,
        is_wanted: impl Fn(u64) -> bool,
        patience: Duration,
    ) -> Result<(u64, T)> {
        let _waiting = blocked_on(Blocker::Unwatched);
        let mut waited = Stopwatch::start();
        while waited.elapsed() < patience {
            if let Some(result) = self.result_within(&is_wanted, POLL)? {
                return Ok(result);
            }
            if is_interrupted() {
                return Err(Error::Interrupted);
            }
        }
        Err(Error::Failure(format!(
            "Python has not answered for {}, perhaps because a function holds the GIL",
            humantime::format_duration(patience)
        )))
    }

    /// Returns the result of a wanted call, unless Python is silent for `wait` before one has ended.
    pub fn result_within<T: DeserializeOwned>(
        &self,
        is_wanted: impl Fn(u64) -> bool,
        wait: Duration,
    ) -> Result<Option<(u64, T)>> {
        let unclaimed = &mut *self.unclaimed.borrow_mut();
        loop {
            if let Some(index) = unclaimed.iter().position(|reply| is_wanted(reply.id)) {
                advance();
                let reply = unclaimed.remove(index);
                return Ok(Some((reply.id, reply.into_result()?)));
            }
            let Some(reply) = self.with_channel(|channel| channel.receive(wait))? else { return Ok(None) };
            unclaimed.push(reply);
        }
    }

    fn with_channel<T>(&self, work: impl FnOnce(&mut Channel) -> io::Result<T>) -> Result<T> {
        let _waiting = blocked_on(Blocker::Unwatched);
        let mut slot = self.connection.borrow_mut();
        let connection = match &mut *slot {
            Some(connection) => connection,
            empty => empty.insert(Connection::open(self.is_for_images)?),
        };
        work(&mut connection.channel).map_err(|error| {
            match connection.process.as_mut().and_then(WorkerProcess::wait_for_exit) {
                Some(status) => Error::Failure(format!("the Python worker ended with {status}")),
                None => lost(error),
            }
        })
    }
}

impl Connection {
    fn open(is_for_images: bool) -> Result<Self> {
        let (module, caller) =
            if is_for_images { ("zrl._vision", None) } else { ("zrl._worker", caller::connect()) };
        let (process, socket) = match caller {
            Some(socket) => (None, socket.map_err(lost)?),
            None => WorkerProcess::start(module).map(|(process, socket)| (Some(process), socket))?,
        };
        Ok(Self { channel: Channel::new(socket).map_err(lost)?, process })
    }
}

impl Reply {
    fn into_result<T: DeserializeOwned>(self) -> Result<T> {
        match self.error {
            Some(message) if self.is_input => Err(Error::Input(message)),
            Some(message) => Err(Error::Failure(message)),
            None => serde_json::from_value(self.result)
                .map_err(|error| Error::Failure(format!("Python's answer cannot be read: {error}"))),
        }
    }
}

fn lost(error: io::Error) -> Error {
    Error::Failure(format!("the connection to Python was lost: {error}"))
}

//! A profiler that splits the time of training steps by kind of operation.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tch::Device;

use crate::torch::synchronize;

/// The categories of a profile, in the order of `NAMES`.
#[derive(Clone, Copy)]
pub(crate) enum OpKind {
    Matmul,
    Attention,
    Head,
    Elementwise,
    Optimizer,
    /// Time spent waiting for collectives and offloaded shards, including the copies that go with them.
    Waiting,
    /// Time spent on packing rows, on the loss and on logging.
    Data,
}

/// The categories' names as run.json stores them, where matmuls are called "products".
const NAMES: [&str; 7] = ["products", "attention", "head", "elementwise", "optimizer", "waiting", "data"];

/// A lap timer: each operation is charged the time since the previous one ended.
pub(crate) struct Profile {
    device: Device,
    /// The time at which the previous operation ended, or `None` while the profiler is stopped.
    last: Cell<Option<Instant>>,
    totals: [Cell<Duration>; NAMES.len()],
}

impl Profile {
    pub fn new(device: Device) -> Self {
        Self { device, last: Cell::new(None), totals: Default::default() }
    }

    pub fn start(&self) {
        self.last.set(Some(Instant::now()));
    }

    pub fn stop(&self) {
        self.last.set(None);
    }

    /// Waits for the device, and charges the time since the previous operation to `kind`.
    pub fn ended(&self, kind: OpKind) {
        let Some(last) = self.last.get() else { return };
        // The error can be ignored, since a failed device reports it again at its next use.
        let _ = synchronize(self.device);
        let now = Instant::now();
        let total = &self.totals[kind as usize];
        total.set(total.get() + (now - last));
        self.last.set(Some(now));
    }

    /// Formats the totals as a table for the user.
    pub fn describe(&self) -> String {
        let total: f64 = self.seconds().map(|(_, seconds)| seconds).sum();
        if total == 0.0 {
            return "a profile needs two steps or more".into();
        }
        let line = |(name, seconds): (&str, f64)| {
            format!("\n  {name:<12}{seconds:>9.2} s{:>5.0}%", 100.0 * seconds / total)
        };
        format!("rank 0's time in the steps after the first:{}", self.seconds().map(line).collect::<String>())
    }

    /// Returns each category's name and total time.
    pub fn seconds(&self) -> impl Iterator<Item = (&'static str, f64)> {
        NAMES.into_iter().zip(&self.totals).map(|(name, total)| (name, total.get().as_secs_f64()))
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::new(Device::Cpu)
    }
}

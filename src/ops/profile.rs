//! Where the time of training steps goes.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tch::Device;

use crate::torch::synchronize;

#[derive(Clone, Copy)]
pub(crate) enum OpKind {
    Products,
    Attention,
    Head,
    Elementwise,
    Optimizer,
    /// For collectives and offloaded shards, with the copying that goes with them.
    Waiting,
    /// Packing rows, the loss and the log.
    Data,
}

const NAMES: [&str; 7] = ["products", "attention", "head", "elementwise", "optimizer", "waiting", "data"];

/// A stopwatch with laps: each piece of work claims the time since the one before it ended.
pub(crate) struct Profile {
    device: Device,
    /// Absent while it does not run.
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

    pub fn ended(&self, work: OpKind) {
        let Some(last) = self.last.get() else { return };
        // A device that has failed says so again at its next use.
        let _ = synchronize(self.device);
        let (now, total) = (Instant::now(), &self.totals[work as usize]);
        total.set(total.get() + (now - last));
        self.last.set(Some(now));
    }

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

    pub fn seconds(&self) -> impl Iterator<Item = (&'static str, f64)> {
        NAMES.into_iter().zip(&self.totals).map(|(name, total)| (name, total.get().as_secs_f64()))
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::new(Device::Cpu)
    }
}

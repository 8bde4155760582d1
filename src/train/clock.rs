//! A run's times: when it last saved, and whether it must stop to meet a limit.

use std::time::{Duration, Instant};

#[derive(Clone)]
pub(crate) struct Clock {
    began: Instant,
    last_save: Instant,
    /// The step of that save.
    pub saved_step: u64,
    longest_step: Duration,
    longest_save: Option<Duration>,
    /// Stands in until a save has been timed.
    likely_save: Duration,
}

impl Clock {
    pub fn new(began: Instant, saved_step: u64, likely_save: Duration) -> Self {
        let (longest_step, longest_save) = Default::default();
        Self { began, last_save: Instant::now(), saved_step, longest_step, longest_save, likely_save }
    }

    pub fn stepped(&mut self, took: Duration) {
        self.longest_step = self.longest_step.max(took);
    }

    pub fn has_stepped(&self) -> bool {
        !self.longest_step.is_zero()
    }

    pub fn saved(&mut self, step: u64, took: Duration) {
        (self.saved_step, self.last_save) = (step, Instant::now());
        self.longest_save = self.longest_save.max(Some(took));
    }

    pub fn since_save(&self) -> Duration {
        self.last_save.elapsed()
    }

    /// Whether a save that is due, one more step and the save after it might end after `limit`.
    pub fn is_near(&self, limit: Duration) -> bool {
        self.began.elapsed() + self.longest_step + 2 * self.longest_save.unwrap_or(self.likely_save) >= limit
    }
}

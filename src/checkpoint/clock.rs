//! A run's times: when it last saved, and whether it must stop to meet `train.max_time`.

use std::time::{Duration, Instant};

#[derive(Clone)]
pub(crate) struct Clock {
    began: Instant,
    last_save: Instant,
    /// The step of the latest checkpoint, which may still be being written, or 0 if there is none.
    pub saved_step: u64,
    is_saving: bool,
    longest_step: Duration,
    longest_save: Option<Duration>,
    /// This estimate stands in for `longest_save` until a save has been timed.
    estimated_save: Duration,
}

impl Clock {
    pub fn new(began: Instant, saved_step: u64, estimated_save: Duration) -> Self {
        Self {
            began,
            last_save: Instant::now(),
            saved_step,
            is_saving: false,
            longest_step: Duration::ZERO,
            longest_save: None,
            estimated_save,
        }
    }

    pub fn record_step(&mut self, took: Duration) {
        self.longest_step = self.longest_step.max(took);
    }

    pub fn has_stepped(&self) -> bool {
        !self.longest_step.is_zero()
    }

    /// Notes that the state after `step` is saved, or is being saved.
    pub fn begin_save(&mut self, step: u64) {
        self.saved_step = step;
        self.is_saving = true;
        self.last_save = Instant::now();
    }

    pub fn record_save(&mut self, took: Duration) {
        self.is_saving = false;
        self.longest_save = self.longest_save.max(Some(took));
    }

    pub fn since_save(&self) -> Duration {
        self.last_save.elapsed()
    }

    /// Returns whether the save in progress, one that is due, one more step and the save after it might end after `limit`.
    pub fn must_stop_before(&self, limit: Duration) -> bool {
        let save = self.longest_save.unwrap_or(self.estimated_save);
        let in_progress =
            if self.is_saving { save.saturating_sub(self.since_save()) } else { Duration::ZERO };
        self.began.elapsed() + in_progress + self.longest_step + 2 * save >= limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_limit_leaves_room_for_a_save_that_is_still_being_written() {
        let hour = Duration::from_secs(3600);
        let mut clock = Clock::new(Instant::now(), 0, hour);
        clock.begin_save(1);
        assert!(clock.must_stop_before(hour * 5 / 2));
        clock.record_save(hour);
        assert!(!clock.must_stop_before(hour * 5 / 2));
    }
}

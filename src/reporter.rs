//! The trait through which long-running work reports to the user, without knowing where the messages go.

use std::sync::Mutex;

/// Named values, in the order in which they are reported.
pub(crate) type Metrics = serde_json::Map<String, serde_json::Value>;

/// Receives a run's notes and progress, and may ask it to stop. Every method does nothing unless overridden.
pub trait Reporter: Sync {
    /// Tells the user something that they should know.
    fn note(&self, _text: &str) {}
    /// Warns the user of something that may be a mistake.
    fn warn(&self, _text: &str) {}
    /// Warns as `warn` does. `code` names the kind of warning, for programs that read it.
    fn warn_of(&self, _code: &'static str, text: &str) {
        self.warn(text)
    }
    /// Reports that `task` has done `done` of `total`. The task ends when the two are equal, and a `total` of 0 means
    /// that the total is not known yet. A task may begin within another.
    fn progress(&self, _task: &str, _done: u64, _total: u64, _detail: &str) {}
    /// Returns whether the run should stop. It is called between steps, and once it returns true on any rank, the run
    /// saves and stops.
    fn wants_stop(&self) -> bool {
        false
    }
}

/// A reporter that keeps warnings, for a caller to pass on later.
#[derive(Default)]
pub(crate) struct WarningCollector(Mutex<Vec<String>>);

impl WarningCollector {
    pub fn into_warnings(self) -> Vec<String> {
        self.0.into_inner().unwrap_or_default()
    }
}

impl Reporter for WarningCollector {
    fn warn(&self, text: &str) {
        if let Ok(mut warnings) = self.0.lock() {
            warnings.push(text.into());
        }
    }
}

/// A reporter that discards everything.
#[derive(Clone, Copy, Debug)]
pub struct Silent;

impl Reporter for Silent {}

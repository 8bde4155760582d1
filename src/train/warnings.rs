//! The one channel for a run's warnings. Each is shown once, whichever rank has it, is stored in run.json, and is repeated
//! when the run ends.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::checkpoint::Warning;
use crate::distributed::World;
use crate::error::Result;
use crate::reporter::Reporter;

/// Beyond this many different texts of one code, the last is only counted.
const MOST_TEXTS_OF_A_CODE: usize = 20;

/// A reporter that keeps the warnings that pass through it.
pub(super) struct WarningLog<'run> {
    inner: &'run dyn Reporter,
    /// Only rank 0 shows warnings. Those of other ranks reach it in `gather`.
    shows: bool,
    warnings: Mutex<Vec<Warning>>,
}

impl<'run> WarningLog<'run> {
    pub fn new(world: &World, inner: &'run dyn Reporter) -> Self {
        Self { inner, shows: world.rank() == 0, warnings: Mutex::default() }
    }

    /// Counts a warning, and returns whether it is new.
    pub fn record(&self, code: &str, text: &str) -> bool {
        let mut warnings = self.lock();
        let is_full = warnings.iter().filter(|known| known.code == code).count() >= MOST_TEXTS_OF_A_CODE;
        match warnings.iter_mut().rfind(|known| known.code == code && (is_full || known.text == text)) {
            Some(known) => {
                known.count += 1;
                known.text != text
            }
            None => {
                warnings.push(Warning { code: code.into(), text: text.into(), count: 1 });
                true
            }
        }
    }

    /// Collective. Shows the warnings that only other ranks have had. Returns all, after those of the run's `earlier` starts.
    pub fn gather(&self, world: &World, earlier: &[Warning]) -> Result<Vec<Warning>> {
        let own = self.lock().clone();
        for warning in world.all_gather_object(Ok(own))?.into_iter().skip(1).flatten() {
            if self.shows && !self.has(&warning) {
                self.inner.warn(&warning.text);
                self.lock().push(warning);
            }
        }
        let mut all: Vec<_> = earlier.iter().filter(|warning| !self.has(warning)).cloned().collect();
        all.extend(self.lock().iter().cloned());
        Ok(all)
    }

    /// Shows the first line of each warning again, since a run's output has long since scrolled it away.
    pub fn repeat(&self) {
        let warnings = self.lock();
        let lines: String = warnings.iter().map(|warning| format!("\n  {}", warning.first_line())).collect();
        if self.shows && !lines.is_empty() {
            self.inner.note(&format!("this run has had these warnings, which are also in run.json:{lines}"));
        }
    }

    fn has(&self, warning: &Warning) -> bool {
        self.lock().iter().any(|known| known.text == warning.text)
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Warning>> {
        self.warnings.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Reporter for WarningLog<'_> {
    fn note(&self, text: &str) {
        self.inner.note(text)
    }

    fn warn(&self, text: &str) {
        self.warn_of("other", text)
    }

    fn warn_of(&self, code: &'static str, text: &str) {
        if self.record(code, text) && self.shows {
            self.inner.warn_of(code, text)
        }
    }

    fn progress(&self, task: &str, done: u64, total: u64, detail: &str) {
        self.inner.progress(task, done, total, detail)
    }

    fn wants_stop(&self) -> bool {
        self.inner.wants_stop()
    }
}

//! How long-running work tells the user what it is doing, without knowing where the words go.

/// Receives a run's notes and progress, and may ask it to stop. Every method does nothing unless overridden.
pub trait Reporter: Sync {
    /// Something that the user should know.
    fn note(&self, _text: &str) {}
    /// Something that may be a mistake.
    fn warn(&self, _text: &str) {}
    /// `task` has done `done` of `total`, and ends when they are equal. A total of 0 is not known yet. A task may
    /// begin within another.
    fn progress(&self, _task: &str, _done: u64, _total: u64, _detail: &str) {}
    /// Asked between steps. Once any rank says so, the run saves and stops.
    fn wants_stop(&self) -> bool {
        false
    }
}

/// Reports nothing.
#[derive(Clone, Copy, Debug)]
pub struct Silent;

impl Reporter for Silent {}

//! Checkpoints, and the output folder that holds them: saving, resuming, retention, and what makes a run the same run.

mod fingerprint;
mod manifest;
pub(crate) mod names;
mod origin;
mod output;
mod resume;
pub(crate) mod retention;
mod state;

pub(crate) use fingerprint::{FingerprintedModel, RunFingerprint};
pub(crate) use manifest::{Best, Manifest, Progress};
pub(crate) use origin::Origin;
pub(crate) use output::OutputDir;
pub(crate) use resume::{ResumePoint, find_resume_point, latest_valid_checkpoint, pins_of_previous_run};
pub(crate) use state::{RunState, RunStatus};

//! Checkpoints, and the output folder that holds them: saving, resuming, retention, and what makes a run the same run.

mod clock;
mod fingerprint;
mod init_from;
mod manifest;
pub(crate) mod names;
mod origin;
mod output;
mod replaced;
mod resume;
pub(crate) mod retention;
mod sample_file;
mod save;
mod state;

pub(crate) use clock::Clock;
pub(crate) use fingerprint::{FingerprintedModel, RunFingerprint};
pub(crate) use init_from::{InitialCheckpoint, InitialFacts};
pub(crate) use manifest::{Best, HealthCounts, Manifest, Progress};
pub(crate) use origin::Origin;
pub(crate) use output::OutputDir;
pub(crate) use replaced::remove_replaced_run;
pub(crate) use resume::{
    ResumePoint, WantedRun, find_checkpoint, find_resume_point, latest_valid_checkpoint, pins_of_previous_run,
};
pub(crate) use sample_file::{SampleFile, SampleId};
pub(crate) use save::{BackgroundSave, Save};
pub(crate) use state::{FunctionHashes, RunState, RunStatus, Warning};

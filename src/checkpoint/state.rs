//! The part of run.json that zrl reads back: which run a folder holds, and whether it has finished.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::names::{RUN_JSON, checkpoint_path, saved_steps};
use super::{Manifest, RunFingerprint};
use crate::hub::Pins;
use crate::reporter::Metrics;
use crate::storage::read_json;

const FORMAT: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RunStatus {
    Running,
    Stopped,
    Finished,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunState {
    format: u64,
    pub status: RunStatus,
    /// The metrics of the latest evaluation.
    pub evaluation: Option<Metrics>,
    #[serde(rename = "identity")]
    pub fingerprint: RunFingerprint,
    pub pins: Pins,
}

impl RunState {
    pub fn new(fingerprint: RunFingerprint, pins: Pins) -> Self {
        Self { format: FORMAT, status: RunStatus::Running, evaluation: None, fingerprint, pins }
    }

    /// Returns the run that a folder holds. A checkpoint can stand in for a lost run.json.
    pub fn read(folder: &Path) -> Option<Self> {
        read_json(&folder.join(RUN_JSON)).ok().or_else(|| {
            let steps = saved_steps(folder).ok()?;
            let manifest =
                steps.iter().find_map(|&step| Manifest::read(&checkpoint_path(folder, step)).ok())?;
            Some(Self::new(manifest.fingerprint, manifest.pins))
        })
    }

    pub(super) fn is_of_newer_zrl(&self) -> bool {
        self.format > FORMAT
    }
}

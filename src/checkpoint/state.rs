//! The part of run.json that zrl reads back: which run a folder holds, and whether it has finished.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::names::{RUN_JSON, checkpoint_path, saved_steps};
use super::{Manifest, RunFingerprint};
use crate::hub::Pins;
use crate::old_runs::Release;
use crate::reporter::Metrics;
use crate::storage::read_json;

const FORMAT: u64 = 1;

pub(crate) type FunctionHashes = BTreeMap<String, String>;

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
    /// A hash of each of the user's functions and reward programs. They are no part of the fingerprint, since a run
    /// goes on with a new version of one that has stopped it.
    #[serde(default)]
    pub functions: FunctionHashes,
    /// Whether the run was last stopped by a failure of those.
    #[serde(default)]
    pub stopped_by_function: bool,
    #[serde(default)]
    pub warnings: Vec<Warning>,
    #[serde(default)]
    pub step: u64,
    #[serde(default)]
    pub trained_tokens: Option<u64>,
    /// The steps at which the run had finished before it was extended.
    #[serde(default)]
    pub extended_after: Vec<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Warning {
    pub code: String,
    pub text: String,
    pub count: u64,
}

impl Warning {
    pub fn first_line(&self) -> String {
        let times = if self.count > 1 { format!(" ({} times)", self.count) } else { String::new() };
        format!("{}{times}", self.text.lines().next().unwrap_or_default().trim_end_matches(':'))
    }
}

impl RunState {
    pub fn new(fingerprint: RunFingerprint, functions: FunctionHashes, pins: Pins) -> Self {
        Self {
            format: FORMAT,
            status: RunStatus::Running,
            evaluation: None,
            fingerprint,
            pins,
            functions,
            stopped_by_function: false,
            warnings: Vec::new(),
            step: 0,
            trained_tokens: None,
            extended_after: Vec::new(),
        }
    }

    /// Returns the run that a folder holds. run.json has no checksum, so if the checkpoints agree on their run, they
    /// decide which it is. They also stand in for a lost run.json.
    pub fn read(folder: &Path) -> Option<Self> {
        let stated: Option<Self> = read_json(&folder.join(RUN_JSON)).ok();
        let steps = saved_steps(folder).unwrap_or_default();
        let mut manifests =
            steps.iter().filter_map(|&step| Manifest::read(&checkpoint_path(folder, step)).ok());
        let Some(Manifest { fingerprint, pins, .. }) = manifests.next() else { return stated };
        match stated {
            Some(stated)
                if manifests.any(|other| other.fingerprint.differences(&fingerprint, ["", ""]).is_some()) =>
            {
                Some(stated)
            }
            // A run that has just been extended has no checkpoint with its new length yet.
            Some(stated) if !stated.extended_after.is_empty() => {
                Some(Self { fingerprint: fingerprint.with_length_of(&stated.fingerprint), pins, ..stated })
            }
            Some(stated) => Some(Self { fingerprint, pins, ..stated }),
            None => Some(Self::new(fingerprint, FunctionHashes::new(), pins)),
        }
    }

    /// Returns whether the run in `folder` has neither finished nor saved, so that starting again loses nothing.
    pub fn is_unsaved(&self, folder: &Path) -> bool {
        self.status != RunStatus::Finished && saved_steps(folder).is_ok_and(|steps| steps.is_empty())
    }

    /// Returns the names of the functions that have another hash in `wanted`.
    pub(super) fn changed_functions(&self, wanted: &Self) -> Vec<String> {
        let has_changed =
            |name: &&String| wanted.functions.get(*name).is_some_and(|hash| *hash != self.functions[*name]);
        self.functions.keys().filter(has_changed).map(|name| format!("`{name}`")).collect()
    }

    /// Describes how this run, which is stored in `folder`, differs from the `wanted` one, or returns `None`.
    pub(super) fn differences(&self, wanted: &Self, folder: &Path) -> Option<String> {
        let changed = self.changed_functions(wanted);
        let is_other_code = !changed.is_empty() && !self.stopped_by_function && !self.is_unsaved(folder);
        let of_code = is_other_code
            .then(|| format!("the code of {}, or a value that it uses, has changed", changed.join(" and ")));
        self.fingerprint.differences(&wanted.fingerprint, ["there", "here"]).or(of_code)
    }

    /// Returns whether this run has finished, and differs from the `wanted` one only in having fewer than its `steps`.
    pub(super) fn is_extended_by(&self, wanted: &Self, steps: u64, folder: &Path) -> bool {
        let lengthened = Self {
            fingerprint: self.fingerprint.clone().with_length_of(&wanted.fingerprint),
            ..self.clone()
        };
        self.status == RunStatus::Finished
            && steps > self.step
            && !self.fingerprint.has_length_of(&wanted.fingerprint)
            && !self.is_of_newer_zrl()
            && lengthened.differences(wanted, folder).is_none()
    }

    pub fn is_of_version_0_1(&self) -> bool {
        self.pins.clone().resumed().release() < Release::Current
    }

    pub fn is_of_newer_zrl(&self) -> bool {
        self.format > FORMAT
    }
}

//! One checkpoint: each rank's part of the state, the model's config and tokenizer, and a manifest with checksums.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::names::MANIFEST;
use super::{Origin, RunFingerprint};
use crate::engine::{LrSchedule, RankFile, SavedState, WrittenFile};
use crate::error::{AtPath, Error, Result, bad_input};
use crate::hub::Pins;
use crate::model::{CARD, HfAssets};
use crate::recipe::{ModelRole, Precision};
use crate::reporter::Metrics;
use crate::storage::{StagedDir, checksum, fingerprint, read_json, write_bytes, write_json};

const FORMAT: u64 = 1;
const ROLLOUTS: &str = "rollouts.json";

/// How far a run is. With the seed, which is in the run's fingerprint, the step determines the order of the data,
/// the position in it, and the dropout masks, so no random state is saved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub step: u64,
    pub skipped_in_a_row: u32,
    /// The evaluation that followed this very step, if there was one.
    pub evaluation: Option<Metrics>,
    pub best: Option<Best>,
    #[serde(default)]
    pub health: HealthCounts,
    /// The tokens of all steps so far. It stays `None` in a run that has resumed from a checkpoint without the count.
    #[serde(default)]
    pub trained_tokens: Option<u64>,
}

impl Progress {
    /// Counts one more step, whose sequences had `tokens` tokens on all ranks together.
    pub fn add_step(&mut self, tokens: u64) {
        let before = if self.step == 0 { Some(0) } else { self.trained_tokens };
        self.trained_tokens = before.map(|before| before + tokens);
        self.step += 1;
        self.evaluation = None;
    }
}

/// The sums from which the health check tells whether a run can learn.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HealthCounts {
    pub steps: u64,
    pub skipped_steps: u64,
    pub completions: u64,
    pub has_had_gradient: bool,
    pub tool_calls: u64,
    pub failed_tool_calls: u64,
}

/// The best value so far of the metric that `train.keep_best` names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Best {
    pub metric: String,
    pub value: f64,
    pub step: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: u64,
    pub progress: Progress,
    /// The number of optimizer updates, which AdamW's bias correction needs. A skipped step makes none.
    pub updates: u64,
    #[serde(rename = "timetable")]
    pub schedule: LrSchedule,
    pub precision: Precision,
    #[serde(rename = "identity")]
    pub fingerprint: RunFingerprint,
    pub pins: Pins,
    pub origin: Option<Origin>,
    /// The content of the file that `rollouts_file` will name. Only rank 0 needs it.
    #[serde(skip)]
    pub rollouts_to_write: Option<Vec<u8>>,
    checksums: BTreeMap<String, String>,
    /// The files of each saved model, under `rank_files_key` of its role.
    #[serde(flatten)]
    rank_files: BTreeMap<String, Vec<RankFile>>,
}

/// The reason why a checkpoint cannot be used.
pub(crate) enum Unusable {
    Damaged(String),
    /// A newer zrl wrote the checkpoint, which may well be whole.
    TooNew(String),
}

impl Manifest {
    pub fn is_of_last_step(&self) -> bool {
        self.progress.step >= self.schedule.steps
    }

    /// Describes a checkpoint that a `Save` will write.
    pub fn new(
        progress: Progress,
        schedule: LrSchedule,
        fingerprint: RunFingerprint,
        pins: Pins,
        origin: Option<Origin>,
    ) -> Self {
        Self {
            format: FORMAT,
            progress,
            updates: 0,
            schedule,
            precision: Precision::Auto,
            fingerprint,
            pins,
            origin,
            rollouts_to_write: None,
            checksums: BTreeMap::new(),
            rank_files: BTreeMap::new(),
        }
    }

    pub fn read(folder: &Path) -> Result<Self, Unusable> {
        let path = folder.join(MANIFEST);
        let mut json: Map<String, Value> =
            read_json(&path).map_err(|error| Unusable::Damaged(error.to_string()))?;
        let stated_checksum = json.shift_remove("checksum");
        // One flipped bit turns format 1 into 3, which the checksum shows.
        let mut as_known_format = json.clone();
        as_known_format.insert("format".into(), FORMAT.into());
        let is_flipped = |format: u64| {
            (format ^ FORMAT).is_power_of_two()
                && stated_checksum == Some(fingerprint(&as_known_format).into())
        };
        if let Some(format) = json
            .get("format")
            .and_then(Value::as_u64)
            .filter(|&format| format > FORMAT && !is_flipped(format))
        {
            return Err(Unusable::TooNew(format!(
                "{} has format {format}, which needs a newer zrl",
                folder.display()
            )));
        }
        if stated_checksum != Some(fingerprint(&json).into()) {
            return Err(Unusable::Damaged(format!("{} does not match its checksum", path.display())));
        }
        serde_json::from_value(json.into())
            .map_err(|error| Unusable::Damaged(format!("{}: {error}", path.display())))
    }

    /// Returns a hash of all that the checkpoint holds.
    pub fn content_hash(&self) -> String {
        fingerprint(&self.checksums)
    }

    /// Checks this rank's share of the files against their checksums.
    pub fn verify(&self, folder: &Path, rank: usize, ranks: usize) -> Result<()> {
        for (name, stated) in self.checksums.iter().skip(rank).step_by(ranks) {
            if checksum(&folder.join(name))? != *stated {
                bad_input!("{} does not match its checksum", folder.join(name).display());
            }
        }
        Ok(())
    }

    /// Returns a reader of a model's state in the checkpoint at `folder`, or `None` if that model was not saved.
    pub fn state_of(&self, role: ModelRole, folder: &Path) -> Option<SavedState<'_>> {
        self.rank_files.get(&rank_files_key(role)).map(|files| SavedState::new(folder, files))
    }

    /// Returns the file with the rollouts that were sampled ahead of their steps, if the checkpoint at `folder` has any.
    pub fn rollouts_file(&self, folder: &Path) -> Option<PathBuf> {
        self.checksums.contains_key(ROLLOUTS).then(|| folder.join(ROLLOUTS))
    }

    /// Returns a reader of the policy's state, which every checkpoint has.
    pub fn policy_state(&self, folder: &Path) -> Result<SavedState<'_>> {
        self.state_of(ModelRole::POLICY, folder)
            .ok_or_else(|| Error::Input(format!("{} holds no weights", folder.display())))
    }

    /// Adds one rank's file of a model. Each model's files must be added in the order of their ranks.
    pub(super) fn add_rank_file(&mut self, role: ModelRole, (file, checksum): WrittenFile) {
        self.checksums.insert(file.file.clone(), checksum);
        self.rank_files.entry(rank_files_key(role)).or_default().push(file);
    }

    /// Writes the assets and the manifest beside the ranks' files, and gives the folder its name.
    pub(super) fn commit(mut self, assets: &HfAssets, staged: StagedDir) -> Result<()> {
        if let Some(bytes) = self.rollouts_to_write.take() {
            write_bytes(&staged.path().join(ROLLOUTS), &bytes)?;
            self.checksums.insert(ROLLOUTS.into(), checksum(&staged.path().join(ROLLOUTS))?);
        }
        for name in assets.write_for_checkpoint(staged.path())? {
            // The model card is for people, who may add to it, so it has no checksum here.
            if name != CARD {
                let checksum = checksum(&staged.path().join(&name))?;
                self.checksums.insert(name, checksum);
            }
        }
        let mut json = serde_json::to_value(&self).writing(staged.path())?;
        json["checksum"] = fingerprint(&json).into();
        write_json(&staged.path().join(MANIFEST), &json)?;
        staged.commit()
    }
}

fn rank_files_key(role: ModelRole) -> String {
    if role == ModelRole::POLICY { "parts".into() } else { format!("{}_parts", role.0) }
}

impl From<Unusable> for Error {
    fn from((Unusable::Damaged(reason) | Unusable::TooNew(reason)): Unusable) -> Self {
        Error::Input(reason)
    }
}

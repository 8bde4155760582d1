//! A checkpoint: each rank's part of the state, the model's config and tokenizer, and a manifest with checksums.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tch::Kind;

use super::Metrics;
use super::identity::Identity;
use super::schedule::Timetable;
use crate::engine::{Engine, Model, Part, SavedState, kind_of};
use crate::error::{AtPath, Error, Result, bad_input};
use crate::hub::Pins;
use crate::model::{Exporter, ModelSource};
use crate::recipe::{Dtype, Precision};
use crate::report::Reporter;
use crate::storage::{StagedDir, checksum, fingerprint, read_json, write_json};

pub(super) const CHECKPOINTS: &str = "checkpoints";
const MANIFEST: &str = "manifest.json";
const FORMAT: u64 = 1;

/// How far a run is. With the seed, which is in its identity, the step gives the order of the data and the position
/// in it: nothing else is random.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub step: u64,
    pub skipped_in_a_row: u32,
    /// Made after this very step.
    pub evaluation: Option<Metrics>,
    pub best: Option<Best>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Best {
    pub metric: String,
    pub value: f64,
    pub step: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    format: u64,
    pub progress: Progress,
    /// Fewer than the steps if some were skipped.
    pub updates: u64,
    timetable: Timetable,
    precision: Precision,
    pub identity: Identity,
    pub pins: Pins,
    pub parts: Vec<Part>,
    checksums: BTreeMap<String, String>,
}

/// Why a checkpoint cannot be used.
pub(super) enum Unusable {
    Damaged(String),
    /// Sound for all that this version can tell.
    TooNew(String),
}

impl Manifest {
    pub fn new(progress: Progress, timetable: Timetable, identity: Identity, pins: Pins) -> Self {
        let (updates, parts, checksums) = Default::default();
        Self {
            format: FORMAT,
            progress,
            updates,
            timetable,
            precision: Precision::Auto,
            identity,
            pins,
            parts,
            checksums,
        }
    }

    pub fn read(folder: &Path) -> Result<Self, Unusable> {
        let path = folder.join(MANIFEST);
        let mut json: serde_json::Map<String, Value> =
            read_json(&path).map_err(|error| Unusable::Damaged(error.to_string()))?;
        let stated = json.shift_remove("checksum");
        if let Some(format) = json.get("format").and_then(Value::as_u64).filter(|&format| format > FORMAT) {
            return Err(Unusable::TooNew(format!(
                "{} has format {format}, which needs a newer zrl",
                folder.display()
            )));
        }
        if stated != Some(fingerprint(&json).into()) {
            return Err(Unusable::Damaged(format!("{} does not match its checksum", path.display())));
        }
        serde_json::from_value(json.into())
            .map_err(|error| Unusable::Damaged(format!("{}: {error}", path.display())))
    }

    /// Checks this rank's share of the files.
    pub fn verify(&self, folder: &Path, rank: usize, ranks: usize) -> Result<()> {
        for (name, stated) in self.checksums.iter().skip(rank).step_by(ranks) {
            if checksum(&folder.join(name))? != *stated {
                bad_input!("{} does not match its checksum", folder.join(name).display());
            }
        }
        Ok(())
    }

    /// Collective. `target` appears only once every rank has synced its part.
    pub fn save(mut self, engine: &Engine, model: &Model, target: &Path) -> Result<()> {
        let group = &engine.group;
        let staged = group.agree((group.rank == 0).then(|| StagedDir::new(target)).transpose())?;
        let names = group.exchange(
            &staged.as_ref().and_then(|staged| Some(staged.path().file_name()?.to_str()?.to_owned())),
        )?;
        let folder = target.with_file_name(names.into_iter().flatten().collect::<String>());
        let written = engine
            .save_state(model, &folder)
            .and_then(|part| Ok((checksum(&folder.join(&part.file))?, part)));
        for (checksum, part) in group.exchange(&group.agree(written)?)? {
            self.checksums.insert(part.file.clone(), checksum);
            self.parts.push(part);
        }
        (self.updates, self.precision) = (model.updates(), engine.compute.precision());
        group.agree(staged.map_or(Ok(()), |staged| self.seal(model, staged)))
    }

    fn seal(mut self, model: &Model, staged: StagedDir) -> Result<()> {
        for name in model.companions.write(staged.path(), Kind::Float)? {
            self.checksums.insert(name.into(), checksum(&staged.path().join(name))?);
        }
        let mut json = serde_json::to_value(&self).writing(staged.path())?;
        json["checksum"] = fingerprint(&json).into();
        write_json(&staged.path().join(MANIFEST), &json)?;
        staged.commit()
    }
}

impl From<Unusable> for Error {
    fn from((Unusable::Damaged(reason) | Unusable::TooNew(reason)): Unusable) -> Self {
        Error::Input(reason)
    }
}

pub(super) fn path_of(output: &Path, step: u64) -> PathBuf {
    output.join(CHECKPOINTS).join(format!("step-{step}"))
}

/// The steps that have a checkpoint, the latest first.
pub(super) fn saved_steps(output: &Path) -> Vec<u64> {
    let entries = fs::read_dir(output.join(CHECKPOINTS)).into_iter().flatten().flatten();
    let step = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok();
    let mut steps: Vec<u64> = entries.filter_map(step).collect();
    steps.sort_unstable_by(|one, other| other.cmp(one));
    steps
}

/// Writes a checkpoint's weights as a Hugging Face folder, a parameter at a time. A run's folder stands for its
/// latest checkpoint.
pub(crate) fn export_checkpoint(
    path: &Path,
    target: &Path,
    dtype: Dtype,
    shard_bytes: usize,
    report: &dyn Reporter,
) -> Result<()> {
    let folder = &saved_steps(path).first().map_or(path.into(), |&step| path_of(path, step));
    if !folder.join(MANIFEST).exists() {
        bad_input!(
            "{} is not a checkpoint, such as RUN/checkpoints/step-100, nor a run that has one",
            path.display()
        );
    }
    let manifest = Manifest::read(folder)?;
    manifest.verify(folder, 0, 1)?;
    let source = ModelSource::open(&folder.to_string_lossy())?;
    let kind = kind_of(dtype).unwrap_or(if manifest.precision == Precision::Bf16 {
        Kind::BFloat16
    } else {
        Kind::Float
    });
    let (params, state) = (&source.blueprint.params, SavedState::new(folder, &manifest.parts));
    let exporter = Exporter::begin(target, params, &source.companions(report)?, kind, shard_bytes)?;
    for (done, param) in (1..).zip(params) {
        exporter.write(param, &state.master(param)?)?;
        report.progress("exporting", done, params.len() as u64, "tensors");
    }
    exporter.commit()?;
    report.note(&format!("exported step {} to {}", manifest.progress.step, target.display()));
    Ok(())
}

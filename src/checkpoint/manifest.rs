//! A checkpoint: each rank's part of the state, the model's config and tokenizer, and a manifest with checksums.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::distributed::World;
use crate::engine::{Engine, Model, RankFile};
use crate::error::{AtPath, Error, Result, bad_input};
use crate::hub::Pins;
use crate::model::{Adapter, CARD, is_exported_file};
use crate::recipe::{Init, Precision, Quantize, Recipe};
use crate::storage::{StagedDir, checksum, fingerprint, names_in, read_json, write_json};
use crate::train::Metrics;
use crate::train::card::is_untouched_card;
use crate::train::fingerprint::RunFingerprint;
use crate::train::inputs::OpenModel;
use crate::train::schedule::LrSchedule;
use crate::train::tensorboard::EVENTS_PREFIX;

pub(crate) const CHECKPOINTS: &str = "checkpoints";
pub(crate) const MANIFEST: &str = "manifest.json";
const FORMAT: u64 = 1;

/// How far a run is. With the seed, which is in its identity, the step gives the order of the data and the position
/// in it, and the dropout masks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub step: u64,
    pub skipped_in_a_row: u32,
    /// Made after this very step.
    pub evaluation: Option<Metrics>,
    pub best: Option<Best>,
}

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
    /// Fewer than the steps if some were skipped.
    pub updates: u64,
    timetable: LrSchedule,
    pub precision: Precision,
    pub identity: RunFingerprint,
    pub pins: Pins,
    /// Set if some parameters are frozen, and so not held here.
    pub origin: Option<Origin>,
    pub parts: Vec<RankFile>,
    /// Of a reference that has followed the policy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reference_parts: Vec<RankFile>,
    checksums: BTreeMap<String, String>,
}

/// Where a run's frozen parameters come from.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub path: String,
    pub revision: Option<String>,
    pub adapter: Option<String>,
    pub init: Init,
    pub quantize: Quantize,
    pub seed: u64,
    pub base_fingerprint: String,
    /// Of the base with the adapter that the run started from.
    pub fingerprint: String,
    /// Every tensor of the adapter, trained or not.
    pub adapter_tensors: Vec<String>,
    pub has_frozen_adapter: bool,
}

impl Origin {
    pub fn of(
        OpenModel { source, base_fingerprint, fingerprint }: &OpenModel,
        recipe: &Recipe,
    ) -> Option<Self> {
        let (params, (path, revision)) = (&source.spec.params, source.repo.address());
        params.iter().any(|param| param.frozen).then(|| Self {
            path,
            revision,
            adapter: source.adapter.as_ref().and_then(Adapter::repo).map(|repo| repo.address().0),
            init: recipe.model.init,
            quantize: recipe.model.quantize,
            seed: recipe.train.seed,
            base_fingerprint: base_fingerprint.clone(),
            fingerprint: fingerprint.clone(),
            has_frozen_adapter: params.iter().any(|param| param.is_adapter() && param.frozen),
            adapter_tensors: params
                .iter()
                .filter(|param| param.is_adapter())
                .map(|param| param.name.clone())
                .collect(),
        })
    }
}

/// Why a checkpoint cannot be used.
pub(crate) enum Unusable {
    Damaged(String),
    /// Sound for all that this version can tell.
    TooNew(String),
}

impl Manifest {
    pub fn new(
        progress: Progress,
        timetable: LrSchedule,
        identity: RunFingerprint,
        pins: Pins,
        origin: Option<Origin>,
    ) -> Self {
        let (updates, parts, reference_parts, checksums) = Default::default();
        Self {
            format: FORMAT,
            progress,
            updates,
            timetable,
            precision: Precision::Auto,
            identity,
            pins,
            origin,
            parts,
            reference_parts,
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
    ///
    /// Ranks wait for each other outside any collective, whose timeout a slow disk could outlast.
    pub fn save(
        mut self,
        world: &World,
        engine: &Engine,
        model: &Model,
        reference: Option<&Model>,
        target: &Path,
    ) -> Result<()> {
        let mut staged = None;
        let name = world.on_first_rank(|| {
            let path = staged.insert(StagedDir::new(target)?).path();
            Ok(path.file_name().unwrap_or_default().to_string_lossy().into_owned())
        })?;
        let folder = target.with_file_name(name);
        for (model, parts) in
            [model].into_iter().chain(reference).zip([&mut self.parts, &mut self.reference_parts])
        {
            let written = engine
                .save_state(model, &folder)
                .and_then(|part| Ok((checksum(&folder.join(&part.file))?, part)));
            for (checksum, part) in world.all_gather_object(written)? {
                self.checksums.insert(part.file.clone(), checksum);
                parts.push(part);
            }
        }
        (self.updates, self.precision) = (model.updates(), engine.compute.precision());
        world.on_first_rank(|| staged.map_or(Ok(()), |staged| self.seal(model, staged)))
    }

    fn seal(mut self, model: &Model, staged: StagedDir) -> Result<()> {
        // Its card is for people, who may add to it.
        for name in model.assets.write_for_checkpoint(staged.path())?.into_iter().filter(|&name| name != CARD)
        {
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

pub(crate) fn path_of(output: &Path, step: u64) -> PathBuf {
    output.join(CHECKPOINTS).join(format!("step-{step}"))
}

/// The steps that have a checkpoint, the latest first.
pub(crate) fn saved_steps(output: &Path) -> Result<Vec<u64>> {
    let mut steps: Vec<_> =
        names_in(&output.join(CHECKPOINTS))?.iter().filter_map(|name| step_of(name)).collect();
    steps.sort_unstable_by(|one, other| other.cmp(one));
    Ok(steps)
}

pub(crate) fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix("step-")?.parse().ok().filter(|step| name == format!("step-{step}"))
}

/// Something in a checkpoint, an exported model or the folder of events that zrl did not put there.
pub(crate) fn foreign_file(folder: &Path) -> Result<Option<PathBuf>> {
    let is_part = |name: &str| name.starts_with("rank-") && name.ends_with(".safetensors");
    let is_ours = |name: &str| match name {
        CARD => is_untouched_card(&folder.join(name)),
        _ => is_exported_file(name) || is_part(name) || name == MANIFEST || name.starts_with(EVENTS_PREFIX),
    };
    let foreign = names_in(folder)?.into_iter().find(|name| !is_ours(name));
    Ok(foreign.map(|name| folder.join(name)))
}

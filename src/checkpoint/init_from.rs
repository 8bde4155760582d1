//! `train.init_from`: another run's checkpoint, whose weights and optimizer state a new run starts with.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{FingerprintedModel, Manifest, RunFingerprint, find_checkpoint};
use crate::distributed::World;
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::model::trained_tokens_in;
use crate::reporter::Reporter;

/// A checkpoint that has been verified.
pub(crate) struct InitialCheckpoint {
    pub folder: PathBuf,
    pub manifest: Manifest,
}

/// What a run needs to know of its initial checkpoint even when it resumes, by which time that may be deleted.
pub(crate) struct InitialFacts {
    pub content_hash: String,
    /// The tokens whose rows the checkpoint's adapter trains.
    pub trained_tokens: BTreeSet<u32>,
}

impl InitialCheckpoint {
    /// Collective. `path` is a checkpoint, or a run's folder, which stands for its latest intact checkpoint.
    pub fn open(world: &World, path: &Path, report: &dyn Reporter) -> Result<Self> {
        let Some((folder, manifest)) = world.on_first_rank(|| find_checkpoint(path, report))? else {
            bad_input!(
                "train.init_from is {}, which is no checkpoint, nor a run with an intact one",
                path.display()
            );
        };
        Ok(Self { folder, manifest })
    }

    /// Refuses a policy that trains other parameters than the checkpoint holds, or that has other frozen weights.
    pub fn require_same_model(
        &self,
        policy: &FingerprintedModel,
        fingerprint: &RunFingerprint,
    ) -> Result<()> {
        let folder = self.folder.display();
        if let Some(differences) =
            self.manifest.fingerprint.adapter_differences(fingerprint, ["there", "here"])
        {
            bad_input!("train.init_from needs the adapter of {folder}: {differences}");
        }
        // A run in which every parameter is trained has an origin too, if its export needs buffers or carried tensors.
        let has_frozen = policy.source.spec.params.iter().any(|param| param.frozen && !param.is_buffer());
        let origin = self.manifest.origin.as_ref().filter(|_| has_frozen);
        if origin.is_some_and(|origin| origin.base_fingerprint != policy.base_fingerprint) {
            bad_input!("{folder} was trained on other frozen weights than model.path has");
        }
        let trained = policy.source.spec.unfrozen().map(|param| (param.name.as_str(), param.len()));
        let trained: BTreeSet<_> = trained.collect();
        let state = self.manifest.policy_state(&self.folder)?;
        if let Some((name, _)) = trained.symmetric_difference(&state.sizes().into_iter().collect()).next() {
            bad_input!(
                "train.init_from needs a model that trains the same parameters as {folder}, but the two differ in {name}. \
                 To take only its weights, name it as model.path"
            );
        }
        Ok(())
    }
}

impl InitialFacts {
    /// Collective. Returns the facts that the run has pinned, or else reads and pins them, and returns the checkpoint too.
    pub fn pinned(
        world: &World,
        path: &Path,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<(Self, Option<InitialCheckpoint>)> {
        let pin = format!("train.init_from {}", path.display());
        if let Some((content_hash, trained_tokens)) =
            pins.get(&pin).and_then(|text| serde_json::from_str(&text).ok())
        {
            return Ok((Self { content_hash, trained_tokens }, None));
        }
        let checkpoint = InitialCheckpoint::open(world, path, report)?;
        let content_hash = checkpoint.manifest.content_hash();
        let trained_tokens =
            world.on_first_rank(|| trained_tokens_in(&checkpoint.folder))?.into_iter().collect();
        pins.set(&pin, &serde_json::json!((&content_hash, &trained_tokens)).to_string());
        Ok((Self { content_hash, trained_tokens }, Some(checkpoint)))
    }
}

//! Saves and resumes the model of a user's own loop, in the format of a run's checkpoints.

use std::path::Path;

use crate::checkpoint::names::{checkpoint_path, saved_steps};
use crate::checkpoint::{
    FingerprintedModel, Manifest, Origin, OutputDir, Progress, RunFingerprint, Save, latest_valid_checkpoint,
    retention,
};
use crate::distributed::World;
use crate::engine::{Engine, LoadRequest, LrSchedule, Model, Placement};
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::model::{ModelSource, trained_tokens_in};
use crate::recipe::{ModelRole, Recipe, TrainSettings};
use crate::reporter::Reporter;
use crate::storage::default_cache_dir;

/// The checkpoints of one trained model, with its AdamW state, in a folder that all ranks share.
///
/// A checkpoint appears intact or not at all, and resumes on any number of ranks. The latest two are kept, and
/// `zrl export` reads them. Every method is collective.
pub struct Checkpoints<'report> {
    output: OutputDir,
    model: FingerprintedModel,
    fingerprint: RunFingerprint,
    latest: Option<Manifest>,
    report: &'report dyn Reporter,
}

impl<'report> Checkpoints<'report> {
    /// Locks `folder`, and finds its latest checkpoint that is intact. A folder with the checkpoints of another model
    /// is refused. `report` is told of downloads and of damaged checkpoints.
    pub fn open(
        world: &World,
        folder: &Path,
        source: &ModelSource,
        report: &'report dyn Reporter,
    ) -> Result<Self> {
        // A loop that began with no token rows in its adapter goes on without them.
        let has_no_rows = world.on_first_rank(|| {
            let steps = if folder.exists() { saved_steps(folder)? } else { Vec::new() };
            let tokens =
                steps.into_iter().find_map(|step| trained_tokens_in(&checkpoint_path(folder, step)).ok());
            Ok(tokens.is_some_and(|tokens| tokens.is_empty()))
        })?;
        let source = if has_no_rows { source.without_token_rows()? } else { source.clone() };
        Self::open_as_given(world, folder, &source, report)
    }

    pub(crate) fn open_as_given(
        world: &World,
        folder: &Path,
        source: &ModelSource,
        report: &'report dyn Reporter,
    ) -> Result<Self> {
        let cache_dir = default_cache_dir();
        let model = world.agree(FingerprintedModel::new(source.clone(), &cache_dir, report))?;
        // A loop has no recipe. These settings only have to equal those in the folders that exist.
        let fingerprint =
            RunFingerprint::of_result("a loop of your own", &[], &Recipe::default().with_defaults_of_0_1())
                .with_adapter(source.adapter.as_ref())
                .with_contents([(ModelRole::POLICY.key("path"), model.fingerprint.clone())].into());

        let output = OutputDir::claim(world, folder, cache_dir)?;
        world.on_first_rank(|| output.remove(&[]))?;
        let advice = Some("Choose another folder to start again");
        let latest = latest_valid_checkpoint(world, folder, &fingerprint, advice, report)?;
        Ok(Self { output, model, fingerprint, latest, report })
    }

    /// Returns the step of the latest checkpoint, or 0 if there is none.
    pub fn step(&self) -> u64 {
        self.latest.as_ref().map_or(0, |manifest| manifest.progress.step)
    }

    /// Loads the model for training, from the latest checkpoint if there is one, and otherwise from its own files.
    pub fn load(&self, engine: &mut Engine, placement: &Placement) -> Result<Model> {
        let request = LoadRequest { source: &self.model.source, placement, trains: true, base: None };
        let mut model = match &self.latest {
            Some(manifest) => {
                let state = manifest.policy_state(&checkpoint_path(&self.output.folder, self.step()))?;
                engine.add_resumed(request, &state, manifest.updates)?
            }
            None => engine.add(request)?,
        };
        model.assets.set_base_fingerprint(&self.model.base_fingerprint);
        Ok(model)
    }

    /// Saves the model that [`Checkpoints::load`] returned. `step` must be later than the latest checkpoint's.
    /// Gradients are not saved, so call this after [`Engine::step`].
    pub fn save(&mut self, engine: &Engine, model: &Model, step: u64) -> Result<()> {
        if step <= self.step() {
            bad_input!("step {step} cannot be saved, since the folder is at step {}", self.step());
        }
        if !std::rc::Rc::ptr_eq(&model.spec, &self.model.source.spec) {
            bad_input!("these checkpoints were opened for another model");
        }
        let world = &engine.world;
        let folder = &self.output.folder;
        world.on_first_rank(|| self.output.require_still_ours())?;

        let progress = Progress { step, ..Progress::default() };
        let target = checkpoint_path(folder, step);
        let fingerprint = self.fingerprint.clone();
        let origin = Origin::of(&self.model)?;
        let pins = self.latest.as_ref().map_or_else(Pins::of_new_run, |latest| latest.pins.clone());
        let manifest = Manifest::new(progress.clone(), LrSchedule::default(), fingerprint, pins, origin);
        Save::begin(manifest, engine, model, &[], &target)?.write_in_place()?;
        self.latest = Some(world.on_first_rank(|| {
            retention::prune(folder, &TrainSettings::default(), &progress, self.report)?;
            Ok(Manifest::read(&target)?)
        })?);
        Ok(())
    }
}

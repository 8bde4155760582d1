//! All that a run writes into its output folder, and when: logs, checkpoints, run.json and the export.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::json;

use super::warnings::WarningLog;
use super::{Datasets, Learner};
use crate::checkpoint::names::{HELD_OUT, MODEL, checkpoint_path};
use crate::checkpoint::{
    BackgroundSave, Clock, Manifest, Origin, OutputDir, Progress, RunState, RunStatus, Save, Warning,
    retention,
};
use crate::data::EvalSet;
use crate::distributed::World;
use crate::engine::LrSchedule;
use crate::error::{Error, Result};
use crate::logging::{Logs, RunDetails, describe_model, write_run_json};
use crate::model::Param;
use crate::planner::Plan;
use crate::recipe::{ModelRole, Recipe};
use crate::reporter::{Reporter, WarningCollector};

/// Writes a run's output. Every method is collective.
pub(super) struct RunWriter<'run> {
    pub world: &'run World,
    pub output: &'run OutputDir,
    pub state: RunState,
    pub earlier_warnings: &'run [Warning],
    pub plan: &'run Plan,
    pub schedule: LrSchedule,
    pub origin: Option<Origin>,
    pub clock: Clock,
    /// Only rank 0 has the logs open.
    pub logs: Option<Logs>,
    pub background: Option<(BackgroundSave<SaveReport>, SaveSteps)>,
    pub report: &'run WarningLog<'run>,
}

/// The step of a save, and that of the checkpoint before it, which is 0 if there is none.
#[derive(Clone, Copy)]
pub(super) struct SaveSteps {
    own: u64,
    before: u64,
}

/// The facts about a save that has succeeded.
pub(super) struct SaveReport {
    took: Duration,
    warnings: Vec<String>,
}

impl SaveSteps {
    fn explain(self, error: Error) -> Error {
        if let Error::Link(_) | Error::OutOfMemory(_) = error {
            return error;
        }
        let fallback = match self.before {
            0 => String::new(),
            saved => format!(". That of step {saved} is intact, and the same command resumes from it"),
        };
        Error::Failure(format!("the checkpoint of step {} was not saved: {error}{fallback}", self.own))
    }
}

impl RunWriter<'_> {
    pub fn open_logs(&mut self, progress: &Progress, has_samples: bool) -> Result<()> {
        self.world.on_first_rank(|| {
            self.logs = Some(Logs::open(&self.output.folder, progress, has_samples)?);
            Ok(())
        })
    }

    /// Keeps the held-out rows beside the run, for `zrl eval`.
    pub fn write_held_out(&self, datasets: &Datasets) -> Result<()> {
        let path = self.output.folder.join(HELD_OUT);
        self.world.on_first_rank(|| {
            // The tokens of an image mean nothing without its file, so such rows are read from the data again.
            if path.exists() || datasets.held_out.is_none() || datasets.vision.has_images() {
                return Ok(());
            }
            let sets = datasets.held_out_sets().into_iter().map(|(name, split)| EvalSet::of(name, split));
            EvalSet::write_all(&path, &sets.collect::<Vec<_>>())
        })
    }

    /// Writes on rank 0. The other ranks wait outside any collective, which has a timeout when zrl is used as a library.
    pub fn log(&mut self, write: impl FnOnce(&mut Logs) -> Result<()>) -> Result<()> {
        self.world.enter("the writing of logs");
        if let Some(logs) = &mut self.logs {
            write(logs)?;
        }
        self.world.wait_for_first_rank()
    }

    /// Saves a checkpoint unless this step has one, and removes those that are no longer kept. Unless `must_wait` is set,
    /// training may go on while the files are written.
    pub fn save_checkpoint(
        &mut self,
        learner: &mut Learner,
        progress: &Progress,
        must_wait: bool,
    ) -> Result<()> {
        self.wait_for_save()?;
        if progress.step == self.clock.saved_step {
            return Ok(());
        }
        let steps = SaveSteps { own: progress.step, before: self.clock.saved_step };
        let began = Instant::now();
        self.world.enter("the saving of a checkpoint");
        self.world
            .on_first_rank(|| self.output.require_still_ours())
            .map_err(|error| steps.explain(error))?;
        // The small files are synced first, since behind a checkpoint's data each sync could take as long as that.
        learner.flush_caches()?;
        self.write_run_json(RunStatus::Running, learner, progress).map_err(|error| steps.explain(error))?;
        let mut save = self.begin_save(learner, progress).map_err(|error| steps.explain(error))?;

        let afterwards = self.after_save(learner.recipe, progress, began);
        if !must_wait && self.plan.has_room_for_snapshot() {
            match save.write_in_background(afterwards.clone()).map_err(|error| steps.explain(error))? {
                Ok(background) => {
                    self.clock.begin_save(progress.step);
                    self.background = Some((background, steps));
                    return Ok(());
                }
                Err(without_room) => save = without_room,
            }
        }
        save.write_in_place().map_err(|error| steps.explain(error))?;
        self.clock.begin_save(progress.step);
        self.finish_save(afterwards())
    }

    /// Returns whether `wait_for_save` has an outcome to collect without waiting on this rank.
    pub fn save_has_ended(&self) -> bool {
        self.background.as_ref().is_some_and(|(save, _)| save.has_ended())
    }

    /// Waits for the save in the background, if there is one, and fails if that has.
    pub fn wait_for_save(&mut self) -> Result<()> {
        let Some((save, steps)) = self.background.take() else { return Ok(()) };
        self.world.enter("the saving of a checkpoint");
        self.finish_save(save.wait().map_err(|error| steps.explain(error))?)
    }

    fn begin_save<'model>(&self, learner: &'model Learner, progress: &Progress) -> Result<Save<'model>> {
        let mut manifest = Manifest::new(
            progress.clone(),
            self.schedule,
            self.state.fingerprint.clone(),
            self.state.pins.clone(),
            self.origin.clone(),
        );
        self.world.on_first_rank(|| {
            manifest.rollouts_to_write = learner.sampled_ahead.to_bytes(&self.output.folder)?;
            self.sync_logs()
        })?;
        let changed_frozen: Vec<_> = learner
            .frozen
            .iter()
            .filter_map(|(&role, frozen)| Some((role, frozen.changed_model()?)))
            .collect();
        let target = checkpoint_path(&self.output.folder, progress.step);
        Save::begin(manifest, learner.engine, &learner.policy, &changed_frozen, &target)
    }

    /// Returns the work that follows a save on whichever thread made it, in which rank 0 removes old checkpoints.
    fn after_save(
        &self,
        recipe: &Recipe,
        progress: &Progress,
        began: Instant,
    ) -> impl FnOnce() -> SaveReport + Clone + use<> {
        let folder = (self.world.rank() == 0).then(|| self.output.folder.clone());
        let settings = recipe.train.clone();
        let progress = progress.clone();
        move || {
            let warnings = WarningCollector::default();
            if let Some(Err(error)) =
                folder.map(|folder| retention::prune(&folder, &settings, &progress, &warnings))
            {
                warnings.warn(&format!("an old checkpoint was not removed: {error}"));
            }
            SaveReport { took: began.elapsed(), warnings: warnings.into_warnings() }
        }
    }

    fn finish_save(&mut self, SaveReport { took, warnings }: SaveReport) -> Result<()> {
        for warning in warnings {
            self.report.warn_of("checkpoint_kept", &warning);
        }
        self.clock.record_save(took);
        self.world.wait_for_first_rank()
    }

    /// Exports the trained model, and marks the run as finished.
    pub fn finish(&mut self, learner: &mut Learner, progress: &Progress) -> Result<()> {
        self.wait_for_save()?;
        learner.flush_caches()?;
        learner.engine.export(
            &learner.policy,
            &self.output.folder.join(MODEL),
            learner.recipe.output.dtype,
        )?;
        self.world.agree(self.sync_logs())?;
        if let Some(best) = &progress.best {
            let folder = checkpoint_path(&self.output.folder, best.step);
            self.report.note(&format!(
                "the best {} is {:.4}, in {}",
                best.metric,
                best.value,
                folder.display()
            ));
        }
        self.write_run_json(RunStatus::Finished, learner, progress)
    }

    pub fn write_run_json(
        &mut self,
        status: RunStatus,
        learner: &Learner,
        progress: &Progress,
    ) -> Result<()> {
        self.state.status = status;
        self.state.step = progress.step;
        self.state.trained_tokens = progress.trained_tokens;
        self.state.warnings = self.report.gather(self.world, self.earlier_warnings)?;
        let mut policy = describe_model(&learner.policy);
        policy["trained_parameters"] = json!(learner.policy.spec.unfrozen().map(Param::len).sum::<usize>());
        let source = &learner.policy.source;
        let (path, revision) = source.repo.address();
        let adapter = source.adapter_repo().map(|repo| repo.address().0);
        policy["began_from"] = json!({ "path": path, "revision": revision, "adapter": adapter });
        let mut models = BTreeMap::from([(ModelRole::POLICY, policy)]);
        models.extend(learner.frozen.iter().map(|(&role, frozen)| (role, frozen.describe())));
        let details =
            RunDetails { best: progress.best.as_ref(), recipe: learner.recipe, plan: self.plan, models };
        write_run_json(&self.output.folder, &self.state, details, learner.engine)
    }

    fn sync_logs(&self) -> Result<()> {
        self.logs.as_ref().map_or(Ok(()), Logs::sync)
    }
}

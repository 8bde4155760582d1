//! All that a run writes into its output folder, and when: logs, checkpoints, run.json and the export.

use std::collections::BTreeMap;
use std::time::Instant;

use serde_json::json;

use super::Learner;
use crate::checkpoint::names::{MODEL, checkpoint_path};
use crate::checkpoint::{Clock, Manifest, Origin, OutputDir, Progress, RunState, RunStatus, retention};
use crate::distributed::World;
use crate::engine::LrSchedule;
use crate::error::{Error, Result};
use crate::logging::{Logs, RunDetails, describe_model, write_run_json};
use crate::model::Param;
use crate::planner::Plan;
use crate::recipe::ModelRole;
use crate::reporter::Reporter;

/// Writes a run's output. Every method is collective.
pub(super) struct RunWriter<'run> {
    pub world: &'run World,
    pub output: &'run OutputDir,
    pub state: RunState,
    pub plan: &'run Plan,
    pub schedule: LrSchedule,
    pub origin: Option<Origin>,
    pub clock: Clock,
    /// Only rank 0 has the logs open.
    pub logs: Option<Logs>,
    pub report: &'run dyn Reporter,
}

impl RunWriter<'_> {
    pub fn open_logs(&mut self, progress: &Progress, has_samples: bool) -> Result<()> {
        self.world.on_first_rank(|| {
            self.logs = Some(Logs::open(&self.output.folder, progress, has_samples)?);
            Ok(())
        })
    }

    /// Writes on rank 0. The other ranks wait outside any collective, whose timeout a slow drive could outlast.
    pub fn log(&mut self, write: impl FnOnce(&mut Logs) -> Result<()>) -> Result<()> {
        if let Some(logs) = &mut self.logs {
            write(logs)?;
        }
        self.world.wait_for_first_rank()
    }

    /// Saves a checkpoint unless this step has one, and removes those that are no longer kept.
    pub fn save_checkpoint(&mut self, learner: &mut Learner, progress: &Progress) -> Result<()> {
        if progress.step == self.clock.saved_step {
            return Ok(());
        }
        let began = Instant::now();
        learner.flush_caches()?;
        self.write_checkpoint(learner, progress)
            .map_err(|error| self.explain_failed_save(error, progress.step))?;
        self.world.on_first_rank(|| {
            if let Err(error) =
                retention::prune(&self.output.folder, &learner.recipe.train, progress, self.report)
            {
                self.report.warn(&format!("an old checkpoint was not removed: {error}"));
            }
            Ok(())
        })?;
        self.clock.record_save(progress.step, began.elapsed());
        self.write_run_json(RunStatus::Running, learner, progress)
    }

    fn write_checkpoint(&self, learner: &Learner, progress: &Progress) -> Result<()> {
        self.world.on_first_rank(|| {
            self.output.require_still_ours()?;
            self.sync_logs()
        })?;
        let manifest = Manifest::new(
            progress.clone(),
            self.schedule,
            self.state.fingerprint.clone(),
            self.state.pins.clone(),
            self.origin.clone(),
        );
        let changed_frozen: Vec<_> = learner
            .frozen
            .iter()
            .filter_map(|(&role, frozen)| Some((role, frozen.changed_model()?)))
            .collect();
        let target = checkpoint_path(&self.output.folder, progress.step);
        manifest.save(learner.engine, &learner.policy, &changed_frozen, &target)
    }

    fn explain_failed_save(&self, error: Error, step: u64) -> Error {
        if let Error::Link(_) | Error::OutOfMemory(_) = error {
            return error;
        }
        let fallback = match self.clock.saved_step {
            0 => String::new(),
            saved => format!(". That of step {saved} is whole, and the same command resumes from it"),
        };
        Error::Failure(format!("the checkpoint of step {step} was not saved: {error}{fallback}"))
    }

    /// Exports the trained model, and marks the run as finished.
    pub fn finish(&mut self, learner: &mut Learner, progress: &Progress) -> Result<()> {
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
        let mut policy = describe_model(&learner.policy);
        policy["trained_parameters"] = json!(learner.policy.spec.unfrozen().map(Param::len).sum::<usize>());
        let mut models = BTreeMap::from([(ModelRole::POLICY, policy)]);
        models.extend(learner.frozen.iter().map(|(&role, frozen)| (role, frozen.describe())));
        let details = RunDetails { step: progress.step, recipe: learner.recipe, plan: self.plan, models };
        write_run_json(&self.output.folder, &self.state, details, learner.engine)
    }

    fn sync_logs(&self) -> Result<()> {
        self.logs.as_ref().map_or(Ok(()), Logs::sync)
    }
}

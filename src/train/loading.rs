//! Loads a run's models as its plan has placed them, from their files or from a checkpoint.

use std::collections::BTreeMap;

use super::advance_scoring::AdvanceScoring;
use super::setup::Setup;
use super::{FrozenModel, Learner, PackLimits};
use crate::checkpoint::names::checkpoint_path;
use crate::checkpoint::{Clock, InitialCheckpoint};
use crate::engine::{Engine, LoadRequest, Model};
use crate::error::Result;
use crate::logging::model_card;
use crate::planner::Plan;
use crate::recipe::ModelRole;
use crate::reporter::Reporter;

impl Setup<'_> {
    /// Collective. Returns the frozen models, none of them loaded, after the one that the plan scores first has done so.
    pub(super) fn open_frozen_models(
        &self,
        engine: &mut Engine,
        plan: &Plan,
        steps_done: u64,
        clock: &Clock,
    ) -> Result<BTreeMap<ModelRole, FrozenModel<'_>>> {
        let Self { objective, recipe, report, .. } = *self;
        let mut frozen = BTreeMap::new();
        for (&role, input) in &self.inputs.frozen {
            frozen
                .insert(role, FrozenModel::new(input, plan.placement(role).clone(), recipe, engine, report));
        }
        if let Some(model) = plan.choice.scored_first.and_then(|role| frozen.get_mut(&role)) {
            let scoring = AdvanceScoring {
                objective,
                head_output: self.requirements.head_output,
                policy: &self.inputs.policy()?.source.spec,
                datasets: &self.inputs.datasets,
                limits: PackLimits::of(plan),
                is_out_of_time: &|| {
                    recipe.train.max_time.is_some_and(|limit| clock.must_stop_before(limit.0))
                },
                report,
            };
            scoring.run(
                model,
                engine,
                self.batch_sampler(),
                self.schedule().steps_of_every_row(steps_done),
            )?;
        }
        Ok(frozen)
    }

    /// Collective. Loads the models from their files, or from the checkpoint that the run resumes from.
    pub(super) fn load_models<'models>(
        &'models self,
        engine: &'models mut Engine,
        plan: &Plan,
        frozen: BTreeMap<ModelRole, FrozenModel<'models>>,
        shared_base: Option<&Model>,
    ) -> Result<Learner<'models>> {
        let Self { objective, recipe, report, .. } = *self;
        let files = self.inputs.policy()?;
        let placement = plan.placement(ModelRole::POLICY);
        let request = LoadRequest { source: &files.source, placement, trains: true, base: shared_base };
        let checkpoint = self.resume.checkpoint.as_ref();
        let checkpoint = checkpoint
            .map(|manifest| (manifest, checkpoint_path(&self.output.folder, manifest.progress.step)));

        let mut policy = match &checkpoint {
            Some((manifest, folder)) => {
                report.note(&format!(
                    "resuming after step {}, from {}",
                    manifest.progress.step,
                    folder.display()
                ));
                for pin in self.inputs.pins.describe() {
                    report.note(&format!("as when it began, {pin}"));
                }
                engine.add_resumed(request, &manifest.policy_state(folder)?, manifest.updates)?
            }
            None if let Some(InitialCheckpoint { folder, manifest }) = &self.initial => {
                report.note(&format!(
                    "starting from the weights and the optimizer state of {}",
                    folder.display()
                ));
                engine.add_resumed(request, &manifest.policy_state(folder)?, manifest.updates)?
            }
            None => engine.add(request)?,
        };
        policy.assets.set_base_fingerprint(&files.base_fingerprint);
        policy.assets.set_card(model_card(objective, recipe, &files.source));

        let objective = (objective, &self.requirements);
        let mut learner = Learner::new(
            engine,
            (policy, frozen),
            objective,
            &self.inputs,
            recipe,
            PackLimits::of(plan),
            report,
        )?;
        if let Some((manifest, folder)) = &checkpoint {
            for (&role, frozen) in &mut learner.frozen {
                if let Some(state) = manifest.state_of(role, folder) {
                    frozen.restore(learner.engine, &state)?;
                }
            }
        }
        Ok(learner)
    }
}

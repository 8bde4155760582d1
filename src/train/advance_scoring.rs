//! Fills a frozen model's cache with all that a run will ask of it, so that the model never shares memory with the policy.

use std::ops::RangeInclusive;

use super::learner::for_frozen_models;
use super::{Datasets, FrozenModel, PackLimits};
use crate::data::BatchSampler;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::model::ModelSpec;
use crate::objective::Objective;
use crate::pack::HeadOutput;
use crate::reporter::Reporter;

pub(super) struct AdvanceScoring<'run> {
    pub objective: &'run dyn Objective,
    pub head_output: HeadOutput,
    pub policy: &'run ModelSpec,
    pub datasets: &'run Datasets,
    pub limits: PackLimits,
    pub is_out_of_time: &'run dyn Fn() -> bool,
    pub report: &'run dyn Reporter,
}

impl AdvanceScoring<'_> {
    /// Collective. Scores the held-out rows and the batches of `steps`, and frees the model. The packs are those of
    /// training, so the log-probs round as they would there. A stop keeps what has been scored.
    pub fn run(
        &self,
        model: &mut FrozenModel,
        engine: &mut Engine,
        mut sampler: BatchSampler,
        steps: RangeInclusive<u64>,
    ) -> Result<()> {
        let Self { datasets, limits, report, .. } = *self;
        let batch_size = engine.scoring_batch_size();
        let held_out = || datasets.held_out.iter().flat_map(|split| split.batches(batch_size));
        let held_out_batches = datasets.held_out.as_ref().map_or(0, |split| split.len().div_ceil(batch_size));
        let total = (steps.clone().count() + held_out_batches) as u64;
        let training = steps.map(|step| (sampler.batch(step, &datasets.train), limits.training));
        let task = format!("scoring with the {}", model.declared.role);

        let mut has_scored = false;
        for (done, (batch, micro_tokens)) in
            (1..).zip(training.chain(held_out().map(|batch| (batch, limits.scoring))))
        {
            let examples = self.objective.select(&batch, self.policy);
            let lacks_some = !examples.iter().all(|example| model.is_cached(example));
            // Time stops only a start that has scored something, or a short limit would keep the run from ever advancing.
            let wants_stop = report.wants_stop() || (has_scored && (self.is_out_of_time)());
            let [stops, scores] = engine.group.any([wants_stop, lacks_some])?;
            if stops {
                model.flush_cache(engine)?;
                report.note(&format!("{task} stops, and the same command goes on from the cache"));
                return Err(Error::Interrupted);
            }
            if scores {
                datasets.require_unchanged()?;
                let mut micro_batches = engine.micro_batches(self.policy, &examples, micro_tokens)?;
                for_frozen_models(&mut micro_batches, self.head_output);
                model.score(engine, &examples, &micro_batches)?;
                has_scored = true;
            }
            report.progress(&task, done, total, "batches");
        }
        model.flush_cache(engine)?;
        model.free_after_scoring();
        Ok(())
    }
}

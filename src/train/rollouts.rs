//! Samples the rollouts that a `Learner` trains on or is evaluated by.

use std::collections::BTreeMap;

use super::FrozenModel;
use super::learner::{LearnedBatch, Learner};
use super::metric_sums::MetricSums;
use crate::data::{BatchSampler, Example, Split};
use crate::engine::{AdamW, Engine, Model};
use crate::error::Result;
use crate::recipe::ModelRole;
use crate::rollout::{PendingGroups, PromptGroup, RolloutBatch, RolloutModels};

/// The rollouts of a later step, which have been started.
pub(super) struct SamplingAhead<'run, 'data> {
    pending: PendingGroups<'run>,
    step: u64,
    /// All the run's prompts, from which dynamic sampling draws more.
    train: &'data Split,
}

impl<'run> Learner<'run> {
    pub fn has_rewards(&self) -> bool {
        self.requirements.rollouts().is_some_and(|settings| !settings.rewards.is_empty())
    }

    /// Collective. Makes sure that the rollouts of `step` are first in `sampled_ahead`, if the objective learns from rollouts.
    ///
    /// With `grpo.max_staleness`, this also samples for the step that many later, from the policy as it is before this step's
    /// update. Where training can go on meanwhile, that sampling is only started, and is returned for `learn` to finish.
    pub(super) fn roll_out<'data>(
        &mut self,
        step: u64,
        last_step: u64,
        batches: &mut BatchSampler,
        train: &'data Split,
    ) -> Result<Option<SamplingAhead<'run, 'data>>> {
        let Some(settings) = self.requirements.rollouts() else { return Ok(None) };
        let furthest = step + settings.max_staleness;
        for step in step + self.sampled_ahead.batches.len() as u64..=furthest.min(last_step) {
            let Some(sampler) = &mut self.sampler else { break };
            let mut models = rollout_models(self.engine, &mut self.policy, &mut self.frozen)?;
            let pending = sampler.start(&mut models, &batches.batch(step, train), Some(step))?;
            let ahead = SamplingAhead { pending, step, train };
            if step == furthest
                && settings.overlaps_training(&self.recipe.generation, self.policy.divides_experts())
            {
                return Ok(Some(ahead));
            }
            self.finish_rollouts(ahead)?;
        }
        Ok(None)
    }

    /// Collective. Waits for a step's rollouts, grades them, and appends them to `sampled_ahead`.
    fn finish_rollouts(&mut self, SamplingAhead { pending, step, train }: SamplingAhead) -> Result<()> {
        let Some(sampler) = &mut self.sampler else { return Ok(()) };
        let mut models = rollout_models(self.engine, &mut self.policy, &mut self.frozen)?;
        let (groups, metrics) = sampler.finish_step(&mut models, pending, train, step)?;
        let (examples, samples) = sampler.examples_and_samples(
            self.objective,
            &groups,
            self.engine.packs_of_a_pass(),
            self.limits.training,
        );
        self.sampled_ahead.batches.push_back(RolloutBatch::new(&groups, examples, metrics, samples));
        Ok(())
    }

    /// Collective. Does what `learn` does, and lets `ahead` go on between the stages of the first update's passes. It is finished
    /// before that update, so the sampler needs no copy of the weights.
    pub(super) fn learn_while_sampling(
        &mut self,
        batch: &[Example],
        adamw: &AdamW,
        mut ahead: SamplingAhead,
    ) -> Result<LearnedBatch> {
        let gradient = self.first_gradient(batch, &mut || ahead.pending.poll())?;
        // A reward model's passes are no part of this step's work.
        let flops = self.engine.flops.get();
        if let Err(error) = self.finish_rollouts(ahead) {
            return Ok(LearnedBatch { failure: Some(error), ..LearnedBatch::default() });
        }
        self.engine.flops.set(flops);
        self.update(gradient, adamw)
    }

    /// Collective. Samples for held-out prompts. Where no reward judges the samples, their loss is added to `sums`.
    pub(super) fn sample_held_out(
        &mut self,
        prompts: &[Example],
        sums: &mut MetricSums,
    ) -> Result<Vec<PromptGroup>> {
        let Some(sampler) = &mut self.sampler else { return Ok(Vec::new()) };
        let groups = sampler.sample(
            &mut rollout_models(self.engine, &mut self.policy, &mut self.frozen)?,
            prompts,
            None,
        )?;
        if sampler.settings.rewards.is_empty() {
            let (examples, _) = sampler.examples_and_samples(
                self.objective,
                &groups,
                self.engine.packs_of_a_pass(),
                self.limits.scoring,
            );
            self.judge(&examples, sums)?;
        }
        Ok(groups)
    }
}

fn rollout_models<'step>(
    engine: &'step mut Engine,
    policy: &'step mut Model,
    frozen: &'step mut BTreeMap<ModelRole, FrozenModel>,
) -> Result<RolloutModels<'step>> {
    let reward_model = frozen.values_mut().find(|model| !model.declared.reads_policy_tokens());
    let reward_model = reward_model.map(|model| model.load(engine)).transpose()?;
    Ok(RolloutModels { engine, policy, reward_model })
}

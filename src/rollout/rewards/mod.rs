//! Grades sampled completions: by rules, with a reward model, or with the user's program.

mod model;
mod numbers;
mod program;
mod rollout;
mod rules;

use std::time::Duration;

pub(crate) use model::RewardModel;
pub(crate) use rollout::{PromptRow, Rollout};
use rules::Rule;
use serde_json::Value;

use crate::distributed::World;
use crate::engine::{Engine, Model};
use crate::error::{Result, bad_input};
use crate::recipe::{RewardKind, RewardRule};

/// The rewards of a run, with their regular expressions compiled once.
pub(crate) struct Rewards<'run> {
    settings: &'run [RewardRule],
    /// How long a reward program may take for one batch.
    timeout: Duration,
    rules: Vec<Rule<'run>>,
    reward_model: Option<RewardModel<'run>>,
}

impl<'run> Rewards<'run> {
    /// `max_tokens` is the longest completion that can be sampled.
    pub fn new(
        settings: &'run [RewardRule],
        timeout: Duration,
        max_tokens: usize,
        reward_model: Option<RewardModel<'run>>,
    ) -> Result<Self> {
        let rules = settings.iter().map(|rule| Rule::new(rule, max_tokens)).collect::<Result<_>>()?;
        Ok(Self { settings, timeout, rules, reward_model })
    }

    /// Collective. Returns, for each sample, one number from each reward.
    pub fn grade(
        &self,
        world: &World,
        mut model: Option<(&mut Engine, &mut Model)>,
        samples: &[Rollout],
    ) -> Result<Vec<Vec<f64>>> {
        world.enter("the grading of completions");
        let mut rewards = vec![Vec::new(); samples.len()];
        for (settings, rule) in self.settings.iter().zip(&self.rules) {
            let values = match (settings.kind, &settings.command) {
                (RewardKind::Model, _) => match self.reward_model.as_ref().zip(model.as_mut()) {
                    Some((reward_model, (engine, model))) => reward_model.grade(engine, model, samples)?,
                    None => bad_input!("reward_model.path is not set"),
                },
                (_, Some(command)) => {
                    world.on_first_rank(|| program::grade(command, self.timeout, samples))?
                }
                _ => samples.iter().map(|sample| rule.grade(sample)).collect(),
            };
            for (sample_rewards, value) in rewards.iter_mut().zip(values) {
                sample_rewards.push(value);
            }
        }
        Ok(rewards)
    }

    /// Returns a sample's reward, from its number of each reward.
    pub fn weighted_sum(&self, rewards: &[f64]) -> f64 {
        rewards.iter().zip(self.settings).map(|(reward, rule)| reward * rule.weight.unwrap_or(1.0)).sum()
    }

    /// Returns a sample's number of each reward as a JSON object.
    pub fn by_name(&self, rewards: &[f64]) -> Value {
        self.settings.iter().zip(rewards).map(|(rule, &reward)| (rule.name(), reward)).collect()
    }

    /// Refuses a row that a rule could not grade, before any weights are loaded. `key` names the row's recipe key.
    pub fn require_gradable(&self, prompt: &PromptRow, key: &str) -> Result<()> {
        match self.rules.iter().find_map(|rule| rule.expected(&prompt.columns).err()) {
            Some(reason) => bad_input!("row {} of {key} {reason}", prompt.row),
            None => Ok(()),
        }
    }
}

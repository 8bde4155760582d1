//! Grades sampled completions: by rules, with a reward model, or with the user's program.

mod model;
mod numbers;
mod program;
mod rollout;
mod rules;

pub(crate) use model::RewardModel;
pub(super) use rollout::{PromptRow, Rollout};
use rules::Rule;
use serde_json::Value;

use crate::data::Split;
use crate::engine::{Engine, Model};
use crate::error::{Result, bad_input};
use crate::objective::RolloutSettings;
use crate::recipe::RewardKind;

/// The rewards of a run, with their regular expressions compiled once.
pub(crate) struct Rewards<'run> {
    settings: &'run RolloutSettings,
    rules: Vec<Rule<'run>>,
    reward_model: Option<RewardModel<'run>>,
}

impl<'run> Rewards<'run> {
    /// `max_tokens` is the longest completion that can be sampled.
    pub fn new(
        settings: &'run RolloutSettings,
        max_tokens: usize,
        reward_model: Option<RewardModel<'run>>,
    ) -> Result<Self> {
        let rules = settings.rewards.iter().map(|rule| Rule::new(rule, max_tokens)).collect::<Result<_>>()?;
        Ok(Self { settings, rules, reward_model })
    }

    /// Collective. Returns, for each sample, one number from each reward.
    pub(super) fn grade(
        &self,
        engine: &mut Engine,
        mut model: Option<&mut Model>,
        samples: &[Rollout],
    ) -> Result<Vec<Vec<f64>>> {
        engine.world.enter("the grading of completions");
        let mut rewards = vec![Vec::new(); samples.len()];
        for (settings, rule) in self.settings.rewards.iter().zip(&self.rules) {
            let values = match (settings.kind, &settings.command) {
                (RewardKind::Model, _) => match self.reward_model.as_ref().zip(model.as_deref_mut()) {
                    Some((reward_model, model)) => reward_model.grade(engine, model, samples)?,
                    None => bad_input!("reward_model.path is not set"),
                },
                (_, Some(command)) => {
                    let timeout = self.settings.reward_timeout;
                    engine.world.on_first_rank(|| program::grade(command, timeout, samples))?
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
    pub(super) fn weighted_sum(&self, rewards: &[f64]) -> f64 {
        rewards
            .iter()
            .zip(&self.settings.rewards)
            .map(|(reward, rule)| reward * rule.weight.unwrap_or(1.0))
            .sum()
    }

    /// Returns a sample's number of each reward as a JSON object.
    pub(super) fn by_name(&self, rewards: &[f64]) -> Value {
        self.settings.rewards.iter().zip(rewards).map(|(rule, &reward)| (rule.name(), reward)).collect()
    }
}

/// Refuses a row that a rule could not grade, before any weights are loaded. `key` names the rows' recipe key.
pub(crate) fn check_rows(rewards: &Rewards, rows: &Split, key: &str) -> Result<()> {
    for example in rows.iter() {
        let prompt = PromptRow::new(&example, String::new());
        if let Some(reason) = rewards.rules.iter().find_map(|rule| rule.expected(&prompt.columns).err()) {
            bad_input!("row {} of {key} {reason}", example.row);
        }
    }
    Ok(())
}

//! Turns prompts into training examples: the policy's own completions, with their advantages.

use serde_json::json;

use super::rewards::{PromptRow, Rollout};
use super::{Completion, Generator, Rewards, sample_seed};
use crate::data::Example;
use crate::engine::{Engine, Model, Prompt};
use crate::error::Result;
use crate::objective::statistics::{mean, std_dev};
use crate::objective::{Objective, RolloutSettings};
use crate::reporter::Metrics;

const METRICS: [&str; 5] =
    ["reward", "reward_std", "frac_reward_zero_std", "completions/mean_length", "completions/clipped_ratio"];

pub(crate) struct RolloutSampler<'run> {
    pub settings: &'run RolloutSettings,
    pub generator: Generator<'run>,
    pub rewards: Rewards<'run>,
    pub seed: u64,
}

/// The completions of one prompt, with their rewards.
pub(crate) struct PromptGroup {
    prompt: PromptRow,
    completions: Vec<GradedCompletion>,
}

struct GradedCompletion {
    completion: Completion,
    /// One reward for each of `RolloutSettings::rewards`.
    rewards: Vec<f64>,
    /// The weighted sum of `rewards`.
    reward: f64,
}

/// The result of one training step's rollouts.
pub(crate) struct RolloutBatch {
    pub examples: Vec<Example>,
    pub metrics: Metrics,
    /// One line of samples.jsonl for each completion.
    pub samples: Vec<Metrics>,
}

impl RolloutSampler<'_> {
    /// Collective. Samples and grades completions. Without a `step` the prompts are held out, and draw the same
    /// random numbers at every evaluation.
    pub fn sample(
        &self,
        engine: &mut Engine,
        policy: &mut Model,
        reward_model: Option<&mut Model>,
        prompts: &[Example],
        step: Option<u64>,
    ) -> Result<Vec<PromptGroup>> {
        let group_size = match step {
            Some(_) => self.settings.completions_per_prompt,
            None => self.settings.completions_per_held_out_prompt,
        };
        let mut requests = Vec::new();
        for example in prompts {
            requests.extend((0..group_size).map(|sample| Prompt {
                tokens: &example.prompt,
                seed: sample_seed(self.seed, step.unwrap_or(0), example.row, sample),
            }));
        }
        let completions = self.generator.generate(engine, policy, &requests)?;
        let completions: Vec<_> = completions.into_iter().map(|sample| sample.completion).collect();

        let rows: Vec<_> = prompts
            .iter()
            .map(|example| PromptRow::new(example, self.generator.opening_tag(&example.prompt)))
            .collect();
        let samples: Vec<_> = completions
            .iter()
            .enumerate()
            .map(|(index, completion)| Rollout { prompt: &rows[index / group_size], completion })
            .collect();
        let rewards = self.rewards.grade(engine, reward_model, &samples)?;

        let mut graded = completions.into_iter().zip(rewards).map(|(completion, rewards)| {
            let weighted = rewards.iter().zip(&self.settings.rewards);
            let reward = weighted.map(|(reward, rule)| reward * rule.weight.unwrap_or(1.0)).sum();
            GradedCompletion { completion, rewards, reward }
        });
        let group = |prompt| PromptGroup { prompt, completions: graded.by_ref().take(group_size).collect() };
        Ok(rows.into_iter().map(group).collect())
    }

    /// Makes the examples that `objective` trains on from the groups that were sampled for `prompts`. A group is split
    /// where one rank's even share of the completions ends, so that no rank idles for lack of prompts.
    pub fn training_batch(
        &self,
        objective: &dyn Objective,
        prompts: &[Example],
        groups: &[PromptGroup],
        ranks: usize,
        micro_tokens: usize,
    ) -> RolloutBatch {
        let rewards: Vec<_> = groups.iter().flat_map(PromptGroup::rewards).collect();
        let mut advantages = objective.advantages(&rewards).into_iter();
        let rank_of = |completion: usize| completion * ranks / rewards.len();
        let mut examples = Vec::new();
        let mut samples = Vec::new();
        for (prompt, group) in prompts.iter().zip(groups) {
            examples.push(Example { fields: String::new(), ..prompt.clone() });
            for (graded, advantage) in group.completions.iter().zip(&mut advantages) {
                let index = samples.len();
                let is_for_next_rank = rank_of(index) != rank_of(index.saturating_sub(1));
                let most_tokens = if is_for_next_rank { 0 } else { micro_tokens };
                add_completion(&mut examples, &graded.completion.tokens, advantage, most_tokens);
                samples.push(self.log_line(&group.prompt, graded, advantage));
            }
        }
        RolloutBatch { examples, metrics: self.metrics(groups), samples }
    }

    fn log_line(&self, prompt: &PromptRow, graded: &GradedCompletion, advantage: f32) -> Metrics {
        let by_rule = self.settings.rewards.iter().zip(&graded.rewards);
        let mut line = Rollout { prompt, completion: &graded.completion }.to_json();
        line.insert("reward".into(), json!(graded.reward));
        line.insert("rewards".into(), by_rule.map(|(rule, reward)| (rule.name(), json!(reward))).collect());
        line.insert("advantage".into(), json!(advantage));
        line
    }

    /// Returns the metrics that `metric_names` lists.
    pub fn metrics(&self, groups: &[PromptGroup]) -> Metrics {
        let each = |value: &dyn Fn(&GradedCompletion) -> f64| -> Vec<f64> {
            groups.iter().flat_map(|group| &group.completions).map(value).collect()
        };
        let rewards = each(&|graded| graded.reward);
        let has_zero_std = |group: &PromptGroup| {
            let is_zero = std_dev(&group.rewards()) == 0.0;
            std::iter::repeat_n(f64::from(is_zero), group.completions.len())
        };
        let mut values = vec![
            mean(&rewards),
            std_dev(&rewards),
            mean(&groups.iter().flat_map(has_zero_std).collect::<Vec<_>>()),
            mean(&each(&|graded| graded.completion.tokens.len() as f64)),
            mean(&each(&|graded| f64::from(!graded.completion.finished))),
        ];
        values
            .extend((0..self.settings.rewards.len()).map(|rule| mean(&each(&|graded| graded.rewards[rule]))));
        metric_names(self.settings).into_iter().zip(values.into_iter().map(Into::into)).collect()
    }
}

impl PromptGroup {
    fn rewards(&self) -> Vec<f64> {
        self.completions.iter().map(|graded| graded.reward).collect()
    }
}

/// Adds a completion to the last example. If that grows beyond `most_tokens`, the completion begins a new example with
/// the same prompt.
fn add_completion(examples: &mut Vec<Example>, tokens: &[u32], advantage: f32, most_tokens: usize) {
    let Some(example) = examples.last_mut() else { return };
    let earlier = example.completions.len();
    example.completions.push(tokens.into());
    example.advantages_or_labels.push(advantage);
    if earlier > 0 && example.cost() > most_tokens {
        let completions = example.completions.split_off(earlier);
        let advantages_or_labels = example.advantages_or_labels.split_off(earlier);
        let rest = Example { completions, advantages_or_labels, ..example.clone() };
        examples.push(rest);
    }
}

/// Returns the names of the metrics that rollouts report, under TRL's names.
pub(crate) fn metric_names(settings: &RolloutSettings) -> Vec<String> {
    let by_rule = settings.rewards.iter().map(|rule| format!("rewards/{}/mean", rule.name()));
    METRICS.into_iter().map(String::from).chain(by_rule).collect()
}

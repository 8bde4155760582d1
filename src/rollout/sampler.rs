//! Online training's examples: the policy's own answers, and what the rewards make of them.

use serde_json::json;

use crate::data::Example;
use crate::distributed::World;
use crate::engine::{Engine, Model, Prompt};
use crate::error::Result;
use crate::objective::{advantages, deviation, mean};
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::train::Metrics;
use crate::train::answers::{Completion, Generator, seed_of};
use crate::train::inputs::Inputs;
use crate::train::rewards::{Graded, Rewards};

pub(crate) struct Sampler<'run> {
    recipe: &'run Recipe,
    generator: Generator<'run>,
    pub rewards: Rewards<'run>,
}

/// The answers to one prompt, each with its rewards.
pub(crate) struct PromptGroup {
    completions: Vec<Completion>,
    /// For each answer, one for each rule.
    parts: Vec<Vec<f64>>,
    totals: Vec<f64>,
}

/// What a step's prompts have become.
pub(crate) struct Rollout {
    pub examples: Vec<Example>,
    pub metrics: Metrics,
    /// One for each answer.
    pub lines: Vec<Metrics>,
}

impl<'run> Sampler<'run> {
    pub fn new(
        world: &'run World,
        engine: &mut Engine,
        inputs: &'run Inputs,
        recipe: &'run Recipe,
        micro_tokens: usize,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let generator = Generator::new(
            world,
            recipe,
            &inputs.policy()?.source,
            &inputs.datasets.tokenizer,
            micro_tokens,
            report,
        )?;
        Ok(Self { recipe, generator, rewards: Rewards::new(world, engine, inputs, recipe, micro_tokens)? })
    }

    /// Without a step the prompts are held out, and draw the same lots at every evaluation.
    pub fn sample(
        &mut self,
        engine: &mut Engine,
        policy: &mut Model,
        prompts: &[Example],
        step: Option<u64>,
    ) -> Result<Vec<PromptGroup>> {
        let (grpo, seed) = (&self.recipe.grpo, self.recipe.train.seed);
        let size = grpo.eval_samples.filter(|_| step.is_none()).unwrap_or(grpo.samples);
        let each = || prompts.iter().flat_map(|example| (0..size).map(move |sample| (example, sample)));
        let requests: Vec<_> = each()
            .map(|(example, sample)| Prompt {
                tokens: &example.prompt,
                seed: seed_of(seed, step.unwrap_or(0), example.row, sample),
            })
            .collect();
        let completions = self.generator.answer(engine, policy, &requests)?;
        let graded: Vec<_> =
            each().zip(&completions).map(|((example, _), answer)| Graded::new(example, answer)).collect();
        let parts = self.rewards.grade(engine, &graded)?;
        let total = |parts: &Vec<f64>| {
            parts.iter().zip(&grpo.rewards).map(|(part, rule)| part * rule.weight.unwrap_or(1.0)).sum()
        };
        let group = |(completions, parts): (&[Completion], &[Vec<f64>])| PromptGroup {
            completions: completions.into(),
            parts: parts.into(),
            totals: parts.iter().map(total).collect(),
        };
        Ok(completions.chunks(size).zip(parts.chunks(size)).map(group).collect())
    }

    pub fn roll_out(
        &mut self,
        engine: &mut Engine,
        policy: &mut Model,
        prompts: &[Example],
        step: u64,
    ) -> Result<Rollout> {
        let (groups, grpo) = (self.sample(engine, policy, prompts, Some(step))?, &self.recipe.grpo);
        let totals: Vec<_> = groups.iter().flat_map(|group| group.totals.clone()).collect();
        let (mut advantages, mut examples, mut lines) =
            (advantages(&totals, grpo).into_iter(), Vec::new(), Vec::new());
        for (prompt, group) in prompts.iter().zip(&groups) {
            examples.push(Example { fields: String::new(), ..prompt.clone() });
            for (index, (answer, advantage)) in group.completions.iter().zip(&mut advantages).enumerate() {
                add_sample(
                    &mut examples,
                    &answer.completion_ids,
                    advantage,
                    self.generator.sampling.micro_tokens,
                );
                let parts: Metrics = grpo
                    .rewards
                    .iter()
                    .zip(&group.parts[index])
                    .map(|(rule, part)| (rule.name(), json!(part)))
                    .collect();
                let verdict = [
                    ("reward", json!(group.totals[index])),
                    ("rewards", parts.into()),
                    ("advantage", json!(advantage)),
                ];
                let mut line = Graded::new(prompt, answer).without_columns();
                line.extend(verdict.map(|(name, value)| (name.into(), value)));
                lines.push(line);
            }
        }
        Ok(Rollout { examples, metrics: self.metrics(&groups), lines })
    }

    pub fn metrics(&self, groups: &[PromptGroup]) -> Metrics {
        let all = |value: &dyn Fn(&PromptGroup, usize) -> f64| -> Vec<f64> {
            groups
                .iter()
                .flat_map(|group| (0..group.completions.len()).map(move |index| value(group, index)))
                .collect()
        };
        let totals = all(&|group, index| group.totals[index]);
        let usual = [
            mean(&totals),
            deviation(&totals),
            mean(&all(&|group, _| f64::from(deviation(&group.totals) == 0.0))),
            mean(&all(&|group, index| group.completions[index].completion_ids.len() as f64)),
            mean(&all(&|group, index| f64::from(!group.completions[index].finished))),
        ];
        let by_rule = (0..self.recipe.grpo.rewards.len())
            .map(|rule| mean(&all(&|group, index| group.parts[index][rule])));
        metric_names(self.recipe).into_iter().zip(usual.into_iter().chain(by_rule).map(Into::into)).collect()
    }
}

/// To the last example. A group that is too large for a pack is split, and each part has the prompt again.
fn add_sample(examples: &mut Vec<Example>, answer: &[u32], advantage: f32, micro_tokens: usize) {
    let Some(part) = examples.last_mut() else { return };
    part.completions.push(answer.into());
    part.advantages_or_labels.push(advantage);
    if let last @ 1.. = part.completions.len() - 1
        && part.cost() > micro_tokens
    {
        let (completions, advantages_or_labels) =
            (part.completions.split_off(last), part.advantages_or_labels.split_off(last));
        let rest = Example { completions, advantages_or_labels, ..part.clone() };
        examples.push(rest);
    }
}

pub(crate) fn metric_names(recipe: &Recipe) -> Vec<String> {
    let usual = [
        "reward",
        "reward_std",
        "frac_reward_zero_std",
        "completions/mean_length",
        "completions/clipped_ratio",
    ];
    let by_rule = recipe.grpo.rewards.iter().map(|rule| format!("rewards/{}/mean", rule.name()));
    usual.into_iter().map(String::from).chain(by_rule).collect()
}

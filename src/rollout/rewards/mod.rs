//! Grades sampled completions: by rules, with a reward model or a judge, or with the user's program or Python functions.

mod judge;
mod model;
mod numbers;
mod program;
mod python;
mod rollout;
mod rules;

pub(crate) use judge::{Judge, Question};
pub(crate) use model::RewardModel;
use python::{Logged, PythonGrades};
pub(crate) use rollout::{PromptRow, Rollout, opening_tag};
use rules::Rule;
use serde_json::Value;

use crate::distributed::World;
use crate::engine::{Engine, Model};
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::old_runs::OldRule;
use crate::python::Worker;
use crate::recipe::{Recipe, RewardKind, RewardRule};

/// The rewards of a run, with their regular expressions compiled once.
pub(crate) struct Rewards<'run> {
    settings: &'run [RewardRule],
    recipe: &'run Recipe,
    rules: Vec<Rule<'run>>,
    reward_model: Option<RewardModel<'run>>,
}

/// The rewards of one sample. NaN says that a reward does not apply, as a Python function's `None` does.
#[derive(Default)]
pub(crate) struct Grades {
    /// One value from each reward.
    pub values: Vec<f64>,
    /// The weighted sum of the rewards that apply. It is NaN if none does.
    pub total: f64,
    pub logged: Logged,
}

impl<'run> Rewards<'run> {
    pub fn new(
        settings: &'run [RewardRule],
        recipe: &'run Recipe,
        reward_model: Option<RewardModel<'run>>,
    ) -> Result<Self> {
        let rules = settings
            .iter()
            .map(|rule| Rule::new(rule, recipe.generation.max_tokens))
            .collect::<Result<_>>()?;
        Ok(Self { settings, recipe, rules, reward_model })
    }

    /// Returns the rewards for a run with these `pins`. One that version 0.1 began keeps the grades that it had.
    pub fn for_run(mut self, pins: &Pins) -> Self {
        for rule in &mut self.rules {
            rule.keeps_old_grades = pins.keeps(OldRule::Grades);
        }
        self
    }

    /// Collective. Returns the rewards of each sample.
    pub fn grade(
        &self,
        world: &World,
        python: &Worker,
        mut model: Option<(&mut Engine, &mut Model)>,
        samples: &[Rollout],
    ) -> Result<Vec<Grades>> {
        world.enter("the grading of completions");
        let timeout = self.recipe.grpo.timeout.0;
        let functions: Vec<_> = self.settings.iter().filter(|rule| rule.kind == RewardKind::Python).collect();
        let from_python = if functions.is_empty() {
            samples.iter().map(|_| PythonGrades::default()).collect()
        } else {
            python::grade(world, python, &functions, timeout, samples)?
        };

        let mut by_rule: Vec<Vec<f64>> = Vec::new();
        let mut functions_done = 0;
        for (settings, rule) in self.settings.iter().zip(&self.rules) {
            by_rule.push(match (settings.kind, &settings.command) {
                (RewardKind::Model, _) => match self.reward_model.as_ref().zip(model.as_mut()) {
                    Some((reward_model, (engine, model))) => reward_model.grade(engine, model, samples)?,
                    None => bad_input!("reward_model.path is not set"),
                },
                (RewardKind::Python, _) => {
                    functions_done += 1;
                    from_python.iter().map(|own| own.values[functions_done - 1].unwrap_or(f64::NAN)).collect()
                }
                (RewardKind::Judge, _) => {
                    let reference =
                        |sample: &Rollout| rule.expected(&sample.prompt.columns).unwrap_or_default();
                    let shares = world
                        .on_first_rank(|| Judge::new(settings, self.recipe).grade(samples, reference))?;
                    shares.into_iter().map(|share| share.unwrap_or(f64::NAN)).collect()
                }
                (_, Some(command)) => world.on_first_rank(|| program::grade(command, timeout, samples))?,
                _ => samples.iter().map(|sample| rule.grade(sample)).collect(),
            });
        }

        let grades_of = |(index, PythonGrades { logged, .. })| {
            let values: Vec<_> = by_rule.iter().map(|values: &Vec<f64>| values[index]).collect();
            Grades { total: self.weighted_sum(&values), values, logged }
        };
        Ok(from_python.into_iter().enumerate().map(grades_of).collect())
    }

    fn weighted_sum(&self, values: &[f64]) -> f64 {
        let applies = |(value, rule): &(&f64, &RewardRule)| {
            !matches!(rule.kind, RewardKind::Python | RewardKind::Judge) || !value.is_nan()
        };
        let terms = values.iter().zip(self.settings).filter(applies);
        let sum =
            terms.map(|(value, rule)| value * rule.weight.unwrap_or(1.0)).reduce(|sum, term| sum + term);
        sum.unwrap_or(f64::NAN)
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

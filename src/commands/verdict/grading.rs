//! Samples completions from the models of a comparison, and grades them with a recipe's rewards.

use std::collections::BTreeMap;

use super::interval::{Difference, Paired, share_of_win};
use crate::checkpoint::FingerprintedModel;
use crate::commands::score::open_reward_model;
use crate::data::{Example, Templates, Tokenizer, TurnFormat};
use crate::distributed::World;
use crate::engine::{Engine, Model};
use crate::error::{Error, Result};
use crate::hub::Pins;
use crate::model::{ModelSource, Vision};
use crate::objective::{self, RolloutSettings};
use crate::planner::{placement_for_scoring, scoring_micro_tokens};
use crate::python::Worker;
use crate::recipe::{Method, ModelRole, ModelSettings, Recipe, RewardKind, RewardRule};
use crate::reporter::Reporter;
use crate::rollout::{Judge, PromptGroup, PromptRow, Question, Rewards, Rollout, RolloutModels};
use crate::train::{SamplerInputs, first_rank_first, functions_of_every_rank, load_functions, new_sampler};

/// Completions are sampled and graded so many at a time, since a reward has `grpo.timeout` for each such batch.
const COMPLETIONS_IN_A_BATCH: usize = 256;
/// Completions count as much longer from this ratio of their mean lengths on.
const MUCH_LONGER: f64 = 1.25;

/// A recipe's rewards, ready to grade any number of models.
pub(super) struct Grading<'run> {
    recipe: &'run Recipe,
    /// These have all rewards but the `judges`.
    settings: RolloutSettings,
    /// The judges that compare two completions. They set one model's against another's.
    judges: Vec<RewardRule>,
    reward_model: Option<(ModelSettings, FingerprintedModel, Tokenizer)>,
    python: Worker,
    report: &'run dyn Reporter,
}

/// How a model's prompts and completions are written.
pub(super) struct TextFormat<'run> {
    pub source: &'run ModelSource,
    pub tokenizer: &'run Tokenizer,
    pub templates: &'run Templates,
    pub turn: TurnFormat,
}

/// The completions of two models for the same prompts, set against each other.
#[derive(Default)]
pub(super) struct Matchup {
    pub rewards: Paired,
    /// The second model's share of wins, against the half that an equal model would have.
    pub wins: Paired,
    pub lengths: Paired,
    pub finished: Paired,
}

impl<'run> Grading<'run> {
    /// Collective. Loads the Python functions, and opens the reward model. Each prompt will get so many `samples`.
    pub fn open(
        world: &World,
        recipe: &'run Recipe,
        samples: usize,
        report: &'run dyn Reporter,
    ) -> Result<Self> {
        let requirements = objective::build(Method::Grpo, recipe)?.requirements(recipe);
        let settings = requirements.rollouts().cloned();
        let mut settings =
            settings.ok_or_else(|| Error::Failure("GRPO has no rollouts, which is a bug in zrl".into()))?;
        settings.completions_per_held_out_prompt = samples;
        settings.corrects_for_sampler = false;
        let judges;
        (judges, settings.rewards) = settings.rewards.into_iter().partition(RewardRule::is_pairwise);
        // A model may play episodes that nothing grades, which still shows their lengths.
        settings.episodes.iter_mut().for_each(|episodes| episodes.has_other_rewards = true);

        let python = Worker::default();
        let of_every_rank = functions_of_every_rank(recipe, false, Some(&settings));
        world.agree(load_functions(&python, world, &settings.rewards, &of_every_rank))?;
        let mut reward_model = None;
        if settings.rewards.iter().any(|rule| rule.kind == RewardKind::Model) {
            let open = |pins: &Pins| open_reward_model(recipe, ModelRole::REWARD_MODEL, pins, report);
            reward_model = Some(first_rank_first(world, Pins::default(), open)?);
        }
        Ok(Self { recipe, settings, judges, reward_model, python, report })
    }

    pub fn has_rewards(&self) -> bool {
        !self.settings.rewards.is_empty() || !self.judges.is_empty()
    }

    /// Refuses a row that a reward could not grade, before any weights are loaded. `name` says where the rows are from.
    pub fn require_gradable(&self, prompts: &[Example], tokenizer: &Tokenizer, name: &str) -> Result<()> {
        let rewards = Rewards::new(&self.settings.rewards, self.recipe, None)?;
        prompts
            .iter()
            .try_for_each(|example| rewards.require_gradable(&PromptRow::new(example, tokenizer), name))
    }

    /// Collective. Returns the graded completions of each prompt. Every model draws the same random numbers for a row.
    pub fn sample(
        &self,
        engine: &mut Engine,
        policy: &mut Model,
        format: &TextFormat,
        prompts: &[Example],
    ) -> Result<Vec<PromptGroup>> {
        let (mut reward_model, mut vision) = (None, Vision::default());
        if let Some((settings, FingerprintedModel { source, .. }, _)) = &self.reward_model {
            vision = Vision::of_reward_model(source, self.recipe, policy.spec.reads_images())?;
            reward_model =
                Some(engine.add_frozen(source, &placement_for_scoring(settings, source, engine)?)?);
        }
        let inputs = SamplerInputs {
            policy: format.source,
            tokenizer: format.tokenizer,
            templates: format.templates,
            turn_format: format.turn.clone(),
            reward_reader: self.reward_model.as_ref().map(|(_, _, tokenizer)| (tokenizer, &vision)),
            pins: &Pins::default(),
            python: &self.python,
        };
        let micro_tokens = scoring_micro_tokens(self.recipe, engine);
        let sampler = new_sampler(&self.settings, engine, inputs, self.recipe, micro_tokens, self.report);
        let mut sampler = engine.world.agree(sampler)?;

        let completions = COMPLETIONS_IN_A_BATCH * engine.world.size();
        let mut models = RolloutModels { engine, policy, reward_model: reward_model.as_mut() };
        let mut groups = Vec::new();
        for batch in prompts.chunks(completions.div_ceil(self.settings.completions_per_held_out_prompt)) {
            groups.extend(sampler.sample(&mut models, batch, None)?);
            self.report.progress("sampling", groups.len() as u64, prompts.len() as u64, "prompts");
        }
        Ok(groups)
    }

    /// Collective. Sets each completion of `after` against the one of `before` that has the same row and random numbers.
    pub fn matchup(&self, world: &World, before: &[PromptGroup], after: &[PromptGroup]) -> Result<Matchup> {
        let before: BTreeMap<_, _> = before.iter().map(|group| (group.example().row, group)).collect();
        let mut pairs = Vec::new();
        for (first, second) in
            after.iter().filter_map(|group| Some((before.get(&group.example().row)?, group)))
        {
            let prompt = second.example().prompt_key;
            pairs.extend(first.graded().zip(second.graded()).map(|(first, second)| Pair {
                prompt,
                rewards: [first.1, second.1],
                rollouts: [first.0, second.0],
            }));
        }
        for rule in &self.judges {
            self.add_verdicts(world, rule, &mut pairs)?;
        }

        let mut matchup = Matchup::default();
        for Pair { prompt, rewards: [first, second], rollouts } in pairs {
            let both = |measure: fn(&Rollout) -> f64| rollouts.each_ref().map(measure);
            matchup.rewards.add(prompt, first, second);
            matchup.wins.add(prompt, 0.5, share_of_win(second, first));
            // The tools' tokens have no log-probs, and are no part of the model's answer.
            let [first, second] = both(|own| own.trajectory.map_or(0, |own| own.logprobs.len()) as f64);
            matchup.lengths.add(prompt, first, second);
            let [first, second] = both(|own| f64::from(own.completion.finished));
            matchup.finished.add(prompt, first, second);
        }
        Ok(matchup)
    }

    /// Collective. Adds a judge's weight to each pair's rewards, divided between the two as its verdicts say.
    fn add_verdicts(&self, world: &World, rule: &RewardRule, pairs: &mut [Pair]) -> Result<()> {
        let (judge, total) = (Judge::new(rule, self.recipe), pairs.len() as u64);
        let mut done = 0;
        for batch in pairs.chunks_mut(COMPLETIONS_IN_A_BATCH) {
            let questions: Vec<_> = batch.iter().map(Pair::question).collect();
            let shares = world.on_first_rank(|| judge.first_shares(&questions))?;
            for (pair, share) in batch.iter_mut().zip(shares) {
                let Some(share) = share else { continue };
                for (reward, share) in pair.rewards.iter_mut().zip([share, 1.0 - share]) {
                    // A reward of NaN says that no other has applied.
                    *reward =
                        rule.weight.unwrap_or(1.0) * share + if reward.is_nan() { 0.0 } else { *reward };
                }
            }
            done += batch.len() as u64;
            self.report.progress("judging", done, total, "pairs");
        }
        Ok(())
    }
}

/// A completion of each model.
struct Pair<'groups> {
    /// The key that all rows with this prompt have.
    prompt: u64,
    rollouts: [Rollout<'groups>; 2],
    rewards: [f64; 2],
}

impl Pair<'_> {
    fn question(&self) -> Question<'_> {
        let answers = self.rollouts.each_ref().map(|own| own.completion.text.as_str());
        Question { prompt: self.rollouts[0].prompt(), images: self.rollouts[0].prompt.images(), answers }
    }
}

/// Returns the line for a gain that has come with much longer completions, as a gain from a judge's taste for length does.
pub(super) fn note_on_length(subject: &str, lengths: Option<Difference>) -> Option<String> {
    let lengths = lengths.filter(|own| own.has_risen() && own.after >= MUCH_LONGER * own.before)?;
    Some(format!(
        "{subject} comes with answers that are {:.1} times as long. Read some, since length alone may explain it",
        lengths.after / lengths.before
    ))
}

//! `zrl eval RUN`: sets a run's model beside the one that it began from, on rows that it has not trained on.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::StoredRun;
use super::grading::{Grading, TextFormat, note_on_length};
use super::interval::{Difference, Paired};
use super::likelihood::{self, ScoredRow, mean_kl, scores};
use super::run_inputs::RunInputs;
use crate::checkpoint::names::VERDICT;
use crate::checkpoint::{FingerprintedModel, Manifest, RunFingerprint};
use crate::commands::eval::{Comparison, complete};
use crate::data::{EvalSet, Example};
use crate::distributed::World;
use crate::engine::{Engine, LoadRequest, Model, Prompt};
use crate::error::{Result, bad_input};
use crate::planner::{placement_for_scoring, scoring_micro_tokens};
use crate::recipe::{Method, Recipe};
use crate::reporter::Reporter;
use crate::rollout::{Generator, PromptGroup};
use crate::storage::write_json;
use crate::train::first_rank_first;

const FORMAT: u64 = 1;
/// A reward is noisier than a length, so each prompt gets this many completions if there are rewards.
const GRADED_SAMPLES: usize = 4;

pub(crate) struct EvalRequest<'args> {
    /// Further data, whose loss shows what the model has forgotten.
    pub further: &'args [String],
    /// The most prompts that are sampled.
    pub prompts: usize,
    /// The number of prompts whose greedy completions are shown.
    pub shown: usize,
    /// Whether to run any code that the run's recipe names.
    pub trusts_code: bool,
}

/// The result, as `--json` prints it and the run's verdict.json keeps it.
#[derive(Serialize)]
pub(crate) struct Verdict {
    format: u64,
    pub step: u64,
    /// The verdict is "better" or "worse" if the interval of the deciding measure leaves out 0, and otherwise "unclear".
    pub verdict: &'static str,
    pub decided_by: Option<&'static str>,
    #[serde(flatten)]
    pub held_out: Measures,
    pub sets: BTreeMap<String, Measures>,
    pub notes: Vec<String>,
    pub answers: Vec<Comparison>,
}

#[derive(Default, Serialize)]
pub(crate) struct Measures {
    pub rows: usize,
    pub measures: BTreeMap<&'static str, Difference>,
}

/// The measures that can decide, each with whether it is better when higher. The first that a run has decides.
const DECIDING: [(&str, bool); 5] = [
    ("reward", true),
    ("teacher_kl", false),
    ("preference_accuracy", true),
    ("loss", false),
    ("ranking_accuracy", true),
];

/// Both models, loaded.
struct Evaluator<'run> {
    engine: Engine,
    before: Model,
    after: Model,
    inputs: &'run RunInputs,
    recipe: &'run Recipe,
    micro_tokens: usize,
    report: &'run dyn Reporter,
}

/// Collective.
pub(crate) fn evaluate_run(
    world: &World,
    run: &StoredRun,
    mut recipe: Recipe,
    request: &EvalRequest,
    report: &dyn Reporter,
) -> Result<Verdict> {
    RunFingerprint::of_job("eval", &recipe).require_same_on_all_ranks(world)?;
    recipe.generation.server = None;
    if run.method != Method::Grpo {
        if !run.is_as_stored(&recipe, "grpo.rewards") {
            bad_input!(
                "only a run of GRPO keeps the columns that rewards read. To grade this one's completions, use `zrl compare`"
            );
        }
        recipe.grpo = Default::default();
    }
    let recipe = &recipe;
    world.agree(run.require_trusted(recipe, request.trusts_code))?;
    world.enter("the reading of inputs");
    let inputs = &first_rank_first(world, run.pins(), |pins| {
        RunInputs::open(run, recipe, request.further, pins, report)
    })?;
    let samples = if recipe.grpo.all_rewards().is_empty() {
        1
    } else {
        recipe.grpo.eval_samples.unwrap_or(GRADED_SAMPLES)
    };
    let grading = Grading::open(world, recipe, samples, report)?;
    let held_out: Vec<_> = inputs.held_out.iter().flat_map(|set| set.examples.clone()).collect();
    let prompts = prompts_of(&held_out, request.prompts);
    grading.require_gradable(&prompts, &inputs.tokenizer, "the held-out data")?;

    let mut evaluator = Evaluator::load(world, inputs, recipe, report)?;
    let mut verdict = Verdict {
        format: FORMAT,
        step: step_of(run),
        verdict: "unclear",
        decided_by: None,
        held_out: Measures::default(),
        sets: BTreeMap::new(),
        notes: Vec::new(),
        answers: Vec::new(),
    };
    evaluator.score_sets(&mut verdict)?;
    if inputs.after.source.spec.classifier.is_none() {
        evaluator.sample(
            &grading,
            &prompts,
            &held_out[..held_out.len().min(request.prompts)],
            &mut verdict,
        )?;
        verdict.answers = evaluator.greedy_answers(&prompts[..prompts.len().min(request.shown)])?;
    }
    verdict.decide(inputs);
    for key in run.lost_keys.iter().filter(|key| run.is_as_stored(recipe, key)) {
        verdict
            .notes
            .push(format!("{key} is left out, since it was passed from Python. Pass it to zrl.eval again"));
    }

    // The run's folder may belong to someone else, and the result is printed in any case.
    if let Err(error) = world.on_first_rank(|| write_json(&run.folder.join(VERDICT), &verdict)) {
        report.note(&format!("`zrl report` will not show this result: {error}"));
    }
    Ok(verdict)
}

/// Returns the step after which the evaluated weights were saved.
fn step_of(run: &StoredRun) -> u64 {
    Manifest::read(&run.trained).map_or(run.state.step, |checkpoint| checkpoint.progress.step)
}

/// Returns up to `most` distinct prompts, which are spread evenly over `examples`.
fn prompts_of(examples: &[Example], most: usize) -> Vec<Example> {
    let mut seen = BTreeSet::new();
    // A row of plain text has no prompt but its first token. A row without completions is a task, even if its prompt repeats.
    let is_new =
        |own: &&Example| own.completions.is_empty() || (own.prompt.len() > 1 && seen.insert(own.prompt_key));
    let distinct: Vec<_> = examples.iter().filter(is_new).collect();
    let count = distinct.len().min(most);
    let as_prompt = |index: usize| {
        let Example { row, prompt_key, prompt, annotation, .. } =
            distinct[index * distinct.len() / count].clone();
        Example { row, prompt_key, prompt, annotation, ..Example::default() }
    };
    let mut prompts: Vec<_> = (0..count).map(as_prompt).collect();
    // Sets that were read one by one number their rows alike, and a row's number pairs its completions.
    if prompts.iter().map(|own| own.row).collect::<BTreeSet<_>>().len() < count {
        (0..).zip(&mut prompts).for_each(|(row, own)| own.row = row);
    }
    prompts
}

impl<'run> Evaluator<'run> {
    fn load(
        world: &World,
        inputs: &'run RunInputs,
        recipe: &'run Recipe,
        report: &'run dyn Reporter,
    ) -> Result<Self> {
        let mut engine = Engine::for_recipe(world, recipe)?;
        let RunInputs { before, after, .. } = inputs;
        let placement = &placement_for_scoring(&recipe.model, &before.source, &engine)?;
        let first = engine.add_frozen(&before.source, placement)?;
        let base = Some(&first).filter(|_| after.source.spec.has_adapter() && after.has_base_of(before));
        let after = engine.add(LoadRequest { source: &after.source, placement, trains: false, base })?;
        let micro_tokens = scoring_micro_tokens(recipe, &engine);
        Ok(Self { engine, before: first, after, inputs, recipe, micro_tokens, report })
    }

    /// Adds the measures of the rows' own completions, for all held-out rows together and for each named set.
    fn score_sets(&mut self, verdict: &mut Verdict) -> Result<()> {
        let RunInputs { held_out, further, .. } = self.inputs;
        let mut all_held_out = Vec::new();
        for (index, set) in held_out.iter().chain(further).enumerate() {
            let rows = self.score(set)?;
            if let Some(name) = set.name.as_ref().filter(|_| !rows.is_empty()) {
                verdict.sets.insert(name.clone(), self.measures_of(&rows));
            }
            if index < held_out.len() {
                all_held_out.extend(rows);
            }
        }
        let rows = held_out.iter().map(|set| set.examples.len()).sum();
        verdict.held_out = Measures { rows, ..self.measures_of(&all_held_out) };
        Ok(())
    }

    fn score(&mut self, EvalSet { examples, .. }: &'run EvalSet) -> Result<Vec<ScoredRow<'run>>> {
        if examples.iter().any(|example| example.completions.is_empty()) {
            return Ok(Vec::new());
        }
        let before = scores(&mut self.engine, &mut self.before, examples, self.micro_tokens, self.report)?;
        let after = scores(&mut self.engine, &mut self.after, examples, self.micro_tokens, self.report)?;
        if let Some(index) = after.iter().position(|own| own.iter().any(|score| !score.is_finite())) {
            bad_input!("the trained model's score for row {} is not finite", examples[index].row);
        }
        let rows = examples.iter().zip(before.into_iter().zip(after));
        Ok(rows.map(|(example, (before, after))| ScoredRow { example, before, after }).collect())
    }

    fn measures_of(&self, rows: &[ScoredRow]) -> Measures {
        let mut all = Measures { rows: rows.len(), ..Measures::default() };
        all.add("ranking_accuracy", likelihood::ranking_accuracy(rows).difference_of_shares([-1.0, 1.0]));
        if self.after.spec.classifier.is_none() {
            all.add(
                "preference_accuracy",
                likelihood::preference_accuracy(rows).difference_of_shares([-0.5, 0.5]),
            );
            all.add("loss", likelihood::loss(rows).difference());
        }
        all
    }

    fn format(&self) -> TextFormat<'run> {
        let RunInputs { after, tokenizer, templates, .. } = self.inputs;
        TextFormat {
            source: &after.source,
            tokenizer,
            templates,
            turn: templates.turn_format(tokenizer, &Default::default()),
        }
    }

    fn generator(&self) -> Result<Generator<'run>> {
        let TextFormat { source, tokenizer, turn, .. } = self.format();
        Generator::new(
            &self.recipe.generation,
            source,
            tokenizer,
            turn,
            self.micro_tokens,
            &self.engine,
            self.report,
        )
    }

    /// Adds the measures of sampled completions. If there can be none, the KL is that on the tokens of `rows`.
    fn sample(
        &mut self,
        grading: &Grading,
        prompts: &[Example],
        rows: &[Example],
        verdict: &mut Verdict,
    ) -> Result<()> {
        let requests: Vec<_> =
            prompts.iter().map(|example| Prompt { tokens: &example.prompt, seed: 0 }).collect();
        let size = self.generator()?.sampling.size(&requests);
        let [lacks_room] = self.engine.group.any([!self.engine.has_room_to_generate(&self.after, size)])?;
        if lacks_room {
            verdict.notes.push("nothing is sampled, since a rank has no room for the whole model".into());
        }
        let measures = &mut verdict.held_out;
        if lacks_room || prompts.is_empty() {
            let rows: Vec<_> = rows.iter().filter(|own| !own.completions.is_empty()).cloned().collect();
            measures.add("kl", self.kl_from_start(&rows)?);
            return Ok(());
        }

        let format = self.format();
        let before = grading.sample(&mut self.engine, &mut self.before, &format, prompts)?;
        let after = grading.sample(&mut self.engine, &mut self.after, &format, prompts)?;
        let matchup = grading.matchup(&self.engine.world, &before, &after)?;
        measures.add("reward", matchup.rewards.difference());
        measures.add("win_rate", matchup.wins.difference_of_shares([-0.5, 0.5]));
        measures.add("mean_length", matchup.lengths.difference());
        measures.add("finished", matchup.finished.difference_of_shares([-1.0, 1.0]));
        let [before, after] = [&before, &after].map(|groups| first_samples(groups));
        measures.add("kl", self.kl_from_start(&after)?);
        if let Some(teacher) = &self.inputs.teacher {
            measures.add("teacher_kl", self.kl_from_teacher(teacher, &before, &after)?);
        }
        Ok(())
    }

    fn kl_from_start(&mut self, examples: &[Example]) -> Result<Option<Difference>> {
        let means =
            mean_kl(&mut self.engine, &mut self.after, &mut self.before, examples, self.micro_tokens)?;
        let mut all = Paired::default();
        for (example, mean) in examples.iter().zip(means) {
            all.add_weighted(example.prompt_key, 0.0, mean, example.scored_counts().sum::<usize>() as f64);
        }
        Ok(all.difference())
    }

    /// Returns each student's KL from the teacher on its own samples, which is what distillation lowers.
    fn kl_from_teacher(
        &mut self,
        teacher: &FingerprintedModel,
        before: &[Example],
        after: &[Example],
    ) -> Result<Option<Difference>> {
        let engine = &mut self.engine;
        let placement = placement_for_scoring(&self.recipe.teacher, &teacher.source, engine)?;
        let teacher = &mut engine.add_frozen(&teacher.source, &placement)?;
        let of_before = mean_kl(engine, &mut self.before, teacher, before, self.micro_tokens)?;
        let of_after = mean_kl(engine, &mut self.after, teacher, after, self.micro_tokens)?;
        let mut all = Paired::default();
        for (example, (before, after)) in after.iter().zip(of_before.into_iter().zip(of_after)) {
            all.add(example.prompt_key, before, after);
        }
        Ok(all.difference())
    }

    fn greedy_answers(&mut self, prompts: &[Example]) -> Result<Vec<Comparison>> {
        // An episode's prompt is not complete without its environment and its tools.
        let prompts = if self.recipe.grpo.has_episodes() { &[] } else { prompts };
        let mut generator = self.generator()?;
        generator.sampling.sampler.temperature = 0.0;
        let before = complete(&generator, &mut self.engine, &mut self.before, prompts, self.report)?;
        let after = complete(&generator, &mut self.engine, &mut self.after, prompts, self.report)?;
        let compare = |(example, (before, after)): (&Example, _)| Comparison {
            row: example.row,
            prompt: self.inputs.tokenizer.decode_with_images(&example.prompt),
            before: Some(before),
            after,
        };
        Ok(prompts.iter().zip(before.into_iter().zip(after)).map(compare).collect())
    }
}

/// Returns each prompt with its first completion, as an example that a model can score.
fn first_samples(groups: &[PromptGroup]) -> Vec<Example> {
    let first_of = |group: &PromptGroup| {
        let trajectory = group.graded().next()?.0.trajectory?;
        let example = group.example();
        Some(Example {
            prompt: trajectory
                .episode
                .as_ref()
                .map_or(&example.prompt, |episode| &episode.prompt_tokens)
                .clone(),
            completions: vec![trajectory.completion.tokens.clone()],
            unscored: trajectory.tool_ranges.clone(),
            ..example.clone()
        })
    };
    groups.iter().filter_map(first_of).collect()
}

impl Measures {
    fn add(&mut self, name: &'static str, difference: Option<Difference>) {
        self.measures.extend(difference.map(|difference| (name, difference)));
    }
}

impl Verdict {
    fn decide(&mut self, inputs: &RunInputs) {
        let measures = &self.held_out.measures;
        if let Some((name, is_better_when_higher)) =
            DECIDING.into_iter().find(|(name, _)| measures.contains_key(name))
        {
            self.decided_by = Some(name);
            let change = measures[name];
            if change.has_risen() || change.has_fallen() {
                self.verdict = if change.has_risen() == is_better_when_higher { "better" } else { "worse" };
            }
        }
        if self.verdict == "better" {
            self.notes.extend(note_on_length("the gain", measures.get("mean_length").copied()));
        }
        if measures.get("finished").is_some_and(Difference::has_fallen) {
            self.notes.push("fewer completions stop by themselves than before the training".into());
        }
        for name in inputs.further.iter().filter_map(|set| set.name.as_ref()) {
            if let Some(loss) = self.sets[name].measures.get("loss").filter(|loss| loss.has_risen()) {
                self.notes.push(format!(
                    "the loss on {name} has risen from {:.3} to {:.3}, which is a sign of forgetting",
                    loss.before, loss.after
                ));
            }
        }
    }
}

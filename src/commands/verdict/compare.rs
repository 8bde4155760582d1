//! `zrl compare`: samples several models on the same prompts, grades them, and sets each against the first.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use serde::Serialize;
use serde_json::{Value, json};

use super::StoredRun;
use super::grading::{Grading, Matchup, TextFormat, note_on_length};
use crate::checkpoint::{FingerprintedModel, RunFingerprint};
use crate::commands::output_file::{require_json_lines, require_no_input};
use crate::commands::with_named_model;
use crate::data::{DataKind, Example};
use crate::distributed::World;
use crate::engine::Engine;
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::model::{ModelSource, Vision};
use crate::objective::statistics::mean;
use crate::planner::placement_for_scoring;
use crate::recipe::{DataSource, Files, ModelSettings, Recipe};
use crate::reporter::{Reporter, Silent};
use crate::rollout::PromptGroup;
use crate::storage::write_text;
use crate::train::{Datasets, first_rank_first};

pub(crate) struct CompareRequest<'args> {
    /// Models, adapters, runs or checkpoints. The first is the baseline.
    pub models: &'args [String],
    pub data: &'args str,
    pub samples: usize,
    /// The JSON Lines file for all completions.
    pub output: Option<&'args Path>,
}

#[derive(Serialize)]
pub(crate) struct Standings {
    pub prompts: usize,
    pub samples: usize,
    pub models: Vec<Standing>,
    pub notes: Vec<String>,
}

/// The results of one model. Those that need a reward are `None` if the recipe has none.
#[derive(Serialize)]
pub(crate) struct Standing {
    pub model: String,
    pub reward: Option<f64>,
    pub mean_length: f64,
    /// The share of completions that stop before the limit of tokens.
    pub finished: f64,
    #[serde(flatten)]
    pub against_first: Option<AgainstFirst>,
}

#[derive(Serialize)]
pub(crate) struct AgainstFirst {
    /// A tie counts as half a win.
    pub win_rate: Option<f64>,
    pub win_rate_interval: Option<[f64; 2]>,
    pub reward_difference_interval: Option<[f64; 2]>,
    pub length_difference_interval: Option<[f64; 2]>,
    pub finished_difference_interval: Option<[f64; 2]>,
}

/// A model, with the prompts as its own chat template and tokenizer write them.
struct Contestant {
    settings: ModelSettings,
    source: ModelSource,
    datasets: Datasets,
}

/// Returns the rewards and the sampling settings of the first run among `models`, or else the defaults.
pub(crate) fn recipe_of_first_run(
    models: &[String],
    overrides: &[String],
    trusts_code: bool,
) -> Result<Recipe> {
    let Some(path) = models.iter().map(Path::new).find(|path| StoredRun::folder_of(path).is_some()) else {
        return Recipe::of_keys("compare", &Default::default(), overrides);
    };
    let run = StoredRun::open(path)?;
    let recipe = run.recipe_for_grading(overrides)?;
    run.require_trusted(&recipe, trusts_code)?;
    Ok(recipe)
}

/// Collective. Only one of the models is in memory at a time.
pub(crate) fn compare(
    world: &World,
    mut recipe: Recipe,
    request: &CompareRequest,
    report: &dyn Reporter,
) -> Result<Standings> {
    recipe.generation.server = None;
    (recipe.data.train, recipe.data.eval) = (Files(vec![DataSource::at(request.data)]), None);
    let recipe = &recipe;
    recipe.require_room_for_prompts()?;
    RunFingerprint::of_job("compare", recipe).require_same_on_all_ranks(world)?;
    world.enter("the reading of inputs");
    let grading = Grading::open(world, recipe, request.samples, report)?;
    let mut contestants = Vec::new();
    for name in request.models {
        contestants.push(first_rank_first(world, Pins::default(), |pins| {
            Contestant::open(name, recipe, pins, report)
        })?);
    }
    let first = &contestants[0].datasets;
    first.report(report);
    if let Some(output) = request.output {
        world.on_first_rank(|| {
            require_json_lines(output).and(require_no_input(output, &first.train.dataset.source_paths))
        })?;
    }

    let prompts = shared_prompts(&contestants)?;
    grading.require_gradable(&prompts[0], &first.tokenizer, request.data)?;
    let engine = &mut Engine::for_recipe(world, recipe)?;
    let mut groups = Vec::new();
    for (Contestant { settings, source, datasets }, prompts) in contestants.iter().zip(&prompts) {
        let Datasets { tokenizer, templates, .. } = datasets;
        let format = TextFormat { source, tokenizer, templates, turn: datasets.turn_format() };
        let mut model = engine.add_frozen(source, &placement_for_scoring(settings, source, engine)?)?;
        groups.push(grading.sample(engine, &mut model, &format, prompts)?);
        datasets.vision.free_towers();
    }
    if let Some(output) = request.output {
        world.on_first_rank(|| write_text(output, &lines(request.models, &groups)))?;
    }

    let matchups =
        groups[1..].iter().map(|own| grading.matchup(world, &groups[0], own)).collect::<Result<Vec<_>>>()?;
    let mut standings = standings(request, prompts[0].len(), &matchups);
    if !grading.has_rewards() {
        standings.notes.push(
            "nothing grades these completions. For a win rate, give a --recipe with grpo.rewards".into(),
        );
    }
    Ok(standings)
}

impl Contestant {
    fn open(name: &str, recipe: &Recipe, pins: &Pins, report: &dyn Reporter) -> Result<Self> {
        // The recipe's own model is none of the contestants, so only its placement applies.
        let ModelSettings { sharding, shard_ranks, expert_ranks, offload, .. } = recipe.model.clone();
        let mut own = recipe.clone();
        own.model = ModelSettings {
            path: name.into(),
            sharding,
            shard_ranks,
            expert_ranks,
            offload,
            ..ModelSettings::default()
        };
        (own.reference, own.teacher) = Default::default();
        let own = with_named_model(own, None, pins, report)?;
        let source = ModelSource::of(&own.model, own.train.seed, pins, report)?;
        source.require_language_model()?;
        let tokenizer = Rc::new(source.load_tokenizer(report)?);
        let vision = Rc::new(Vision::new(&source, &own, true));
        let datasets = Datasets::open((tokenizer, vision), &own, DataKind::Prompts, None, pins, &Silent)?;
        datasets.require_known_tokens(&source)?;
        datasets.vision.show_to(&source)?;
        datasets.vision.free_towers();

        let FingerprintedModel { source, base_fingerprint, .. } =
            FingerprintedModel::new(source, &own.cache_dir(), report)?;
        if let Some(warning) = source.adapter_warning(&base_fingerprint, &own.adapters_on_unnamed_bases)? {
            report.warn(&warning);
        }
        Ok(Self { settings: own.model, source, datasets })
    }
}

/// Returns each model's examples of the rows that all models can read. A row may be too long for one of them.
fn shared_prompts(contestants: &[Contestant]) -> Result<Vec<Vec<Example>>> {
    let rows_of =
        |own: &Contestant| own.datasets.train.iter().map(|example| example.row).collect::<BTreeSet<_>>();
    let shared = contestants.iter().map(rows_of).reduce(|one, other| &one & &other).unwrap_or_default();
    if shared.is_empty() {
        bad_input!("no row of --data fits the context of every model");
    }
    let examples_of = |own: &Contestant| {
        own.datasets.train.iter().filter(|example| shared.contains(&example.row)).collect()
    };
    Ok(contestants.iter().map(examples_of).collect())
}

fn standings(request: &CompareRequest, prompts: usize, matchups: &[Matchup]) -> Standings {
    let mut models = Vec::new();
    let mut notes = Vec::new();
    let mut rewards_of_first = Vec::new();
    for (name, matchup) in request.models[1..].iter().zip(matchups) {
        let (rewards, lengths) = (matchup.rewards.difference(), matchup.lengths.difference());
        let finished = matchup.finished.difference_of_shares([-1.0, 1.0]);
        let wins = matchup.wins.difference_of_shares([-0.5, 0.5]);
        if wins.is_some_and(|wins| wins.has_risen()) {
            notes.extend(note_on_length(&format!("the gain of {name}"), lengths));
        }
        rewards_of_first.extend(rewards.map(|own| own.before));
        let [length, share] =
            [lengths, finished].map(|own| own.map_or([f64::NAN; 2], |own| [own.before, own.after]));
        if models.is_empty() {
            let model = request.models[0].clone();
            models.push(Standing {
                model,
                reward: None,
                mean_length: length[0],
                finished: share[0],
                against_first: None,
            });
        }
        let against_first = AgainstFirst {
            win_rate: wins.map(|wins| wins.after),
            win_rate_interval: wins.and_then(|wins| wins.interval).map(|ends| ends.map(|end| 0.5 + end)),
            reward_difference_interval: rewards.and_then(|own| own.interval),
            length_difference_interval: lengths.and_then(|own| own.interval),
            finished_difference_interval: finished.and_then(|own| own.interval),
        };
        models.push(Standing {
            model: name.clone(),
            reward: rewards.map(|own| own.after),
            mean_length: length[1],
            finished: share[1],
            against_first: Some(against_first),
        });
    }
    // A judge gives the first model another reward against each opponent.
    if let Some(first) = models.first_mut().filter(|_| !rewards_of_first.is_empty()) {
        first.reward = Some(mean(&rewards_of_first));
    }
    Standings { prompts, samples: request.samples, models, notes }
}

/// Returns a line of JSON for each completion of each model. Its reward leaves out the judges that compare two completions.
fn lines(names: &[String], groups: &[Vec<PromptGroup>]) -> String {
    let mut text = String::new();
    for (name, groups) in names.iter().zip(groups) {
        for (sample, (rollout, reward)) in groups.iter().flat_map(|group| group.graded().enumerate()) {
            let mut line = Value::Object(rollout.to_json());
            (line["model"], line["sample"], line["reward"]) = (json!(name), json!(sample), json!(reward));
            text += &format!("{line}\n");
        }
    }
    text
}

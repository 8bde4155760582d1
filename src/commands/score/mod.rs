//! `zrl score`: grades the completions in `data.train`, by rules, by the user's code or with a reward model.

mod lines;

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::Path;

use lines::Graded;
use serde_json::Value;

use super::output_file::{require_json_lines, require_no_input};
use super::{Reads, with_model_folders};
use crate::checkpoint::{FingerprintedModel, RunFingerprint};
use crate::data::{CompletionRow, Tokenizer, read_completion_rows};
use crate::distributed::World;
use crate::engine::Engine;
use crate::error::{AtPath, Error, Result, bad_input};
use crate::hub::Pins;
use crate::model::{ModelSource, Vision};
use crate::planner::{placement_for_scoring, scoring_micro_tokens};
use crate::python::Worker;
use crate::recipe::{ModelRole, ModelSettings, Recipe, RewardKind, RewardRule};
use crate::reporter::Reporter;
use crate::rollout::{Completion, Grades, PromptRow, RewardModel, Rewards, Rollout};
use crate::storage::{StagedFile, fingerprint};
use crate::train::{first_rank_first, load_functions};

/// A reward program is started once for so many rows, and must grade them within `grpo.timeout`.
const ROWS_IN_A_BATCH: usize = 256;

/// Returns the role of the model that grades under this recipe, if any does.
pub(crate) fn grading_model(recipe: &Recipe) -> Option<ModelRole> {
    match &recipe.grpo.rewards[..] {
        [] => Some(ModelRole::POLICY),
        rules => rules.iter().any(|rule| rule.kind == RewardKind::Model).then_some(ModelRole::REWARD_MODEL),
    }
}

/// Collective. Writes each row with its reward, or with `as_pairs` each prompt's best and worst completion.
pub(crate) fn score(
    world: &World,
    recipe: Recipe,
    output: &Path,
    as_pairs: bool,
    report: &dyn Reporter,
) -> Result<()> {
    RunFingerprint::of_job("score", &recipe).require_same_on_all_ranks(world)?;
    world.enter("the reading of inputs");
    let (rows, paths) =
        first_rank_first(world, Pins::default(), |pins| read_completion_rows(&recipe.data, pins, report))?;
    let content = fingerprint(&rows.iter().map(|row| fingerprint(&row.fields)).collect::<Vec<_>>());
    require_same_content(world, "data.train".into(), content)?;
    let mut staged = None;
    world.on_first_rank(|| {
        require_json_lines(output)?;
        require_no_input(output, &paths)?;
        staged = Some(StagedFile::new(output).map_err(|error| Error::Input(error.to_string()))?);
        Ok(())
    })?;

    let blank: Vec<_> = rows.iter().filter(|row| row.completion.trim().is_empty()).collect();
    if let Some(first) = blank.first() {
        report.warn(&format!(
            "rows with a blank completion are graded too: {} of them, from row {} on",
            blank.len(),
            first.row
        ));
    }
    let graded = grade(world, recipe, rows, report)?;
    report.note(&lines::summary(&graded));
    let lines = if as_pairs { lines::pairs(&graded, report)? } else { lines::with_rewards(graded) };
    world.on_first_rank(|| staged.map_or(Ok(()), |staged| write_lines(staged, &lines, output)))?;
    report.note(&format!(
        "wrote {} {} to {}",
        lines.len(),
        if as_pairs { "pairs" } else { "rows" },
        output.display()
    ));
    Ok(())
}

/// Collective. Checks every row before a model is loaded, and then grades them.
fn grade(
    world: &World,
    recipe: Recipe,
    rows: Vec<CompletionRow>,
    report: &dyn Reporter,
) -> Result<Vec<Graded>> {
    let role = grading_model(&recipe);
    let mut rules = recipe.grpo.rewards.clone();
    if rules.is_empty() {
        rules.push(RewardRule::of_kind(RewardKind::Model));
    }
    let rewards_with = |model| Rewards::new(&rules, &recipe, model);
    let prompts: Vec<_> = rows.iter().map(prompt_of).collect();
    let without_model = rewards_with(None)?;
    for prompt in &prompts {
        without_model.require_gradable(prompt, "data.train")?;
    }
    let batches = batches_of(&prompts, rules.iter().any(RewardRule::is_pairwise))?;
    let python = Worker::default();
    world.agree(load_functions(&python, world, &rules, &[]))?;
    let completions = first_rank_first(world, Pins::default(), |pins| {
        completions_of(&rows, &rules, &recipe, pins, report)
    })?;

    let opened = role.map(|role| {
        first_rank_first(world, Pins::default(), |pins| open_reward_model(&recipe, role, pins, report))
    });
    let opened = opened.transpose()?;
    let has_images = prompts.iter().any(|prompt| !prompt.images().is_empty());
    let vision =
        opened.as_ref().map(|(_, model, _)| Vision::of_reward_model(&model.source, &recipe, has_images));
    let vision = vision.transpose()?.unwrap_or_default();
    let mut loaded = None;
    let mut reader = None;
    if let Some((role, (settings, FingerprintedModel { source, fingerprint, .. }, tokenizer))) =
        role.zip(opened.as_ref())
    {
        require_same_content(world, role.key("path"), fingerprint.clone())?;
        let mut engine = Engine::for_recipe(world, &recipe)?;
        let micro_tokens = scoring_micro_tokens(&recipe, &engine);
        reader = Some(RewardModel::new((tokenizer, &vision), &recipe.data, &Pins::default(), micro_tokens)?);
        let model = engine.add_frozen(source, &placement_for_scoring(settings, source, &engine)?)?;
        loaded = Some((engine, model));
    }
    let rewards = rewards_with(reader)?;

    let rollout = |&index: &usize| Rollout {
        prompt: &prompts[index],
        completion: &completions[index],
        trajectory: None,
    };
    let mut by_row = BTreeMap::new();
    for batch in batches {
        let reward_model = loaded.as_mut().map(|(engine, model)| (engine, model));
        let grades =
            rewards.grade(world, &python, reward_model, &batch.iter().map(rollout).collect::<Vec<_>>())?;
        by_row.extend(batch.into_iter().zip(grades));
        report.progress("grading", by_row.len() as u64, rows.len() as u64, "rows");
    }
    let graded = |(row, Grades { values, total, .. }): (CompletionRow, Grades)| Graded {
        row,
        reward: total,
        by_rule: (values.len() > 1).then(|| rewards.by_name(&values)),
    };
    Ok(rows.into_iter().zip(by_row.into_values()).map(graded).collect())
}

/// Returns the indices of the rows that are graded together. A judge that `is_pairwise` needs all of a prompt's rows in one batch.
fn batches_of(prompts: &[PromptRow], is_pairwise: bool) -> Result<Vec<Vec<usize>>> {
    let mut indices = Vec::from_iter(0..prompts.len());
    if !is_pairwise {
        return Ok(indices.chunks(ROWS_IN_A_BATCH).map(Vec::from).collect());
    }
    let keys: Vec<_> = prompts.iter().map(|own| fingerprint(&(own.prompt(), own.images()))).collect();
    indices.sort_by_key(|&index| &keys[index]);
    let groups: Vec<_> = indices.chunk_by(|&one, &next| keys[one] == keys[next]).collect();
    let Some(largest @ 2..) = groups.iter().map(|group| group.len()).max() else {
        bad_input!(
            "a judge compares the completions of a prompt, and every prompt has only one. Sample more with `zrl generate \
             --samples`, or set the judge's column to one of reference answers"
        );
    };
    Ok(groups.chunks(ROWS_IN_A_BATCH.div_ceil(largest)).map(<[_]>::concat).collect())
}

fn prompt_of(row: &CompletionRow) -> PromptRow {
    let opening_tag = row.fields.get("opening_tag").and_then(Value::as_str).unwrap_or_default();
    let mut prompt_sources = row.fields.clone();
    prompt_sources.retain(|name, _| !row.columns.contains_key(name) && name != "completion");
    PromptRow {
        row: row.row,
        columns: row.columns.clone(),
        prompt_sources,
        opening_tag: opening_tag.into(),
        has_images: row.has_images,
    }
}

/// Returns each row's completion. Its tokens are those that `zrl generate` wrote, or else come from the model's tokenizer if a
/// reward may count them.
fn completions_of(
    rows: &[CompletionRow],
    rules: &[RewardRule],
    recipe: &Recipe,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<Vec<Completion>> {
    let written_tokens =
        |row: &CompletionRow| serde_json::from_value(row.fields.get("completion_ids")?.clone()).ok();
    let counting_rule =
        rules.iter().find(|rule| matches!(rule.kind, RewardKind::Length | RewardKind::Overlong));
    let mut tokenizer = None;
    // Few Python functions read the tokens, so those get none rather than an error if there is no tokenizer.
    let function = rules.iter().find(|rule| rule.kind == RewardKind::Python && !recipe.model.path.is_empty());
    let lacks_tokens = rows.iter().any(|row| written_tokens(row).is_none());
    if let Some(rule) = counting_rule.or(function).filter(|_| lacks_tokens) {
        if recipe.model.path.is_empty() {
            bad_input!(
                "the reward `{}` counts tokens, and some rows have no `completion_ids`. Set model.path, of which only the \
                 tokenizer is read",
                rule.name()
            );
        }
        let recipe = with_model_folders(recipe.clone(), Reads::Weights, report)?;
        tokenizer =
            Some(ModelSource::of(&recipe.model, recipe.train.seed, pins, report)?.load_tokenizer(report)?);
    }

    let mut completions = Vec::new();
    for row in rows {
        let finished = row.fields.get("finished").is_none_or(|value| *value != false);
        let mut tokens = written_tokens(row);
        if let Some(tokenizer) = tokenizer.as_ref().filter(|_| tokens.is_none()) {
            let own = tokenizer.encode(&row.completion).map_err(Error::Input)?;
            // A sampled completion has the token that ended it.
            tokens = Some(own.into_iter().chain(tokenizer.eos().filter(|_| finished)).collect::<Vec<u32>>());
        }
        completions.push(Completion {
            reasoning: row.fields.get("reasoning_content").and_then(Value::as_str).unwrap_or_default().into(),
            text: row.completion.clone(),
            tokens: tokens.unwrap_or_default(),
            finished,
        });
    }
    Ok(completions)
}

/// Opens and downloads the reward model that has this `role` in the recipe.
pub(super) fn open_reward_model(
    recipe: &Recipe,
    role: ModelRole,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<(ModelSettings, FingerprintedModel, Tokenizer)> {
    let cache_dir = recipe.cache_dir();
    let recipe = with_model_folders(recipe.clone(), Reads::Weights, report)?;
    let (settings, way_out) = match role {
        ModelRole::POLICY => {
            (recipe.model, "Name one there, or set grpo.rewards, as in rewards = [{ kind = \"number\" }]")
        }
        _ => (recipe.reward_model, "A reward of the kind \"model\" needs one, which `zrl reward` makes"),
    };
    let source = (!settings.path.is_empty())
        .then(|| ModelSource::of(&settings, recipe.train.seed, pins, report))
        .transpose()?;
    let Some(source) = source.filter(|source| source.spec.classifier.is_some()) else {
        bad_input!("{} names no reward model. {way_out}", role.key("path"));
    };
    let tokenizer = source.load_tokenizer(report)?;
    let model = FingerprintedModel::new(source, &cache_dir, report)?;
    if let Some(warning) =
        model.source.adapter_warning(&model.base_fingerprint, &recipe.adapters_on_unnamed_bases)?
    {
        report.warn(&warning);
    }
    Ok((settings, model, tokenizer))
}

/// Collective. Refuses an input that differs between the ranks' machines.
fn require_same_content(world: &World, key: String, hash: String) -> Result<()> {
    RunFingerprint::default().with_contents([(key, hash)].into()).require_same_on_all_ranks(world)
}

fn write_lines(staged: StagedFile, lines: &[Value], output: &Path) -> Result<()> {
    let mut file = BufWriter::new(staged.file());
    for line in lines {
        writeln!(file, "{line}").writing(output)?;
    }
    file.flush().writing(output)?;
    drop(file);
    staged.commit()
}

//! `zrl generate --input`: completions for every prompt of a data file.

use std::path::Path;
use std::time::Instant;

use bytesize::ByteSize;
use serde_json::json;

use super::generate::with_named_model;
use super::output_file::{require_json_lines, require_no_input};
use crate::checkpoint::{RunFingerprint, SampleFile, SampleId};
use crate::data::{DataKind, Example, Split, Tokenizer};
use crate::distributed::World;
use crate::engine::Engine;
use crate::error::Result;
use crate::hub::Pins;
use crate::old_runs::{OLD_PROMPT_LENGTH, Release};
use crate::planner::{placement_for_scoring, scoring_micro_tokens};
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::rollout::{BulkJob, Generator, PromptRow, Trajectory};
use crate::train::{InputNeeds, Inputs, Outcome, PolicyUse, apply_cache_limit};

pub(crate) struct FileGeneration<'args> {
    pub output: &'args Path,
    /// An adapter's base model, if it is not where the adapter says.
    pub base: Option<&'args str>,
    pub samples: usize,
    pub overwrite: bool,
}

/// Collective. Writes the completions for the prompts of `data.train`, or goes on with a file that is unfinished.
pub(crate) fn generate_file(
    world: &World,
    mut recipe: Recipe,
    request: &FileGeneration,
    report: &dyn Reporter,
) -> Result<Outcome> {
    let FileGeneration { output, base, samples, .. } = *request;
    world.on_first_rank(|| require_json_lines(output))?;
    recipe.require_room_for_prompts()?;
    RunFingerprint::default().with_setting("--samples", samples.into()).require_same_on_all_ranks(world)?;
    let mut pins = Pins::default();
    if world.on_first_rank(|| Ok(!request.overwrite && SampleFile::is_of_version_0_1(output)))? {
        pins = Pins::of_release(Release::LastOf0_1);
        recipe.data.max_length.0.get_or_insert(OLD_PROMPT_LENGTH + recipe.generation.max_tokens);
    }
    let recipe = &world.agree(with_named_model(recipe, base, &pins, report))?;
    let needs = InputNeeds {
        data: DataKind::Prompts,
        policy: Some(PolicyUse { is_classifier: false, is_trained: false }),
        frozen: &[],
        rollouts: None,
        shared_base: None,
        trained_tokens: None,
    };
    let inputs = Inputs::open(world, "generate", recipe, needs, pins, report)?;
    apply_cache_limit(world, recipe, report);

    let mut file = None;
    let done = world.on_first_rank(|| Ok(file.insert(open_output(request, &inputs, recipe)?).lines))?;
    let prompts = &inputs.datasets.train;
    let job = BulkJob { prompts, samples, seed: recipe.train.seed, done };
    if done == job.completions() {
        report.note(&format!("{} has all {done} completions already", output.display()));
        return Ok(Outcome::Finished);
    } else if done > 0 {
        report.note(&format!("resuming after {done} of {} completions", job.completions()));
    }

    let engine = &mut Engine::for_recipe(world, recipe)?;
    let source = &inputs.policy()?.source;
    let datasets = &inputs.datasets;
    let micro_tokens = scoring_micro_tokens(recipe, engine);
    let generator = Generator::new(
        &recipe.generation,
        source,
        &datasets.tokenizer,
        datasets.turn_format(),
        micro_tokens,
        engine,
        report,
    );
    let generator = world.agree(generator)?;
    let mut model = engine.add_frozen(source, &placement_for_scoring(&recipe.model, source, engine)?)?;

    let began = Instant::now();
    let write = |completions| match &file {
        Some(file) => file.append(&lines(prompts, samples, &datasets.tokenizer, completions)),
        None => Ok(()),
    };
    let summary = job.run(&generator, engine, &mut model, write, report)?;
    world.on_first_rank(|| file.as_ref().map_or(Ok(()), SampleFile::sync))?;

    let mut speed = format!(
        "{} tokens in {:.3} s, with a KV cache of {} and up to {} sequences at once on each rank",
        summary.tokens,
        began.elapsed().as_secs_f64(),
        ByteSize(summary.cache_bytes),
        summary.batch_size
    );
    if summary.occupancy.all_rows > 0 {
        let share = 100.0 * summary.occupancy.busy_rows as f64 / summary.occupancy.all_rows as f64;
        speed += &format!(", in a batch that was {share:.1}% full while prompts waited");
    }
    report.note(&speed);
    if summary.done < job.completions() {
        report.note(&format!(
            "stopped after {} of {} completions. The same command goes on",
            summary.done,
            job.completions()
        ));
        return Ok(Outcome::Stopped);
    }
    report.note(&format!("wrote {} completions to {}", summary.done, output.display()));
    Ok(Outcome::Finished)
}

fn open_output(request: &FileGeneration, inputs: &Inputs, recipe: &Recipe) -> Result<SampleFile> {
    require_no_input(request.output, &inputs.paths(recipe))?;
    let fingerprint = RunFingerprint::of_result("generate", &["generation"], recipe)
        .with_setting("--samples", request.samples.into())
        .with_contents(inputs.content_hashes(recipe));
    let of_prompt = |Example { row, .. }| (0..request.samples).map(move |sample| SampleId { row, sample });
    SampleFile::open(
        request.output,
        fingerprint,
        inputs.datasets.train.iter().flat_map(of_prompt),
        request.overwrite,
    )
}

/// Returns the lines of these completions. Each ends with its row's other columns, which a reward may need.
fn lines(
    prompts: &Split,
    samples: usize,
    tokenizer: &Tokenizer,
    completions: Vec<(usize, Trajectory)>,
) -> String {
    let mut text = String::new();
    for (number, Trajectory { completion, logprobs, .. }) in completions {
        let example = prompts.get(number / samples);
        let prompt = PromptRow::new(&example, tokenizer);
        let mut line = json!({
            "row": example.row,
            "sample": number % samples,
            "prompt": prompt.prompt(),
            "completion": completion.text,
            "finished": completion.finished,
            "logprob": logprobs.into_iter().map(f64::from).sum::<f64>(),
            "completion_ids": completion.tokens,
        });
        if !completion.reasoning.is_empty() {
            line["reasoning_content"] = completion.reasoning.into();
        }
        if !prompt.opening_tag.is_empty() {
            line["opening_tag"] = prompt.opening_tag.into();
        }
        for (name, value) in prompt.columns {
            if line.get(&name).is_none() {
                line[name] = value;
            } else if name != "prompt" {
                line[format!("input_{name}")] = value;
            }
        }
        text += &format!("{line}\n");
    }
    text
}

//! `zrl generate --input`: completions for every prompt of a data file.

use std::path::Path;
use std::time::Instant;

use serde_json::json;

use super::generate::with_named_model;
use super::output_file::{require_json_lines, require_no_input};
use crate::checkpoint::{RunFingerprint, SampleFile, SampleId};
use crate::data::{DataKind, Example, Split, Tokenizer};
use crate::distributed::World;
use crate::engine::{Engine, GenerationSize, Model, Placement};
use crate::error::Result;
use crate::hub::Pins;
use crate::old_runs::{OLD_PROMPT_LENGTH, Release};
use crate::planner::scoring_micro_tokens;
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::rollout::{BulkJob, Generator, PromptRow, Trajectory};
use crate::train::{InputNeeds, Inputs, Outcome, PolicyUse, apply_cache_limit};

/// A GPU decodes this many sequences in little more time than a few.
const BATCH_SIZE_ON_GPU: usize = 256;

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
        report,
    );
    let mut generator = world.agree(generator)?;
    let mut model = engine.add_frozen(source, &Placement::of(&recipe.model))?;
    let size = if recipe.sets("generation", "batch_size") {
        job.size(&generator, world.size())
    } else {
        largest_batch(&job, &mut generator, engine, &model, report)?
    };

    let began = Instant::now();
    let write = |completions| match &file {
        Some(file) => file.append(&lines(prompts, samples, &datasets.tokenizer, completions)),
        None => Ok(()),
    };
    let summary = job.run(&generator, (engine, &mut model), size, write, report)?;
    world.on_first_rank(|| file.as_ref().map_or(Ok(()), SampleFile::sync))?;

    let mut speed = format!(
        "{} tokens in {:.3} s, with {} slots a rank",
        summary.tokens,
        began.elapsed().as_secs_f64(),
        size.sequences
    );
    if summary.occupancy.all_slots > 0 {
        let share = 100.0 * summary.occupancy.busy_slots as f64 / summary.occupancy.all_slots as f64;
        speed += &format!(", {share:.1}% of them busy while prompts waited");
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

/// Collective. Halves the usual batch until its KV cache fits on every rank.
fn largest_batch(
    job: &BulkJob,
    generator: &mut Generator,
    engine: &Engine,
    model: &Model,
    report: &dyn Reporter,
) -> Result<GenerationSize> {
    // A quarter of a host's memory is left to other programs.
    let mut spare_bytes = engine.free_bytes() as usize / 4;
    if engine.compute.device.is_cuda() {
        generator.sampling.batch_size = BATCH_SIZE_ON_GPU;
        spare_bytes = 0;
    }
    let usual = job.size(generator, engine.group.size);
    let mut size = usual;
    while size.sequences > 1
        && engine.group.any([!engine.has_room_to_generate(model, size, spare_bytes)])? == [true]
    {
        size.sequences /= 2;
    }
    if size.sequences < usual.sequences {
        report.note(&format!(
            "only {} sequences fit at once, since each needs room for the longest prompt and its completion, {} tokens. \
             A lower --max-tokens or --set data.max_length=N lets more fit",
            size.sequences, size.longest
        ));
    }
    Ok(size)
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

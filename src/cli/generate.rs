//! `zrl generate`, which turns its flags into a recipe and prints the completions or has them written to a file.

use serde_json::json;

use super::args::GenerateArgs;
use super::console::{Console, print_result, printable};
use super::exit::{DONE, STOPPED};
use super::ranks::{RunMode, on_ranks};
use crate::commands::{self, FileGeneration};
use crate::distributed::{Heartbeat, RankInfo, World};
use crate::error::{Error, Result};
use crate::recipe::{Keys, Recipe};
use crate::reporter::Reporter;
use crate::train::Outcome;

/// Runs the command, and returns its exit status.
pub(super) fn run(request: &GenerateArgs, heartbeat: &mut Option<Heartbeat>) -> Result<u8> {
    let recipe = recipe_from_flags(request)?;
    let Some(output) = &request.output else { return show(request, recipe).map(|()| DONE) };
    let job = FileGeneration {
        output,
        base: request.base.as_deref(),
        samples: request.samples.into(),
        overwrite: request.overwrite,
    };
    on_ranks(request.ranks, recipe, RunMode::Resumable, heartbeat, |world, recipe, console| {
        let status = match commands::generate_file(world, recipe, &job, console) {
            Ok(Outcome::Finished) => DONE,
            Ok(Outcome::Stopped) | Err(Error::Interrupted) => STOPPED,
            Err(error) => return Err(error),
        };
        Ok((status, String::new()))
    })
}

fn show(request: &GenerateArgs, recipe: Recipe) -> Result<()> {
    let with_system = |prompt: &String| match &request.system {
        Some(system) => {
            json!([{ "role": "system", "content": system }, { "role": "user", "content": prompt }])
        }
        None => json!(prompt),
    };
    let prompts: Vec<_> = request.prompt.iter().map(with_system).collect();
    let samples = usize::from(request.samples);

    let world = World::watched(RankInfo::alone(), recipe.train.timeout.0)?;
    let console = Console::new(true);
    let completions = world.run_task(|| {
        commands::generate(
            &world,
            recipe,
            request.base.as_deref(),
            (&prompts, &request.image),
            samples,
            &console,
        )
    })?;

    print_result(|out| {
        for (index, (prompt_ids, sample)) in completions.iter().enumerate() {
            let prompt = &request.prompt[index / samples];
            if !request.json && !sample.reasoning.is_empty() {
                console.note(&format!("reasoning: {}", sample.reasoning));
            }
            if request.json {
                let mut line = json!(sample);
                line["prompt"] = json!(prompt);
                line["prompt_ids"] = json!(prompt_ids);
                writeln!(out, "{line}")?;
            } else if completions.len() == 1 {
                writeln!(out, "{}", printable(&sample.text))?;
            } else {
                writeln!(out, "> {}\n{}\n", printable(prompt), printable(&sample.text))?;
            }
        }
        Ok(())
    })
}

/// Builds a recipe from the flags, so that they get a recipe's defaults and checks. A flag left out is null.
fn recipe_from_flags(request: &GenerateArgs) -> Result<Recipe> {
    let keys = [
        ("model.path", json!(request.model)),
        ("generation.max_tokens", json!(request.max_tokens)),
        ("generation.temperature", json!(request.temperature.map(finite_or_invalid))),
        ("generation.top_p", json!(request.top_p.map(finite_or_invalid))),
        ("generation.top_k", json!(request.top_k)),
        ("generation.min_p", json!(request.min_p.map(finite_or_invalid))),
        ("generation.repetition_penalty", json!(request.repetition_penalty.map(finite_or_invalid))),
        ("generation.stop", json!(request.stop)),
        ("generation.stop_strings", json!(request.stop_string)),
        ("generation.batch_size", json!(request.batch_size)),
        ("data.train", json!(request.input)),
        ("data.template", json!(request.template)),
        ("train.seed", json!(request.seed)),
        ("train.device", json!(request.device)),
        ("train.precision", json!(request.precision)),
    ];
    Recipe::default()
        .with(&Keys::from(keys.map(|(key, value)| (key.into(), value))))?
        .with_overrides(&request.set)
}

/// Replaces NaN and infinity with a value that the recipe rejects. JSON would turn them into null, which means unset.
fn finite_or_invalid(number: f64) -> f64 {
    if number.is_finite() { number } else { -1.0 }
}

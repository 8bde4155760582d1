//! `zrl generate`, which turns its flags into a recipe and prints the completions.

use serde_json::json;

use super::args::GenerateArgs;
use super::console::{Console, print_result, printable};
use crate::commands;
use crate::distributed::World;
use crate::error::Result;
use crate::recipe::{Keys, Recipe};

pub(super) fn show(request: &GenerateArgs) -> Result<()> {
    let recipe = recipe_from_flags(request)?;
    let with_system = |prompt: &String| match &request.system {
        Some(system) => {
            json!([{ "role": "system", "content": system }, { "role": "user", "content": prompt }])
        }
        None => json!(prompt),
    };
    let prompts: Vec<_> = request.prompt.iter().map(with_system).collect();
    let samples = usize::from(request.samples);

    let world = World::alone();
    let completions = world.run_task(|| {
        commands::generate(&world, recipe, request.base.as_deref(), &prompts, samples, &Console::new(true))
    })?;

    print_result(|out| {
        for (index, (prompt_ids, sample)) in completions.iter().enumerate() {
            let prompt = &request.prompt[index / samples];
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
        ("generation.stop", json!(request.stop)),
        ("data.template", json!(request.template)),
        ("train.seed", json!(request.seed)),
        ("train.device", json!(request.device)),
        ("train.precision", json!(request.precision)),
    ];
    Recipe::default().with(&Keys::from(keys.map(|(key, value)| (key.into(), value))))
}

/// Replaces NaN and infinity with a value that the recipe rejects. JSON would turn them into null, which means unset.
fn finite_or_invalid(number: f64) -> f64 {
    if number.is_finite() { number } else { -1.0 }
}

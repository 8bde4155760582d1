//! `zrl generate`: its flags as a recipe, and its answers as text.

use serde_json::json;

use super::args::GenerateArgs;
use super::console::{Console, print_result, printable};
use crate::distributed::World;
use crate::error::Result;
use crate::recipe::{Keys, Recipe};
use crate::train;

pub(super) fn show(request: &GenerateArgs) -> Result<()> {
    let keys = [
        ("model.path", json!(request.model)),
        ("generation.max_tokens", json!(request.max_tokens)),
        ("generation.temperature", json!(request.temperature.map(finite))),
        ("generation.top_p", json!(request.top_p.map(finite))),
        ("generation.stop", json!(request.stop)),
        ("data.template", json!(request.template)),
        ("train.seed", json!(request.seed)),
        ("train.device", json!(request.device)),
        ("train.precision", json!(request.precision)),
    ];
    let recipe = Recipe::default().with(&Keys::from(keys.map(|(key, value)| (key.into(), value))))?;
    let with_system = |prompt: &String| match &request.system {
        Some(system) => {
            json!([{ "role": "system", "content": system }, { "role": "user", "content": prompt }])
        }
        None => json!(prompt),
    };
    let (prompts, samples): (Vec<_>, _) =
        (request.prompt.iter().map(with_system).collect(), request.samples.into());
    let world = World::alone();
    let answers = world.run_task(|| {
        train::generate(&world, recipe, request.base.as_deref(), &prompts, samples, &Console::new(true))
    })?;
    print_result(|out| {
        for (index, (prompt_ids, completion)) in answers.iter().enumerate() {
            let prompt = &request.prompt[index / samples];
            if request.json {
                let mut line = json!(completion);
                (line["prompt"], line["prompt_ids"]) = (json!(prompt), json!(prompt_ids));
                writeln!(out, "{line}")?;
            } else if answers.len() == 1 {
                writeln!(out, "{}", printable(&completion.completion))?;
            } else {
                writeln!(out, "> {}\n{}\n", printable(prompt), printable(&completion.completion))?;
            }
        }
        Ok(())
    })
}

/// JSON would take any other for unset, so it becomes one that the recipe refuses.
fn finite(number: f64) -> f64 {
    if number.is_finite() { number } else { -1.0 }
}

//! Grades sampled answers: by rules, with a reward model, or with the user's program.

mod program;
mod rules;

use serde_json::{Map, Value, json};

use crate::data::{Example, Renderer};
use crate::distributed::World;
use crate::engine::{Engine, Model, Placement};
use crate::error::{Error, Result, bad_input};
use crate::recipe::{Recipe, RewardKind};
use crate::train::Datasets;
use crate::train::answers::Completion;
use crate::train::inputs::Inputs;
use crate::train::micro_batches::{micro_batches, score};
use rules::Rule;

pub(crate) struct Rewards<'run> {
    world: &'run World,
    recipe: &'run Recipe,
    /// It reads each answer as text, through its own template and tokenizer.
    pub model: Option<(Model, Renderer<'run>)>,
    micro_tokens: usize,
}

/// An answer, and the row of its prompt.
pub(crate) struct Graded<'step> {
    row: u64,
    fields: Map<String, Value>,
    answer: &'step Completion,
}

impl<'step> Graded<'step> {
    pub fn new(example: &Example, answer: &'step Completion) -> Self {
        Self { row: example.row, fields: fields_of(example), answer }
    }

    pub fn without_columns(&self) -> Map<String, Value> {
        let mut line = json!({ "row": self.row, "prompt": self.fields.get("prompt") });
        let mut line = line.as_object_mut().map(std::mem::take).unwrap_or_default();
        line.extend(json!(self.answer).as_object().cloned().unwrap_or_default());
        line
    }
}

fn fields_of(example: &Example) -> Map<String, Value> {
    serde_json::from_str(&example.fields).unwrap_or_default()
}

/// Finds a row that a rule could not grade before any weights are loaded.
pub(crate) fn check_rows(recipe: &Recipe, datasets: &Datasets) -> Result<()> {
    let rules = recipe.grpo.rewards.iter().map(|rule| Rule::new(rule, recipe)).collect::<Result<Vec<_>>>()?;
    for (split, key) in
        [&datasets.train].into_iter().chain(&datasets.held_out).zip(["data.train", "data.eval"])
    {
        for example in split.iter() {
            let fields = fields_of(&example);
            if let Some(reason) = rules.iter().find_map(|rule| rule.expected(&fields).err()) {
                bad_input!("row {} of {key} {reason}", example.row);
            }
        }
    }
    Ok(())
}

impl<'run> Rewards<'run> {
    pub fn new(
        world: &'run World,
        engine: &mut Engine,
        inputs: &'run Inputs,
        recipe: &'run Recipe,
        micro_tokens: usize,
    ) -> Result<Self> {
        let mut model = None;
        if let Some((checked, tokenizer)) = &inputs.reward_model {
            let renderer = Renderer::new(
                tokenizer,
                if recipe.data.template == "none" { "none" } else { "auto" },
                &inputs.pins,
            )?;
            model =
                Some((engine.add_frozen(&checked.source, &Placement::of(&recipe.reward_model))?, renderer));
        }
        Ok(Self { world, recipe, model, micro_tokens })
    }

    /// Collective. For each answer, a number from each of `grpo.rewards`.
    pub fn grade(&mut self, engine: &mut Engine, completions: &[Graded]) -> Result<Vec<Vec<f64>>> {
        let (mut parts, grpo) = (vec![Vec::new(); completions.len()], &self.recipe.grpo);
        for settings in &grpo.rewards {
            let values = match (settings.kind, &settings.command) {
                (RewardKind::Model, _) => self.by_model(engine, completions)?,
                (_, Some(command)) => {
                    self.world.on_first_rank(|| program::grade(command, grpo.timeout.0, completions))?
                }
                _ => {
                    let rule = Rule::new(settings, self.recipe)?;
                    completions.iter().map(|graded| rule.grade(graded)).collect()
                }
            };
            parts.iter_mut().zip(values).for_each(|(parts, value)| parts.push(value));
        }
        Ok(parts)
    }

    fn by_model(&mut self, engine: &mut Engine, completions: &[Graded]) -> Result<Vec<f64>> {
        let Some((model, renderer)) = &mut self.model else { bad_input!("reward_model.path is not set") };
        let render = |graded: &Graded| {
            let example = renderer
                .render(graded.fields.get("prompt").unwrap_or_default(), Some(&graded.answer.completion));
            let mut example = example
                .or_else(|error| bad_input!("the reward model cannot read row {}: {error}", graded.row))?;
            renderer.cut(&mut example, &self.recipe.data);
            // Every rank must find it, and not only the one that is dealt the row.
            match example
                .completions
                .iter()
                .flatten()
                .chain(&example.prompt)
                .all(|&token| (token as usize) < model.spec.vocabulary)
            {
                true => Ok(example),
                false => bad_input!(
                    "the reward model's tokenizer gives row {} a token that the model lacks",
                    graded.row
                ),
            }
        };
        let examples = completions.iter().map(render).collect::<Result<Vec<_>>>()?;
        let scores =
            score(engine, model, &examples, &micro_batches(engine, self.micro_tokens, &examples)?)?.concat();
        match scores.iter().position(|score| !score.is_finite()) {
            Some(index) => Err(Error::Failure(format!(
                "the reward model's score for row {} is not finite",
                completions[index].row
            ))),
            None => Ok(scores.into_iter().map(f64::from).collect()),
        }
    }
}

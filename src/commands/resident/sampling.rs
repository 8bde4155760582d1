//! `Engine.sample`: completions of one turn, or episodes in which the model calls tools.

use std::rc::Rc;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::protocol::{SampleRequest, require_known};
use crate::data::{Renderer, Templates, Tokenizer, TurnFormat};
use crate::engine::{Engine, Model};
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::objective::EpisodeSettings;
use crate::planner::scoring_micro_tokens;
use crate::python::Worker;
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::rollout::{
    EpisodeRunner, Generator, PromptRow, RolloutRequest, RolloutRunner, TrainerRanks, Trajectory, sample_seed,
};

pub(super) struct LoopSampler<'run> {
    pub recipe: &'run Recipe,
    pub tokenizer: &'run Tokenizer,
    pub templates: &'run Templates,
    pub turn_format: TurnFormat,
    pub pins: &'run Pins,
    pub python: &'run Worker,
    pub report: &'run dyn Reporter,
}

impl LoopSampler<'_> {
    /// Collective. Returns the fields of a `zrl.Sample` for each completion. Their random numbers follow from `seed` and `step`.
    pub fn sample(
        self,
        engine: &mut Engine,
        policy: &mut Model,
        request: SampleRequest,
        seed: u64,
        step: u64,
    ) -> Result<Value> {
        let Self { tokenizer, templates, turn_format, pins, python, report, .. } = self;
        let recipe = self.recipe.with(&request.generation)?;
        let renderer = Renderer::new(tokenizer, templates, pins)?;
        let mut requests = Vec::new();
        for (row, prompt) in (0..).zip(request.prompts) {
            let tokens = match Vec::deserialize(&prompt) {
                Ok(_) if !request.tools.is_empty() => {
                    bad_input!("with tools, a prompt must be a text or messages, and not token ids")
                }
                Ok(tokens) => tokens,
                Err(_) => renderer.render(&prompt, None)?.prompt,
            };
            require_known(&tokens, &policy.spec)?;
            let columns = Map::from_iter([("prompt".into(), prompt)]);
            let own = Rc::new(PromptRow {
                row,
                columns,
                prompt_sources: Map::new(),
                opening_tag: String::new(),
                has_images: false,
            });
            let prompt_tokens: Rc<[u32]> = tokens.into();
            requests.extend((0..request.samples).map(|sample| RolloutRequest {
                row: own.clone(),
                prompt_tokens: prompt_tokens.clone(),
                seed: sample_seed(seed, step, row, sample),
            }));
        }

        let micro_tokens = scoring_micro_tokens(&recipe, engine);
        let generator = Generator::new(
            &recipe.generation,
            &policy.source,
            tokenizer,
            turn_format,
            micro_tokens,
            engine,
            report,
        )?;
        let mut episodes = None;
        if !request.tools.is_empty() {
            let settings = EpisodeSettings {
                tools: request.tools,
                environment: None,
                parallel_tools: recipe.grpo.parallel_tools,
                max_turns: request.max_turns.map(usize::from).or(recipe.grpo.max_turns),
                has_other_rewards: true,
                timeout: recipe.grpo.timeout.0,
            };
            let runner = EpisodeRunner::new(
                &settings,
                recipe.prompt_limits(),
                (tokenizer, templates),
                pins,
                &generator,
                python,
                report,
            );
            episodes = Some(Rc::new(engine.world.agree(runner)?));
        }
        let mut runner =
            RolloutRunner { generator: Rc::new(generator), episodes, source: Box::new(TrainerRanks) };
        let trajectories = runner.run(engine, policy, requests.clone())?;
        Ok(requests
            .iter()
            .zip(trajectories)
            .map(|(request, own)| fields_of(&request.prompt_tokens, &own))
            .collect())
    }
}

fn fields_of(prompt: &[u32], trajectory: &Trajectory) -> Value {
    let Trajectory { completion, logprobs, episode, .. } = trajectory;
    let mut fields = json!({
        "prompt_ids": prompt,
        "completion_ids": completion.tokens,
        "text": completion.text,
        "finished": completion.finished,
        "logprobs": logprobs,
    });
    if let Some(episode) = episode {
        fields["prompt_ids"] = json!(episode.prompt_tokens);
        fields["messages"] = json!(episode.messages);
        fields["tool_mask"] = json!(trajectory.tool_mask());
    }
    fields
}

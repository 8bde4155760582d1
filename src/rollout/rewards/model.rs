//! The reward that a trained classifier gives.

use super::Rollout;
use crate::data::{Example, ImageProcessor, Renderer, Templates, Tokenizer};
use crate::engine::{Engine, Model};
use crate::error::{Error, Result, bad_input};
use crate::hub::Pins;
use crate::model::{ModelSpec, Vision};
use crate::recipe::DataSettings;
use crate::reporter::Silent;

/// How a reward model reads a sample: as text, through its own chat template and tokenizer.
pub(crate) struct RewardModel<'run> {
    renderer: Renderer<'run>,
    processor: Option<&'run dyn ImageProcessor>,
    data: &'run DataSettings,
    micro_tokens: usize,
}

impl<'run> RewardModel<'run> {
    pub fn new(
        (tokenizer, vision): (&'run Tokenizer, &'run Vision),
        data: &'run DataSettings,
        pins: &Pins,
        micro_tokens: usize,
    ) -> Result<Self> {
        let template = if data.template == "none" { "none" } else { "auto" };
        let settings = DataSettings { template: template.into(), ..DataSettings::default() };
        let templates = Templates::chosen(tokenizer, &settings, pins, &Silent)?;
        Ok(Self {
            renderer: Renderer::new(tokenizer, &templates, pins)?,
            processor: vision.processor(),
            data,
            micro_tokens,
        })
    }

    /// Collective. Returns the model's score for each sample.
    pub(super) fn grade(
        &self,
        engine: &mut Engine,
        model: &mut Model,
        samples: &[Rollout],
    ) -> Result<Vec<f64>> {
        // The images of earlier batches are of no more use.
        self.processor.inspect(|processor| processor.catalog().clear());
        let mut examples = Vec::new();
        for sample in samples {
            examples.push(self.tokenize(sample, &model.spec)?);
        }
        let micro_batches = engine.micro_batches(&model.spec, &examples, self.micro_tokens)?;
        let scores = engine.score_batch(model, &examples, &micro_batches)?.concat();
        if let Some(index) = scores.iter().position(|score| !score.is_finite()) {
            let row = samples[index].prompt.row;
            return Err(Error::Failure(format!("the reward model's score for row {row} is not finite")));
        }
        Ok(scores.into_iter().map(f64::from).collect())
    }

    fn tokenize(&self, sample: &Rollout, spec: &ModelSpec) -> Result<Example> {
        let row = sample.prompt.row;
        let rendered = self.renderer.render_with_images(
            sample.prompt(),
            Some(&sample.completion.text),
            sample.prompt.images(),
            self.processor,
        );
        let mut example =
            rendered.or_else(|error| bad_input!("the reward model cannot read row {row}: {error}"))?;
        self.renderer.truncate_for_old_run(&mut example, self.data);
        // Every rank must find an unknown token, and not only the one whose micro-batch has the row.
        if spec.unknown_token(example.own_tokens()).is_some() {
            bad_input!("the reward model's tokenizer gives row {row} a token that the model lacks");
        }
        Ok(example)
    }
}

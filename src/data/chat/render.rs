//! Tokenises text that comes from no file: a typed prompt, or a sampled completion that another model is to read.

use chrono::{Local, NaiveDateTime};
use serde_json::{Map, Value};

use super::choice::pin_date;
use super::jinja::template::RenderError;
use super::{Encoder, LengthLimits, Rejection, Templates, Tokenizer};
use crate::data::Example;
use crate::data::images::{ImageProcessor, RowImage};
use crate::data::rows::{Body, Message, Sample};
use crate::data::summary::{RowNotes, RowOutcome};
use crate::error::{Error, Result, bad_input};
use crate::hub::Pins;
use crate::recipe::{DataSettings, Overlong};

/// Tokenises single prompts and completions exactly as the rows of a file would be.
pub(crate) struct Renderer<'model>(Encoder<'model>);

impl<'model> Renderer<'model> {
    pub fn new(tokenizer: &'model Tokenizer, templates: &Templates, pins: &Pins) -> Result<Self> {
        let now = if templates.print_date() {
            pin_date(pins, Local::now().naive_local())
        } else {
            NaiveDateTime::default()
        };
        Ok(Self(Encoder {
            allows_blank_completions: true,
            keeps_lossy_rows: true,
            ..templates.encoder(tokenizer, now)?.for_run(pins)
        }))
    }

    /// Returns the tokens of a prompt and, if given, its completion. `prompt` is text or a list of messages, which
    /// are joined if there is no chat template.
    pub fn render(&self, prompt: &Value, completion: Option<&str>) -> Result<Example> {
        self.encode(self.sample(prompt, completion, Map::new())?, &mut RowNotes::default())
    }

    /// Does as `render` for a prompt with these `images`, which are paths or data URIs. A model without a `processor` takes none.
    pub fn render_with_images(
        &self,
        prompt: &Value,
        completion: Option<&str>,
        images: Vec<String>,
        processor: Option<&dyn ImageProcessor>,
    ) -> Result<Example> {
        if images.is_empty() {
            return self.render(prompt, completion);
        }
        let Some(processor) = processor else {
            bad_input!("the prompt has an image, and the model has no vision tower that zrl can use");
        };
        let mut sample = Sample::of_prompt(prompt, completion, false).map_err(Error::Input)?;
        sample.images =
            RowImage::read_all(&sample.take_images(images, true).map_err(Error::Input)?, processor)?;
        self.encode(sample, &mut RowNotes::default())
    }

    /// Renders a prompt within `data.max_length`, with `variables` such as `tools` for the chat template. Returns
    /// its tokens, with the prompt as it is now if it had to be truncated.
    pub fn render_within(
        &self,
        prompt: &Value,
        variables: Map<String, Value>,
        settings: &DataSettings,
    ) -> Result<(Vec<u32>, Option<Value>)> {
        let sample = self.sample(prompt, None, variables)?;
        let mut notes = RowNotes::default();
        let mut example = self.encode(sample.clone(), &mut notes)?;
        let limits = self.limits(settings);
        let length = example.prompt.len();
        if length <= limits.max_length || limits.is_context {
            return Ok((example.prompt, None));
        }
        if notes.outcomes.contains(&RowOutcome::Templated)
            && limits.must_shorten(&example)
            && let Some(shortened) = self.0.shorten(&sample, &limits)
        {
            return Ok((shortened.example.prompt, Some(shortened.sample.prompt())));
        }
        if limits.fit(&mut example, &mut notes).is_err() {
            bad_input!(
                "it has {length} tokens, and cannot be truncated to {} without losing its system prompt or its tools. Raise \
                 data.max_length, or set it to \"auto\"",
                limits.max_length
            );
        }
        let seen = if limits.truncates_markup {
            prompt.clone()
        } else {
            self.0.tokenizer.decode_completion(&example.prompt).into()
        };
        Ok((example.prompt, Some(seen)))
    }

    fn sample(
        &self,
        prompt: &Value,
        completion: Option<&str>,
        variables: Map<String, Value>,
    ) -> Result<Sample> {
        let mut sample =
            Sample::of_prompt(prompt, completion, self.0.template.is_none()).map_err(Error::Input)?;
        if sample.take_images(Vec::new(), false) != Ok(Vec::new()) {
            bad_input!("the prompt has an image, and only text is read here");
        }
        sample.arguments.extend(variables);
        Ok(sample)
    }

    fn encode(&self, sample: Sample, notes: &mut RowNotes) -> Result<Example> {
        self.0.encode(sample, notes).map_err(|rejection| match rejection {
            Rejection::Dropped(_) | Rejection::BeyondContext(_) | Rejection::UnreadImages(_) => {
                Error::Input("the prompt is empty".into())
            }
            Rejection::Malformed(reason) | Rejection::Fatal(reason) => Error::Input(reason),
        })
    }

    /// Returns the chat template's text for messages, each a role and a content, and for the start of the reply.
    pub fn print_prompt(&self, messages: &[(&str, &str)]) -> Result<String> {
        let messages = messages.iter().map(|(role, content)| Message::new(role, content)).collect();
        self.print(messages, Map::new(), true)
    }

    /// Returns the chat template's text for `messages`.
    pub(in crate::data) fn print(
        &self,
        messages: Vec<Message>,
        mut variables: Map<String, Value>,
        opens_turn: bool,
    ) -> Result<String> {
        let Some(template) = &self.0.template else { bad_input!("no chat template is in use") };
        let mut body = Body::Conversation(messages);
        self.0.dialect.adapt(template, &mut body, &mut variables);
        let messages: Vec<_> = body.messages_mut().map(|message| message.clone()).collect();
        let text = template.render(&[&messages], &variables, opens_turn);
        text.map_err(|(RenderError::Row(reason) | RenderError::Template(reason))| Error::Input(reason))
    }

    /// Truncates a reward model's input, if the run is one that version 0.1 began. Any other run's is never truncated.
    pub fn truncate_for_old_run(&self, example: &mut Example, settings: &DataSettings) {
        if self.0.keeps_old_tokens {
            let _ = self.limits(settings).fit(example, &mut RowNotes::default());
        }
    }

    /// These limits drop no row for `data.overlong`, since the row is in use already.
    fn limits(&self, settings: &DataSettings) -> LengthLimits {
        let settings = DataSettings { overlong: Overlong::Cut, ..settings.clone() };
        LengthLimits::new(&settings, self.0.tokenizer, self.0.keeps_old_tokens)
    }
}

//! Tokenises text that comes from no file: a typed prompt, or a sampled completion that another model is to read.

use chrono::{Local, NaiveDateTime};
use serde_json::{Map, Value};

use super::choice::pin_date;
use super::template::RenderError;
use super::{Encoder, LengthLimits, Rejection, Templates, Tokenizer};
use crate::data::Example;
use crate::data::rows::{Body, Message, Sample};
use crate::data::summary::RowNotes;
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
            ..templates.encoder(tokenizer, now)?
        }))
    }

    /// Returns the tokens of a prompt and, if given, its completion. `prompt` is text or a list of messages, which
    /// are joined if there is no chat template.
    pub fn render(&self, prompt: &Value, completion: Option<&str>) -> Result<Example> {
        self.render_with(prompt, completion, Map::new())
    }

    /// Does what `render` does, with further `variables` for the chat template, such as `tools`.
    pub fn render_with(
        &self,
        prompt: &Value,
        completion: Option<&str>,
        variables: Map<String, Value>,
    ) -> Result<Example> {
        let mut sample =
            Sample::of_prompt(prompt, completion, self.0.template.is_none()).map_err(Error::Input)?;
        sample.arguments.extend(variables);
        self.0.encode(sample, &mut RowNotes::default()).map_err(|rejection| match rejection {
            Rejection::Dropped(_) => Error::Input("the prompt is empty".into()),
            Rejection::Malformed(reason) | Rejection::Fatal(reason) => Error::Input(reason),
        })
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
        self.0.dialect.adapt(template, &mut body, &mut variables, &mut RowNotes::default());
        let messages: Vec<_> = body.messages_mut().map(|message| message.clone()).collect();
        let text = template.render(&[&messages], &variables, opens_turn);
        text.map_err(|(RenderError::Row(reason) | RenderError::Template(reason))| Error::Input(reason))
    }

    /// Truncates the example as a row would be truncated, but never drops it.
    pub fn cut(&self, example: &mut Example, settings: &DataSettings) {
        let settings = DataSettings { overlong: Overlong::Cut, ..settings.clone() };
        let _ = LengthLimits::new(&settings, self.0.tokenizer).fit(example, &mut RowNotes::default());
    }
}

//! Tokenises text that comes from no file: a typed prompt, or a sampled completion that another model is to read.

use chrono::{Local, NaiveDateTime};
use serde_json::Value;

use super::choice::pin_date;
use super::{Encoder, LengthLimits, Rejection, Templates, Tokenizer};
use crate::data::Example;
use crate::data::rows::Sample;
use crate::data::summary::RowNotes;
use crate::error::{Error, Result};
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
        let sample =
            Sample::of_prompt(prompt, completion, self.0.template.is_none()).map_err(Error::Input)?;
        self.0.encode(sample, &mut RowNotes::default()).map_err(|rejection| match rejection {
            Rejection::Dropped(_) => Error::Input("the prompt is empty".into()),
            Rejection::Malformed(reason) | Rejection::Fatal(reason) => Error::Input(reason),
        })
    }

    /// Truncates the example as a row would be truncated, but never drops it.
    pub fn cut(&self, example: &mut Example, settings: &DataSettings) {
        let settings = DataSettings { overlong: Overlong::Cut, ..settings.clone() };
        let _ = LengthLimits::new(&settings, self.0.tokenizer).fit(example, &mut RowNotes::default());
    }
}

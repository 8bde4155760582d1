//! Tokens for text that comes from no file: a typed prompt, or a sampled answer that another model is to read.

use chrono::{Local, NaiveDateTime};
use serde_json::Value;

use super::choice::pin_date;
use super::{Encoder, LengthLimits, Rejection, Templates, Tokenizer};
use crate::data::Example;
use crate::data::rows::Sample;
use crate::error::{Error, Result};
use crate::hub::Pins;
use crate::recipe::{DataSettings, Overlong};

pub(crate) struct Renderer<'model>(Encoder<'model>);

impl<'model> Renderer<'model> {
    /// `template` is as in `data.template`.
    pub fn new(tokenizer: &'model Tokenizer, template: &str, pins: &Pins) -> Result<Self> {
        let templates = Templates::chosen(tokenizer, template)?;
        let now = match templates.print_date() {
            true => pin_date(pins, Local::now().naive_local()),
            false => NaiveDateTime::default(),
        };
        Ok(Self(Encoder { allows_blank_completions: true, ..templates.encoder(tokenizer, now)? }))
    }

    /// `prompt` is text, or a list of messages. Without a template, those are joined.
    pub fn render(&self, prompt: &Value, completion: Option<&str>) -> Result<Example> {
        let sample =
            Sample::of_prompt(prompt, completion, self.0.template.is_none()).map_err(Error::Input)?;
        self.0.encode(sample, &mut Vec::new()).map_err(|rejection| match rejection {
            Rejection::Dropped(_) => Error::Input("the prompt is empty".into()),
            Rejection::Malformed(reason) | Rejection::Fatal(reason) => Error::Input(reason),
        })
    }

    /// As a row would be cut, and never dropped.
    pub fn cut(&self, example: &mut Example, settings: &DataSettings) {
        let settings = DataSettings { overlong: Overlong::Cut, ..settings.clone() };
        let _ = LengthLimits::new(&settings, self.0.tokenizer).fit(example, &mut Vec::new());
    }
}

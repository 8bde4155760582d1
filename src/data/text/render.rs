//! Tokens for text that comes from no file: a typed prompt, or a sampled answer that another model is to read.

use chrono::Local;
use serde_json::Value;

use super::{Encoder, Rejection, Templates, Tokenizer};
use crate::data::Example;
use crate::data::rows::Sample;
use crate::error::{Error, Result};

pub(crate) struct Renderer<'model>(Encoder<'model>);

impl<'model> Renderer<'model> {
    /// `template` is as in `data.template`.
    pub fn new(tokenizer: &'model Tokenizer, template: &str) -> Result<Self> {
        let encoder =
            Templates::chosen(tokenizer, template)?.encoder(tokenizer, Local::now().naive_local())?;
        Ok(Self(Encoder { takes_blank_answers: true, ..encoder }))
    }

    /// `prompt` is text, or a list of messages.
    pub fn render(&self, prompt: &Value, answer: Option<&str>) -> Result<Example> {
        let sample = Sample::of_prompt(prompt, answer).map_err(Error::Input)?;
        self.0.encode(sample, &mut Vec::new()).map_err(|rejection| match rejection {
            Rejection::Dropped(_) => Error::Input("the prompt is empty".into()),
            Rejection::Malformed(reason) | Rejection::Hopeless(reason) => Error::Input(reason),
        })
    }
}

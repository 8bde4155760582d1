//! Chooses the chat templates that `data.template` asks for.

use std::collections::BTreeMap;
use std::path::Path;

use chrono::{NaiveDateTime, SubsecRound};

use super::encode::Wrapping;
use super::{ChatTemplate, Encoder, Tokenizer};
use crate::error::{Error, Result, bad_input};
use crate::hub::Pins;
use crate::storage::{fingerprint, read_text};

const DATE_PIN: &str = "template date";

/// The chosen chat templates, not yet compiled.
pub(in crate::data) struct Templates {
    wrapping: Wrapping,
    /// The Jinja source of each template, by its name.
    sources: BTreeMap<String, String>,
}

impl Templates {
    pub fn chosen(tokenizer: &Tokenizer, choice: &str) -> Result<Self> {
        let own = &tokenizer.templates;
        let (wrapping, sources) = match choice {
            "none" => (Wrapping::Never, BTreeMap::new()),
            "auto" if !own.contains_key("default") => (Wrapping::Auto, BTreeMap::new()),
            "auto" => (Wrapping::Auto, own.clone()),
            "chat" if own.contains_key("default") => (Wrapping::Always, own.clone()),
            "chat" => bad_input!(
                "data.template is \"chat\", but the model has no chat template. Name a .jinja file"
            ),
            file if Path::new(file).is_file() => {
                (Wrapping::Auto, [("default".into(), read_text(Path::new(file))?)].into())
            }
            other => bad_input!(
                "data.template must be \"auto\", \"chat\", \"none\" or a file, and there is no file {other}"
            ),
        };
        Ok(Self { wrapping, sources })
    }

    pub fn fingerprint(&self) -> String {
        fingerprint(&(self.wrapping as u8, &self.sources))
    }

    /// Returns whether any template prints the current date.
    pub fn print_date(&self) -> bool {
        self.sources.values().any(|source| source.contains("strftime_now"))
    }

    /// Compiles the templates into an encoder. `now` is the time that they take for the present.
    pub fn encoder<'model>(
        &self,
        tokenizer: &'model Tokenizer,
        now: NaiveDateTime,
    ) -> Result<Encoder<'model>> {
        let compile = || ChatTemplate::compile(&self.sources, &tokenizer.named_tokens, now);
        let template = (!self.sources.is_empty()).then(compile).transpose();
        let template =
            template.map_err(|reason| Error::Input(format!("the chat template is not valid: {reason}")))?;
        Ok(Encoder { tokenizer, template, wrapping: self.wrapping, allows_blank_completions: false })
    }
}

/// Returns the time that this run's templates print. The first call pins it to `otherwise`.
pub(in crate::data) fn pin_date(pins: &Pins, otherwise: NaiveDateTime) -> NaiveDateTime {
    let now = pins.get(DATE_PIN).and_then(|text| text.parse().ok()).unwrap_or(otherwise.trunc_subsecs(0));
    pins.set(DATE_PIN, &format!("{now:?}"));
    now
}

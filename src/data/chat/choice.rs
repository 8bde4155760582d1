//! Chooses the chat templates that `data.template` asks for.

use std::path::Path;

use chrono::{NaiveDateTime, SubsecRound};
use serde_json::{Map, Value};

use super::as_sampled::TurnRepairs;
use super::dialect::Dialect;
use super::encode::Wrapping;
use super::jinja::bundled;
use super::jinja::bundled::bundled_template_names;
use super::jinja::files::{TemplateSources, read_templates};
use super::markers::{TemplateMarkers, TurnFormat};
use super::{ChatTemplate, Encoder, Tokenizer};
use crate::error::{Error, Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::old_runs::OldRule;
use crate::recipe::DataSettings;
use crate::reporter::Reporter;
use crate::storage::{fingerprint, read_text};

const DATE_PIN: &str = "template date";

/// The chosen chat templates, not yet compiled.
pub(crate) struct Templates {
    wrapping: Wrapping,
    pub sources: TemplateSources,
    /// The variables of `data.chat_template_kwargs`.
    variables: Map<String, Value>,
}

impl Templates {
    pub fn chosen(
        tokenizer: &Tokenizer,
        settings: &DataSettings,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let own = &tokenizer.templates;
        let wants_own =
            ["auto", "chat"].contains(&settings.template.as_str()) && !tokenizer.is_encoder_decoder;
        if let Some(error) = tokenizer.uncached_template.as_ref().filter(|_| wants_own && own.is_empty()) {
            return Err(error.clone());
        }
        let only = |source: String| TemplateSources::from([("default".into(), source)]);
        let (wrapping, sources) = match settings.template.as_str() {
            "none" => (Wrapping::Never, TemplateSources::new()),
            "auto" if !own.contains_key("default") => (Wrapping::Auto, TemplateSources::new()),
            "auto" => (Wrapping::Auto, own.clone()),
            "chat" if own.contains_key("default") => (Wrapping::Always, own.clone()),
            "chat" => bad_input!(
                "data.template is \"chat\", but the model has no chat template. Name \"chatml\", a model or a .jinja file"
            ),
            source if settings.has_inline_template() => (Wrapping::Auto, only(source.into())),
            file if Path::new(file).is_file() => (Wrapping::Auto, only(read_text(Path::new(file))?)),
            name if let Some(source) = bundled::source(name) => (Wrapping::Auto, only(source)),
            model => (Wrapping::Auto, lent_by(model, pins, report)?),
        };
        let wrapping = if wrapping == Wrapping::Auto && !settings.wrap_plain_prompts {
            Wrapping::OnlyMessages
        } else {
            wrapping
        };
        let variables = settings.chat_template_kwargs.clone().unwrap_or_default();
        if !variables.is_empty() && sources.is_empty() {
            bad_input!("data.chat_template_kwargs is set, but no chat template is in use");
        }
        let templates = Self { wrapping, sources, variables };
        if !pins.keeps(OldRule::NoNewChecks) {
            templates.refuse_misspelt_variables()?;
        }
        Ok(templates)
    }

    /// A variable that no template reads is harmless, unless the user has meant one that it does read.
    fn refuse_misspelt_variables(&self) -> Result<()> {
        for name in self.unused_variables() {
            if let Some(meant) =
                self.words().find(|word| strsim::normalized_damerau_levenshtein(word, name) >= 0.85)
            {
                bad_input!(
                    "the chat template does not read `{name}` of data.chat_template_kwargs. Did you mean `{meant}`?"
                );
            }
        }
        Ok(())
    }

    /// Returns the markers that the template puts around turns, or `None` if there is no template that can show them.
    pub fn markers(&self, tokenizer: &Tokenizer, pins: &Pins) -> Option<TemplateMarkers> {
        let encoder = self.encoder(tokenizer, NaiveDateTime::default()).ok()?.for_run(pins);
        TemplateMarkers::of(encoder.template.as_ref()?, encoder.repairs, tokenizer)
    }

    pub fn turn_format(&self, tokenizer: &Tokenizer, pins: &Pins) -> TurnFormat {
        self.markers(tokenizer, pins).map(|markers| markers.turn).unwrap_or_default()
    }

    /// Returns whether some template has the text of this token.
    pub fn prints(&self, tokenizer: &Tokenizer, token: u32) -> bool {
        let text = tokenizer.decode(&[token]);
        !text.trim().is_empty() && self.sources.values().any(|source| source.contains(&text))
    }

    /// Returns the variables of `data.chat_template_kwargs` that no template names.
    pub fn unused_variables(&self) -> impl Iterator<Item = &String> {
        self.variables.keys().filter(|name| self.words().all(|word| word != *name))
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        self.sources
            .values()
            .flat_map(|source| source.split(|letter: char| !letter.is_alphanumeric() && letter != '_'))
    }

    pub fn fingerprint(&self) -> String {
        fingerprint(&(self.wrapping as u8, &self.sources))
    }

    /// Returns whether any template prints the current date.
    pub(in crate::data) fn print_date(&self) -> bool {
        self.sources.values().any(|source| source.contains("strftime_now"))
    }

    /// Compiles the templates into an encoder. `now` is the time that they take for the present.
    pub(in crate::data) fn encoder<'model>(
        &self,
        tokenizer: &'model Tokenizer,
        now: NaiveDateTime,
    ) -> Result<Encoder<'model>> {
        let compile =
            || ChatTemplate::compile(&self.sources, &tokenizer.named_tokens, self.variables.clone(), now);
        let template = (!self.sources.is_empty()).then(compile).transpose();
        let template =
            template.map_err(|reason| Error::Input(format!("the chat template is not valid: {reason}")))?;
        Ok(Encoder {
            tokenizer,
            repairs: template
                .as_ref()
                .map(|template| TurnRepairs::of(template, tokenizer))
                .unwrap_or_default(),
            template,
            dialect: Dialect::default(),
            wrapping: self.wrapping,
            allows_blank_completions: false,
            allows_blank_prompts: false,
            keeps_lossy_rows: false,
            keeps_old_tokens: false,
            scores_whole_conversations: false,
            max_length: usize::MAX,
        })
    }
}

/// Returns whether a value of `data.template` names neither a file nor a model.
pub(crate) fn is_template_keyword(name: &str) -> bool {
    ["auto", "chat", "none"].into_iter().chain(bundled_template_names()).any(|keyword| keyword == name)
}

/// Returns the templates of the model with this folder or Hub id.
fn lent_by(model: &str, pins: &Pins, report: &dyn Reporter) -> Result<TemplateSources> {
    let path = Path::new(model);
    let may_be_hub_id = model.matches('/').count() == 1
        && !model.ends_with(".jinja")
        && !path.parent().is_some_and(Path::is_dir);
    if !path.is_dir() && !may_be_hub_id {
        let bundled: Vec<_> = bundled_template_names().map(|name| format!("{name:?}")).collect();
        bad_input!(
            "data.template must be \"auto\", \"chat\", \"none\", {}, a model or a file, and there is no file {model}",
            bundled.join(", ")
        );
    }
    let sources = read_templates(&Repo::model(model, None, "tokenizer_config.json", pins, report)?, report)?;
    if !sources.contains_key("default") {
        bad_input!("data.template names {model}, which has no chat template");
    }
    Ok(sources)
}

/// Returns the time that this run's templates print. The first call pins it to `otherwise`.
pub(in crate::data) fn pin_date(pins: &Pins, otherwise: NaiveDateTime) -> NaiveDateTime {
    let now = pins.get(DATE_PIN).and_then(|text| text.parse().ok()).unwrap_or(otherwise.trunc_subsecs(0));
    pins.set(DATE_PIN, &format!("{now:?}"));
    now
}

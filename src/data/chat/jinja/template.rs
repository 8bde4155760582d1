//! Renders chat templates as transformers does.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io;

use chrono::NaiveDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::Map;

use super::{limits, python};
use crate::data::rows::Message;
use crate::storage::with_newlines;

/// The limit on the instructions that one rendering may run. Real templates need a few hundred for each message.
const FUEL: u64 = 20_000_000;
/// This is twice the limit on a row. Tokenising takes some 70 bytes of memory for each byte of text.
const MAX_RENDERED_BYTES: usize = 8 << 20;

/// A compiled chat template, with its `tool_use` variant if the model has one.
pub(in crate::data) struct ChatTemplate {
    environment: Environment<'static>,
    has_tool_variant: bool,
    /// The variables that the recipe sets for every row.
    variables: Map<String, serde_json::Value>,
    /// The Jinja source of all variants.
    source: String,
    /// Whether the template prints a content only if that is a list of typed parts, as some for images do.
    needs_parts: bool,
}

/// The reason why a rendering failed.
#[derive(Debug)]
pub(in crate::data) enum RenderError {
    /// The template objects to this row.
    Row(String),
    /// The template is at fault, whatever the row.
    Template(String),
}

impl ChatTemplate {
    /// Compiles the templates in `sources`, which must have a `default`. `tokens` holds the special tokens by name,
    /// and `now` is the time that `strftime_now` prints.
    pub fn compile(
        sources: &BTreeMap<String, String>,
        tokens: &BTreeMap<String, String>,
        variables: Map<String, serde_json::Value>,
        now: NaiveDateTime,
    ) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let syntax = syntax.map_err(|error| error.to_string())?;
        environment.set_syntax(syntax.clone());
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        python::install(&mut environment);
        limits::install(&mut environment);

        environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            write!(text, "{}", now.format(format)).map(|()| text).map_err(Error::from)
        });
        for (name, token) in tokens {
            environment.add_global(name.clone(), token.clone());
        }

        for (name, source) in
            sources.iter().filter(|(name, _)| ["default", "tool_use"].contains(&name.as_str()))
        {
            // Jinja reads every kind of line end as a newline.
            let source =
                limits::with_checks(&without_generation_tags(&with_newlines(source)), syntax.clone())?;
            environment.add_template_owned(name.clone(), source).map_err(|error| describe(&error))?;
        }
        let source = sources.values().cloned().collect();
        let has_tool_variant = sources.contains_key("tool_use");
        let mut template = Self { environment, has_tool_variant, variables, source, needs_parts: false };
        let question = Message::new("user", "zrlquestionx");
        let prints = |message| {
            template
                .render(&[&[message]], &Map::new(), true)
                .is_ok_and(|text| text.contains(question.content()))
        };
        template.needs_parts =
            template.has_text("image") && !prints(question.clone()) && prints(question.with_parts());
        Ok(template)
    }

    pub(in crate::data::chat) fn has_text(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    /// Returns whether the source names `key` as an attribute or as a string, and so may read it from a message.
    pub(in crate::data::chat) fn mentions(&self, key: &str) -> bool {
        self.source.match_indices(key).any(|(start, _)| {
            let after = &self.source[start + key.len()..];
            self.source[..start].ends_with(['.', '\'', '"'])
                && !after.starts_with(|next: char| next.is_alphanumeric() || next == '_')
        })
    }

    /// Returns whether the source compares a message's role with `role`, as in `message.role == 'developer'`.
    pub(in crate::data::chat) fn compares_role_with(&self, role: &str) -> bool {
        ['\'', '"'].iter().any(|quote| {
            self.source.match_indices(&format!("{quote}{role}{quote}")).any(|(start, _)| {
                let tag = self.source[..start].rsplit(['{', '\n']).next().unwrap_or_default();
                tag.contains("role")
            })
        })
    }

    /// Renders the concatenation of `messages`, with `arguments` as further variables.
    pub fn render(
        &self,
        messages: &[&[Message]],
        arguments: &Map<String, serde_json::Value>,
        generation_prompt: bool,
    ) -> Result<String, RenderError> {
        let messages = messages.iter().copied().flatten().map(|message| {
            match self.needs_parts || message.images() > 0 {
                true => Value::from(Serde(&message.with_parts().0)),
                false => Value::from(Serde(&message.0)),
            }
        });
        let mut context = BTreeMap::from([("tools", Value::from(())), ("documents", Value::from(()))]);
        // A row's own variables win over the recipe's, unless the row leaves one null.
        for (name, value) in self.variables.iter().chain(arguments) {
            if !value.is_null() || !self.variables.contains_key(name) {
                context.insert(name, Value::from(Serde(value)));
            }
        }
        context.insert("messages", messages.collect());
        context.insert("add_generation_prompt", generation_prompt.into());

        let name = if self.has_tool_variant && !context["tools"].is_none() { "tool_use" } else { "default" };
        let mut output = BoundedWriter(Vec::new());
        let template = self.environment.get_template(name);
        match template
            .and_then(|template| template.render_captured_to(Value::from(context), &mut output).map(drop))
        {
            Ok(()) => String::from_utf8(output.0).map_err(|error| RenderError::Template(error.to_string())),
            Err(error) if error.kind() == ErrorKind::WriteFailure => Err(RenderError::Template(format!(
                "the chat template was stopped: it renders more than the limit of {} MiB",
                MAX_RENDERED_BYTES >> 20
            ))),
            Err(error) if error.kind() == ErrorKind::OutOfFuel => {
                Err(RenderError::Template("the chat template runs without end, and was stopped".into()))
            }
            Err(error) if error.detail().is_some_and(|detail| detail.starts_with(limits::TOO_LARGE)) => {
                Err(RenderError::Template(format!("the chat template was stopped: {}", describe(&error))))
            }
            Err(error) => Err(RenderError::Row(format!("the chat template fails: {}", describe(&error)))),
        }
    }
}

fn describe(error: &Error) -> String {
    let reason = error.detail().map_or_else(|| error.kind().to_string(), Into::into);
    format!("{reason} (its line {})", error.line().unwrap_or(1))
}

/// Replaces `{% generation %}`, which only marks text for transformers, by `{% with %}`, which scopes and trims in
/// the same way.
fn without_generation_tags(source: &str) -> String {
    let rename = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        if matches!(tag, Some("generation" | "endgeneration")) {
            piece.replacen("generation", "with", 1)
        } else {
            piece.into()
        }
    };
    source.split("{%").map(rename).collect::<Vec<_>>().join("{%")
}

/// A buffer that fails once it would exceed `MAX_RENDERED_BYTES`.
struct BoundedWriter(Vec<u8>);

impl io::Write for BoundedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_RENDERED_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

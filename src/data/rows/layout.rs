//! Which column plays which part.

use std::fmt;

use super::finder::*;
use super::kind::RowKind;
use super::label::LABEL;
use crate::data::DataKind;
use crate::recipe::Columns;

#[derive(Clone, Debug)]
pub(in crate::data) struct RowLayout {
    pub kind: RowKind,
    /// Alpaca's: it follows the instruction.
    pub input: Option<String>,
    /// Alpaca's: earlier exchanges, as pairs of texts.
    pub history: Option<String>,
    pub system: Option<String>,
    pub tools: Option<String>,
    pub template_arguments: Option<String>,
    pub label: Option<String>,
    pub(super) ignored: Vec<String>,
}

impl RowLayout {
    pub fn detect(columns: &[String], given: &Columns, purpose: DataKind) -> Result<Self, String> {
        let mut finder = ColumnFinder::new(columns);
        let keys =
            ["prompt", "chosen", "rejected", "completion", "messages", "text", "system", "input", "tools"];
        let Columns { prompt, chosen, rejected, completion, messages, text, system, input, tools, .. } =
            given;
        let mut named =
            [prompt, chosen, rejected, completion, messages, text, system, input, tools].map(Clone::clone);
        for (key, name) in keys.iter().zip(&mut named) {
            *name = name.as_deref().map(|name| finder.given(key, name)).transpose()?;
        }
        let [prompt, chosen, rejected, completion, messages, text, system, mut input, tools] = named;

        // A part that the recipe names settles the shape, whatever else the file has.
        let named_single = chosen.is_none() && (completion.is_some() || text.is_some());
        let chosen = if chosen.is_some() || (named_single && rejected.is_none()) {
            chosen
        } else {
            finder.side(&CHOSEN)?
        };
        let rejected =
            if rejected.is_some() || chosen.is_none() { rejected } else { finder.side(&REJECTED)? };
        let kind = if let (Some(text), None) = (&text, &chosen) {
            RowKind::Text { text: text.clone() }
        } else if let (Some(messages), None, None) = (&messages, &chosen, &completion) {
            RowKind::Conversation { messages: messages.clone() }
        } else {
            let prompt =
                prompt.or(messages).map_or_else(|| finder.first(&PROMPT), |prompt| Ok(Some(prompt)))?;
            if prompt.as_deref().is_some_and(is_instruction) && input.is_none() {
                input = finder.first(&INPUT)?;
            }
            finder.kind(prompt, chosen, rejected, completion, purpose)?
        };
        let is_pair = matches!(kind, RowKind::Pair { rejected: Some(_), .. });
        if purpose == DataKind::Pairs && !is_pair {
            let lacking =
                if matches!(kind, RowKind::Pair { .. }) { "rejected" } else { "chosen and rejected" };
            return Err(finder.lacks(&format!("the {lacking} answers"), purpose));
        }
        let mut label = None;
        if purpose == DataKind::Labelled && !is_pair {
            let found = finder.part("label", &given.label, &LABEL)?;
            label = Some(found.ok_or_else(|| finder.lacks("the label, good or bad,", purpose))?);
        }
        Self::with_optional_columns(kind, [input, system, tools, label], finder)
    }

    pub fn of_prompts(columns: &[String], given: &Columns) -> Result<Self, String> {
        let mut finder = ColumnFinder::new(columns);
        let mut named = |key, name| finder.part(key, name, &[]);
        let (mut input, system, tools) =
            (named("input", &given.input)?, named("system", &given.system)?, named("tools", &given.tools)?);
        let names = [&PROMPT[..], &MESSAGES, &INPUT].concat();
        let prompt = finder.part("prompt", &given.prompt.clone().or(given.messages.clone()), &names)?;
        let prompt = prompt.ok_or_else(|| finder.lacks("the prompt", DataKind::Prompts))?;
        if is_instruction(&prompt) && input.is_none() {
            input = finder.first(&INPUT)?;
        }
        Self::with_optional_columns(RowKind::Prompt { prompt }, [input, system, tools, None], finder)
    }

    /// Adds the parts that any shape may have.
    fn with_optional_columns(
        kind: RowKind,
        [input, system, tools, label]: [Option<String>; 4],
        mut finder: ColumnFinder,
    ) -> Result<Self, String> {
        let mut optional = |named: Option<String>, names: &[&str]| {
            named.map_or_else(|| finder.first(names), |name| Ok(Some(name)))
        };
        let (system, tools) = (optional(system, &SYSTEM)?, optional(tools, &["tools"])?);
        let (history, template_arguments) =
            (optional(None, &["history"])?, optional(None, &["chattemplatekwargs"])?);
        let mut layout =
            Self { kind, input, history, system, tools, template_arguments, label, ignored: Vec::new() };
        let used = layout.columns();
        let is_index = |name: &str| {
            name.trim().is_empty() || name.starts_with("Unnamed: ") || name.starts_with("__index")
        };
        layout.ignored =
            finder.all.iter().filter(|name| !used.contains(name) && !is_index(name)).cloned().collect();
        Ok(layout)
    }

    pub fn of_translations(
        columns: &[String],
        languages: &[String; 2],
        purpose: DataKind,
    ) -> Result<Self, String> {
        let Some(column) = columns.iter().find(|name| simplify(name) == TRANSLATION).cloned() else {
            return Err(format!(
                "data.languages needs a `{TRANSLATION}` column, and the columns are {}",
                quoted(columns)
            ));
        };
        if matches!(purpose, DataKind::Pairs | DataKind::Labelled | DataKind::Prompts) {
            return Err(
                "translations have no rejected answers or labels: train on them with `zrl sft`".into()
            );
        }
        let ignored = columns.iter().filter(|name| **name != column).cloned().collect();
        let (input, history, system, tools, template_arguments, label) = Default::default();
        let kind = RowKind::Translation { column, languages: languages.clone() };
        Ok(Self { kind, input, history, system, tools, template_arguments, label, ignored })
    }

    /// The columns in use.
    pub fn columns(&self) -> Vec<String> {
        let kept = self.ignored.iter().filter(|_| matches!(self.kind, RowKind::Prompt { .. }));
        self.parts().into_iter().map(|(_, column)| column).chain(kept).cloned().collect()
    }

    pub fn has_implicit_prompt(&self) -> bool {
        matches!(self.kind, RowKind::Pair { prompt: None, .. })
    }

    /// The column of the first or second answer.
    pub fn completion_column(&self, side: usize) -> Option<&String> {
        self.parts().into_iter().filter(|(part, _)| *part != "prompt").nth(side).map(|(_, column)| column)
    }

    fn parts(&self) -> Vec<(&'static str, &String)> {
        let main = match &self.kind {
            RowKind::Pair { prompt, chosen, rejected } => {
                vec![("prompt", prompt.as_ref()), ("chosen", Some(chosen)), ("rejected", rejected.as_ref())]
            }
            RowKind::Completion { prompt, completion } => {
                vec![("prompt", Some(prompt)), ("completion", Some(completion))]
            }
            RowKind::Translation { column, .. } => vec![("translation", Some(column))],
            RowKind::Conversation { messages } => vec![("messages", Some(messages))],
            RowKind::Text { text } => vec![("text", Some(text))],
            RowKind::Prompt { prompt } => vec![("prompt", Some(prompt))],
        };
        let optional = [
            ("input", &self.input),
            ("history", &self.history),
            ("system", &self.system),
            ("tools", &self.tools),
            ("template arguments", &self.template_arguments),
            ("label", &self.label),
        ];
        let parts = main.into_iter().chain(optional.map(|(part, column)| (part, column.as_ref())));
        parts.filter_map(|(part, column)| Some((part, column?))).collect()
    }
}

impl fmt::Display for RowLayout {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let is_named = |column: &str, name: &str| simplify(column) == name;
        let kind = match &self.kind {
            RowKind::Pair { prompt: None, .. } => "pairs with an implicit prompt",
            RowKind::Pair { chosen, .. } if is_named(chosen, "preferredoutput") => "pairs in OpenAI's layout",
            RowKind::Pair { prompt: Some(prompt), .. } if is_named(prompt, "conversations") => {
                "ShareGPT pairs"
            }
            RowKind::Pair { .. } if self.input.is_some() => "Alpaca pairs",
            RowKind::Pair { .. } => "pairs",
            RowKind::Completion { .. } if self.input.is_some() => "Alpaca instructions",
            RowKind::Completion { .. } => "prompts and completions",
            RowKind::Conversation { messages } if is_named(messages, "conversations") => {
                "ShareGPT conversations"
            }
            RowKind::Translation { .. } => "translations",
            RowKind::Conversation { .. } => "conversations",
            RowKind::Text { .. } => "plain text",
            RowKind::Prompt { .. } => "prompts",
        };
        let parts: Vec<_> =
            self.parts().iter().map(|(part, column)| format!("{part} = `{column}`")).collect();
        write!(out, "{kind} ({})", parts.join(", "))?;
        if !self.ignored.is_empty() {
            let outcome = if matches!(self.kind, RowKind::Prompt { .. }) { "keeping" } else { "ignoring" };
            write!(out, ", {outcome} {}", quoted(&self.ignored))?;
        }
        Ok(())
    }
}

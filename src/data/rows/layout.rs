//! Detects a file's layout: the kind of its rows, and the role of each column.

use std::fmt;

use super::contest::Verdict;
use super::finder::*;
use super::kind::RowKind;
use super::label::LABEL;
use super::names::{quoted, simplify};
use crate::data::DataKind;
use crate::recipe::Columns;

/// The role of each column of a file. Every `String` is the name of a column.
#[derive(Clone, Debug)]
pub(in crate::data) struct RowLayout {
    pub kind: RowKind,
    /// Alpaca's input, which is appended to the prompt.
    pub input: Option<String>,
    /// Whether the prompt may hold the input already, as a column that is not called an instruction often does.
    pub prompt_may_hold_input: bool,
    /// Alpaca's history, which holds the earlier exchanges as pairs of texts.
    pub history: Option<String>,
    pub system: Option<String>,
    pub tools: Option<String>,
    /// Extra variables for the chat template, from `chat_template_kwargs`.
    pub template_arguments: Option<String>,
    pub label: Option<String>,
    /// The amount by which a reward model should score a pair's chosen completion higher.
    pub margin: Option<String>,
    /// The columns that have no role, apart from index columns.
    pub(super) ignored: Vec<String>,
}

/// The optional columns that are known before `RowLayout::with_optional_columns` looks for the rest.
struct OptionalColumns {
    input: Option<String>,
    system: Option<String>,
    tools: Option<String>,
    label: Option<String>,
    margin: Option<String>,
}

impl RowLayout {
    /// Returns the layout of rows that have completions. `given` is `data.columns`, which overrides the detection.
    pub fn detect(columns: &[String], given: &Columns, purpose: DataKind) -> Result<Self, String> {
        let mut finder = ColumnFinder::new(columns);
        let mut named = |key, name| finder.for_role(key, name, &[]);
        let prompt = named("prompt", &given.prompt)?;
        let chosen = named("chosen", &given.chosen)?;
        let rejected = named("rejected", &given.rejected)?;
        let completion = named("completion", &given.completion)?;
        let messages = named("messages", &given.messages)?;
        let text = named("text", &given.text)?;
        let system = named("system", &given.system)?;
        let input = named("input", &given.input)?;
        let tools = named("tools", &given.tools)?;
        let contest = finder.contest(given)?;

        // A column that the recipe names settles the kind of row, whatever else the file has.
        let named_single = chosen.is_none() && (completion.is_some() || text.is_some());
        let chosen = if chosen.is_some() || contest.is_some() || (named_single && rejected.is_none()) {
            chosen
        } else {
            finder.side(&CHOSEN)?
        };
        let rejected =
            if rejected.is_some() || chosen.is_none() { rejected } else { finder.side(&REJECTED)? };
        let kind = if let Some(contest) = contest {
            let names = [&PROMPT[..], &MESSAGES, &INPUT].concat();
            let prompt =
                prompt.or(messages).map_or_else(|| finder.first(&names), |prompt| Ok(Some(prompt)))?;
            RowKind::Contest { prompt, contest }
        } else if let (Some(text), None) = (&text, &chosen) {
            RowKind::Text { text: text.clone() }
        } else if let (Some(messages), None, None) = (&messages, &chosen, &completion) {
            match rejected.filter(|_| purpose != DataKind::Completions) {
                Some(rejected) => RowKind::LastTurnChosen { messages: messages.clone(), rejected },
                None => RowKind::Conversation { messages: messages.clone() },
            }
        } else {
            let prompt =
                prompt.or(messages).map_or_else(|| finder.first(&PROMPT), |prompt| Ok(Some(prompt)))?;
            finder.kind(prompt, chosen, rejected, completion, purpose)?
        };

        // Bedrock puts a pair inside a conversation's last turn, so only its rows can tell.
        if purpose.needs_pairs() && !kind.is_pair() && !matches!(kind, RowKind::Conversation { .. }) {
            let lacking =
                if matches!(kind, RowKind::Pair { .. }) { "rejected" } else { "chosen and rejected" };
            return Err(finder.lacks(&format!("the {lacking} completions"), purpose));
        }
        let label = match purpose {
            _ if kind.is_pair() => None,
            DataKind::Labelled => {
                let found = finder.for_role("label", &given.label, &LABEL)?;
                Some(found.ok_or_else(|| finder.lacks("the label, good or bad,", purpose))?)
            }
            // Beside plain text, a label is a class, and no verdict on a completion. `labels` are often token ids.
            DataKind::Completions | DataKind::Either if !matches!(kind, RowKind::Text { .. }) => {
                finder.for_role("label", &given.label, &LABEL[..LABEL.len() - 1])?
            }
            _ => None,
        };
        let margin = match purpose {
            DataKind::PairsWithMargins => finder.for_role("margin", &given.margin, &["margin"])?,
            _ => None,
        };
        Self::with_optional_columns(
            kind,
            OptionalColumns { input, system, tools, label, margin },
            given,
            finder,
        )
    }

    /// Returns the message for a file with these columns whose rows turn out not to be pairs.
    pub fn lacks_pairs(columns: &[String]) -> String {
        ColumnFinder::new(columns).lacks("the chosen and rejected completions", DataKind::Pairs)
    }

    /// Returns the layout of rows that are read only for their prompts, as in GRPO.
    pub fn of_prompts(columns: &[String], given: &Columns) -> Result<Self, String> {
        let mut finder = ColumnFinder::new(columns);
        let mut named = |key, name| finder.for_role(key, name, &[]);
        let input = named("input", &given.input)?;
        let system = named("system", &given.system)?;
        let tools = named("tools", &given.tools)?;

        let names = [&PROMPT[..], &MESSAGES, &INPUT].concat();
        let prompt = finder.for_role("prompt", &given.prompt.clone().or(given.messages.clone()), &names)?;
        let prompt = prompt.ok_or_else(|| finder.lacks("the prompt", DataKind::Prompts))?;
        Self::with_optional_columns(
            RowKind::Prompt { prompt },
            OptionalColumns { input, system, tools, label: None, margin: None },
            given,
            finder,
        )
    }

    /// Takes the column of completions from among those that a layout of prompts passes on. Names such as `answer` and
    /// `solution` do not count, since they hold what a completion is compared with.
    pub fn take_completion(&mut self, given: &Columns) -> Result<Option<String>, String> {
        let names = ["completion", "output", "response", "reply", "assistant"];
        let column = ColumnFinder::new(&self.ignored).for_role("completion", &given.completion, &names)?;
        self.ignored.retain(|name| Some(name) != column.as_ref());
        Ok(column)
    }

    /// Completes a layout with the optional columns that any kind of row may have.
    fn with_optional_columns(
        kind: RowKind,
        OptionalColumns { input, system, tools, label, margin }: OptionalColumns,
        given: &Columns,
        mut finder: ColumnFinder,
    ) -> Result<Self, String> {
        let prompt = match &kind {
            RowKind::Pair { prompt, .. } | RowKind::Contest { prompt, .. } => prompt.as_deref(),
            RowKind::Completion { prompt, .. } | RowKind::Prompt { prompt } => Some(prompt.as_str()),
            _ => None,
        };
        let prompt = prompt.filter(|name| !names_messages(name) && given.input.is_none());
        let input = if prompt.is_some() { finder.first(&INPUT)? } else { input };
        let prompt_may_hold_input = input.is_some() && prompt.is_some_and(|name| !is_instruction(name));
        // These two names mean tools only in the vendors' formats, which have a column of messages.
        let has_messages = finder.all.iter().any(|name| names_messages(name));
        let tool_names: &[&str] =
            if has_messages { &["tools", "toolconfig", "functions"] } else { &["tools"] };

        let mut optional = |named: Option<String>, names: &[&str]| {
            named.map_or_else(|| finder.first(names), |name| Ok(Some(name)))
        };
        let system = optional(system, &SYSTEM)?;
        let tools = optional(tools, tool_names)?;
        let history = finder.first(&["history"])?;
        let template_arguments = finder.first(&["chattemplatekwargs"])?;

        let mut layout = Self {
            kind,
            input,
            prompt_may_hold_input,
            history,
            system,
            tools,
            template_arguments,
            label,
            margin,
            ignored: Vec::new(),
        };
        let used = layout.columns();
        let is_index = |name: &str| {
            name.trim().is_empty() || name.starts_with("Unnamed: ") || name.starts_with("__index")
        };
        layout.ignored =
            finder.all.iter().filter(|name| !used.contains(name) && !is_index(name)).cloned().collect();
        Ok(layout)
    }

    /// Returns the layout of rows with a `translation` column. `languages` holds the source and the target language.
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
        if purpose.needs_pairs() || matches!(purpose, DataKind::Labelled | DataKind::Prompts) {
            return Err(
                "translations have no rejected completions or labels: train on them with `zrl sft`".into()
            );
        }
        Ok(Self {
            kind: RowKind::Translation { column: column.clone(), languages: languages.clone() },
            input: None,
            prompt_may_hold_input: false,
            history: None,
            system: None,
            tools: None,
            template_arguments: None,
            label: None,
            margin: None,
            ignored: columns.iter().filter(|name| **name != column).cloned().collect(),
        })
    }

    /// Returns the columns in use. For prompts, that includes those which are passed on to the reward functions.
    pub fn columns(&self) -> Vec<String> {
        let kept = self.ignored.iter().filter(|_| matches!(self.kind, RowKind::Prompt { .. }));
        self.roles().into_iter().map(|(_, column)| column).chain(kept).cloned().collect()
    }

    pub fn columns_with_roles(&self) -> Vec<String> {
        self.roles().into_iter().map(|(_, column)| column.clone()).collect()
    }

    pub fn has_implicit_prompt(&self) -> bool {
        matches!(self.kind, RowKind::Pair { prompt: None, .. } | RowKind::Contest { prompt: None, .. })
    }

    /// Returns the column of the first completion (`side` 0) or of the second (`side` 1).
    pub fn completion_column(&self, side: usize) -> Option<&String> {
        self.roles().into_iter().filter(|(role, _)| *role != "prompt").nth(side).map(|(_, column)| column)
    }

    /// Returns each role that has a column, with that column.
    fn roles(&self) -> Vec<(&'static str, &String)> {
        let main = match &self.kind {
            RowKind::Pair { prompt, chosen, rejected } => {
                vec![("prompt", prompt.as_ref()), ("chosen", Some(chosen)), ("rejected", rejected.as_ref())]
            }
            RowKind::Contest { prompt, contest } => {
                let [first, second] = &contest.sides;
                let mut roles = vec![
                    ("prompt", prompt.as_ref()),
                    ("response_a", Some(first)),
                    ("response_b", Some(second)),
                ];
                match &contest.verdict {
                    Verdict::Winner(column) => roles.push(("winner", Some(column))),
                    Verdict::Flags(columns) => {
                        roles.extend(columns.iter().map(|column| ("winner", Some(column))))
                    }
                }
                roles.extend(contest.models.iter().flatten().map(|column| ("model", Some(column))));
                roles
            }
            RowKind::LastTurnChosen { messages, rejected } => {
                vec![("messages", Some(messages)), ("rejected", Some(rejected))]
            }
            RowKind::Ranked { prompt, completions } => {
                vec![("prompt", Some(prompt)), ("completions", Some(completions))]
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
            ("margin", &self.margin),
        ];
        let roles = main.into_iter().chain(optional.map(|(role, column)| (role, column.as_ref())));
        roles.filter_map(|(role, column)| Some((role, column?))).collect()
    }
}

impl RowLayout {
    /// Returns the layout in words. `images` are the columns that a vision tower reads.
    pub fn describe(&self, images: &[String]) -> String {
        let is_named = |column: &str, name: &str| simplify(column) == name;
        let kind = match &self.kind {
            RowKind::Pair { prompt: None, .. } => "pairs with an implicit prompt",
            RowKind::Pair { chosen, .. } if is_named(chosen, "preferredoutput") => "pairs in OpenAI's layout",
            RowKind::Pair { prompt: Some(prompt), .. } if is_named(prompt, "conversations") => {
                "ShareGPT pairs"
            }
            RowKind::Pair { .. } if self.input.is_some() => "Alpaca pairs",
            RowKind::Pair { .. } => "pairs",
            RowKind::Contest { .. } => "pairs with a winner",
            RowKind::LastTurnChosen { .. } => "conversations whose last turn is chosen",
            RowKind::Ranked { .. } => "pairs in Gemini's layout",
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
        let mut roles: Vec<_> =
            self.roles().iter().map(|(role, column)| format!("{role} = `{column}`")).collect();
        roles.extend(images.iter().map(|column| format!("images = `{column}`")));
        let mut words = format!("{kind} ({})", roles.join(", "));
        let ignored: Vec<_> = self.ignored.iter().filter(|name| !images.contains(name)).cloned().collect();
        if !ignored.is_empty() {
            let outcome = if matches!(self.kind, RowKind::Prompt { .. }) { "keeping" } else { "ignoring" };
            words += &format!(", {outcome} {}", quoted(&ignored));
        }
        words
    }
}

impl fmt::Display for RowLayout {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.describe(&[]))
    }
}

//! Which column plays which part.

use std::fmt;

use crate::data::Purpose;
use crate::recipe::Columns;

/// Words that a header may add without changing its meaning, as in `Chosen Response`.
const ANSWER_NOUNS: [&str; 10] = [
    "response",
    "responses",
    "completion",
    "answer",
    "output",
    "text",
    "reply",
    "message",
    "messages",
    "conversation",
];
const CHOSEN: [&str; 5] = ["chosen", "accepted", "accept", "preferred", "winner"];
const REJECTED: [&str; 7] =
    ["rejected", "reject", "nonpreferred", "dispreferred", "unpreferred", "notchosen", "loser"];

/// Names for the other parts, the most trusted first.
const PROMPT: [&str; 14] = [
    "prompt",
    "prompts",
    "prompttext",
    "promptmessages",
    "userprompt",
    "userinput",
    "usermessage",
    "instruction",
    "instructions",
    "question",
    "questiontext",
    "query",
    "problem",
    "user",
];
const INPUT: [&str; 3] = ["input", "inputs", "context"];
const COMPLETION: [&str; 8] =
    ["completion", "output", "response", "solution", "answer", "target", "reply", "assistant"];
const MESSAGES: [&str; 6] = ["messages", "conversations", "conversation", "chat", "dialog", "dialogue"];
const TRANSLATION: &str = "translation";
const SYSTEM: [&str; 3] = ["system", "systemprompt", "systemmessage"];

#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) enum Shape {
    /// Without a prompt, it is the start that the two sides share.
    Pair {
        prompt: Option<String>,
        chosen: String,
        rejected: Option<String>,
    },
    Completion {
        prompt: String,
        completion: String,
    },
    /// One cell has the text in each language.
    Translation {
        column: String,
        languages: [String; 2],
    },
    Conversation {
        messages: String,
    },
    Text {
        text: String,
    },
}

#[derive(Clone, Debug)]
pub(in crate::data) struct Layout {
    pub shape: Shape,
    /// Alpaca's: it follows the instruction.
    pub input: Option<String>,
    /// Alpaca's: earlier exchanges, as pairs of texts.
    pub history: Option<String>,
    pub system: Option<String>,
    pub tools: Option<String>,
    pub template_arguments: Option<String>,
    pub(super) ignored: Vec<String>,
}

impl Layout {
    pub fn detect(columns: &[String], given: &Columns, purpose: Purpose) -> Result<Self, String> {
        let mut finder =
            Finder { all: columns, free: columns.iter().map(|name| (name, simplify(name))).collect() };
        let keys =
            ["prompt", "chosen", "rejected", "completion", "messages", "text", "system", "input", "tools"];
        let Columns { prompt, chosen, rejected, completion, messages, text, system, input, tools } = given;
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
        let shape = if let (Some(text), None) = (&text, &chosen) {
            Shape::Text { text: text.clone() }
        } else if let (Some(messages), None, None) = (&messages, &chosen, &completion) {
            Shape::Conversation { messages: messages.clone() }
        } else {
            let prompt =
                prompt.or(messages).map_or_else(|| finder.first(&PROMPT), |prompt| Ok(Some(prompt)))?;
            let is_alpaca = prompt
                .as_deref()
                .is_some_and(|name| ["instruction", "instructions", "question"].contains(&&*simplify(name)));
            if is_alpaca && input.is_none() {
                input = finder.first(&INPUT)?;
            }
            finder.shape(prompt, chosen, rejected, completion, purpose)?
        };
        if purpose == Purpose::Pairs && !matches!(shape, Shape::Pair { rejected: Some(_), .. }) {
            let lacking =
                if matches!(shape, Shape::Pair { .. }) { "rejected" } else { "chosen and rejected" };
            return Err(finder.lacks(&format!("the {lacking} answers"), purpose));
        }
        let mut optional = |named: Option<String>, names: &[&str]| {
            named.map_or_else(|| finder.first(names), |name| Ok(Some(name)))
        };
        let (system, tools) = (optional(system, &SYSTEM)?, optional(tools, &["tools"])?);
        let (history, template_arguments) =
            (optional(None, &["history"])?, optional(None, &["chattemplatekwargs"])?);
        let mut layout =
            Self { shape, input, history, system, tools, template_arguments, ignored: Vec::new() };
        let used = layout.columns();
        let is_index = |name: &str| {
            name.trim().is_empty() || name.starts_with("Unnamed: ") || name.starts_with("__index")
        };
        layout.ignored =
            columns.iter().filter(|name| !used.contains(name) && !is_index(name)).cloned().collect();
        Ok(layout)
    }

    pub fn of_translations(
        columns: &[String],
        languages: &[String; 2],
        purpose: Purpose,
    ) -> Result<Self, String> {
        let Some(column) = columns.iter().find(|name| simplify(name) == TRANSLATION).cloned() else {
            return Err(format!(
                "data.languages needs a `{TRANSLATION}` column, and the columns are {}",
                quoted(columns)
            ));
        };
        if purpose == Purpose::Pairs {
            return Err("translations have no rejected answers: train on them with `zrl sft`".into());
        }
        let ignored = columns.iter().filter(|name| **name != column).cloned().collect();
        let (input, history, system, tools, template_arguments) = Default::default();
        let shape = Shape::Translation { column, languages: languages.clone() };
        Ok(Self { shape, input, history, system, tools, template_arguments, ignored })
    }

    /// The columns in use.
    pub fn columns(&self) -> Vec<String> {
        self.parts().into_iter().map(|(_, column)| column.clone()).collect()
    }

    pub fn has_implicit_prompt(&self) -> bool {
        matches!(self.shape, Shape::Pair { prompt: None, .. })
    }

    /// The column of the first or second answer.
    pub fn answer_column(&self, side: usize) -> Option<&String> {
        self.parts().into_iter().filter(|(part, _)| *part != "prompt").nth(side).map(|(_, column)| column)
    }

    fn parts(&self) -> Vec<(&'static str, &String)> {
        let main = match &self.shape {
            Shape::Pair { prompt, chosen, rejected } => {
                vec![("prompt", prompt.as_ref()), ("chosen", Some(chosen)), ("rejected", rejected.as_ref())]
            }
            Shape::Completion { prompt, completion } => {
                vec![("prompt", Some(prompt)), ("completion", Some(completion))]
            }
            Shape::Translation { column, .. } => vec![("translation", Some(column))],
            Shape::Conversation { messages } => vec![("messages", Some(messages))],
            Shape::Text { text } => vec![("text", Some(text))],
        };
        let optional = [
            ("input", &self.input),
            ("history", &self.history),
            ("system", &self.system),
            ("tools", &self.tools),
            ("template arguments", &self.template_arguments),
        ];
        let parts = main.into_iter().chain(optional.map(|(part, column)| (part, column.as_ref())));
        parts.filter_map(|(part, column)| Some((part, column?))).collect()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let is_named = |column: &str, name: &str| simplify(column) == name;
        let shape = match &self.shape {
            Shape::Pair { prompt: None, .. } => "pairs with an implicit prompt",
            Shape::Pair { chosen, .. } if is_named(chosen, "preferredoutput") => "pairs in OpenAI's layout",
            Shape::Pair { prompt: Some(prompt), .. } if is_named(prompt, "conversations") => "ShareGPT pairs",
            Shape::Pair { .. } if self.input.is_some() => "Alpaca pairs",
            Shape::Pair { .. } => "pairs",
            Shape::Completion { .. } if self.input.is_some() => "Alpaca instructions",
            Shape::Completion { .. } => "prompts and completions",
            Shape::Conversation { messages } if is_named(messages, "conversations") => {
                "ShareGPT conversations"
            }
            Shape::Translation { .. } => "translations",
            Shape::Conversation { .. } => "conversations",
            Shape::Text { .. } => "plain text",
        };
        let parts: Vec<_> =
            self.parts().iter().map(|(part, column)| format!("{part} = `{column}`")).collect();
        write!(out, "{shape} ({})", parts.join(", "))?;
        if !self.ignored.is_empty() {
            write!(out, ", ignoring {}", quoted(&self.ignored))?;
        }
        Ok(())
    }
}

/// Hands out each column once.
struct Finder<'columns> {
    all: &'columns [String],
    free: Vec<(&'columns String, String)>,
}

impl Finder<'_> {
    fn shape(
        &mut self,
        prompt: Option<String>,
        chosen: Option<String>,
        rejected: Option<String>,
        completion: Option<String>,
        purpose: Purpose,
    ) -> Result<Shape, String> {
        let is_named = completion.is_some();
        let messages = self.first(&MESSAGES)?;
        let prompt = if prompt.is_none() && messages.is_none() { self.first(&INPUT)? } else { prompt };
        // Elsewhere, `source` says where a row came from.
        let is_sourced =
            prompt.is_none() && messages.is_none() && self.all.iter().any(|name| simplify(name) == "target");
        let prompt = if is_sourced { self.first(&["source"])? } else { prompt };
        if let Some(chosen) = chosen {
            let prompt = prompt.or(messages);
            if prompt.is_none() && rejected.is_none() {
                return Err(self.lacks("the prompt", purpose));
            }
            return Ok(Shape::Pair { prompt, chosen, rejected });
        }
        let completion = if completion.is_some() { completion } else { self.first(&COMPLETION)? };
        match (prompt, messages, completion, self.first(&["text"])?) {
            // The columns from which a conversation was made are often left beside it.
            (Some(_), Some(messages), Some(completion), _)
                if !is_named && simplify(&completion) != "completion" =>
            {
                Ok(Shape::Conversation { messages })
            }
            (Some(prompt), _, Some(completion), _) | (None, Some(prompt), Some(completion), _) => {
                Ok(Shape::Completion { prompt, completion })
            }
            (_, Some(messages), ..) => Ok(Shape::Conversation { messages }),
            (.., Some(text)) => Ok(Shape::Text { text }),
            _ if purpose == Purpose::Pairs => Err(self.lacks("the chosen and rejected answers", purpose)),
            (None, _, Some(_), _) => Err(self.lacks("the prompt", purpose)),
            _ => Err(self.lacks("the answer", purpose)),
        }
    }

    fn given(&mut self, key: &str, name: &str) -> Result<String, String> {
        let exact = self.take(|column, _| column == name)?;
        let found = if exact.is_some() {
            exact
        } else {
            self.take(|_, simple| !simple.is_empty() && simple == simplify(name))?
        };
        found.ok_or_else(|| match self.all.iter().any(|column| column == name) {
            true => format!("data.columns gives `{name}` two parts"),
            false => format!("data.columns.{key} is `{name}`, but the columns are {}", quoted(self.all)),
        })
    }

    fn first(&mut self, names: &[&str]) -> Result<Option<String>, String> {
        names.iter().find_map(|name| self.take(|_, simple| simple == *name).transpose()).transpose()
    }

    fn side(&mut self, words: &[&str]) -> Result<Option<String>, String> {
        let with_noun = |simple: &str, word: &str| {
            let rest = simple.strip_prefix(word).or(simple.strip_suffix(word));
            rest.is_some_and(|rest| ANSWER_NOUNS.contains(&rest))
        };
        match self.first(words)? {
            None => self.take(|_, simple| words.iter().any(|word| with_noun(simple, word))),
            found => Ok(found),
        }
    }

    fn take(&mut self, fits: impl Fn(&str, &str) -> bool) -> Result<Option<String>, String> {
        let mut found: Vec<_> = self
            .free
            .extract_if(.., |(name, simple)| fits(name, simple))
            .map(|(name, _)| name.clone())
            .collect();
        found.dedup();
        if found.len() > 1 {
            return Err(format!(
                "the columns {} could play the same part: choose one in data.columns",
                quoted(&found)
            ));
        }
        Ok(found.pop())
    }

    fn lacks(&self, what: &str, purpose: Purpose) -> String {
        if self.all.iter().any(|name| simplify(name) == TRANSLATION) {
            return format!(
                "a `{TRANSLATION}` column needs its two keys, as in\n  data.languages = [\"en\", \"de\"]"
            );
        }
        let parts: &[&str] = if purpose == Purpose::Answers {
            &["prompt", "completion"]
        } else {
            &["prompt", "chosen", "rejected"]
        };
        let mut names =
            self.all.iter().filter(|name| !["", "id", "index", "unnamed0"].contains(&&*simplify(name)));
        let line: Vec<_> = parts
            .iter()
            .map(|part| format!("{part} = {:?}", names.next().map_or("...", |name| name)))
            .collect();
        format!(
            "found no column for {what} among {}. Name the columns in the recipe, as in\n  data.columns = {{ {} }}",
            quoted(self.all),
            line.join(", ")
        )
    }
}

pub(super) fn names_messages(column: &str) -> bool {
    MESSAGES.contains(&&*simplify(column))
}

/// Without case, spaces or punctuation.
fn simplify(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn quoted(names: &[String]) -> String {
    let short = |name: &String| format!("`{}`", name.chars().take(40).collect::<String>());
    let more = if names.len() > 30 { ", ..." } else { "" };
    names.iter().take(30).map(short).collect::<Vec<_>>().join(", ") + more
}

//! The usual names of columns, and the search for a column by those names.

use super::kind::RowKind;
use crate::data::DataKind;

/// Words that a header may add to a name in `CHOSEN` or `REJECTED` without changing its meaning, as in `Chosen
/// Response`.
const COMPLETION_NOUNS: [&str; 10] = [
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
pub(super) const CHOSEN: [&str; 5] = ["chosen", "accepted", "accept", "preferred", "winner"];
pub(super) const REJECTED: [&str; 7] =
    ["rejected", "reject", "nonpreferred", "dispreferred", "unpreferred", "notchosen", "loser"];

/// The names of a prompt column. This list and those below are in order of preference, and in the form that
/// `simplify` returns.
pub(super) const PROMPT: [&str; 14] = [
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
pub(super) const INPUT: [&str; 3] = ["input", "inputs", "context"];
const COMPLETION: [&str; 8] =
    ["completion", "output", "response", "solution", "answer", "target", "reply", "assistant"];
pub(super) const MESSAGES: [&str; 6] =
    ["messages", "conversations", "conversation", "chat", "dialog", "dialogue"];
pub(super) const TRANSLATION: &str = "translation";
pub(super) const SYSTEM: [&str; 3] = ["system", "systemprompt", "systemmessage"];

/// Finds columns by name, and assigns each to at most one role.
pub(super) struct ColumnFinder<'columns> {
    pub all: &'columns [String],
    /// The columns that have no role yet, each with its simplified name.
    free: Vec<(&'columns String, String)>,
}

impl<'columns> ColumnFinder<'columns> {
    pub fn new(all: &'columns [String]) -> Self {
        Self { all, free: all.iter().map(|name| (name, simplify(name))).collect() }
    }

    /// Takes the column that the recipe gives for `key`, or else the first that has one of `names`.
    pub fn for_role(
        &mut self,
        key: &str,
        given: &Option<String>,
        names: &[&str],
    ) -> Result<Option<String>, String> {
        match given {
            Some(name) => self.given(key, name).map(Some),
            None => self.first(names),
        }
    }

    /// Decides the kind of row from the columns found so far, and takes any others that this kind needs.
    pub fn kind(
        &mut self,
        prompt: Option<String>,
        chosen: Option<String>,
        rejected: Option<String>,
        completion: Option<String>,
        purpose: DataKind,
    ) -> Result<RowKind, String> {
        let is_named = completion.is_some();
        let messages = self.first(&MESSAGES)?;
        let prompt = if prompt.is_none() && messages.is_none() { self.first(&INPUT)? } else { prompt };
        // `source` is the prompt only beside a `target`. Otherwise it says where a row came from.
        let is_sourced =
            prompt.is_none() && messages.is_none() && self.all.iter().any(|name| simplify(name) == "target");
        let prompt = if is_sourced { self.first(&["source"])? } else { prompt };

        if let Some(chosen) = chosen {
            let prompt = prompt.or(messages);
            if prompt.is_none() && rejected.is_none() {
                return Err(self.lacks("the prompt", purpose));
            }
            return Ok(RowKind::Pair { prompt, chosen, rejected });
        }

        let completion = if completion.is_some() { completion } else { self.first(&COMPLETION)? };
        match (prompt, messages, completion, self.first(&["text"])?) {
            // The columns from which a conversation was made are often left beside it.
            (Some(_), Some(messages), Some(completion), _)
                if !is_named && simplify(&completion) != "completion" =>
            {
                Ok(RowKind::Conversation { messages })
            }
            (Some(prompt), _, Some(completion), _) | (None, Some(prompt), Some(completion), _) => {
                Ok(RowKind::Completion { prompt, completion })
            }
            (_, Some(messages), ..) => Ok(RowKind::Conversation { messages }),
            (.., Some(text)) => Ok(RowKind::Text { text }),
            _ if purpose == DataKind::Pairs => {
                Err(self.lacks("the chosen and rejected completions", purpose))
            }
            (None, _, Some(_), _) => Err(self.lacks("the prompt", purpose)),
            _ => Err(self.lacks("the completion", purpose)),
        }
    }

    /// Takes the column that `data.columns` names for `key`. An exact match is preferred to a simplified one.
    pub fn given(&mut self, key: &str, name: &str) -> Result<String, String> {
        let exact = self.take(|column, _| column == name)?;
        let found = if exact.is_some() {
            exact
        } else {
            self.take(|_, simple| !simple.is_empty() && simple == simplify(name))?
        };
        found.ok_or_else(|| {
            if self.all.iter().any(|column| column == name) {
                format!("data.columns gives `{name}` two roles")
            } else {
                format!("data.columns.{key} is `{name}`, but the columns are {}", quoted(self.all))
            }
        })
    }

    /// Takes the column that has the earliest of `names`.
    pub fn first(&mut self, names: &[&str]) -> Result<Option<String>, String> {
        names.iter().find_map(|name| self.take(|_, simple| simple == *name).transpose()).transpose()
    }

    /// Takes the chosen or the rejected column, whose name is one of `words`, perhaps with one of `COMPLETION_NOUNS`.
    pub fn side(&mut self, words: &[&str]) -> Result<Option<String>, String> {
        let with_noun = |simple: &str, word: &str| {
            let rest = simple.strip_prefix(word).or(simple.strip_suffix(word));
            rest.is_some_and(|rest| COMPLETION_NOUNS.contains(&rest))
        };
        match self.first(words)? {
            None => self.take(|_, simple| words.iter().any(|word| with_noun(simple, word))),
            found => Ok(found),
        }
    }

    /// Takes the free column whose name and simplified name satisfy `fits`, and fails if several do.
    fn take(&mut self, fits: impl Fn(&str, &str) -> bool) -> Result<Option<String>, String> {
        let mut found: Vec<_> = self
            .free
            .extract_if(.., |(name, simple)| fits(name, simple))
            .map(|(name, _)| name.clone())
            .collect();
        found.dedup();
        if found.len() > 1 {
            return Err(format!(
                "the columns {} could have the same role: choose one in data.columns",
                quoted(&found)
            ));
        }
        Ok(found.pop())
    }

    /// Returns the message for a missing column, with a `data.columns` line for the user to adapt.
    pub fn lacks(&self, what: &str, purpose: DataKind) -> String {
        if self.all.iter().any(|name| simplify(name) == TRANSLATION) {
            return format!(
                "a `{TRANSLATION}` column needs its two keys, as in\n  data.languages = [\"en\", \"de\"]"
            );
        }
        let parts: &[&str] = match purpose {
            DataKind::Prompts => &["prompt"],
            DataKind::Completions => &["prompt", "completion"],
            DataKind::Labelled => &["prompt", "completion", "label"],
            _ => &["prompt", "chosen", "rejected"],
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

/// Returns whether the column is an Alpaca instruction, which an `input` column may follow.
pub(super) fn is_instruction(column: &str) -> bool {
    ["instruction", "instructions", "question"].contains(&&*simplify(column))
}

/// Returns whether the column has one of the usual names for a conversation.
pub(super) fn names_messages(column: &str) -> bool {
    MESSAGES.contains(&&*simplify(column))
}

/// Returns `name` in lower case, without spaces or punctuation.
pub(super) fn simplify(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Formats column names for a message, and shortens long names and long lists.
pub(super) fn quoted(names: &[String]) -> String {
    let short = |name: &String| format!("`{}`", name.chars().take(40).collect::<String>());
    let more = if names.len() > 30 { ", ..." } else { "" };
    names.iter().take(30).map(short).collect::<Vec<_>>().join(", ") + more
}

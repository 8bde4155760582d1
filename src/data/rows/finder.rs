//! The usual names of columns, and the search for a column by those names.

use super::contest::{Contest, Verdict};
use super::kind::RowKind;
use super::label::LABEL;
use super::names::{quoted, simplify};
use crate::data::DataKind;
use crate::recipe::Columns;

/// Words that a header may add to a name in `CHOSEN` or `REJECTED` without changing its meaning, as in `Chosen
/// Response`.
const COMPLETION_NOUNS: [&str; 11] = [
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
    "candidate",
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
pub(super) const MESSAGES: [&str; 7] =
    ["messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents"];
pub(super) const TRANSLATION: &str = "translation";
pub(super) const SYSTEM: [&str; 4] = ["system", "systemprompt", "systemmessage", "systeminstruction"];
/// The names of a column that says which of two completions won.
const WINNER: [&str; 7] =
    ["winner", "preference", "preferred", "choice", "chosen", "better", "betterresponseid"];
/// The endings that tell a contest's two completions apart, as in `response_a` and `response_b`.
const SIDE_TAGS: [[&str; 2]; 3] = [["a", "b"], ["0", "1"], ["1", "2"]];

/// Finds columns by name, and assigns each to at most one role.
#[derive(Clone)]
pub(super) struct ColumnFinder<'columns> {
    pub all: &'columns [String],
    /// The columns that have no role yet, each with its simplified name.
    free: Vec<(&'columns String, String)>,
}

impl<'columns> ColumnFinder<'columns> {
    pub fn new(all: &'columns [String]) -> Self {
        Self { all, free: all.iter().map(|name| (name, simplify(name))).collect() }
    }

    /// Takes the column that the recipe gives for `key`, or else the first that has one of `names`. A recipe gives an
    /// empty name to say that no column has the role.
    pub fn for_role(
        &mut self,
        key: &str,
        given: &Option<String>,
        names: &[&str],
    ) -> Result<Option<String>, String> {
        match given {
            Some(name) if name.is_empty() && !self.all.contains(name) => Ok(None),
            Some(name) => self.given(key, name).map(Some),
            None => self.first(names),
        }
    }

    /// Takes the columns of a contest, if the recipe names them or the file has them under their usual names.
    pub fn contest(&mut self, given: &Columns) -> Result<Option<Contest>, String> {
        let mut finder = self.clone();
        let named = [
            finder.for_role("response_a", &given.response_a, &[])?,
            finder.for_role("response_b", &given.response_b, &[])?,
        ];
        let is_named = named.iter().any(Option::is_some) || given.winner.is_some();
        let names_other_kind = [&given.chosen, &given.rejected, &given.completion, &given.text]
            .iter()
            .any(|name| name.is_some());
        if !is_named && (names_other_kind || finder.clone().side(&REJECTED)?.is_some()) {
            return Ok(None);
        }

        let sides = match named {
            [Some(first), Some(second)] => Some([first, second]),
            _ => finder.both(&[&COMPLETION_NOUNS[..], &["option", ""]].concat()),
        };
        let verdict = match finder.for_role("winner", &given.winner, &WINNER)? {
            Some(column) => Some(Verdict::Winner(column)),
            None => finder.both(&["winnermodel", "winner"]).map(Verdict::Flags),
        };
        // A lone `winner` beside two unknown columns is a verdict, and must not be trained on as a completion.
        let has_verdict_alone = matches!(&verdict, Some(Verdict::Winner(name)) if simplify(name) == "winner")
            && finder.free.len() > 2;
        let Some((sides, verdict)) = sides.zip(verdict) else {
            if is_named || has_verdict_alone {
                return Err(format!(
                    "found no two completions with a winner among {}. Name the columns in the recipe, as in\n  \
                     data.columns = {{ response_a = \"...\", response_b = \"...\", winner = \"...\" }}",
                    quoted(self.all)
                ));
            }
            return Ok(None);
        };
        let models = finder.both(&["model"]);
        *self = finder;
        Ok(Some(Contest { sides, verdict, models }))
    }

    /// Takes two columns whose names are one of `nouns` with a pair of `SIDE_TAGS`.
    fn both(&mut self, nouns: &[&str]) -> Option<[String; 2]> {
        let column = |name: String| {
            self.free.iter().find(|(_, simple)| *simple == name).map(|(name, _)| (*name).clone())
        };
        let mut names =
            nouns.iter().flat_map(|noun| SIDE_TAGS.map(|tags| tags.map(|tag| format!("{noun}{tag}"))));
        let found = names.find_map(|[first, second]| Some([column(first)?, column(second)?]))?;
        self.free.retain(|(name, _)| !found.contains(name));
        Some(found)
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

        if let Some(prompt) = messages.clone().filter(|name| simplify(name) == "contents")
            && let Some(completions) = self.first(&["completions"])?
        {
            return Ok(RowKind::Ranked { prompt, completions });
        }

        let completion = if completion.is_some() { completion } else { self.first(&COMPLETION)? };
        // Beside a rejected completion, the row's ordinary one is chosen. SFT reads such a row as if it had no other.
        if purpose != DataKind::Completions && (!is_named || purpose.needs_pairs()) {
            let rejected = if rejected.is_some() { rejected } else { self.side(&REJECTED)? };
            match (rejected, prompt.clone().or(messages.clone()), completion.clone(), messages.clone()) {
                (Some(rejected), _, None, Some(messages)) => {
                    return Ok(RowKind::LastTurnChosen { messages, rejected });
                }
                (rejected @ Some(_), prompt @ Some(_), Some(chosen), _) => {
                    return Ok(RowKind::Pair { prompt, chosen, rejected });
                }
                _ => {}
            }
        }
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
            _ if purpose.needs_pairs() => Err(self.lacks("the chosen and rejected completions", purpose)),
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

    /// Returns the message for a missing column, with a `data.columns` line for the user to complete. The line names
    /// a column only where its name says what it holds.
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
        let mut finder = Self::new(self.all);
        let mut column_of = |part: &str| match part {
            "prompt" => finder.first(&[&PROMPT[..], &MESSAGES, &INPUT].concat()),
            "completion" => finder.first(&COMPLETION),
            "chosen" => finder.side(&CHOSEN),
            "rejected" => finder.side(&REJECTED),
            _ => finder.first(&[&LABEL[..], &["verdict", "feedback"]].concat()),
        };
        let line: Vec<_> = parts
            .iter()
            .map(|part| format!("{part} = {:?}", column_of(part).ok().flatten().unwrap_or("...".into())))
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

//! The kinds of row that zrl understands, each with the names of its main columns.

use super::contest::Contest;

/// The kind of a file's rows. Every `String` but a language is the name of a column.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) enum RowKind {
    /// A preference pair. Without a prompt column, the prompt is the prefix that chosen and rejected share.
    Pair { prompt: Option<String>, chosen: String, rejected: Option<String> },
    /// Two completions, with columns that say which of them won.
    Contest { prompt: Option<String>, contest: Contest },
    /// A conversation whose last turn is the chosen completion, beside a rejected one.
    LastTurnChosen { messages: String, rejected: String },
    /// Gemini's pairs, whose one cell lists both completions with their scores.
    Ranked { prompt: String, completions: String },
    /// A prompt and one completion.
    Completion { prompt: String, completion: String },
    /// A translation, whose one cell maps each language to its text.
    Translation { column: String, languages: [String; 2] },
    /// A list of messages, in which every assistant turn is scored.
    Conversation { messages: String },
    /// Plain text, all of which is scored.
    Text { text: String },
    /// A prompt to sample completions for. The other columns are kept for the reward functions.
    Prompt { prompt: String },
}

impl RowKind {
    /// Returns whether every row has a chosen and a rejected completion.
    pub fn is_pair(&self) -> bool {
        matches!(
            self,
            Self::Pair { rejected: Some(_), .. }
                | Self::Contest { .. }
                | Self::LastTurnChosen { .. }
                | Self::Ranked { .. }
        )
    }
}

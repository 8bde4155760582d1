//! The kinds of row that zrl understands, each with the names of its main columns.

/// The kind of a file's rows. Every `String` but a language is the name of a column.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) enum RowKind {
    /// A preference pair. Without a prompt column, the prompt is the prefix that chosen and rejected share.
    Pair { prompt: Option<String>, chosen: String, rejected: Option<String> },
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

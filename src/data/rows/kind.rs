//! The kinds of row that zrl understands, each with the names of its main columns.

#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) enum RowKind {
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
    /// The other columns are kept for the rewards.
    Prompt {
        prompt: String,
    },
}

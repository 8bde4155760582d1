//! A row's prompt and completions, as plain text or as messages.

use super::Message;
use super::cell::Cell;
use crate::data::common_prefix_len;

#[derive(Clone)]
pub(in crate::data) enum Body {
    /// A prompt and completions that are plain text. `implicit` is true if the prompt is only the prefix that two
    /// texts share.
    Plain { system: String, prompt: String, completions: Vec<String>, implicit: bool },
    /// A prompt and completions that are messages.
    Chat { prompt: Vec<Message>, completions: Vec<Vec<Message>> },
    /// A conversation, in which every assistant turn is a completion.
    Conversation(Vec<Message>),
    /// Plain text, all of which is scored.
    Text(String),
}

impl Body {
    /// Puts `data.source_prefix` before the prompt. A blank prompt stays blank, so that its row is still dropped.
    pub fn prefix_prompt(&mut self, prefix: &str) -> Result<(), String> {
        match self {
            _ if prefix.is_empty() => {}
            Self::Plain { prompt, implicit: false, .. } if prompt.trim().is_empty() => {}
            Self::Plain { prompt, implicit: false, .. } => prompt.insert_str(0, prefix),
            _ => return Err("data.source_prefix needs a column of prompts that are plain text".into()),
        }
        Ok(())
    }

    /// Adds `data.system_prompt` to a prompt that has none of its own.
    pub fn add_default_system_prompt(&mut self, text: &str) {
        match self {
            Self::Plain { system, .. } if !system.is_empty() => {}
            Self::Text(_) => {}
            _ => _ = self.add_system_prompt(text),
        }
    }

    /// Adds `text` as the system prompt, unless it is blank. Returns false if the body has another one already.
    pub(super) fn add_system_prompt(&mut self, text: &str) -> bool {
        match self {
            _ if text.trim().is_empty() => {}
            Self::Plain { system, .. } => *system = text.into(),
            Self::Text(rest) if rest.contains(text) => {}
            Self::Text(rest) => *rest = format!("{text}\n\n{rest}"),
            Self::Chat { prompt: messages, .. } | Self::Conversation(messages) => match messages.first() {
                Some(first) if first.is_system() => return first.content().contains(text.trim()),
                Some(_) => messages.insert(0, Message::new("system", text)),
                None => {}
            },
        }
        true
    }

    /// Yields all of the body's messages.
    pub fn messages_mut(&mut self) -> impl Iterator<Item = &mut Message> {
        let (prompt, completions): (&mut [Message], &mut [Vec<Message>]) = match self {
            Self::Chat { prompt, completions } => (prompt, completions),
            Self::Conversation(messages) => (messages, &mut []),
            Self::Plain { .. } | Self::Text(_) => (&mut [], &mut []),
        };
        prompt.iter_mut().chain(completions.iter_mut().flatten())
    }

    pub(super) fn keep_first_completion(&mut self) {
        match self {
            Self::Plain { completions, .. } => completions.truncate(1),
            Self::Chat { completions, .. } => completions.truncate(1),
            Self::Conversation(_) | Self::Text(_) => {}
        }
    }
}

/// Builds a body from a prompt and its completions. The body is plain if all cells are text, and a chat otherwise.
pub(super) fn body_from_cells(prompt: Option<Cell>, completions: Vec<Cell>) -> Result<Body, String> {
    let text_of = |cell: &Cell| if let Cell::Text(text) = cell { Some(text.clone()) } else { None };
    let texts: Option<Vec<_>> = completions.iter().map(text_of).collect();
    match (&prompt, texts) {
        (Some(Cell::Text(prompt)), Some(completions)) => {
            return Ok(Body::Plain {
                system: String::new(),
                prompt: prompt.clone(),
                completions,
                implicit: false,
            });
        }
        (None, Some(texts)) => {
            let shared = shared_text(&texts[0], &texts[texts.len() - 1]);
            let completions = texts.iter().map(|text| text[shared..].to_owned()).collect();
            return Ok(Body::Plain {
                system: String::new(),
                prompt: texts[0][..shared].into(),
                completions,
                implicit: true,
            });
        }
        _ => {}
    }

    let as_messages = |cell, role| match cell {
        Cell::Text(text) => vec![Message::new(role, &text)],
        Cell::Messages(messages, _) => messages,
    };
    let prompt_is_messages = matches!(prompt, Some(Cell::Messages(..)));
    let mut prompt = prompt.map(|prompt| as_messages(prompt, "user")).unwrap_or_default();
    let mut completions: Vec<_> =
        completions.into_iter().map(|completion| as_messages(completion, "assistant")).collect();

    // Completions that do not open with an assistant turn are whole conversations, whose shared turns become the
    // prompt. The exception is a completion that continues a prompt of messages.
    let question = |messages: &[Message]| messages.iter().find(|message| message.role() != "system").cloned();
    let is_whole = |completion: &&Vec<Message>| {
        completion.first().is_some_and(|first| !first.is_assistant())
            && (!prompt_is_messages || question(completion) == question(&prompt))
    };
    if let Some(whole) = completions.iter().find(is_whole).cloned() {
        let has_content = |completion: &&Vec<Message>| !completion.iter().all(Message::is_blank);
        let agreeing =
            |completion: &Vec<Message>| common_prefix_len(completion, &whole).min(completion.len() - 1);
        let shared = completions.iter().filter(has_content).map(agreeing).min().unwrap_or(0);
        prompt.retain(|message| message.role() == "system" && whole[0].role() != "system");
        prompt.extend_from_slice(&whole[..shared]);
        for completion in &mut completions {
            completion.drain(..shared.min(completion.len()));
        }
        if completions.iter().any(|completion| completion.first().is_some_and(|first| !first.is_assistant()))
        {
            return Err("the conversations do not share a prompt that ends at an assistant turn".into());
        }
    }
    Ok(Body::Chat { prompt, completions })
}

/// Returns the length in bytes of the implicit prompt, as TRL finds it. A space before the first difference goes to
/// the completions, and so does at least one character.
fn shared_text(chosen: &str, rejected: &str) -> usize {
    let mut last = 0;
    for ((index, ours), theirs) in chosen.char_indices().zip(rejected.chars()) {
        if ours != theirs {
            return if chosen[..index].ends_with(' ') { index - 1 } else { index };
        }
        last = index;
    }
    last
}

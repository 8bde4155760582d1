//! Turns a Jinja chat template into the Go template that Ollama needs.
//!
//! No Jinja is translated. The template prints a few short conversations, and the text around their messages becomes the Go
//! template. Longer conversations then show whether that text is all there is to it.

use crate::data::Renderer;
use crate::error::{Result, bad_input};

const SYSTEM: &str = "zrlsystemx";
const QUESTION: &str = "zrlquestionx";
const ANSWER: &str = "zrlanswerx";
const FOLLOW_UP: &str = "zrlfollowupx";

/// The text that a template puts around the messages of a system, a user and an assistant.
pub(super) struct TurnMarkup {
    /// All before the first question if there is no system message. It has any default system prompt.
    start: String,
    before_system: String,
    after_system: String,
    before_answer: String,
    before_question: String,
    /// The text after the last question, which opens the reply.
    generation_prompt: String,
}

impl TurnMarkup {
    /// `prefix` is the text of the tokens, such as BOS, that the runtime's tokenizer puts first by itself.
    pub fn learn(renderer: &Renderer, prefix: &str) -> Result<Self> {
        let print = |messages: &[(&str, &str)]| {
            renderer.print_prompt(messages).map(|text| text.strip_prefix(prefix).unwrap_or(&text).to_owned())
        };
        let turns = [
            ("user", QUESTION),
            ("assistant", ANSWER),
            ("user", FOLLOW_UP),
            ("assistant", "Yes"),
            ("user", "No"),
        ];
        let without_system = print(&turns[..3])?;
        let with_system = print(&[("system", SYSTEM), turns[0]]).ok().filter(|text| text.contains(SYSTEM));
        let learnt = Self::read(&without_system, with_system.as_deref());

        let prints_alike = |markup: &Self| {
            let systems = [None].into_iter().chain(with_system.as_ref().map(|_| Some("Be brief.")));
            systems.flat_map(|system| [1, 3, 5].map(|count| (system, &turns[..count]))).all(
                |(system, turns)| {
                    let messages: Vec<_> = system
                        .map(|text| ("system", text))
                        .into_iter()
                        .chain(turns.iter().copied())
                        .collect();
                    print(&messages).is_ok_and(|text| text == markup.print(system, turns))
                },
            )
        };
        match learnt.filter(prints_alike) {
            Some(markup) => Ok(markup),
            None => bad_input!(
                "this chat template marks a turn differently at different places, so zrl cannot write it as Ollama's. \
                 `--for llama.cpp` and `--for vllm` use the template as it is"
            ),
        }
    }

    fn read(without_system: &str, with_system: Option<&str>) -> Option<Self> {
        let (start, rest) = without_system.split_once(QUESTION)?;
        let (before_answer, rest) = rest.split_once(ANSWER)?;
        let (before_question, generation_prompt) = rest.split_once(FOLLOW_UP)?;
        // If the template takes no system message, that becomes the start of the first question.
        let (before_system, after_system) = match with_system {
            Some(text) => text.split_once(QUESTION)?.0.split_once(SYSTEM)?,
            None => (start, "\n\n"),
        };
        Some(Self {
            start: start.into(),
            before_system: before_system.into(),
            after_system: after_system.into(),
            before_answer: before_answer.into(),
            before_question: before_question.into(),
            generation_prompt: generation_prompt.into(),
        })
    }

    /// Returns what the Go template prints for `turns`, which begin and end with the user's.
    fn print(&self, system: Option<&str>, turns: &[(&str, &str)]) -> String {
        let mut text = system.map_or(self.start.clone(), |system| {
            format!("{}{system}{}", self.before_system, self.after_system)
        });
        for (index, &(role, content)) in turns.iter().enumerate() {
            text += match role {
                "assistant" => &self.before_answer,
                _ if index > 0 => &self.before_question,
                _ => "",
            };
            text += content;
        }
        text + &self.generation_prompt
    }

    pub fn to_go(&self) -> String {
        let actions = [
            "if .System".into(),
            go_string(&self.before_system),
            ".System".into(),
            go_string(&self.after_system),
            "else".into(),
            go_string(&self.start),
            "end".into(),
            r#"$last := "none""#.into(),
            "range .Messages".into(),
            r#"if eq .Role "assistant""#.into(),
            go_string(&self.before_answer),
            ".Content".into(),
            "$last = .Role".into(),
            r#"else if ne .Role "system""#.into(),
            r#"if ne $last "none""#.into(),
            go_string(&self.before_question),
            "end".into(),
            ".Content".into(),
            "$last = .Role".into(),
            "end".into(),
            "end".into(),
            // Ollama lets the model go on with a last message of the assistant's.
            r#"if ne $last "assistant""#.into(),
            go_string(&self.generation_prompt),
            "end".into(),
        ];
        actions.map(|action: String| format!("{{{{- {action} -}}}}")).join("\n")
    }
}

/// Returns a Go string literal with no quote inside, so that no text can end it, or the Modelfile's quotes around it.
fn go_string(text: &str) -> String {
    let escaped = |letter: char| match letter {
        '\n' => "\\n".into(),
        _ if letter.is_control() || "\"\\\u{feff}".contains(letter) => format!("\\u{:04x}", letter as u32),
        _ => letter.to_string(),
    };
    format!("\"{}\"", text.chars().map(escaped).collect::<String>())
}

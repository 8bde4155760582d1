//! Tokenises a sample into a prompt and completions, split as TRL splits them.

use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::turns::RenderedConversation;
use super::{ChatTemplate, Rejection, Tokenizer};
use crate::data::Example;
use crate::data::rows::{Body, Message, Sample};
use crate::data::summary::RowOutcome;

/// A prompt that begins with one of these has already been through some chat template.
const MARKUP_PREFIXES: [&str; 10] = [
    "[INST]",
    "<s>[INST]",
    "<s> [INST]",
    "<|im_start|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|user|>",
    "<|system|>",
    "<start_of_turn>",
    "<bos>",
];
/// A prompt that ends with one of these has already been through some chat template.
const MARKUP_SUFFIXES: [&str; 8] = [
    "[/INST]",
    "<|im_start|>assistant",
    "<|end_header_id|>",
    "<|assistant|>",
    "<start_of_turn>model",
    "<｜Assistant｜>",
    "\nAssistant:",
    "### Response:",
];
/// The most tokens that a generation prompt's header accounts for. If more of a prompt than this ends up in the
/// completion, the template has rewritten the prompt.
const MAX_HEADER_TOKENS: usize = 12;
/// The limit on a conversation's scored turns, since finding each one takes renderings of all that precedes it.
const MAX_SCORED_TURNS: usize = 1000;

/// When a plain-text prompt is wrapped in the chat template.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::data) enum Wrapping {
    /// The prompt is wrapped if there is a template and the prompt has no chat markup yet.
    Auto,
    Always,
    Never,
}

/// Turns samples into examples, with one tokenizer and chat template.
pub(in crate::data) struct Encoder<'model> {
    pub tokenizer: &'model Tokenizer,
    pub template: Option<ChatTemplate>,
    pub wrapping: Wrapping,
    /// Whether blank completions are kept. A sampled completion may well be blank.
    pub allows_blank_completions: bool,
}

type Arguments = Map<String, Value>;

impl Encoder<'_> {
    /// Returns the sample as tokens, and adds to `outcomes` how it was rendered.
    pub fn encode(
        &self,
        Sample { body, arguments, .. }: Sample,
        outcomes: &mut Vec<RowOutcome>,
    ) -> Result<Example, Rejection> {
        let example = match body {
            body if self.tokenizer.is_encoder_decoder => self.source_and_targets(body, outcomes)?,
            Body::Text(text) => {
                self.drop_if_blank([text.trim().is_empty()], false)?;
                outcomes.push(RowOutcome::Untemplated);
                let mut prompt = self.tokenizer.encode_from_start(&self.with_eos(text)?)?;
                let completions = vec![prompt.split_off(prompt.len().min(1))];
                Example { prompt_key: key_of(&completions[0]), prompt, completions, ..Example::default() }
            }
            Body::Plain { system, prompt, completions, implicit } => {
                self.text_prompt(system, prompt, &completions, implicit, &arguments, outcomes)?
            }
            Body::Chat { prompt, completions } => {
                let blanks = completions.iter().map(|completion| completion.iter().all(Message::is_blank));
                self.drop_if_blank(blanks, prompt.iter().all(Message::is_blank))?;
                self.chat(&prompt, &completions, &arguments, outcomes)?
            }
            Body::Conversation(messages) => self.conversation(&messages, &arguments, outcomes)?,
        };
        self.drop_if_blank(example.completions.iter().map(Vec::is_empty), example.prompt.is_empty())?;
        Ok(example)
    }

    /// Encodes a prompt and completions that are plain text, through the chat template if it suits the prompt.
    fn text_prompt(
        &self,
        system: String,
        prompt: String,
        completions: &[String],
        implicit: bool,
        arguments: &Arguments,
        outcomes: &mut Vec<RowOutcome>,
    ) -> Result<Example, Rejection> {
        let is_blank =
            |completion: &String| if implicit { completion.is_empty() } else { completion.trim().is_empty() };
        self.drop_if_blank(completions.iter().map(is_blank), prompt.trim().is_empty())?;

        let has_markup = self.has_markup(&prompt);
        let suits_template = self.template.is_some() && !has_markup;
        if !implicit && (suits_template || self.wrapping == Wrapping::Always) {
            let system = (!system.is_empty()).then(|| Message::new("system", &system));
            let prompt: Vec<_> = system.into_iter().chain([Message::new("user", &prompt)]).collect();
            let completions: Vec<_> =
                completions.iter().map(|completion| vec![Message::new("assistant", completion)]).collect();
            return self.chat(&prompt, &completions, arguments, outcomes);
        }

        outcomes.push(if has_markup { RowOutcome::AlreadyTemplated } else { RowOutcome::Untemplated });
        let lacks_system = !has_markup && !prompt.contains(&system);
        let prompt = if lacks_system { format!("{system}\n\n{prompt}") } else { prompt };
        let mut example = self.plain(&prompt, completions)?;
        if implicit {
            example.prompt_key = xxh3_64(question_in(&prompt).as_bytes());
        }
        Ok(example)
    }

    /// Encodes a sample for an encoder-decoder, which has no chat template. The turns before a completion are joined
    /// into its source.
    fn source_and_targets(&self, body: Body, outcomes: &mut Vec<RowOutcome>) -> Result<Example, Rejection> {
        let joined = Message::joined;
        let (source, targets): (_, Vec<_>) = match body {
            Body::Plain { system, prompt, completions, implicit: false } if system.is_empty() => {
                (prompt, completions)
            }
            Body::Plain { system, prompt, completions, implicit: false } => {
                (format!("{system}\n\n{prompt}"), completions)
            }
            Body::Chat { prompt, completions } => {
                (joined(&prompt), completions.iter().map(|completion| joined(completion)).collect())
            }
            Body::Conversation(messages) => {
                let last = messages
                    .iter()
                    .rposition(Message::is_scored)
                    .ok_or(Rejection::Dropped(RowOutcome::EmptyCompletion))?;
                (joined(&messages[..last]), vec![joined(&messages[last..=last])])
            }
            Body::Plain { .. } | Body::Text(_) => {
                return Err(Rejection::Fatal(
                    "an encoder-decoder needs a prompt and its completions in columns of their own".into(),
                ));
            }
        };
        self.drop_if_blank(targets.iter().map(|target| target.trim().is_empty()), source.trim().is_empty())?;
        outcomes.push(RowOutcome::Untemplated);
        let prompt = self.tokenizer.encode_whole(&source)?;
        let completions =
            targets.iter().map(|target| self.tokenizer.encode_whole(target)).collect::<Result<_, _>>()?;
        Ok(Example { prompt_key: key_of(&prompt), prompt, completions, ..Example::default() })
    }

    /// Encodes a prompt and completions without a chat template.
    fn plain(&self, prompt: &str, completions: &[String]) -> Result<Example, Rejection> {
        let sequence = |completion: &String| {
            Ok(self
                .tokenizer
                .encode_from_start(&format!("{prompt}{}", self.with_eos(completion.clone())?))?)
        };
        let sequences = completions.iter().map(sequence).collect::<Result<_, Rejection>>()?;
        Ok(split(self.tokenizer.encode_from_start(prompt)?, sequences))
    }

    /// Encodes a prompt and completions through the chat template.
    fn chat(
        &self,
        prompt: &[Message],
        completions: &[Vec<Message>],
        arguments: &Arguments,
        outcomes: &mut Vec<RowOutcome>,
    ) -> Result<Example, Rejection> {
        let template = self.template(outcomes)?;
        let ids = |messages: &[&[Message]], add_generation_prompt: bool| -> Result<_, Rejection> {
            Ok(self.tokenizer.encode(&template.render(messages, arguments, add_generation_prompt)?)?)
        };
        let alone = ids(&[prompt], true)?;
        let alone_len = alone.len();
        let example = split(
            alone,
            completions
                .iter()
                .map(|completion| ids(&[prompt, completion], false))
                .collect::<Result<_, _>>()?,
        );
        if alone_len > example.prompt.len() + MAX_HEADER_TOKENS {
            outcomes.push(RowOutcome::PromptScored);
        }
        Ok(example)
    }

    /// Encodes a conversation as one sequence, in which only the assistant's turns are scored.
    fn conversation(
        &self,
        messages: &[Message],
        arguments: &Arguments,
        outcomes: &mut Vec<RowOutcome>,
    ) -> Result<Example, Rejection> {
        // An assistant turn that opens the conversation has no prompt, so it is never scored.
        let scored: Vec<_> = (1..messages.len()).filter(|&turn| messages[turn].is_scored()).collect();
        let Some(&last) = scored.last() else { return Err(Rejection::Dropped(RowOutcome::EmptyCompletion)) };
        if scored.len() > MAX_SCORED_TURNS {
            return Err(format!(
                "the conversation has more than the limit of {MAX_SCORED_TURNS} assistant turns"
            )
            .into());
        }
        if scored.len() == 1 {
            self.drop_if_blank([], messages[..last].iter().all(Message::is_blank))?;
            return self.chat(&messages[..last], &[vec![messages[last].clone()]], arguments, outcomes);
        }
        let turns = RenderedConversation::render(
            self.template(outcomes)?,
            self.tokenizer,
            &messages[..=last],
            arguments,
        )?;
        let example = turns.example(&scored)?;
        Ok(Example { prompt_key: key_of(&example.prompt), ..example })
    }

    /// Returns the chat template and records that the row uses it, or fails if there is none.
    fn template(&self, outcomes: &mut Vec<RowOutcome>) -> Result<&ChatTemplate, Rejection> {
        outcomes.push(RowOutcome::Templated);
        self.template.as_ref().ok_or_else(|| {
            let cause = if self.wrapping == Wrapping::Never {
                "data.template is \"none\""
            } else {
                "the model has none"
            };
            Rejection::Fatal(format!(
                "messages need a chat template, and {cause}. Set data.template to a .jinja file"
            ))
        })
    }

    /// Returns `text` with EOS at its end, which is added unless it is there already.
    fn with_eos(&self, text: String) -> Result<String, Rejection> {
        match self.tokenizer.named_tokens.get("eos_token") {
            Some(eos) => Ok(if text.ends_with(eos) { text } else { text + eos }),
            None => Err(Rejection::Fatal(
                "the tokenizer names no eos_token, with which to end a completion".into(),
            )),
        }
    }

    /// Returns whether the prompt has already been through a chat template.
    fn has_markup(&self, prompt: &str) -> bool {
        let prompt = prompt.trim();
        let special = self.tokenizer.special_tokens.iter().map(String::as_str);
        MARKUP_PREFIXES.into_iter().chain(special).any(|opening| prompt.starts_with(opening))
            || MARKUP_SUFFIXES.iter().any(|ending| prompt.ends_with(ending))
            || prompt.split_once("[INST]").is_some_and(|(_, rest)| rest.contains("[/INST]"))
    }

    /// Drops the row if a completion or the prompt is blank. The arguments say which of them are.
    fn drop_if_blank(
        &self,
        completions: impl IntoIterator<Item = bool>,
        prompt: bool,
    ) -> Result<(), Rejection> {
        match (completions.into_iter().position(|blank| blank && !self.allows_blank_completions), prompt) {
            (Some(0), _) => Err(Rejection::Dropped(RowOutcome::EmptyCompletion)),
            (Some(_), _) => Err(Rejection::Dropped(RowOutcome::EmptyRejected)),
            (None, true) => Err(Rejection::Dropped(RowOutcome::EmptyPrompt)),
            (None, false) => Ok(()),
        }
    }
}

/// Splits whole sequences into one prompt and their completions. The prompt ends at the first token where any
/// sequence differs from it, so that all completions share it.
fn split(mut prompt: Vec<u32>, sequences: Vec<Vec<u32>>) -> Example {
    let prompt_key = key_of(&prompt);
    let agreeing = |sequence: &Vec<u32>| {
        sequence.iter().zip(&prompt).take_while(|(ours, theirs)| ours == theirs).count()
    };
    prompt.truncate(sequences.iter().map(agreeing).min().unwrap_or(prompt.len()));
    let completions = sequences.iter().map(|sequence| sequence[prompt.len()..].to_vec()).collect();
    Example { prompt_key, prompt, completions, ..Example::default() }
}

/// Returns an implicit prompt without the words with which its two completions happen to begin, as far as that can be
/// told.
fn question_in(prompt: &str) -> &str {
    let turn = MARKUP_SUFFIXES.iter().filter_map(|ending| prompt.rfind(ending)).max();
    let end = turn.or_else(|| {
        ['\n', '?', ':', '.'].into_iter().find_map(|mark| prompt.rfind(mark).filter(|&end| end > 0))
    });
    &prompt[..end.unwrap_or(prompt.len())]
}

fn key_of(tokens: &[u32]) -> u64 {
    xxh3_64(&tokens.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>())
}

//! Tokenises a sample into a prompt and completions, split as TRL splits them.

use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::as_sampled::TurnRepairs;
use super::coverage::{Rendering, RowTemplate, refuse_loss};
use super::dialect::Dialect;
use super::images::number_placeholders;
use super::markup::{has_markup, question_in};
use super::turns::Conversation;
use super::{ChatTemplate, Rejection, Tokenizer};
use crate::data::images::RowImage;
use crate::data::prefix::shared_len;
use crate::data::rows::{Body, Message, Sample};
use crate::data::summary::{RowNotes, RowOutcome};
use crate::data::{Example, common_prefix_len};
use crate::hub::Pins;
use crate::old_runs::OldRule;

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
    /// There may be a template, but only messages go through it, as in TRL.
    OnlyMessages,
}

/// Turns samples into examples, with one tokenizer and chat template.
pub(in crate::data) struct Encoder<'model> {
    pub tokenizer: &'model Tokenizer,
    pub template: Option<ChatTemplate>,
    pub dialect: Dialect,
    pub repairs: TurnRepairs,
    pub wrapping: Wrapping,
    /// Whether blank completions are kept. A sampled completion may well be blank.
    pub allows_blank_completions: bool,
    /// Whether a prompt may be blank or missing, since an environment's `reset` supplies it.
    pub allows_blank_prompts: bool,
    /// Whether a row that loses a message, a tool or a call is kept and reported, in place of being refused.
    pub keeps_lossy_rows: bool,
    /// Whether the rows belong to a run that version 0.1 began, and must become the tokens that they did then.
    pub keeps_old_tokens: bool,
    /// Whether all of a conversation is scored, and not only the assistant's turns.
    pub scores_whole_conversations: bool,
    /// The length that examples will be truncated to, beyond which a conversation need not be tokenised.
    pub max_length: usize,
}

/// The arguments that a row gives the chat template beside its messages.
struct Arguments {
    variables: Map<String, Value>,
    images: Vec<RowImage>,
}

impl Encoder<'_> {
    /// Returns this encoder for a run with these `pins`. One that version 0.1 began keeps the tokens that it had.
    pub fn for_run(self, pins: &Pins) -> Self {
        if pins.keeps(OldRule::Tokens) {
            Self { keeps_old_tokens: true, repairs: TurnRepairs::default(), ..self }
        } else {
            self
        }
    }

    /// Returns the sample as tokens, and adds to `notes` how it was rendered and what it lost.
    pub fn encode(
        &self,
        Sample { mut body, arguments: mut variables, images, .. }: Sample,
        notes: &mut RowNotes,
    ) -> Result<Example, Rejection> {
        for message in body.messages_mut().filter(|_| self.keeps_old_tokens) {
            message.0.shift_remove("loss_weight");
        }
        if let Some(template) = &self.template {
            self.dialect.adapt(template, &mut body, &mut variables);
        }
        let arguments = Arguments { variables, images };
        let mut example = match body {
            body if self.tokenizer.is_encoder_decoder => self.source_and_targets(body, &arguments, notes)?,
            Body::Text(text) => {
                self.refuse_tools(&arguments, "", notes)?;
                self.drop_if_blank([text.trim().is_empty()], false)?;
                notes.add(RowOutcome::Untemplated);
                all_scored(self.tokenizer.encode_from_start(&self.with_eos(text)?)?)
            }
            Body::Plain { system, prompt, completions, implicit } => {
                self.text_prompt(system, prompt, &completions, implicit, &arguments, notes)?
            }
            Body::Chat { prompt, completions } => {
                let blanks = completions.iter().map(|completion| completion.iter().all(Message::is_blank));
                self.drop_if_blank(blanks, prompt.iter().all(Message::is_blank))?;
                let is_all_scored = |turn: &Message| turn.is_assistant() && turn.masked_by().is_none();
                match &completions[..] {
                    [turns]
                        if !turns.iter().all(is_all_scored) && turns.iter().any(Message::is_assistant) =>
                    {
                        self.conversation(&[&prompt[..], turns].concat(), prompt.len(), &arguments, notes)?
                    }
                    _ => {
                        if !completions.iter().flatten().all(is_all_scored) {
                            notes.add(RowOutcome::OtherTurnsScored);
                        }
                        self.chat(&prompt, &completions, &arguments, notes)?
                    }
                }
            }
            Body::Conversation(messages) if self.scores_whole_conversations => {
                self.whole_conversation(&messages, &arguments, notes)?
            }
            Body::Conversation(messages) => self.conversation(&messages, 0, &arguments, notes)?,
        };
        self.drop_if_blank(example.completions.iter().map(Vec::is_empty), example.prompt.is_empty())?;
        number_placeholders(&mut example, &arguments.images)?;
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
        notes: &mut RowNotes,
    ) -> Result<Example, Rejection> {
        let is_blank =
            |completion: &String| if implicit { completion.is_empty() } else { completion.trim().is_empty() };
        self.drop_if_blank(completions.iter().map(is_blank), prompt.trim().is_empty())?;

        let has_markup = has_markup(&prompt, self.tokenizer);
        let suits_template =
            self.template.is_some() && !has_markup && self.wrapping != Wrapping::OnlyMessages;
        if has_markup && !arguments.images.is_empty() {
            return Err("a prompt with images cannot have chat markup already. Give it as messages"
                .to_owned()
                .into());
        }
        if !implicit && (suits_template || self.wrapping == Wrapping::Always || !arguments.images.is_empty())
        {
            let system = (!system.is_empty()).then(|| Message::new("system", &system));
            let prompt: Vec<_> = system.into_iter().chain([Message::new("user", &prompt)]).collect();
            let completions: Vec<_> =
                completions.iter().map(|completion| vec![Message::new("assistant", completion)]).collect();
            return self.chat(&prompt, &completions, arguments, notes);
        }

        notes.add(if has_markup { RowOutcome::AlreadyTemplated } else { RowOutcome::Untemplated });
        self.refuse_tools(arguments, &prompt, notes)?;
        let lacks_system = !prompt.contains(&system);
        if has_markup && !prompt.contains(system.trim()) {
            notes.add(RowOutcome::SystemLost);
        }
        let prompt = if lacks_system && !has_markup { format!("{system}\n\n{prompt}") } else { prompt };
        let mut example = self.plain(&prompt, completions)?;
        if implicit {
            example.prompt_key = xxh3_64(question_in(&prompt).as_bytes());
        }
        Ok(example)
    }

    /// Encodes a sample for an encoder-decoder, which has no chat template. The turns before a completion are joined
    /// into its source.
    fn source_and_targets(
        &self,
        mut body: Body,
        arguments: &Arguments,
        notes: &mut RowNotes,
    ) -> Result<Example, Rejection> {
        let has_tools = arguments.variables.get("tools").is_some_and(Value::is_array);
        if !self.keeps_lossy_rows
            && (has_tools || body.messages_mut().any(|message| !message.tool_calls().is_empty()))
        {
            return Err("an encoder-decoder has no chat template, so it cannot read tools or their calls"
                .to_owned()
                .into());
        }
        for message in body.messages_mut() {
            notes.unread_keys.extend(message.other_keys().map(|(key, _)| key.clone()));
            if !message.reasoning().trim().is_empty() {
                notes.add(RowOutcome::ReasoningLost);
            }
        }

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
                note_unscored_turns(&messages[..last], &messages[last + 1..], notes);
                (joined(&messages[..last]), vec![joined(&messages[last..=last])])
            }
            Body::Plain { .. } | Body::Text(_) => {
                return Err(Rejection::Fatal(
                    "an encoder-decoder needs a prompt and its completions in columns of their own".into(),
                ));
            }
        };
        self.drop_if_blank(targets.iter().map(|target| target.trim().is_empty()), source.trim().is_empty())?;
        notes.add(RowOutcome::Untemplated);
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
        notes: &mut RowNotes,
    ) -> Result<Example, Rejection> {
        let template = self.template(arguments, notes)?;
        let opened = template.render(&[prompt], true)?;
        if completions.is_empty() {
            let rendering = Rendering {
                messages: &[prompt],
                has_generation_prompt: true,
                text: &opened,
                checked: 0,
                last_turn_start: opened.len(),
            };
            template.check(&rendering, notes)?;
        }
        let mut sequences = Vec::new();
        for (index, completion) in completions.iter().enumerate() {
            let messages = &[prompt, completion];
            let text = &self.repairs.render(&template, prompt, completion, &opened)?;
            let checked = if index == 0 { 0 } else { prompt.len() };
            let last_turn_start = shared_len(&opened, text);
            template.check(
                &Rendering { messages, has_generation_prompt: false, text, checked, last_turn_start },
                notes,
            )?;
            let text = self.repairs.with_end(text.clone(), completion.last());
            sequences.push(match self.repairs.token_boundary(&opened, &text) {
                Some(boundary) => self
                    .tokenizer
                    .encode_with_offsets(&text, &[boundary])?
                    .into_iter()
                    .map(|(id, _)| id)
                    .collect(),
                None => self.tokenizer.encode(&text)?,
            });
        }

        let alone = self.tokenizer.encode(&opened)?;
        let alone_len = alone.len();
        let example = split(alone, sequences);
        if alone_len > example.prompt.len() + MAX_HEADER_TOKENS {
            notes.add(RowOutcome::PromptScored);
        }
        Ok(example)
    }

    /// Encodes a conversation, in which only the assistant's turns from the index `first_scored` on are scored.
    fn conversation(
        &self,
        messages: &[Message],
        first_scored: usize,
        arguments: &Arguments,
        notes: &mut RowNotes,
    ) -> Result<Example, Rejection> {
        // An assistant turn that opens the conversation has no prompt, so it is never scored.
        let scored: Vec<_> =
            (first_scored.max(1)..messages.len()).filter(|&turn| messages[turn].is_scored()).collect();
        let Some(&last) = scored.last() else { return Err(Rejection::Dropped(RowOutcome::EmptyCompletion)) };
        if scored.len() > MAX_SCORED_TURNS {
            return Err(format!(
                "the conversation has more than the limit of {MAX_SCORED_TURNS} assistant turns"
            )
            .into());
        }
        note_unscored_turns(&messages[first_scored.min(1)..1], &messages[last + 1..], notes);
        if scored.len() == 1 {
            self.drop_if_blank([], messages[..last].iter().all(Message::is_blank))?;
            let example = self.chat(&messages[..last], &[vec![messages[last].clone()]], arguments, notes)?;
            // TRL's split is kept unless it would score a prompt that the template has rewritten.
            if !notes.outcomes.remove(&RowOutcome::PromptScored) {
                return Ok(example);
            }
        }
        let conversation = Conversation {
            template: &self.template(arguments, notes)?,
            tokenizer: self.tokenizer,
            repairs: &self.repairs,
            messages,
        };
        let example = conversation.example(&scored, self.max_length, notes)?;
        Ok(Example { prompt_key: key_of(&example.prompt), ..example })
    }

    /// Scores every token of a conversation, as TRL does by default.
    fn whole_conversation(
        &self,
        messages: &[Message],
        arguments: &Arguments,
        notes: &mut RowNotes,
    ) -> Result<Example, Rejection> {
        self.drop_if_blank([messages.iter().all(Message::is_blank)], false)?;
        let template = self.template(arguments, notes)?;
        let messages = &[messages];
        let text = &template.render(messages, false)?;
        template.check(
            &Rendering {
                messages,
                has_generation_prompt: false,
                text,
                checked: 0,
                last_turn_start: text.len(),
            },
            notes,
        )?;
        let mut example =
            all_scored(self.tokenizer.encode(&self.repairs.with_end(text.clone(), messages[0].last()))?);
        // Conversations that open alike must not fall on both sides of a held-out split.
        let opening = messages[0].split(Message::is_assistant).next().unwrap_or_default();
        if !self.keeps_old_tokens && !opening.iter().all(Message::is_system) {
            example.prompt_key = xxh3_64(Message::joined(opening).as_bytes());
        }
        Ok(example)
    }

    /// Returns the chat template and records that the row uses it, or fails if there is none.
    fn template<'row>(
        &'row self,
        arguments: &'row Arguments,
        notes: &mut RowNotes,
    ) -> Result<RowTemplate<'row>, Rejection> {
        notes.add(RowOutcome::Templated);
        let template = self.template.as_ref().ok_or_else(|| {
            let cause = if self.wrapping == Wrapping::Never {
                "data.template is \"none\""
            } else {
                "the model has none"
            };
            Rejection::Fatal(format!(
                "messages need a chat template, and {cause}. Set data.template to \"chatml\", to a model that has one, or to a .jinja file"
            ))
        })?;
        let Arguments { variables, images } = arguments;
        Ok(RowTemplate { template, arguments: variables, images, keeps_lossy_rows: self.keeps_lossy_rows })
    }

    /// Refuses the tools of a row that goes through no template, unless its `prompt` names them all already.
    fn refuse_tools(
        &self,
        arguments: &Arguments,
        prompt: &str,
        notes: &mut RowNotes,
    ) -> Result<(), Rejection> {
        let mut tools = arguments.variables.get("tools").and_then(Value::as_array).into_iter().flatten();
        let is_named = |tool: &Value| {
            tool.get("function").unwrap_or(tool)["name"].as_str().is_some_and(|name| prompt.contains(name))
        };
        if tools.all(is_named) {
            return Ok(());
        }
        refuse_loss("the row has tools, but goes through no chat template", self.keeps_lossy_rows, notes)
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

    /// Drops the row if a completion or the prompt is blank. The arguments say which of them are.
    fn drop_if_blank(
        &self,
        completions: impl IntoIterator<Item = bool>,
        prompt: bool,
    ) -> Result<(), Rejection> {
        match (completions.into_iter().position(|blank| blank && !self.allows_blank_completions), prompt) {
            (Some(0), _) => Err(Rejection::Dropped(RowOutcome::EmptyCompletion)),
            (Some(_), _) => Err(Rejection::Dropped(RowOutcome::EmptyRejected)),
            (None, true) if !self.allows_blank_prompts => Err(Rejection::Dropped(RowOutcome::EmptyPrompt)),
            (None, _) => Ok(()),
        }
    }
}

/// Notes that assistant turns in `context` go unscored against their author's wish, and that `trailing` turns are lost.
fn note_unscored_turns(context: &[Message], trailing: &[Message], notes: &mut RowNotes) {
    if context.iter().any(Message::is_scored) {
        notes.add(RowOutcome::TurnUnscored);
    }
    if !trailing.iter().all(Message::is_blank) {
        notes.add(RowOutcome::TrailingTurnsLost);
    }
}

/// Splits whole sequences into one prompt and their completions. The prompt ends at the first token where any
/// sequence differs from it, so that all completions share it.
fn split(mut prompt: Vec<u32>, sequences: Vec<Vec<u32>>) -> Example {
    let prompt_key = key_of(&prompt);
    let agreeing = |sequence: &Vec<u32>| common_prefix_len(sequence, &prompt);
    prompt.truncate(sequences.iter().map(agreeing).min().unwrap_or(prompt.len()));
    let completions = sequences.iter().map(|sequence| sequence[prompt.len()..].to_vec()).collect();
    Example { prompt_key, prompt, completions, ..Example::default() }
}

/// Returns an example in which only the first token, which nothing predicts, is not scored.
fn all_scored(mut prompt: Vec<u32>) -> Example {
    let completions = vec![prompt.split_off(prompt.len().min(1))];
    Example { prompt_key: key_of(&completions[0]), prompt, completions, ..Example::default() }
}

fn key_of(tokens: &[u32]) -> u64 {
    xxh3_64(&tokens.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>())
}

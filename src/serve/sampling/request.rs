//! The body of a request for chat or plain completions: OpenAI's fields, and those of vLLM that trainers use.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::data::Renderer;
use crate::error::Error;
use crate::hub::Pins;
use crate::ops::ReportedLogProbs;
use crate::recipe::{DataSettings, GenerationSettings, Keys, Recipe};
use crate::serve::api_error::ApiError;
use crate::serve::served::catalog::TextFormat;

const MOST_TOP_LOGPROBS: usize = 20;
const MOST_STOPS: usize = 64;
const MOST_BYTES_IN_A_STOP: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::serve) enum Route {
    Chat,
    Completions,
}

/// A field that is left out, or is null, has the value of the server's `[generation]`.
#[derive(Deserialize)]
pub(in crate::serve) struct SamplingRequest {
    pub model: String,
    messages: Option<Vec<Value>>,
    prompt: Option<Prompts>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<Value>,
    chat_template_kwargs: Option<Map<String, Value>>,
    reasoning_effort: Option<String>,
    pub(super) n: Option<usize>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_k: Option<i32>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
    pub(super) seed: Option<i64>,
    stop: Option<Stops>,
    pub(super) stop_token_ids: Option<Vec<u32>>,
    pub(super) ignore_eos: Option<bool>,
    logprobs: Option<WantedLogProbs>,
    top_logprobs: Option<usize>,
    pub(super) return_token_ids: Option<bool>,
    pub(super) stream: Option<bool>,
    stream_options: Option<Value>,
    pub(super) trainer: Option<TrainerFields>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// With these fields, `zrl grpo` gets the very sample that its own ranks would draw.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct TrainerFields {
    pub seed: u64,
    pub logprobs: ReportedLogProbs,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a text or a list of token ids, or a list of those")]
enum Prompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    ListsOfTokens(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a text or a list of texts")]
enum Stops {
    One(String),
    Several(Vec<String>),
}

/// The chat route takes a boolean, and the plain one the number of likeliest tokens.
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "true, false or a number")]
enum WantedLogProbs {
    Whether(bool),
    WithLikeliest(usize),
}

impl SamplingRequest {
    /// Refuses a field that would change the reply in a way that the server does not implement.
    pub(super) fn check(&self) -> Result<(), ApiError> {
        let harmless = [
            ("presence_penalty", json!(0.0)),
            ("frequency_penalty", json!(0.0)),
            ("min_tokens", json!(0.0)),
            ("best_of", json!(1.0)),
            ("logit_bias", json!({})),
            ("response_format", json!({ "type": "text" })),
            ("echo", json!(false)),
            ("continue_final_message", json!(false)),
            ("add_generation_prompt", json!(true)),
            ("skip_special_tokens", json!(true)),
            ("suffix", json!("")),
            ("functions", json!([])),
            ("structured_outputs", Value::Null),
            ("prompt_logprobs", Value::Null),
            ("chat_template", Value::Null),
        ];
        for (name, only) in harmless {
            let given = self.others.get(name).unwrap_or_default();
            if !given.is_null() && given.as_f64().map_or_else(|| given.clone(), Value::from) != only {
                return Err(ApiError::invalid(format!("this server does not implement `{name}`")));
            }
        }
        if self.tool_choice.as_ref().is_some_and(|choice| choice != "auto" && choice != "none") {
            return Err(ApiError::invalid(
                "tool_choice must be \"auto\" or \"none\": the server cannot force a call",
            ));
        }
        if self.top_logprobs().is_some_and(|count| count > MOST_TOP_LOGPROBS) {
            return Err(ApiError::invalid(format!("ask for at most {MOST_TOP_LOGPROBS} likeliest tokens")));
        }
        let stops = self.stop_strings().unwrap_or_default();
        if stops.len().max(self.stop_token_ids.as_ref().map_or(0, Vec::len)) > MOST_STOPS
            || stops.iter().any(|stop| stop.len() > MOST_BYTES_IN_A_STOP)
        {
            return Err(ApiError::invalid(format!(
                "send at most {MOST_STOPS} stops, of at most {MOST_BYTES_IN_A_STOP} bytes each"
            )));
        }
        Ok(())
    }

    /// Returns the number of likeliest tokens to report, or `None` if the reply is to have no log-probs.
    pub(super) fn top_logprobs(&self) -> Option<usize> {
        match self.logprobs? {
            WantedLogProbs::Whether(false) => None,
            WantedLogProbs::Whether(true) => Some(self.top_logprobs.unwrap_or(0)),
            WantedLogProbs::WithLikeliest(count) => Some(count),
        }
    }

    pub(super) fn max_tokens(&self) -> Option<usize> {
        self.max_completion_tokens.or(self.max_tokens).map(|tokens| tokens as usize)
    }

    pub(super) fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options["include_usage"] == true)
    }

    /// Returns the tools that the model may call.
    pub(super) fn tools(&self) -> &[Value] {
        let is_forbidden = self.tool_choice.as_ref().is_some_and(|choice| choice == "none");
        if is_forbidden { &[] } else { self.tools.as_deref().unwrap_or_default() }
    }

    fn stop_strings(&self) -> Option<&[String]> {
        Some(match self.stop.as_ref()? {
            Stops::One(stop) => std::slice::from_ref(stop),
            Stops::Several(stops) => stops,
        })
    }

    /// Returns the server's `[generation]` with this request's values, which get a recipe's checks.
    pub(super) fn settings(&self, recipe: &Recipe) -> Result<GenerationSettings, ApiError> {
        let given = [
            ("max_tokens", json!(self.max_tokens())),
            ("temperature", json!(self.temperature)),
            ("top_p", json!(self.top_p)),
            // vLLM writes -1 for no limit.
            ("top_k", json!(self.top_k.map(|count| count.max(0)))),
            ("min_p", json!(self.min_p)),
            ("repetition_penalty", json!(self.repetition_penalty)),
            ("stop_strings", json!(self.stop_strings())),
        ];
        let set = given.into_iter().filter(|(_, value)| !value.is_null());
        let mut keys: Keys = set.map(|(name, value)| (format!("generation.{name}"), value)).collect();
        keys.extend(["generation.server", "grpo.rewards"].map(|key| (key.into(), Value::Null)));
        if self.trainer.is_some() {
            keys.insert("generation.stop".into(), Value::Null);
        }
        let changed = recipe.with(&keys);
        Ok(changed
            .map_err(|error| ApiError::invalid(error.to_string().replace("generation.", "")))?
            .generation)
    }

    /// Returns the tokens of each prompt. A plain prompt gets no chat template.
    pub(super) fn prompts(&self, route: Route, format: &TextFormat) -> Result<Vec<Vec<u32>>, ApiError> {
        let encode = |text: &String| format.tokenizer.encode_from_start(text).map_err(Error::Input);
        let prompts = match (route, &self.messages, &self.prompt) {
            (Route::Chat, Some(messages), _) if !messages.is_empty() => vec![self.render(messages, format)?],
            (Route::Chat, ..) => return Err(ApiError::invalid("the request needs `messages`")),
            (_, _, Some(Prompts::Text(text))) => vec![encode(text)?],
            (_, _, Some(Prompts::Texts(texts))) => texts.iter().map(encode).collect::<Result<_, _>>()?,
            (_, _, Some(Prompts::Tokens(tokens))) => vec![tokens.clone()],
            (_, _, Some(Prompts::ListsOfTokens(lists))) => lists.clone(),
            (_, _, None) => return Err(ApiError::invalid("the request needs a `prompt`")),
        };
        if prompts.iter().any(Vec::is_empty) {
            return Err(ApiError::invalid("a prompt is empty"));
        }
        Ok(prompts)
    }

    fn render(&self, messages: &[Value], format: &TextFormat) -> Result<Vec<u32>, Error> {
        let mut variables = self.chat_template_kwargs.clone().unwrap_or_default();
        if let Some(effort) = &self.reasoning_effort {
            variables.insert("reasoning_effort".into(), json!(effort));
        }
        if !self.tools().is_empty() {
            variables.insert("tools".into(), json!(self.tools()));
        }
        let renderer = Renderer::new(&format.tokenizer, &format.templates, &Pins::default())?;
        // The default settings truncate nothing, so a prompt that is too long is refused whole.
        Ok(renderer.render_within(&json!(messages), variables, &DataSettings::default())?.0)
    }
}

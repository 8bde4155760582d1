//! Writes choices as OpenAI's completion objects and their chunks, with vLLM's fields for token ids and reasoning.

use serde_json::{Map, Value, json};

use super::choice::{Choice, Delta};
use super::request::{Route, SamplingRequest};
use crate::data::Tokenizer;
use crate::engine::StreamedToken;
use crate::storage::fingerprint;

pub(super) struct ResponseWriter<'request> {
    pub id: String,
    pub created: u64,
    pub route: Route,
    pub request: &'request SamplingRequest,
    pub tokenizer: &'request Tokenizer,
}

impl ResponseWriter<'_> {
    pub fn is_streamed(&self) -> bool {
        self.request.stream == Some(true)
    }

    /// Returns a whole response, or one chunk of a stream.
    pub fn envelope(&self, choices: Vec<Value>) -> Value {
        let object = match self.route {
            Route::Completions => "text_completion",
            Route::Chat if self.is_streamed() => "chat.completion.chunk",
            Route::Chat => "chat.completion",
        };
        json!({ "id": self.id, "object": object, "created": self.created, "model": self.request.model, "choices": choices })
    }

    /// A prompt counts once, however many choices it has.
    pub fn usage(&self, choices: &[Choice]) -> Value {
        let prompt: usize =
            choices.iter().step_by(self.request.n.unwrap_or(1)).map(|own| own.prompt.len()).sum();
        let completion: usize = choices.iter().map(|own| own.tokens.len()).sum();
        json!({ "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion })
    }

    pub fn choice(&self, index: usize, delta: &Delta) -> Value {
        let mut choice = json!({ "index": index, "finish_reason": delta.finish_reason, "logprobs": null });
        match self.route {
            Route::Completions => choice["text"] = json!(delta.content),
            Route::Chat => {
                choice[if self.is_streamed() { "delta" } else { "message" }] = self.message(index, delta)
            }
        }
        if self.request.top_logprobs().is_some() {
            choice["logprobs"] = self.logprobs(delta.tokens);
        }
        let sampled = || delta.tokens.iter().map(|token| &token.sampled);
        if self.request.return_token_ids == Some(true) {
            choice["token_ids"] = sampled().map(|own| own.token).collect();
            if delta.is_first {
                choice["prompt_token_ids"] = json!(delta.prompt);
            }
        }
        if self.request.trainer.is_some() {
            choice["entropy"] = json!(sampled().map(|own| f64::from(own.entropy)).sum::<f64>());
            choice["sampling_mask"] =
                json!(sampled().map(|own| own.mask.as_ref()).collect::<Option<Vec<_>>>());
        }
        choice
    }

    fn message(&self, choice: usize, delta: &Delta) -> Value {
        let has_only_calls = delta.content.is_empty() && !delta.calls.is_empty();
        let mut message =
            json!({ "content": if has_only_calls { Value::Null } else { json!(delta.content) } });
        if delta.is_first {
            message["role"] = json!("assistant");
        }
        if !delta.reasoning.is_empty() {
            message["reasoning_content"] = json!(delta.reasoning);
        }
        let call = |(index, function): (usize, &Value)| {
            // Mistral's templates demand an id of nine letters and digits when the call comes back.
            let id = &fingerprint(&(&self.id, choice, index))[..9];
            let mut call = json!({ "id": id, "type": "function", "function": function });
            if self.is_streamed() {
                call["index"] = json!(index);
            }
            call
        };
        if !delta.calls.is_empty() {
            message["tool_calls"] = delta.calls.iter().enumerate().map(call).collect();
        }
        message
    }

    fn logprobs(&self, tokens: &[StreamedToken]) -> Value {
        let text = |token: u32| self.tokenizer.decode(&[token]);
        if self.route == Route::Completions {
            let likeliest = |own: &StreamedToken| {
                own.likeliest
                    .iter()
                    .map(|&(token, logprob)| (text(token), json!(logprob)))
                    .collect::<Map<_, _>>()
            };
            return json!({
                "tokens": tokens.iter().map(|own| text(own.sampled.token)).collect::<Vec<_>>(),
                "token_logprobs": tokens.iter().map(|own| own.sampled.logprob).collect::<Vec<_>>(),
                "top_logprobs": tokens.iter().map(likeliest).collect::<Vec<_>>(),
            });
        }
        let entry = |&(token, logprob): &(u32, f32)| {
            let text = text(token);
            // A token that holds a part of a character has no text whose bytes would be its own.
            let bytes = if text.contains(char::REPLACEMENT_CHARACTER) { None } else { Some(text.as_bytes()) };
            json!({ "token": text, "logprob": logprob, "bytes": bytes })
        };
        let with_likeliest = |own: &StreamedToken| {
            let mut described = entry(&(own.sampled.token, own.sampled.logprob));
            described["top_logprobs"] = own.likeliest.iter().map(entry).collect();
            described
        };
        json!({ "content": tokens.iter().map(with_likeliest).collect::<Vec<_>>() })
    }
}

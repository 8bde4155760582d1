//! vLLM's two routes that take token ids and return token ids, and the fields that `zrl serve` adds to the first.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::engine::Generated;
use crate::ops::TokenSampler;

/// vLLM writes this in place of a log-prob that is NaN or minus infinity.
const NO_LOGPROB: f32 = -9999.0;
/// vLLM refuses a request with more. Any further ones are found in its reply.
const MOST_STOP_STRINGS: usize = 4;

/// The request for one completion.
#[derive(Clone)]
pub(super) struct CompletionRequest {
    pub prompt: Vec<u32>,
    pub seed: u64,
    pub max_tokens: usize,
    pub sampler: TokenSampler,
    pub stop_tokens: Vec<u32>,
    pub stop_strings: Vec<String>,
    pub vocabulary: usize,
}

#[derive(Deserialize)]
pub(super) struct CompletionReply {
    choices: [Choice; 1],
}

#[derive(Deserialize)]
struct Choice {
    token_ids: Option<Vec<u32>>,
    logprobs: Option<LogProbs>,
    finish_reason: String,
    sampling_mask: Option<Vec<Vec<u32>>>,
    weight_versions: Option<Vec<WeightVersion>>,
    /// The sum of the entropies at all tokens, which only `zrl serve` reports.
    entropy: Option<f64>,
}

/// The label of the weights that have sampled a range of the tokens.
#[derive(Deserialize)]
struct WeightVersion {
    version: String,
}

/// Each route has its own form.
#[derive(Deserialize)]
#[serde(untagged)]
enum LogProbs {
    OfCompletions { token_logprobs: Vec<f32> },
    OfGenerate { content: Vec<TokenLogProb> },
}

#[derive(Deserialize)]
struct TokenLogProb {
    logprob: f32,
}

impl CompletionRequest {
    /// Returns a request that has no prompt and no stops yet.
    pub fn new(sampler: TokenSampler, max_tokens: usize, vocabulary: usize) -> Self {
        let (prompt, stop_tokens, stop_strings) = Default::default();
        Self { prompt, seed: 0, max_tokens, sampler, stop_tokens, stop_strings, vocabulary }
    }

    fn needs_masks(&self) -> bool {
        self.sampler.mask_length(self.vocabulary).is_some()
    }

    fn sampling_fields(&self) -> Value {
        let TokenSampler { repetition_penalty, temperature, top_k, top_p, min_p, .. } = self.sampler;
        // The server would take any field that is left out from the model's generation config, and its end tokens too.
        json!({
            "max_tokens": self.max_tokens,
            "temperature": temperature,
            "top_k": top_k.min(self.vocabulary),
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": true,
            "stop_token_ids": self.stop_tokens,
            "stop": self.stop_strings[..self.stop_strings.len().min(MOST_STOP_STRINGS)],
            "skip_special_tokens": true,
            // A seed must fit an int64.
            "seed": self.seed >> 1,
            "logprobs": 0,
        })
    }

    /// Returns the route and the body with which `zrl serve` gives the very completion that a rank would sample.
    pub fn for_zrl(&self, model: &str) -> (&'static str, Value) {
        let mut fields = self.sampling_fields();
        fields["model"] = model.into();
        fields["prompt"] = json!(self.prompt);
        fields["stop"] = json!(self.stop_strings);
        fields["return_token_ids"] = true.into();
        fields["trainer"] = json!({ "seed": self.seed, "logprobs": self.sampler.reports });
        ("/v1/completions", fields)
    }

    /// Returns the route and the body for vLLM.
    pub fn for_vllm(&self, model: &str) -> (&'static str, Value) {
        let mut fields = self.sampling_fields();
        // Only this route returns sampling masks, and a server has it only if it was started for that.
        if self.needs_masks() {
            let body = json!({
                "model": model,
                "token_ids": self.prompt,
                "sampling_params": fields,
            });
            return ("/inference/v1/generate", body);
        }
        fields["model"] = model.into();
        fields["prompt"] = json!(self.prompt);
        fields["return_token_ids"] = true.into();
        fields["return_weight_versions"] = true.into();
        ("/v1/completions", fields)
    }
}

impl CompletionReply {
    /// Returns whether the server gave the request up, as it does when it shuts down.
    pub fn was_aborted(&self) -> bool {
        self.choices[0].finish_reason == "abort"
    }

    /// Returns whether all tokens come from the weights that were labelled `name`.
    pub fn is_from(&self, name: &str) -> bool {
        let versions = self.choices[0].weight_versions.as_deref().unwrap_or_default();
        !versions.is_empty() && versions.iter().all(|span| span.version == name)
    }

    /// Returns the completion up to the first token at which it `has_stopped`, or says what is wrong with the reply.
    pub fn into_generated(
        self,
        request: &CompletionRequest,
        has_stopped: &dyn Fn(&[u32]) -> bool,
    ) -> Result<Generated, String> {
        let [Choice { token_ids, logprobs, finish_reason, sampling_mask, entropy, .. }] = self.choices;
        let mut tokens = token_ids.unwrap_or_default();
        let mut logprobs = match logprobs {
            None => Vec::new(),
            Some(LogProbs::OfCompletions { token_logprobs }) => token_logprobs,
            Some(LogProbs::OfGenerate { content }) => content.iter().map(|token| token.logprob).collect(),
        };
        if !(1..=request.max_tokens).contains(&tokens.len()) || logprobs.len() != tokens.len() {
            return Err(format!("it returned {} tokens with {} log-probs", tokens.len(), logprobs.len()));
        }
        let masks = sampling_mask.unwrap_or_default();
        if let Some(token) =
            tokens.iter().chain(masks.iter().flatten()).find(|&&token| token as usize >= request.vocabulary)
        {
            return Err(format!("it returned the token {token}, which the model does not have"));
        }
        if !logprobs.iter().all(|&logprob| logprob.is_finite() && logprob > NO_LOGPROB) {
            return Err("its log-probs are not finite".into());
        }

        let end = (1..=tokens.len()).find(|&end| has_stopped(&tokens[..end]));
        // The server may find a stop string that the trainer's way of decoding does not.
        let has_stopped = end.is_some() || (finish_reason == "stop" && !request.stop_strings.is_empty());
        if !has_stopped && tokens.len() < request.max_tokens {
            return Err(format!(
                "it ended a completion after {} of {} tokens. Raise its --max-model-len, and start it with --generation-config vllm",
                tokens.len(),
                request.max_tokens
            ));
        }
        tokens.truncate(end.unwrap_or(tokens.len()));
        logprobs.truncate(tokens.len());

        // vLLM reports no entropy, and the mean of minus the log-probs estimates it without bias.
        let entropy = entropy.unwrap_or_else(|| -logprobs.iter().copied().map(f64::from).sum::<f64>());
        let mut generated = Generated { tokens, logprobs, entropy, has_stopped, ..Generated::default() };
        if request.needs_masks() {
            for (index, token) in generated.tokens.iter().enumerate() {
                match masks.get(index).filter(|mask| mask.contains(token)) {
                    Some(mask) => generated.masks.push(mask),
                    None => return Err("it returns no sampling masks, which top_k, top_p and min_p need. Start it with --return-sampling-mask".into()),
                }
            }
        }
        Ok(generated)
    }
}

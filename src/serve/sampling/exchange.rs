//! One request for completions, from its body to its last token. It runs on a thread of its own, so a request is checked and
//! refused at once, even while the ranks are in a training step.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::mpsc::Sender;

use super::choice::{Choice, ChoiceReader};
use super::request::{Route, SamplingRequest};
use super::response::ResponseWriter;
use crate::data::{Renderer, ToolChat};
use crate::engine::{Stream, StreamSettings};
use crate::error::Error;
use crate::hub::Pins;
use crate::ops::{ReportedLogProbs, TokenSampler};
use crate::recipe::{GenerationSettings, Recipe};
use crate::rollout::{StopRules, sample_seed};
use crate::serve::api_error::ApiError;
use crate::serve::job::{new_id, now};
use crate::serve::job_store::JobStore;
use crate::serve::served::catalog::TextFormat;
use crate::serve::served::queue::Ticket;

/// A request that waits for tokens looks this often whether its client is still there.
const POLL: Duration = Duration::from_millis(100);

pub(in crate::serve) enum Output {
    Whole(Value),
    Chunk(Value),
    /// The last chunk has been sent.
    Done,
    Failed(ApiError),
}

/// Sends the response to `outputs`, whole or in chunks. It ends early, and frees the batch's rows, if the receiver is dropped.
pub(in crate::serve) fn answer(
    job_store: &JobStore,
    route: Route,
    request: &SamplingRequest,
    outputs: &Sender<Output>,
) -> Result<(), ApiError> {
    request.check()?;
    let recipe = &job_store.recipe;
    let settings = request.settings(recipe)?;
    let (weights, format) = job_store.sampled_model(&request.model)?;
    let reader = choice_reader(route, request, &settings, &format)?;

    let streams = streams_of(request, &settings, recipe, &reader)?;
    let mut choices: Vec<_> = streams.iter().map(|stream| Choice::new(stream.prompt.clone())).collect();
    let ticket = job_store.streams.add(&weights, streams, recipe.serve.max_completions)?;
    job_store.announce_work();

    let id = new_id(if route == Route::Chat { "chatcmpl" } else { "cmpl" })?;
    let writer = ResponseWriter { id, created: now(), route, request, tokenizer: &format.tokenizer };
    let send = |output| drop(outputs.blocking_send(output));
    while !choices.iter().all(Choice::has_ended) {
        if outputs.is_closed() {
            return Ok(());
        }
        receive(&ticket, &mut choices, &reader.stops)?;
        for (index, choice) in choices.iter_mut().enumerate() {
            if writer.is_streamed() && choice.has_news() {
                send(Output::Chunk(writer.envelope(vec![writer.choice(index, &choice.take_delta(&reader))])));
            }
        }
    }

    let mut last = writer.envelope(Vec::new());
    last["usage"] = writer.usage(&choices);
    if writer.is_streamed() {
        if request.streams_usage() {
            send(Output::Chunk(last));
        }
        send(Output::Done);
    } else {
        let whole = |(index, choice): (usize, &mut Choice)| writer.choice(index, &choice.take_delta(&reader));
        last["choices"] = choices.iter_mut().enumerate().map(whole).collect();
        send(Output::Whole(last));
    }
    Ok(())
}

fn choice_reader<'request>(
    route: Route,
    request: &'request SamplingRequest,
    settings: &GenerationSettings,
    format: &'request TextFormat,
) -> Result<ChoiceReader<'request>, Error> {
    let mut stop_tokens = request.stop_token_ids.clone().unwrap_or_default();
    if request.ignore_eos != Some(true) {
        stop_tokens.extend(&format.end_tokens);
    }
    let tokenizer = &format.tokenizer;
    let mut tools = None;
    if route == Route::Chat && !request.tools().is_empty() {
        let renderer = Renderer::new(tokenizer, &format.templates, &Pins::default())?;
        let chat = ToolChat::new(renderer, tokenizer, |token| format.end_tokens.contains(&token))?;
        tools = Some((chat, request.tools()));
    }
    Ok(ChoiceReader { route, format, stops: StopRules::new(settings, stop_tokens, tokenizer), tools })
}

/// Returns a stream for each choice of each prompt. With a seed, they are the samples of `zrl generate --seed`.
fn streams_of(
    request: &SamplingRequest,
    settings: &GenerationSettings,
    recipe: &Recipe,
    reader: &ChoiceReader,
) -> Result<Vec<Stream>, ApiError> {
    let prompts = request.prompts(reader.route, reader.format)?;
    let (samples, most) = (request.n.unwrap_or(1), recipe.serve.max_completions);
    if !(1..=most).contains(&prompts.len().saturating_mul(samples)) {
        return Err(ApiError::invalid(format!(
            "ask for between 1 and {most} completions (serve.max_completions)"
        )));
    }
    let seed = match request.seed {
        Some(seed) => seed as u64,
        None => getrandom::u64().map_err(|error| Error::Failure(format!("no random number: {error}")))?,
    };
    let reports = request.trainer.map_or(ReportedLogProbs::Raw, |trainer| trainer.logprobs);
    let stream_settings = StreamSettings {
        sampler: TokenSampler { reports, ..TokenSampler::new(settings) },
        stop_tokens: reader.stops.tokens.clone(),
        top_logprobs: request.top_logprobs().unwrap_or(0),
    };

    let longest = recipe.serve.max_length.min(reader.format.tokenizer.context.unwrap_or(usize::MAX));
    let mut streams = Vec::new();
    for (index, prompt) in (0..).zip(&prompts) {
        let room = longest.saturating_sub(prompt.len());
        let needed = request.max_tokens().unwrap_or(1);
        if needed > room {
            return Err(ApiError::too_long(format!(
                "a prompt of {} tokens and a completion of {needed} exceed the limit of {longest}, which is the model's \
                 context or serve.max_length",
                prompt.len()
            )));
        }
        // As in OpenAI's API, a completion may fill the context unless someone has set a limit.
        let has_limit = request.max_tokens().is_some() || recipe.sets("generation", "max_tokens");
        streams.extend((0..samples).map(|sample| Stream {
            prompt: prompt.clone(),
            completion: Vec::new(),
            seed: request.trainer.map_or_else(|| sample_seed(seed, 0, index, sample), |trainer| trainer.seed),
            max_tokens: if has_limit { settings.max_tokens.min(room) } else { room },
            settings: stream_settings.clone(),
        }));
    }
    Ok(streams)
}

/// Waits a short time for tokens, and adds all that have come to their choices.
fn receive(ticket: &Ticket, choices: &mut [Choice], stops: &StopRules) -> Result<(), Error> {
    let first = match ticket.deliveries.recv_timeout(POLL) {
        Ok(delivery) => delivery,
        Err(RecvTimeoutError::Timeout) => return Ok(()),
        Err(RecvTimeoutError::Disconnected) => return Err(Error::Failure("the server is stopping".into())),
    };
    for (index, token) in [first].into_iter().chain(ticket.deliveries.try_iter()) {
        choices[index].push(token?, stops);
        if choices[index].has_ended() {
            ticket.cancel(index);
        }
    }
    Ok(())
}

//! The handlers that sample, and those through which a trainer has its weights served.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;

use super::common::{JsonResult, SharedStore, blocking, parse};
use crate::error::Error;
use crate::model::ADAPTER_CONFIG;
use crate::rollout::name_file_of;
use crate::serve::api_error::ApiError;
use crate::serve::auth::Auth;
use crate::serve::job_store::JobStore;
use crate::serve::sampling::exchange::{Output, answer};
use crate::serve::sampling::request::Route;
use crate::serve::served::catalog::NamedModel;
use crate::serve::served::queue::ServedWeights;
use crate::storage::read_string;

/// A client that reads slowly gets larger chunks, and the ranks never wait for it.
const BUFFERED_CHUNKS: usize = 16;

type Body = Result<Bytes, BytesRejection>;

/// Handles `POST /v1/chat/completions`.
pub(super) async fn chat(State(job_store): SharedStore, body: Body) -> Result<Response, ApiError> {
    respond(job_store, Route::Chat, body).await
}

/// Handles `POST /v1/completions`.
pub(super) async fn plain(State(job_store): SharedStore, body: Body) -> Result<Response, ApiError> {
    respond(job_store, Route::Completions, body).await
}

/// The status is sent with the first output, so a request that fails before its first token gets an error status.
async fn respond(job_store: Arc<JobStore>, route: Route, body: Body) -> Result<Response, ApiError> {
    let (sender, mut outputs) = mpsc::channel(BUFFERED_CHUNKS);
    let work = move || {
        if let Err(mut error) = parse(body).and_then(|request| answer(&job_store, route, &request, &sender)) {
            error.message = job_store.hide_paths(&error.message);
            let _ = sender.blocking_send(Output::Failed(error));
        }
    };
    // A request may last for minutes, so it must not take one of the pool's threads from the other routes.
    let thread = std::thread::Builder::new().name("completion".into()).spawn(work);
    thread.map_err(|error| ApiError::busy(format!("the request got no thread: {error}")))?;

    let mut first = match outputs.recv().await {
        Some(Output::Whole(response)) => return Ok(Json(response).into_response()),
        Some(Output::Failed(error)) => return Err(error),
        None => return Err(Error::Failure("a bug in zrl ended this request".into()).into()),
        chunk => chunk,
    };
    let events = futures_util::stream::poll_fn(move |context| {
        let output = match first.take() {
            Some(output) => Some(output).into(),
            None => outputs.poll_recv(context),
        };
        output.map(|output| output.map(|output| Ok::<_, Infallible>(event_of(output))))
    });
    Ok(Sse::new(events).into_response())
}

fn event_of(output: Output) -> Event {
    Event::default().data(match output {
        Output::Whole(object) | Output::Chunk(object) => object.to_string(),
        Output::Done => "[DONE]".into(),
        Output::Failed(error) => error.to_json().to_string(),
    })
}

/// The JSON body of vLLM's routes that load and unload an adapter.
#[derive(Deserialize)]
struct NamedFolder {
    lora_name: String,
    #[serde(default)]
    lora_path: PathBuf,
}

/// Handles `POST /v1/load_lora_adapter`, which also takes the folder of a whole model. The weights are read when they are first
/// sampled.
pub(super) async fn load(
    State(job_store): SharedStore,
    Extension(auth): Extension<Auth>,
    body: Body,
) -> JsonResult {
    blocking(job_store, move |job_store| {
        let NamedFolder { lora_name: name, lora_path: folder } = parse(body)?;
        // Without a key, the client is the server's own user. With one, it may be someone who cannot read the server's files.
        let name_file = name_file_of(&folder);
        if auth.has_key() && !(name_file.is_file() && read_string(&name_file).is_ok_and(|text| text.trim() == name)) {
            let message = "a server with a key loads a folder only if a file FOLDER.served-as beside it holds lora_name";
            return Err(ApiError::new(StatusCode::FORBIDDEN, "not_yours", message));
        }
        let weights = if folder.join(ADAPTER_CONFIG).is_file() {
            ServedWeights::Adapter(folder)
        } else if folder.join("config.json").is_file() {
            ServedWeights::Whole(folder)
        } else {
            return Err(ApiError::not_found("adapter or model in", &folder.to_string_lossy()));
        };
        if job_store.adapter_of(&name).is_ok() || job_store.catalog.find(&name).is_some_and(|own| !own.is_loaded) {
            return Err(ApiError::invalid(format!("the name {name:?} is taken")));
        }
        job_store.catalog.add(NamedModel { name: name.clone(), weights, is_loaded: true })?;
        Ok(Json(json!({ "object": "model", "id": name })))
    })
    .await
}

/// Handles `POST /v1/unload_lora_adapter`.
pub(super) async fn unload(State(job_store): SharedStore, body: Body) -> JsonResult {
    blocking(job_store, move |job_store| {
        let NamedFolder { lora_name: name, .. } = parse(body)?;
        if !job_store.catalog.unload(&name) {
            return Err(ApiError::not_found("loaded model", &name));
        }
        job_store.announce_work();
        Ok(Json(json!({ "object": "model", "id": name, "deleted": true })))
    })
    .await
}
